"""Scatters whose indices may repeat, in parallel and with the same result on every run."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace

from tensorweld.backends.gpu.access import point_at
from tensorweld.backends.gpu.accumulators import Team
from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Algorithm, Grid, Plan
from tensorweld.backends.gpu.schedules import threads_for, threads_to_fill
from tensorweld.backends.gpu.workgroups import each_row
from tensorweld.cached import cached_property
from tensorweld.fusion import combiners
from tensorweld.fusion.elements import all_of
from tensorweld.ir import index, ops
from tensorweld.ir.index import ZERO, Axis, Index, IndexCast, axes_in, clip, volume, within
from tensorweld.ir.kernel import ALWAYS, Reduction, Stage, Write
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import MONOIDS, neutral_element
from tensorweld.ir.scalars import Load, Substitution, Tensor, from_index, new_variable
from tensorweld.ir.types import I32, I64, U32, U64
from tensorweld.runtime.gpu.abi import DeviceProperties

_FEW_UPDATES = 256
_MASKED_FOR_A_THREAD = 1024


class Scatters:
    """The algorithms for a stage whose writes may collide."""

    def __init__(
        self, stage: Stage, device: DeviceProperties, numerics: Numerics, invariant: Set[Tensor]
    ) -> None:
        """If the stage is in a loop, `invariant` has the tensors that the loop does not change."""
        self._stage, self._device, self._updates = stage, device, volume(stage.ordered)
        self.masked, self.key_stage = _as_masked(stage, numerics), _key_stage(stage)
        indices = {load.tensor for load in self.key_stage.loads} if self.key_stage else set()
        self.sorts_once = bool(invariant) and indices <= invariant

    @cached_property
    def _suitability(self) -> dict[str, bool]:
        """Each algorithm that can do the work, best first, and whether it suits."""
        stage, is_cpu, full = self._stage, self._device.is_cpu, threads_to_fill(self._device)
        suits: dict[str, bool] = {Algorithm.ATOMIC: not is_cpu} if _suits_atomics(stage) else {}
        is_wide = 4 * stage.points >= self._updates * full
        suits[Algorithm.SERIAL] = is_cpu or is_wide or self._updates <= _FEW_UPDATES
        if self.masked and self.masked.points <= 16 * _MASKED_FOR_A_THREAD * full:
            has_long_runs = stage.points > _FEW_UPDATES * volume(self.masked.axes)
            is_cheap = self.masked.points <= _MASKED_FOR_A_THREAD * full and not self.sorts_once
            suits[Algorithm.MASKED] = has_long_runs or is_cheap
        return {**suits, Algorithm.SORTED: True} if self.key_stage else suits

    def default_for(self, algorithm: str) -> Plan:
        algorithm = algorithm if algorithm in self._suitability else Algorithm.SERIAL
        points = self._stage.points // (self._updates if algorithm == Algorithm.SERIAL else 1)
        return Plan(algorithm, threads_for(points, self._device))

    def default(self) -> Plan:
        suitable = (algorithm for algorithm, suits in self._suitability.items() if suits)
        return self.default_for(next(suitable, Algorithm.SERIAL))

    def candidates(self) -> Iterator[Plan]:
        return map(self.default_for, self._suitability)


def _update_of(stage: Stage) -> tuple[type[ops.Binary], Value] | None:
    """The monoid that combines each element with its update, and that update."""
    write = stage.writes[0]
    if len(stage.writes) > 1 or not isinstance(write.value, MONOIDS):
        return None
    updates = [x for x in write.value.inputs if write.old not in x.symbols]
    is_plain = len(updates) == 1 and write.old in write.value.inputs
    return (type(write.value), updates[0]) if is_plain else None


def _suits_atomics(stage: Stage) -> bool:
    """Only where the order of the updates cannot show."""
    found = _update_of(stage)
    return bool(found and found[0] is not ops.Mul and found[1].dtype in (I32, U32))


def _as_masked(stage: Stage, numerics: Numerics) -> Stage | None:
    """The scatter as a masked reduction: each element visits every update, and takes its own."""
    if not (found := _update_of(stage)):
        return None
    (monoid, update), write = found, stage.writes[0]
    dtype = update.dtype
    if dtype.is_narrow or not combiners.may_reorder(monoid, dtype, numerics):
        return None
    element = index.counter(index.fresh_name(), write.tensor.size)
    neutral, acc = neutral_element(monoid, dtype), new_variable(dtype)
    is_meant = all_of([write.guard, within(write.offset - element, 0, 0)])
    summands = (ops.Select(is_meant, update, neutral),)
    body = combiners.monoid_body([monoid], [dtype])
    assert write.old
    return replace(
        stage,
        axes=axes_in([element]),
        writes=(Write(write.tensor, element, monoid(write.old, acc), ALWAYS, write.old),),
        reduce_axes=stage.axes,
        reductions=(Reduction(body, (neutral,), summands, (acc,), (neutral,)),),
        ordered=frozenset(),
    )


def _keyed_axes(stage: Stage) -> list[Axis]:
    """The axes that choose an update's start, which leaves out those of its window."""
    write = stage.writes[0]
    return [
        axis
        for axis in stage.axes
        if axis in stage.ordered or axis in write.guard.symbols or not write.offset.stride(axis)
    ]


