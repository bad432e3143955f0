"""Sorts, as `SortKeys` on unsigned words that hold each element's keys and then its position.

A comparator that orders by no keys becomes a merge sort in loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise
from tensorweld.ir.region import Region
from tensorweld.ir.types import BOOL, U32, U64, DType
from tensorweld.legalize.comparators import ordering_of
from tensorweld.legalize.lowering import Context, lowers
from tensorweld.maths import ordered_bits

_WORD_BITS, _MOST_WORDS = 64, 2


class _Field(NamedTuple):
    """A tensor to sort by, and the run of `width` bits that stands for it in a word."""

    value: Value
    width: int
    descending: bool

    def encode(self, word: DType) -> Value:
        code = ordered_bits(self.value) if self.value.dtype.is_float else self.value
        if not code.dtype.is_bool:
            code = ops.bitcast(code, code.dtype.unsigned)
        code = ops.convert(code, word)
        return code ^ self._flipped if self._flipped else code

    def decode(self, word: Value) -> Value:
        """From the low bits of the word."""
        dtype = self.value.dtype
        code = (word ^ self._flipped if self._flipped else word) & (1 << self.width) - 1
        if dtype.is_bool:
            return ops.Convert(code, BOOL)
        value = ops.bitcast(ops.convert(code, dtype.unsigned), dtype)
        return ops.bitcast(ordered_bits(value), dtype) if dtype.is_float else value

    @property
    def _flipped(self) -> int:
        """The bits to invert, for unsigned and ascending order."""
        dtype = (ordered_bits(self.value) if self.value.dtype.is_float else self.value).dtype
        sign = 1 << self.width - 1 if dtype.is_signed else 0
        return sign ^ ((1 << self.width) - 1 if self.descending else 0)


@lowers(ops.Sort)
def lower_sort(op: ops.Sort, context: Context) -> Sequence[Value]:
    if op.xs[0].size == 0 or op.xs[0].shape[op.axis] == 1:
        return op.xs
    perm = (*ops.other_axes(op.xs[0].rank, (op.axis,)), op.axis)
    rows = [ops.transpose(x, perm) for x in op.xs]
    ordering = ordering_of(op.body) if is_elementwise(op.body) else None
    if ordering is None:
        order = _merge_sort(op.body, rows)
        results: Sequence[Value] = [_take(x, order) for x in rows]
    else:
        fields = []
        for key, descending in ordering.keys:
            (value,) = apply_each(Region(op.body.params[::2], (key.value,)), *rows)
            if value.dtype.is_float and not key.total_order:
                value = ops.where(value.ne(value), math.nan, ops.where(value.eq(0), 0, value))
            fields.append(_Field(value, value.dtype.bits, descending))
        results = _sort_by(fields, rows, rows[0].shape[-1], ordering.reverses_ties)
    return [ops.transpose(x, map(perm.index, range(x.rank))) for x in results]


@lowers(ops.TopK)
def lower_top_k(op: ops.TopK, context: Context) -> Sequence[Value]:
    if op.types[0].size == 0:
        return [ops.splat(0, type_) for type_ in op.types]
    field = _Field(op.x, op.x.dtype.bits, descending=True)
    return _sort_by([field], [op.x, ops.iota(op.x.shape, -1)], op.k)


def _take(rows: Value, positions: Value) -> Value:
    """The elements of each row at that row's positions."""
    last = rows.rank - 1
    if isinstance(rows, ops.Iota) and rows.axis == last:
        return ops.convert(positions, rows.dtype)
    batch = tuple(range(last))
    dims = ops.IndexingDims((), (last,), (last,), rows.rank, batch, batch)
    return ops.Gather(rows, positions, dims, (1,) * rows.rank)


