"""Turns each step into launches, choosing their schedules. Some algorithms take several."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tensorweld.backends.gpu import limits, scatters, schedules
from tensorweld.backends.gpu.grid import Algorithm, Grid, ceil_div
from tensorweld.backends.gpu.launch_fusion import Fuser
from tensorweld.backends.gpu.schedules import choose_plan
from tensorweld.backends.gpu.sorting import Sort
from tensorweld.errors import UnsupportedError
from tensorweld.fusion.elements import all_of
from tensorweld.fusion.normalize import temporary
from tensorweld.ir import index, ops
from tensorweld.ir.index import Axis, axes_in, clip, within
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.gpu import Attention, LibraryProduct, SolverCall
from tensorweld.ir.scalars import Load, Substitution, Tensor
from tensorweld.ir.steps import Block, Call, Kernel, Loop, Step
from tensorweld.runtime.gpu.abi import DeviceProperties

KINDS = "fused", "reduction", "scatter", "scan", "map"
"""Those of the choices. A kernel that is not fused leaves one for each of its stages."""
_SPARE_POINTERS = 16
"""For the keys and partial results that algorithms add."""


@dataclass
class _Scope:
    """A block that is being planned."""

    invariant: set[Tensor] = field(default_factory=set)
    """If it is a loop's body, the tensors that no trip changes."""
    before: list[Step] = field(default_factory=list)
    """The steps that are hoisted out of that loop."""
    sorted_keys: dict[tuple[Value, ...], Tensor] = field(default_factory=dict)
    """Scatters with the same indices sort them once."""


class Planner:
    def __init__(self, device: DeviceProperties, numerics: Numerics) -> None:
        self._device, self._numerics, self._fuser = device, numerics, Fuser(device)

    def adapt(self, block: Block) -> Block:
        """Threads overrun a dynamic bound, so summands are masked. Scans may have to avoid f64."""

        def adapted(stage: Stage) -> Stage:
            return stage.masked if self._device.has_f64 else limits.without_f64(stage.masked)

        steps = (Kernel((adapted(*x.stages),)) if isinstance(x, Kernel) else x for x in block.steps)
        return Block(tuple(steps), block.results)

    def plan(self, block: Block, scope: _Scope | None = None) -> Block:
        return self.launches(self._fuser.regroup(block), scope)

    def launches(self, block: Block, scope: _Scope | None = None) -> Block:
        """Plans kernels that `Fuser.regroup` has already grouped."""
        scope = scope or _Scope()
        steps = (x for step in block.steps for x in self._step(step, scope))
        return Block(tuple(steps), block.results)

    def _step(self, step: Step, scope: _Scope) -> Iterator[Step]:
        if isinstance(step, Loop) and (threads := self._fuser.threads_for_loop(step)):
            yield self._in_one_workgroup(step, threads)
        elif isinstance(step, Loop):
            body = self.plan(step.body, inside := _Scope(set(step.uses)))
            yield from inside.before
            yield step.with_blocks([self.plan(step.test), body])
        elif isinstance(step, Kernel):
            if len(step.stages) > 1 and (grid := self._fuser.schedule(step)):
                yield grid
            else:
                most = self._device.max_pointers - _SPARE_POINTERS
                parts = (x for s in step.stages for x in limits.split_for_argument_limit(s, most))
                for stage in parts:
                    yield from self._scatter(stage, scope) if stage.ordered else self._stage(stage)
        elif isinstance(step, Call) and isinstance(step.op, ops.ForeignCall):
            raise UnsupportedError(
                f"{step.op.location}: this needs LAPACK's {step.op.function.name}, "
                f"which the {self._device.dialect} target does not have; use target='cpu'"
            )
        elif isinstance(step, Call) and isinstance(
            step.op, Attention | LibraryProduct | SolverCall
        ):
            yield step
        elif isinstance(step, Call) and isinstance(step.op, ops.Routine):
            raise UnsupportedError(
                f"{step.op.location}: this needs the {type(step.op).__name__} routine, "
                f"which the {self._device.dialect} target does not have; use target='cpu'"
            )
        elif isinstance(step, Call) and isinstance(step.op, ops.SortKeys):
            length = max(step.op.keys[0].shape[-1], 1)
            yield Sort.of(step.outputs, length, step.op.keep, self._device)
        else:
            yield step.with_blocks([*map(self.plan, step.blocks)])

    def _in_one_workgroup(self, step: Step, threads: int) -> Step:
        if isinstance(step, Kernel):
            return self._fuser.in_one_workgroup(step, threads)
        blocks = (
            Block(tuple(self._in_one_workgroup(x, threads) for x in block.steps), block.results)
            for block in map(self._fuser.regroup, step.blocks)
        )
        return step.with_blocks([*blocks])

    def _stage(self, stage: Stage, is_tunable: bool = True) -> Iterator[Step]:
        """The stages that an algorithm adds are not tunable: its own schedule covers them."""
        space = (schedules.Reductions if stage.reductions else schedules.Maps)(stage, self._device)
        plan = space.default()
        if is_tunable:
            kind = "scan" if stage.is_scan else "reduction" if stage.reductions else "map"
            plan = choose_plan(kind, Kernel((stage,)), plan, space.candidates, space.default_for)
        if plan.parts == 1:
            yield Grid((stage,), plans=(plan,))
        elif stage.is_scan:
            accs, prefixes, last = _split_scan(stage, plan.parts)
            yield from self._stage(accs, is_tunable=False)
            yield from self._stage(prefixes, is_tunable=False)
            yield Grid((last,), plans=(plan._replace(parts=1),))
        else:
            partial, final = _split_reduction(stage, part := index.new_axis(plan.parts))
            axis = plan.axis + (plan.axis >= 0)
            yield Grid((partial,), plans=(plan._replace(axis=axis),), part=part)
            yield from self._stage(final, is_tunable=False)

    def _scatter(self, stage: Stage, scope: _Scope) -> Iterator[Step]:
        space = scatters.Scatters(stage, self._device, self._numerics, scope.invariant)
        plan = space.default()
        plan = choose_plan("scatter", Kernel((stage,)), plan, space.candidates, space.default_for)
        if plan.algorithm == Algorithm.MASKED and space.masked:
            yield from self._stage(space.masked, is_tunable=False)
        elif plan.algorithm == Algorithm.ATOMIC and space.atomic:
            for part in space.atomic:
                yield from (
                    [Grid((part,), plans=(plan,))] if part.ordered else self._stage(part, False)
                )
        elif plan.algorithm == Algorithm.SORTED and space.key_stage:
            (write,), count = space.key_stage.writes, space.key_stage.points
            if (same := (write.offset, write.value)) not in scope.sorted_keys:
                keys = scope.sorted_keys[same] = replace(write.tensor, base=write.tensor)
                sort = Sort.of((keys,), count, count, self._device)
                steps = list(self._stage(space.key_stage, is_tunable=False))
                if sort.rows.merges:  # Keys that come in order, as those of CSR rows do, need none.
                    steps += self._stage(test := scatters.order_test(write.tensor), False)
                    sort = replace(sort, is_sorted=test.writes[0].tensor)
                if space.sorts_once:
                    scope.before += *steps, sort
                else:
                    yield from (*steps, sort)
            keys = scope.sorted_keys[same]
            yield Grid((scatters.in_key_order(stage, keys),), plans=(plan,), keys=keys)
        else:
            yield Grid((stage,), plans=(plan,))


