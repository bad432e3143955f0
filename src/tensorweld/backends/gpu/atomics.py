"""Scatters made of integer atomics. Those commute, so every run gives the same bits.

Each function gives the stages that do a scatter's work, or None. Those that keep `ordered` axes
are run with atomics.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tensorweld.backends.gpu.dialects import syntax_of
from tensorweld.fusion import combiners
from tensorweld.fusion.elements import all_of
from tensorweld.ir import index, ops
from tensorweld.ir.index import ZERO, Axis, Index, axes_in, volume
from tensorweld.ir.kernel import ALWAYS, Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import MONOIDS
from tensorweld.ir.scalars import Load, Substitution, Tensor, from_index, new_variable
from tensorweld.ir.types import F32, F64, I32, I64, U32, U64, DType
from tensorweld.runtime.gpu.abi import DeviceProperties

_MOST_UPDATES = 1 << 30
_SMALL_TABLE_BYTES = 16 << 20
_ELEMENTS_FOR_AN_UPDATE = 16
"""A pass over the whole operand must not cost much more than the updates do."""


def update_of(stage: Stage) -> tuple[type[ops.Binary], Value] | None:
    """The monoid that combines each element with its update, and that update."""
    write = stage.writes[0]
    if len(stage.writes) > 1 or not isinstance(write.value, MONOIDS):
        return None
    updates = [x for x in write.value.inputs if write.old not in x.symbols]
    is_plain = len(updates) == 1 and write.old in write.value.inputs
    return (type(write.value), updates[0]) if is_plain else None


def keyed_axes(stage: Stage) -> list[Axis]:
    """The axes that choose an update's start, which leaves out those of its window."""
    write = stage.writes[0]
    return [
        axis
        for axis in stage.axes
        if axis in stage.ordered or axis in write.guard.symbols or not write.offset.stride(axis)
    ]


def start_of(stage: Stage) -> Index:
    keyed = keyed_axes(stage)
    start: Index = Substitution({x: ZERO for x in stage.axes if x not in keyed})(
        stage.writes[0].offset
    )
    return start


def number_of(keyed: list[Axis]) -> Index:
    return index.flatten(keyed, tuple(axis.extent for axis in keyed))


def with_atomics(stage: Stage, device: DeviceProperties, numerics: Numerics) -> list[Stage] | None:
    if volume(keyed_axes(stage)) > _MOST_UPDATES:
        return None
    if all(write.old not in write.value.symbols for write in stage.writes):
        return _priority_write(stage)
    if not (found := update_of(stage)) or found[0] is ops.Mul:
        return None
    (monoid, update), is_wide = found, syntax_of(device).has_wide_atomics
    dtype, is_extremum = update.dtype, monoid in (ops.Max, ops.Min)
    if dtype in (I32, U32) or (is_wide and dtype in (I64, U64) and not is_extremum):
        return [stage]
    is_dense = stage.writes[0].tensor.size <= _ELEMENTS_FOR_AN_UPDATE * stage.points
    if dtype not in (F32, F64) or not is_dense:
        return None
    if is_extremum:
        return _extremum(stage, monoid, update) if is_wide or dtype is F32 else None
    may_reorder = is_wide and combiners.may_reorder(monoid, dtype, numerics)
    return _fixed_point_sum(stage, update) if may_reorder else None


def _atomic(
    table: Tensor, offset: Index, monoid: type[ops.Binary], x: Value, guard: Value
) -> Write:
    old = new_variable(table.dtype)
    return Write(replace(table, base=table), offset, monoid(old, x), guard, old)


