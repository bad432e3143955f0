"""What `Stats` counts: loop nests, tensor buffers and copies of tensors, each as often as written.

A loop's counter and test, and other single numbers that never leave a register, are none of these.
"""

from __future__ import annotations

import math

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import cost_analysis, ops
from tensorweld.ir.steps import Block, Call, Kernel, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, MemorySpace
from tensorweld.runtime.abi import Stats


def is_register(buffer: Buffer) -> bool:
    return buffer.tensor.size == 1 and buffer.space in (MemorySpace.ARENA, MemorySpace.STACK)


def is_scalar_code(step: Step, placed: Bufferized) -> bool:
    if isinstance(step, Copy):
        return is_register(step.destination)
    if not isinstance(step, Kernel) or any(stage.points > 1 for stage in step.stages):
        return False
    return all(is_register(placed.buffer_of[tensor]) for tensor in step.writes)


def count(placed: Bufferized, arena_bytes: int) -> Stats:
    steps = [step for step in placed.main.all_steps() if not is_scalar_code(step, placed)]
    calls = [step.op for step in steps if isinstance(step, Call)]
    host_calls = sum(isinstance(op, ops.HostCall) for op in calls)
    own = placed.buffers[placed.param_count :]
    made = [x for x in own if x.nbytes and x.space is not MemorySpace.CONSTANT]
    return Stats(
        kernels=sum(isinstance(step, Kernel) for step in steps) + len(calls) - host_calls,
        allocs=sum(not is_register(buffer) for buffer in made),
        copies=sum(isinstance(step, Copy) for step in steps),
        temp_bytes=arena_bytes + sum(x.nbytes for x in made if x.space is MemorySpace.STACK),
        host_calls=host_calls,
    )


def total_cost(block: Block) -> tuple[int, int]:
    """Flops, and bytes read and written. A loop with no known trip count is counted once."""
    costs = [_cost(step) for step in block.steps]
    return sum(flops for flops, _ in costs), sum(nbytes for _, nbytes in costs)


def _cost(step: Step) -> tuple[int, int]:
    if isinstance(step, Kernel):
        written = cost_analysis.bytes_written(step)
        nbytes = cost_analysis.bytes_read(step) + sum(written[x] for x in step.writes)
        return sum(map(cost_analysis.flops, step.stages)), nbytes
    if isinstance(step, Call):
        op = step.op
        flops = 0.0
        if isinstance(op, ops.FftColumns):
            flops = 2.5 * len(op.parts) * op.matrices.size * math.log2(op.matrices.shape[1])
        return round(flops), sum(x.nbytes for x in (*step.reads, *step.outputs))
    if isinstance(step, Loop):
        trips = loop_info(step.op).trip_count if step.op else None
        flops, nbytes = total_cost(step.body)
        return (flops, nbytes) if trips is None else (trips * flops, trips * nbytes)
    if isinstance(step, Copy):
        return 0, 2 * step.source.nbytes
    return max(map(total_cost, step.blocks), default=(0, 0))