def _number_bits(count: int) -> int:
    return (count - 1).bit_length()


def _key_stage(stage: Stage) -> Stage | None:
    """Makes a sort key for each update: its target in the high bits, its number in the low.

    Sorted, each target's updates are one run, in their order. Dropped ones go last.
    """
    write, keyed = stage.writes[0], _keyed_axes(stage)
    bits = _number_bits(volume(keyed))
    if (needed := bits + write.tensor.size.bit_length()) >= 64:
        return None
    word = U32 if needed <= 32 else U64
    start = Substitution({axis: ZERO for axis in stage.axes if axis not in keyed})(write.offset)
    target = ops.where(write.guard, from_index(start, word), write.tensor.size)
    number = index.flatten(keyed, tuple(axis.extent for axis in keyed))
    keys = Tensor((volume(keyed),), word, stage.location)
    key = Write(keys, number, target << bits | from_index(number, word))
    return Stage(tuple(keyed), (key,), location=stage.location)


def order_test(keys: Tensor) -> Stage:
    """Writes 1 if the keys are sorted already, and else 0."""
    at, acc, one = index.new_axis(keys.size - 1), new_variable(I32), ops.scalar(1, I32)
    ascends = ops.convert(Load(keys, at) < Load(keys, at + 1), I32)
    least = Reduction(combiners.monoid_body([ops.Min], [I32]), (one,), (ascends,), (acc,), (one,))
    write = Write(Tensor((), I32, keys.location), ZERO, acc)
    return Stage((), (write,), (at,), (least,), location=keys.location)


def in_key_order(stage: Stage, keys: Tensor) -> Stage:
    keyed, turn = _keyed_axes(stage), index.new_axis(keys.size)
    update = IndexCast(Load(keys, turn) & (1 << _number_bits(keys.size)) - 1)
    axes = turn, *(axis for axis in stage.axes if axis not in keyed)
    point = point_at(keyed, clip(update, 0, keys.size - 1))
    return stage.substitute(point, axes=axes, ordered=frozenset([turn]))


def emit_sorted_scatter(code: KernelBuilder, grid: Grid) -> None:
    """The thread at the head of each run applies all of it."""
    assert grid.keys
    (stage,), keys = grid.stages, grid.keys
    turn, count, writes = stage.axes[0], keys.size, stage.writes

    def target(at: Index) -> Value:
        return Load(keys, at) >> _number_bits(count)

    with each_row(code, stage.axes, Team.of(code, 1, 0)) as (point, guards):
        at = Substitution(point)
        head: Index = at(turn)
        is_head = within(head, 0, 0) | target(clip(head - 1, 0, count)).ne(target(head))
        with code.when(*guards, is_head, at(writes[0].guard)):
            offsets = [at(write.offset) for write in writes]
            cells = [code.private(write.tensor.dtype) for write in writes]
            for cell, write, offset in zip(cells, writes, offsets):
                code.write(cell, code.read(write.tensor, offset))
            code.write(cursor := code.private(I64), head)
            with code.forever():
                now = code.read(cursor)
                code.leave_unless(now < count)
                place = code.below(now, count)
                code.leave_unless(target(place).eq(target(head)))
                olds = {w.old: code.read(cell) for w, cell in zip(writes, cells) if w.old}
                value = Substitution({**point, **olds, turn: place})
                code.store([Element(cell, ZERO, value(w.value)) for cell, w in zip(cells, writes)])
                code.write(cursor, now + 1)
            for cell, write, offset in zip(cells, writes, offsets):
                code.write(write.tensor, code.read(cell), offset)
