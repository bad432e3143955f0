"""What `Stats` counts: loop nests, tensor buffers and copies of tensors, each as often as written.

A loop's counter and test, and other single numbers that never leave a register, are none of these.
"""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.steps import Call, Kernel, Step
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
