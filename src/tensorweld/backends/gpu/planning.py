"""Turns each step into launches, choosing their schedules. Some algorithms take several."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensorweld.backends.gpu import limits, scatters, schedules
from tensorweld.backends.gpu.fusing import Fuser
from tensorweld.backends.gpu.grid import Algorithm, Grid, ceil_div
from tensorweld.backends.gpu.sorting import Sort
from tensorweld.errors import UnsupportedError
from tensorweld.fusion.elements import all_of
from tensorweld.fusion.normalize import temporary
from tensorweld.ir import index, ops
from tensorweld.ir.index import Axis, axes_in, clip, within
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.scalars import Load, Substitution, Tensor
from tensorweld.ir.steps import Block, Call, Kernel, Loop, Step
from tensorweld.runtime.gpu.abi import DeviceProperties

KINDS = "fused", "reduction", "scatter", "scan", "map"
"""Those of the choices. A kernel that is not fused leaves one for each of its stages."""
_SPARE_POINTERS = 16
"""For the keys and partial results that algorithms add."""


@dataclass
class _Place:
    """A block that is being planned."""

    invariant: set[Tensor] = field(default_factory=set)
    """If it is a loop's body, the tensors that no trip changes."""
    before: list[Step] = field(default_factory=list)
    """What is to run once, ahead of that loop."""
    sorted_keys: dict[tuple[Value, ...], Tensor] = field(default_factory=dict)
    """Scatters with the same indices sort them once."""


class Planner:
    def __init__(self, device: DeviceProperties, numerics: Numerics) -> None:
        self._device, self._numerics, self._fuser = device, numerics, Fuser(device)

    def adapt(self, block: Block) -> Block:
        """Where the device has no f64, a cumulative sum of f32 does without."""
        if self._device.has_f64:
            return block
        steps = (
            Kernel((limits.in_singles(*x.stages),)) if isinstance(x, Kernel) else x
            for x in block.steps
        )
        return Block(tuple(steps), block.results)

    def plan(self, block: Block, place: _Place | None = None) -> Block:
        return self.launches(self._fuser.regroup(block), place)

    def launches(self, block: Block, place: _Place | None = None) -> Block:
        """For kernels that have been regrouped."""
        place = place or _Place()
        steps = (x for step in block.steps for x in self._step(step, place))
        return Block(tuple(steps), block.results)

    def _step(self, step: Step, place: _Place) -> Iterator[Step]:
        if isinstance(step, Loop):
            body = self.plan(step.body, inside := _Place(set(step.uses)))
            yield from inside.before
            yield step.with_blocks([self.plan(step.test), body])
        elif isinstance(step, Kernel):
            if len(step.stages) > 1 and (grid := self._fuser.schedule(step)):
                yield grid
            else:
                most = self._device.max_pointers - _SPARE_POINTERS
                for stage in (x for s in step.stages for x in limits.with_few_tensors(s, most)):
                    yield from self._scatter(stage, place) if stage.ordered else self._stage(stage)
        elif isinstance(step, Call) and isinstance(step.op, ops.ForeignCall):
            raise UnsupportedError(
                f"{step.op.location}: this needs LAPACK's {step.op.function.name}, "
                f"which the {self._device.dialect} target does not have; use target='cpu'"
            )
        elif isinstance(step, Call) and isinstance(step.op, ops.SortKeys):
            length = max(step.op.keys[0].shape[-1], 1)
            yield Sort.of(step.outputs, length, step.op.keep, self._device)
        else:
            yield step.with_blocks([*map(self.plan, step.blocks)])

    def _stage(self, stage: Stage, asks: bool = True) -> Iterator[Step]:
        """The stages that an algorithm adds are not asked about: its schedule stands for all."""
        ways = (schedules.Reductions if stage.reductions else schedules.Maps)(stage, self._device)
        plan = ways.default()
        if asks:
            kind = "scan" if stage.is_scan else "reduction" if stage.reductions else "map"
            plan = schedules.ask(kind, Kernel((stage,)), plan, ways.candidates, ways.usual)
        if plan.parts == 1:
            yield Grid((stage,), plans=(plan,))
        elif stage.is_scan:
            totals, prefixes, last = _split_scan(stage, plan.parts)
            yield from self._stage(totals, asks=False)
            yield from self._stage(prefixes, asks=False)
            yield Grid((last,), plans=(plan._replace(parts=1),))
        else:
            partial, final = _split_reduction(stage, part := index.new_axis(plan.parts))
            axis = plan.axis + (plan.axis >= 0)
            yield Grid((partial,), plans=(plan._replace(axis=axis),), part=part)
            yield from self._stage(final, asks=False)

    def _scatter(self, stage: Stage, place: _Place) -> Iterator[Step]:
        ways = scatters.Scatters(stage, self._device, self._numerics, place.invariant)
        plan = schedules.ask(
            "scatter", Kernel((stage,)), ways.default(), ways.candidates, ways.usual
        )
        if plan.algorithm == Algorithm.MASKED and ways.masked:
            yield from self._stage(ways.masked, asks=False)
        elif plan.algorithm == Algorithm.SORTED and ways.keying:
            (write,), count = ways.keying.writes, ways.keying.points
            if (same := (write.offset, write.value)) not in place.sorted_keys:
                keys = place.sorted_keys[same] = replace(write.tensor, base=write.tensor)
                sort = Sort.of((keys,), count, count, self._device)
                if ways.sorts_once:
                    place.before += [*self._stage(ways.keying, asks=False), sort]
                else:
                    yield from (*self._stage(ways.keying, asks=False), sort)
            keys = place.sorted_keys[same]
            yield Grid((scatters.in_key_order(stage, keys),), plans=(plan,), keys=keys)
        else:
            yield Grid((stage,), plans=(plan,))


