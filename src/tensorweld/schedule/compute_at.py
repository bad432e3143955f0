"""Fuses small kernels into the tiles of a kernel that is already tiled, which saves a barrier.

A producer, such as a packed panel or a mask, is computed at the innermost tile loop that it depends
on, in each thread's scratch. A peeled remainder of a contraction runs in one task of its main part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorweld.fusion.delinearize import common_stride, is_component
from tensorweld.fusion.ordering import depends_on
from tensorweld.fusion.tile_and_fuse import reads_of
from tensorweld.ir import costs
from tensorweld.ir.index import Axis, new_axis, volume
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.remarks import remark_not_fused
from tensorweld.ir.steps import Block, Kernel, Step, count_touches
from tensorweld.schedule.plan import stage_cycles

_LOOK_BACK = 48


def fuse_into_tiles(block: Block, machine: Machine) -> Block:
    touching = count_touches(block.steps, block.results)
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Kernel) and step.reduces:
            for at in reversed(range(max(len(steps) - _LOOK_BACK, 0), len(steps))):
                if (
                    isinstance(producer := steps[at], Kernel)
                    and not set(producer.writes).isdisjoint(step.uses)
                    and _is_elementwise(producer)
                    and step.is_threaded >= producer.is_threaded
                    and touching[producer.writes[0]] == 2
                    and not any(depends_on(later, producer) for later in steps[at + 1 :])
                    and set(step.consumes).isdisjoint(producer.uses + producer.writes)
                ):
                    if isinstance(fused := _with_producer(step, producer.stages[0], machine), str):
                        remark_not_fused(producer, step, fused)
                    elif should_run(OptKind.COMPUTE_AT, producer, step):
                        touching.subtract(set(producer.uses).intersection(step.uses))
                        step = fused
                        del steps[at]
        whole = _with_remainder(steps[-1], step) if steps else None
        if whole and should_run(OptKind.COMPUTE_AT, step, steps[-1]):
            steps[-1] = whole
        else:
            steps.append(step)
    return Block(tuple(steps), block.results)


def _is_elementwise(kernel: Kernel) -> bool:
    stage, *others = kernel.stages
    if others or stage.reductions or len(stage.writes) > 1:
        return False
    (write,) = stage.writes
    return not write.tensor.base and write.guard is ALWAYS and stage.points == write.tensor.size


def _with_component(stage: Stage, stride: int, extent: int) -> tuple[Stage, Axis] | None:
    """The stage, split so that an axis is this component of its write's offset, and that axis."""
    for edge in (stride, stride * extent):
        for axis in stage.axes:
            low = stage.writes[0].offset.stride(axis) or edge
            if 0 < low < edge < low * axis.extent and edge % low == low * axis.extent % edge == 0:
                stage = stage.split(axis, edge // low)[0]
                break
    offset = stage.writes[0].offset
    found = (a for a in stage.axes if a.extent == extent and is_component(offset, a, stride))
    return next(((stage, axis) for axis in found), None)


def _with_producer(consumer: Kernel, producer: Stage, machine: Machine) -> Kernel | str:
    """The consumer with the producer as its first stage, or the reason why not."""
    tensor = producer.writes[0].tensor
    reads = reads_of(consumer, tensor)
    counts = [consumer.tile_counts.get(at, 1) for at in range(len(consumer.fused_axes))]
    own: dict[int, Axis] = {}
    for at, axes in enumerate(consumer.fused_axes):
        stride = counts[at] > 1 and common_stride(tensor, [(o, axes[n]) for n, o in reads])
        if stride and (found := _with_component(producer, stride, axes[0].extent)):
            producer, own[at] = found
    elements = tensor.size // volume(own.values()) * math.prod(consumer.tile[at] for at in own)
    panels, tasks = math.prod(counts[at] for at in own), math.prod(counts)
    passed = max((t.nbytes for t in consumer.scratch), default=0)
    room = max(machine.tile_bytes(2), tensor.nbytes // 2, passed // costs.MINOR)
    if tasks > 1 and elements * tensor.dtype.itemsize > room:
        return "every tile reads all of it, and a copy for each thread would be too large"
    # Loop interchange: the tile loops in which the first producer is invariant go innermost.
    order: Sequence[int] = range(len(counts))
    if len(consumer.tiled_axes_of(0)) == len(consumer.tile_counts):
        order = sorted(order, key=lambda at: at not in own)
    moving = max((n + 1 for n, at in enumerate(order) if at in own), default=0)
    made = min(math.prod(counts[at] for at in order[:moving]) + costs.TASK_RANGES, tasks)
    extra = stage_cycles(producer, machine) * (made / panels - 1) if made > panels else 0
    excess = (extra - costs.BARRIER_CYCLES) * costs.MINOR
    if excess > 0 and excess > sum(stage_cycles(stage, machine) for stage in consumer.stages):
        return "many tiles read it, and recomputing it for them would cost too much"
    loops = [(own.get(n) or new_axis(x[0].extent), *x) for n, x in enumerate(consumer.fused_axes)]
    return replace(
        consumer,
        stages=(producer, *consumer.stages),
        fused_axes=tuple(loops[at] for at in order),
        tile=tuple(consumer.tile[at] for at in order),
        scratch={tensor: elements, **consumer.scratch} if tasks > 1 else {},
    )


def _with_remainder(main: Step, rest: Step) -> Kernel | None:
    if not isinstance(main, Kernel) or not isinstance(rest, Kernel):
        return None
    is_peeled = rest.stages[-1].is_contraction and rest.stages[-1].writes[0].tensor in main.writes
    if not is_peeled or depends_on(rest, main) or main.consumes or rest.consumes:
        return None
    ours, theirs = (sum(stage.points for stage in kernel.stages) for kernel in (rest, main))
    if rest.is_threaded and (not main.is_threaded or ours * costs.MINOR > theirs):
        return None
    axes = tuple((*x, *[new_axis(x[0].extent)] * len(rest.stages)) for x in main.fused_axes)
    return replace(main, stages=main.stages + rest.stages, fused_axes=axes)
