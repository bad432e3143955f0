"""Segmented sums, which scatter-adds and sparse products become on the CPU.

Segment s has the entries from `starts[s]` up to `starts[s + 1]`, as a row of a CSR matrix has.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.build import convert, index_dtype
from tensorweld.ir.ops.build_reductions import cumulative
from tensorweld.ir.ops.calls import Routine
from tensorweld.ir.ops.composites import Decomposable
from tensorweld.ir.ops.constants import full
from tensorweld.ir.ops.elementwise import Add
from tensorweld.ir.ops.indexing import IndexingDims, Scatter
from tensorweld.ir.ops.reductions import combiner
from tensorweld.ir.types import F32, F64, I32, I64, Array, TensorType

SORTED_TOGETHER, LONG_SEGMENT = 1024, 63
"""A plan orders so many neighbouring segments by their lengths, up to this one."""
_SLAB_ENTRIES, _MOST_SLABS = 1 << 12, 64


def _is_index_list(x: Value) -> bool:
    return x.rank == 1 and x.dtype in (I32, I64)


def add_to_rows(x: Value, ids: Value, rows: Value) -> Value:
    """A scatter-add along the first axis."""
    dims = IndexingDims(tuple(range(1, x.rank)), (0,), (0,), 1)
    return Scatter(combiner(Add, x.dtype), (x,), ids, (rows,), dims).results[0]


class SegmentIds(Decomposable):
    """Each entry's segment. Entries that are in none get -1 or the number of segments."""

    starts: Value
    entries: int

    def infer(self) -> TensorType:
        self.require(_is_index_list(self.starts), "the starts are not a list of i32 or i64")
        return self.starts.type.with_shape((self.entries,))

    def decompose(self) -> Value:
        dtype = index_dtype(self.starts.size)
        blank, ones = full(self.shape, 0, dtype), full(self.starts.shape, 1, dtype)
        return convert(cumulative(Add, add_to_rows(blank, self.starts, ones), 0) - 1, self.dtype)


class SegmentPlan(Routine):
    """The inspector for ids in any order: an order of the entries, starts, and each segment's id.

    The order is stable, and ends in zeros for entries whose ids are out of range. Segments of one
    length are neighbours, so that the processor can predict where each ends. The last two results
    are workspaces: a histogram for each slab of entries, and a total for each window of segments.
    """

    ids: Value
    count: int

    def infer(self) -> Iterable[TensorType]:
        self.require(_is_index_list(self.ids), "the ids are not a list of i32 or i64")
        self.require(max(self.ids.size, self.count) < I32.limits[1], "it is too long")
        entries, count = self.ids.size, self.count
        slabs = min(max(entries // max(4 * count, _SLAB_ENTRIES), 1), _MOST_SLABS)
        shapes = [entries], [count + 1], [count], [slabs, count], [-(-count // SORTED_TOGETHER)]
        return (TensorType(tuple(shape), I32) for shape in shapes)

    def evaluate(self, ids: Array) -> Sequence[Array]:
        (inside,) = np.nonzero((ids >= 0) & (ids < self.count))
        lengths, windows = np.bincount(ids[inside], minlength=self.count), np.arange(self.count)
        targets = np.lexsort((np.minimum(lengths, LONG_SEGMENT), windows // SORTED_TOGETHER))
        order = np.zeros(ids.shape, int)
        order[: inside.size] = inside[np.argsort(np.argsort(targets)[ids[inside]], kind="stable")]
        starts = np.concatenate([[0], np.cumsum(lengths[targets])])
        workspaces = (np.zeros(type_.shape) for type_ in self.types[3:])
        return [x.astype(np.int32) for x in (order, starts, targets, *workspaces)]


class SegmentSum(Routine):
    """Row `targets[s]` is `x[targets[s]]` plus `weights[e] * table[columns[e]]` over segment s.

    A field that is a tuple may be empty: x is then zero, weights are one, and targets and columns
    count up. Starts are clamped, and so are columns unless it
    `fills`, which makes the table zero outside itself.
    """

    x: tuple[Value, ...]
    starts: Value
    targets: tuple[Value, ...]
    weights: tuple[Value, ...]
    columns: tuple[Value, ...]
    table: Value
    fills: bool

    @property
    def updated(self) -> int:
        return len(self.x)

    @property
    def entries(self) -> int:
        return (*self.columns, self.table)[0].shape[0]

    def infer(self) -> Iterable[TensorType]:
        table, count = self.table, self.starts.size - 1
        type_ = table.type.with_shape((count, *table.shape[1:]))
        indices = self.starts, *self.targets, *self.columns
        self.require(all(map(_is_index_list, indices)), "indices are lists of i32 or i64")
        fits = (
            table.dtype in (F32, F64)
            and table.size > 0
            and table.rank == 2
            and all(x.type == type_ for x in self.x)
            and all(x.size == count for x in self.targets)
            and all(x.type == table.type.with_shape((self.entries,)) for x in self.weights)
        )
        self.require(fits, "the operands do not fit")
        return [type_]

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        given, (type_,) = dict(zip(self.inputs, arrays)), self.types
        terms = table = given[self.table]
        for columns in (given[x] for x in self.columns):
            inside = np.clip(columns, 0, len(table) - 1)
            terms = np.where((inside == columns)[:, None] | (not self.fills), table[inside], 0)
        for weights in self.weights:
            terms = given[weights][:, None] * terms
        starts = np.clip(given[self.starts], 0, self.entries)
        lengths = np.maximum(np.diff(starts), 0)
        entries = np.repeat(starts[:-1] - np.cumsum(lengths) + lengths, lengths)
        targets = given[self.targets[0]] if self.targets else np.arange(type_.shape[0])
        total = given[self.x[0]].astype(float) if self.x else np.zeros(type_.shape)
        np.add.at(total, np.repeat(targets, lengths), terms[entries + np.arange(entries.size)])
        return [total.astype(type_.dtype.numpy)]