def _partial(stage: Stage, axes: tuple[Axis, ...]) -> tuple[Stage, dict[Value, Load]]:
    """The stage on these axes, changed to store its accumulators; and a load of each."""
    writes = [Write(*temporary(axes, acc.dtype, stage), acc) for acc in stage.accumulators]
    loads = {write.value: Load(write.tensor, write.offset) for write in writes}
    return replace(stage, axes=axes, writes=tuple(writes)), loads


def _split_reduction(stage: Stage, part: Axis) -> tuple[Stage, Stage]:
    """A split reduction: a stage that stores a partial result for each part, and their merge."""
    restarted = tuple(replace(r, inits=r.neutral or ()) for r in stage.reductions)
    partial, loads = _partial(replace(stage, reductions=restarted), (part, *stage.axes))
    final = (r.merging(loads[acc] for acc in r.accumulators) for r in stage.reductions)
    return partial, replace(stage, reduce_axes=(part,), reductions=tuple(final), summand_bounds=())


def _split_scan(stage: Stage, parts: int) -> tuple[Stage, Stage, Stage]:
    """Reduce-then-scan: reduce each segment, scan those results, then scan each segment."""
    (axis,), (reduction,) = stage.reduce_axes, stage.reductions
    length = max(ceil_div(axis.extent, parts), 2)
    part, step = index.new_axis(ceil_div(axis.extent, length)), index.new_axis(length)
    exists = within(part * length + step, 0, axis.extent - 1)
    position = clip(part * length + step, 0, axis.extent - 1)
    bounds = tuple(bound for bound in stage.bounds if axis not in bound.symbols)
    segment = stage.substitute({axis: position}, reduce_axes=(step,), bounds=bounds)
    pairs = zip(segment.reductions[0].summands, reduction.neutral or ())
    summands = tuple(ops.Select(exists, summand, neutral) for summand, neutral in pairs)
    own = replace(reduction, summands=summands, contracts=False)
    restarted = (replace(own, inits=own.neutral or ()),)
    axes = axes_in((*stage.axes, part))
    accs, loads = _partial(replace(segment, reductions=restarted, is_scan=False), axes)
    running = replace(own, summands=tuple(loads.values()))
    prefixes, loads = _partial(replace(segment, reduce_axes=(part,), reductions=(running,)), axes)
    before, is_first = Substitution({part: clip(part - 1, 0, part.hi)}), within(part, 0, 0)
    inits = tuple(ops.Select(is_first, x, before(y)) for x, y in zip(own.inits, loads.values()))
    writes = tuple(replace(w, guard=all_of([exists, w.guard])) for w in segment.writes)
    last = replace(segment, axes=axes, writes=writes, reductions=(replace(own, inits=inits),))
    return accs, replace(prefixes, axes=stage.axes), last
