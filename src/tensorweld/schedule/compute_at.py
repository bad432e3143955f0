"""Moves small kernels into the tasks of the tiled kernel that they serve, which saves a barrier.

A guest stage does not move along some of its host's shared axes. An operand, such as a packed
panel or a mask, is made by each thread in its scratch, and kept while only those axes change. A
remainder, which writes what the host's whole panels leave of a tensor, is done by one task.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorweld.fusion.delinearize import common_stride, is_component
from tensorweld.fusion.ordering import depends_on
from tensorweld.fusion.tile_and_fuse import reads_of
from tensorweld.ir import costs
from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.index import Axis, new_axis, volume
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.remarks import note_apart
from tensorweld.ir.steps import Block, Kernel, Step, count_touches
from tensorweld.schedule.plan import stage_cycles

_LOOK_BACK = 48


def fuse_into_tiles(block: Block, machine: Machine) -> Block:
    touching = count_touches(block.steps, block.results)
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Kernel) and step.reduces:
            for at in reversed(range(max(len(steps) - _LOOK_BACK, 0), len(steps))):
                fused = steps[at]
                if (
                    isinstance(fused, Kernel)
                    and not set(fused.writes).isdisjoint(step.uses)
                    and _is_operand(fused)
                    and step.is_threaded >= fused.is_threaded
                    and touching[fused.writes[0]] == 2
                    and not any(depends_on(later, fused) for later in steps[at + 1 :])
                    and set(step.consumes).isdisjoint(fused.uses + fused.writes)
                ):
                    result = _with_operand(step, fused.stages[0], machine)
                    if isinstance(result, str):
                        note_apart(fused, step, result)
                    elif allows(Way.HOST, fused, step):
                        touching.subtract(set(fused.uses).intersection(step.uses))
                        step = result
                        del steps[at]
        if (
            steps
            and (whole := _with_remainder(steps[-1], step))
            and allows(Way.HOST, step, steps[-1])
        ):
            steps[-1] = whole
        else:
            steps.append(step)
    return Block(tuple(steps), block.results)


def _is_operand(kernel: Kernel) -> bool:
    """Whether it computes each element of one tensor by itself."""
    stage, *others = kernel.stages
    if others or stage.reductions or len(stage.writes) > 1:
        return False
    (write,) = stage.writes
    return not write.tensor.base and write.guard is ALWAYS and stage.points == write.tensor.size


def _with_component(stage: Stage, stride: int, extent: int) -> tuple[Stage, Axis] | None:
    """The stage with an axis that is this digit of the offset that it writes, and that axis."""
    for edge in (stride, stride * extent):
        for axis in stage.axes:
            low = stage.writes[0].offset.stride(axis) or edge
            if 0 < low < edge < low * axis.extent and edge % low == low * axis.extent % edge == 0:
                stage = stage.split(axis, edge // low)[0]
                break
    offset = stage.writes[0].offset
    found = (a for a in stage.axes if a.extent == extent and is_component(offset, a, stride))
    return next(((stage, axis) for axis in found), None)


def _with_operand(consumer: Kernel, fused: Stage, machine: Machine) -> Kernel | str:
    """The host with the guest as its first stage, or the reason why not."""
    tensor = fused.writes[0].tensor
    reads = reads_of(consumer, tensor)
    counts = [consumer.tile_counts.get(at, 1) for at in range(len(consumer.fused_axes))]
    own: dict[int, Axis] = {}
    for at, axes in enumerate(consumer.fused_axes):
        stride = counts[at] > 1 and common_stride(tensor, [(o, axes[n]) for n, o in reads])
        if stride and (found := _with_component(fused, stride, axes[0].extent)):
            fused, own[at] = found
    elements = tensor.size // volume(own.values()) * math.prod(consumer.tile[at] for at in own)
    panels, tasks = math.prod(counts[at] for at in own), math.prod(counts)
    passed = max((t.nbytes for t in consumer.scratch), default=0)
    room = max(machine.tile_bytes(2), tensor.nbytes // 2, passed // costs.MINOR)
    if tasks > 1 and elements * tensor.dtype.itemsize > room:
        return "every tile reads all of it, and a copy for each thread would be too large"
    # The first guest has the axes along which it stays the same put innermost.
    order: Sequence[int] = range(len(counts))
    if len(consumer.tiled_axes_of(0)) == len(consumer.tile_counts):
        order = sorted(order, key=lambda at: at not in own)
    moving = max((n + 1 for n, at in enumerate(order) if at in own), default=0)
    made = min(math.prod(counts[at] for at in order[:moving]) + costs.TASK_RANGES, tasks)
    extra = stage_cycles(fused, machine) * (made / panels - 1) if made > panels else 0
    excess = (extra - costs.BARRIER_CYCLES) * costs.MINOR
    if excess > 0 and excess > sum(stage_cycles(stage, machine) for stage in consumer.stages):
        return "many tiles read it, and making it again for them would cost too much"
    fused_axes = [
        (own.get(at) or new_axis(x[0].extent), *x) for at, x in enumerate(consumer.fused_axes)
    ]
    return replace(
        consumer,
        stages=(fused, *consumer.stages),
        fused_axes=tuple(fused_axes[at] for at in order),
        tile=tuple(consumer.tile[at] for at in order),
        scratch={tensor: elements, **consumer.scratch} if tasks > 1 else {},
    )


def _with_remainder(consumer: Step, fused: Step) -> Kernel | None:
    if not isinstance(consumer, Kernel) or not isinstance(fused, Kernel) or fused.consumes:
        return None
    if (
        not fused.stages[-1].is_contraction
        or fused.stages[-1].writes[0].tensor not in consumer.writes
    ):
        return None
    if depends_on(fused, consumer) or consumer.consumes:
        return None
    ours, theirs = (sum(stage.points for stage in kernel.stages) for kernel in (fused, consumer))
    if fused.is_threaded and (not consumer.is_threaded or ours * costs.MINOR > theirs):
        return None
    fused_axes = tuple(
        (*axes, *[new_axis(axes[0].extent)] * len(fused.stages)) for axes in consumer.fused_axes
    )
    return replace(consumer, stages=consumer.stages + fused.stages, fused_axes=fused_axes)
