"""Moves small kernels into the tasks of the tiled kernel that they serve, which saves a barrier.

A guest stage does not move along some of its host's shared axes. An operand, such as a packed
panel or a mask, is made by each thread in its scratch, and kept while only those axes change. A
remainder, which writes what the host's whole panels leave of a tensor, is done by one task.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorweld.fusion.digits import common_stride, is_digit
from tensorweld.fusion.ordering import follows
from tensorweld.fusion.sharing import reads_of
from tensorweld.ir import costs
from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.index import Axis, new_axis, volume
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.remarks import note_apart
from tensorweld.ir.steps import Block, Kernel, Step, count_touches
from tensorweld.schedule.plan import stage_cycles

_LOOK_BACK = 48


def host_guests(block: Block, machine: Machine) -> Block:
    touching = count_touches(block.steps, block.results)
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Kernel) and step.reduces:
            for at in reversed(range(max(len(steps) - _LOOK_BACK, 0), len(steps))):
                guest = steps[at]
                if (
                    isinstance(guest, Kernel)
                    and not set(guest.writes).isdisjoint(step.uses)
                    and _is_operand(guest)
                    and step.is_threaded >= guest.is_threaded
                    and touching[guest.writes[0]] == 2
                    and not any(follows(later, guest) for later in steps[at + 1 :])
                    and set(step.consumes).isdisjoint(guest.uses + guest.writes)
                ):
                    hosted = _with_operand(step, guest.stages[0], machine)
                    if isinstance(hosted, str):
                        note_apart(guest, step, hosted)
                    elif allows(Way.HOST, guest, step):
                        touching.subtract(set(guest.uses).intersection(step.uses))
                        step = hosted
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


def _with_digit(stage: Stage, stride: int, extent: int) -> tuple[Stage, Axis] | None:
    """The stage with an axis that is this digit of the offset that it writes, and that axis."""
    for edge in (stride, stride * extent):
        for axis in stage.axes:
            low = stage.writes[0].offset.stride(axis) or edge
            if 0 < low < edge < low * axis.extent and edge % low == low * axis.extent % edge == 0:
                stage = stage.split(axis, edge // low)[0]
                break
    offset = stage.writes[0].offset
    found = (a for a in stage.axes if a.extent == extent and is_digit(offset, a, stride))
    return next(((stage, axis) for axis in found), None)


def _with_operand(host: Kernel, guest: Stage, machine: Machine) -> Kernel | str:
    """The host with the guest as its first stage, or the reason why not."""
    tensor = guest.writes[0].tensor
    reads = reads_of(host, tensor)
    counts = [host.cuts.get(at, 1) for at in range(len(host.shared))]
    own: dict[int, Axis] = {}
    for at, axes in enumerate(host.shared):
        stride = counts[at] > 1 and common_stride(tensor, [(o, axes[n]) for n, o in reads])
        if stride and (found := _with_digit(guest, stride, axes[0].extent)):
            guest, own[at] = found
    elements = tensor.size // volume(own.values()) * math.prod(host.tile[at] for at in own)
    panels, tasks = math.prod(counts[at] for at in own), math.prod(counts)
    passed = max((t.nbytes for t in host.scratch), default=0)
    room = max(machine.tile_bytes(2), tensor.nbytes // 2, passed // costs.MINOR)
    if tasks > 1 and elements * tensor.dtype.itemsize > room:
        return "every tile reads all of it, and a copy for each thread would be too large"
    # The first guest has the axes along which it stays the same put innermost.
    order: Sequence[int] = range(len(counts))
    if len(host.cuts_of(0)) == len(host.cuts):
        order = sorted(order, key=lambda at: at not in own)
    moving = max((n + 1 for n, at in enumerate(order) if at in own), default=0)
    made = min(math.prod(counts[at] for at in order[:moving]) + costs.TASK_RANGES, tasks)
    extra = stage_cycles(guest, machine) * (made / panels - 1) if made > panels else 0
    excess = (extra - costs.BARRIER_CYCLES) * costs.MINOR
    if excess > 0 and excess > sum(stage_cycles(stage, machine) for stage in host.stages):
        return "many tiles read it, and making it again for them would cost too much"
    shared = [(own.get(at) or new_axis(x[0].extent), *x) for at, x in enumerate(host.shared)]
    return replace(
        host,
        stages=(guest, *host.stages),
        shared=tuple(shared[at] for at in order),
        tile=tuple(host.tile[at] for at in order),
        scratch={tensor: elements, **host.scratch} if tasks > 1 else {},
    )


def _with_remainder(host: Step, guest: Step) -> Kernel | None:
    if not isinstance(host, Kernel) or not isinstance(guest, Kernel) or guest.consumes:
        return None
    if not guest.stages[-1].is_product or guest.stages[-1].writes[0].tensor not in host.writes:
        return None
    if follows(guest, host) or host.consumes:
        return None
    ours, theirs = (sum(stage.points for stage in kernel.stages) for kernel in (guest, host))
    if guest.is_threaded and (not host.is_threaded or ours * costs.MINOR > theirs):
        return None
    shared = tuple((*axes, *[new_axis(axes[0].extent)] * len(guest.stages)) for axes in host.shared)
    return replace(host, stages=host.stages + guest.stages, shared=shared)