def _leaving_totals(stage: Stage, axes: tuple[Axis, ...]) -> tuple[Stage, dict[Value, Load]]:
    """The stage on these axes, storing its totals in place of its writes; and a load of each."""
    writes = []
    for total in (total for reduction in stage.reductions for total in reduction.accumulators):
        writes.append(Write(*temporary(axes, total.dtype, stage), total))
    loads = {write.value: Load(write.tensor, write.offset) for write in writes}
    return replace(stage, axes=axes, writes=tuple(writes)), loads


def _split_reduction(stage: Stage, part: Axis) -> tuple[Stage, Stage]:
    """A stage that leaves a total for each part, and one that combines those."""
    restarted = tuple(replace(r, inits=r.neutral or ()) for r in stage.reductions)
    partial, loads = _leaving_totals(replace(stage, reductions=restarted), (part, *stage.axes))
    final = (
        replace(
            r,
            summands=tuple(loads[total] for total in r.accumulators),
            contracts=False,
            quantized_loads=(),
        )
        for r in stage.reductions
    )
    live = stage.bound if set(stage.dynamic_axes) <= set(stage.axes) else None
    return partial, replace(stage, reduce_axes=(part,), reductions=tuple(final), bound=live)


def _split_scan(stage: Stage, parts: int) -> tuple[Stage, Stage, Stage]:
    """The total of each stretch, a scan of those, and a scan of each stretch from there."""
    (axis,), (reduction,) = stage.reduce_axes, stage.reductions
    length = max(ceil_div(axis.extent, parts), 2)
    part, step = index.new_axis(ceil_div(axis.extent, length)), index.new_axis(length)
    exists = within(part * length + step, 0, axis.extent - 1)
    cut = stage.substitute(
        {axis: clip(part * length + step, 0, axis.extent - 1)}, reduce_axes=(step,)
    )
    pairs = zip(cut.reductions[0].summands, reduction.neutral or ())
    terms = tuple(ops.Select(exists, term, neutral) for term, neutral in pairs)
    own = replace(reduction, summands=terms, contracts=False)
    restarted = (replace(own, inits=own.neutral or ()),)
    axes = axes_in((*stage.axes, part))
    totals, loads = _leaving_totals(replace(cut, reductions=restarted, is_scan=False), axes)
    running = replace(own, summands=tuple(loads.values()))
    prefixes, loads = _leaving_totals(
        replace(cut, reduce_axes=(part,), reductions=(running,)), axes
    )
    before, is_first = Substitution({part: clip(part - 1, 0, part.hi)}), within(part, 0, 0)
    inits = tuple(ops.Select(is_first, x, before(y)) for x, y in zip(own.inits, loads.values()))
    writes = tuple(replace(w, guard=all_of([exists, w.guard])) for w in cut.writes)
    last = replace(cut, axes=axes, writes=writes, reductions=(replace(own, inits=inits),))
    return totals, replace(prefixes, axes=stage.axes), last
