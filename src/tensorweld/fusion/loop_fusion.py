"""Loop fusion: stages with one iteration space become one, and forward values in registers."""

from __future__ import annotations

from collections.abc import Container

from tensorweld import maths
from tensorweld.ir.index import Axis, Index, maximum
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.ir.walk import substitute

_MOST_NODES = 1000

_Member = tuple[Stage, tuple[Axis, ...]]
"""A stage, and its axis for each fused one."""


def fuse_loops(kernel: Kernel, private: Container[Tensor], machine: Machine) -> Kernel:
    """Nothing outside the kernel reads the `private` tensors."""
    if len(kernel.stages) == 1:
        return kernel
    members: list[_Member] = []
    for position, given in enumerate(kernel.stages):
        member = given, kernel.axes_of(position)
        loaded = {load.tensor for load in member[0].loads}
        cost = sum(map(maths.cost, given.nodes))
        for at in reversed(range(len(members))):
            # Beside accumulators a long chain spills, and too few copies of it overlap.
            is_too_long = members[at][0].operands and cost > machine.thresholds.fused_epilogue
            merged = None if is_too_long else _merge(members[at], member)
            if merged and should_run(OptKind.FUSE_LOOPS, members[at][0], given):
                members[at] = merged, members[at][1]
                break
            if any(write.tensor in loaded for write in members[at][0].writes):
                members.append(member)
                break
        else:
            members.append(member)
    read = {load.tensor for stage, _ in members for load in stage.loads}
    members = [
        (replace(stage, writes=writes), axes)
        for stage, axes in members
        if (writes := tuple(w for w in stage.writes if w.tensor in read or w.tensor not in private))
    ]
    return Kernel(tuple(stage for stage, _ in members), tuple(zip(*(axes for _, axes in members))))


def _is_plain(stage: Stage) -> bool:
    """Whether its stores are unconditional and contiguous along its last axis."""
    if stage.is_scan or stage.is_packing or not stage.axes:
        return False
    return all(
        write.guard is ALWAYS and not write.old and write.offset.stride(stage.axes[-1]) == 1
        for write in stage.writes
    )


def _merge(earlier: _Member, later: _Member) -> Stage | None:
    (first, first_fused), (second, second_fused) = earlier, later
    if [axis.extent for axis in first.axes] != [axis.extent for axis in second.axes]:
        return None
    same = dict(zip(second.axes, first.axes))
    if second.reductions or tuple(map(same.get, second_fused)) != first_fused:
        return None
    if not all(map(_is_plain, (first, second))) or len(first.nodes + second.nodes) > _MOST_NODES:
        return None
    second = second if second.axes == first.axes else second.substitute(same)
    if (bounds := _common_bounds(first, second)) is None:
        return None
    values = {(write.tensor, write.offset): write.value for write in first.writes}
    written = {write.tensor for write in first.writes}
    passed = {x: values.get((x.tensor, x.offset)) for x in second.loads if x.tensor in written}
    forwarded = {load: value for load, value in passed.items() if value}
    if len(forwarded) < len(passed):
        return None
    new = substitute([x for write in second.writes for x in (write.offset, write.value)], forwarded)
    if any(offset is not write.offset for offset, write in zip(new[::2], second.writes)):
        return None
    writes = (replace(write, value=value) for write, value in zip(second.writes, new[1::2]))
    origins = first.origins + second.origins
    return replace(first, writes=(*first.writes, *writes), bounds=bounds, origins=origins)


def _common_bounds(first: Stage, second: Stage) -> tuple[Index, ...] | None:
    """The later end on each axis, unless one stage would then lose a bound altogether."""
    ours, theirs = ({x.symbols: x for x in stage.bounds} for stage in (first, second))
    if ours.keys() != theirs.keys() or any((x - theirs[x.symbols]).symbols for x in ours.values()):
        return None
    return tuple(maximum(x, theirs[axes]) for axes, x in ours.items())