def _sort_by(
    fields: Sequence[_Field], rows: Sequence[Value], keep: int, reverses_ties: bool = False
) -> Sequence[Value]:
    """The first `keep` of each row, stably sorted. Keys are read back rather than gathered."""
    shape = rows[0].shape
    if len(_into_words(fields)) <= _MOST_WORDS and set(rows) <= {field.value for field in fields}:
        found = _sort_words(fields, keep)  # ties are alike in everything, so need no position
        return [found[x] for x in rows]

    # Keys too long for one pass take several, the least significant first.
    positions = ops.iota(shape, -1, ops.index_dtype(shape[-1]).unsigned)
    width = max(shape[-1] - 1, 1).bit_length()
    pending, order = list(fields), None
    while pending or order is None:
        now = [_Field(positions, width, reverses_ties and order is None)]
        while pending and len(_into_words([pending[-1], *now])) <= _MOST_WORDS:
            now.insert(0, pending.pop())
        if order is not None:
            now[:-1] = [field._replace(value=_take(field.value, order)) for field in now[:-1]]
        found = _sort_words(now, shape[-1] if pending else keep, 0 if now[-1].descending else width)
        moved = ops.bitcast(found[positions], positions.dtype.signed)
        order, found = (moved, found) if order is None else (_take(order, moved), {})
    return [found.get(x) or _take(x, order) for x in rows]


def _into_words(fields: Iterable[_Field]) -> list[list[_Field]]:
    words: list[list[_Field]] = []
    for field in fields:
        if not words or sum(other.width for other in words[-1]) + field.width > _WORD_BITS:
            words.append([])
        words[-1].append(field)
    return words


def _sort_words(fields: Sequence[_Field], keep: int, ascending_bits: int = 0) -> dict[Value, Value]:
    """Each field's tensor, and the first `keep` of its rows once sorted.

    The lowest `ascending_bits` of all already ascend along each row.
    """
    groups, words = _into_words(fields), []
    for first, *others in groups:
        dtype = U32 if sum(field.width for field in (first, *others)) <= 32 else U64
        word = first.encode(dtype)
        for field in others:
            word = word << field.width | field.encode(dtype)
        words.append(word)
    found, spans = {}, [(0, sum(field.width for field in group)) for group in groups]
    spans[-1] = ascending_bits, spans[-1][1]
    for group, word in zip(groups, ops.SortKeys(tuple(words), keep, tuple(spans)).results):
        word = ops.slice_axis(word, word.rank - 1, 0, keep)
        for field in reversed(group):
            found[field.value] = field.decode(word)
            word = word >> field.width
    return found


def _merge_sort(comparator: Region, rows: Sequence[Value]) -> Value:
    """Each row's positions in sorted order, which are a permutation whatever the comparator."""
    *batch, length = shape = rows[0].shape
    dtype, column = ops.index_dtype(2 * length), (*batch, 1)
    is_less = _for_tensors(comparator)

    def spread(scalar: Value) -> Value:
        return ops.broadcast(scalar, column)

    def place_one(at: Value, state: Sequence[Value], given: Sequence[Value]) -> Iterable[Value]:
        (merged, left), (run, order, *xs), at = state, given, ops.convert(at, dtype)
        start = at & run * -2
        middle = ops.Min(start + run, ops.scalar(length, dtype))
        end = ops.Min(middle + run, ops.scalar(length, dtype))
        left = ops.where(spread(at.eq(start)), spread(start), left)
        right = spread(middle + at) - left
        heads = _take(order, right), _take(order, left)
        overtakes = is_less(*[_take(x, head) for x in xs for head in heads])
        from_right = (left >= spread(middle)) | (right < spread(end)) & overtakes
        starts = (*[ops.scalar(0, dtype)] * len(batch), at)
        merged = ops.DynamicUpdateSlice(merged, ops.where(from_right, *heads), starts)
        return merged, ops.where(from_right, left, left + 1)

    def merge_runs(level: Value, state: Sequence[Value], xs: Sequence[Value]) -> Iterable[Value]:
        run = ops.scalar(1, dtype) << ops.convert(level, dtype)
        blank = ops.full(shape, 0, dtype), ops.full(column, 0, dtype)
        return ops.fori_loop(length, blank, (run, *state, *xs), place_one)[:1]

    return ops.fori_loop((length - 1).bit_length(), [ops.iota(shape, -1, dtype)], rows, merge_runs)[
        0
    ]


def _for_tensors(comparator: Region) -> Callable[..., Value]:
    if is_elementwise(comparator):
        return lambda *xs: apply_each(comparator, *xs)[0]
    return lambda *xs: ops.map_loop(comparator.inline, xs[0].shape, *xs)[0]