def _priority_write(stage: Stage) -> list[Stage] | None:
    """Each target elects the last update that aims at it, and only that one is written."""
    keyed, start, write = tuple(keyed_axes(stage)), start_of(stage), stage.writes[0]
    unit = math.gcd(start.parts[1], *start.parts[0].values()) or 1
    table, slot = Tensor((start.hi // unit + 1,), U32, stage.location), start // unit
    if start.lo < 0 or table.nbytes > max(write.tensor.nbytes, _SMALL_TABLE_BYTES):
        return None
    number = from_index(number_of([*keyed]), U32)
    cleared = Write(table, slot, ops.scalar(0, U32), write.guard)
    election = _atomic(table, slot, ops.Max, number, write.guard)
    wins = Load(election.tensor, slot).eq(number)
    writes = tuple(replace(x, guard=all_of([x.guard, wins])) for x in stage.writes)
    return [
        Stage(keyed, (cleared,), location=stage.location),
        Stage(keyed, (election,), ordered=stage.ordered, location=stage.location),
        replace(stage, writes=writes, ordered=frozenset()),
    ]


class _Tables:
    """Integers for each element of a scatter's operand, which start as zeros."""

    def __init__(self, stage: Stage, *dtypes: DType) -> None:
        self._stage, self.write = stage, stage.writes[0]
        self._element = index.counter(index.fresh_name(), size := self.write.tensor.size)
        self._tables = [Tensor((size,), dtype, stage.location) for dtype in dtypes]
        zeros = (Write(x, self._element, ops.scalar(0, x.dtype)) for x in self._tables)
        self._stages = [self._everywhere(*zeros)]

    def _everywhere(self, *writes: Write) -> Stage:
        return Stage(axes_in([self._element]), writes, location=self._stage.location)

    def combine(self, monoid: type[ops.Binary], values: dict[int, Value]) -> None:
        offset, guard = self.write.offset, self.write.guard
        writes = [_atomic(self._tables[at], offset, monoid, x, guard) for at, x in values.items()]
        for at, write in zip(values, writes):
            self._tables[at] = write.tensor
        self._stages.append(replace(self._stage, writes=tuple(writes)))

    def at_target(self, number: int) -> Value:
        return Load(self._tables[number], self.write.offset)

    def totals(self) -> list[Value]:
        return [Load(table, self._element) for table in self._tables]

    def finish(self, value: Value) -> list[Stage]:
        write = Write(self.write.tensor, self._element, value, ALWAYS, self.write.old)
        return [*self._stages, self._everywhere(write)]


def _extremum(stage: Stage, monoid: type[ops.Binary], update: Value) -> list[Stage]:
    """Keys order as the floats do, or the other way for a minimum. A NaN's is the greatest."""
    dtype, word = update.dtype, update.dtype.unsigned
    tables, sign, last = _Tables(stage, word), 1 << dtype.bits - 1, word.limits[1]
    bits = ops.bitcast(update if monoid is ops.Max else -update, word)
    key = ops.where(update.ne(update), last, ops.where(bits < sign, bits | sign, ~bits))
    tables.combine(ops.Max, {0: key})
    (key,), old = tables.totals(), tables.write.old
    assert old
    best = ops.bitcast(ops.where(key < sign, ~key, key ^ sign), dtype)
    return tables.finish(
        ops.where(key.eq(0), old, monoid(old, best if monoid is ops.Max else -best))
    )


def _scaled(x: Value, power: Value, dtype: DType) -> Value:
    """An f64 times two to this power, which for sums of f64 may be past the range of one."""
    half = ops.ShiftRightArithmetic(power, ops.scalar(1, I32))
    for part in (half, power - half) if dtype is F64 else (power,):
        x *= ops.bitcast(ops.convert(part + 1023, I64) << 52, F64)
    return x


def _fixed_point_sum(stage: Stage, update: Value) -> list[Stage]:
    """Pre-rounding: a target's updates are rounded to one grid, on which their sum is exact.

    A first pass finds the greatest exponent among them. The grid lies at least 32 bits below it
    for f32, and 64 for f64, which takes two words. Among infinities the first word counts signs.
    """
    dtype, info = update.dtype, np.finfo(update.dtype.numpy)
    words, special = 1 + (dtype is F64), 1 << info.nexp
    width = 62 - (volume(keyed_axes(stage)) - 1).bit_length()
    tables, bits = _Tables(stage, U32, *[I64] * words), ops.bitcast(update, dtype.unsigned)

    def shift(key: Value) -> Value:
        return width + info.maxexp - 1 - ops.convert(key, I32)

    # The key is the biased exponent plus one. It stays 0 for -0.0, which changes no element.
    exponent = ops.convert(bits >> info.nmant, U32) & special - 1
    tables.combine(ops.Max, {0: ops.where(bits.eq(1 << dtype.bits - 1), 0, exponent + 1)})
    key = tables.at_target(0)
    exact = _scaled(ops.convert(update, F64), shift(key), dtype)
    parts = [high := ops.RoundEven(exact), ops.RoundEven((exact - high) * 2.0**width)][:words]
    counts = [ops.convert(~(x < math.inf), I64) for x in (update, -update)]
    first, *rest = (ops.convert(part, I64) for part in parts)
    first = ops.where(key.eq(special), counts[0] + (counts[1] << 32), first)
    tables.combine(ops.Add, dict(enumerate([first, *rest], 1)))

    (key, first, *rest), old = tables.totals(), tables.write.old
    assert old
    total = sum((ops.convert(x, F64) * 2.0**-width for x in rest), ops.convert(first, F64))
    above = ops.where((first & (1 << 32) - 1).eq(0), 0, ops.scalar(math.inf, F64))
    below = ops.where((first >> 32).eq(0), 0, ops.scalar(math.inf, F64))
    total = ops.where(key.eq(special), above - below, _scaled(total, -shift(key), dtype))
    return tables.finish(
        ops.where(key.eq(0), old, ops.convert(ops.convert(old, F64) + total, dtype))
    )
