"""Decision trees with no branches: every row goes through every tree in lockstep.

Features and thresholds are compared as integers that are ordered as the floats are. NaN is the
least integer, which is also its own negation. So each kind of test, with either way for NaN, is
`key > threshold` on a feature or on its negation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32, I64, Array, DType

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
Table = Callable[[Array, DType], Value]
_IN_OWN_ROW = ops.IndexingDims((), (1,), (1,), 2, (0,), (1,))
_BITS = 32
_ROWS_IN_A_VECTOR = 8
_LEVELS_IN_A_TRIP = 48
"""Deeper trees are walked in a loop, which ends once every row is at a leaf."""


class Splits(NamedTuple):
    """The inner nodes. A child is a node's position, or the complement of a leaf's."""

    feature: Array
    mode: Array
    threshold: Array
    if_true: Array
    if_false: Array
    nan_is_true: Array


class Layout(NamedTuple):
    """Slots hold nodes: two siblings side by side, and last the roots. A leaf leads to itself."""

    thresholds: Array
    pairs: Array
    """The first of the two slots that follow each."""
    columns: Array
    """Of the keys: twice a feature's number, plus 1 if it is negated."""
    slot_columns: Array
    leaves: Array
    """The leaf in each slot, or a negative number."""
    roots: range
    depth: int


def without_sets(splits: Splits, members: Sequence[Array]) -> Splits:
    """With a balanced tree of inequalities for each test of equality or membership."""
    sets, rows = iter(members), list[tuple[Any, ...]]()
    fields = [x.copy() for x in splits]

    def search(node: Splits, values: Array, low: int, high: int) -> int:
        """Among the intervals from `low` to `high`. Those of odd number are the values."""
        if low == high:
            return int(node.if_true if low % 2 else node.if_false)
        edge = (low + high) // 2
        below, above = search(node, values, low, edge), search(node, values, edge + 1, high)
        is_nan_below = edge or not node.nan_is_true
        rows.append(
            (node.feature, LEQ if edge % 2 else LT, values[edge // 2], below, above, is_nan_below)
        )
        return len(splits.mode) + len(rows) - 1

    for at in np.flatnonzero(splits.mode >= EQ):
        node = Splits(*(x[at] for x in splits))
        values = np.unique(next(sets) if node.mode == MEMBER else node.threshold)
        if node.mode == NEQ:  # which NaN passes
            node = node._replace(
                if_true=node.if_false, if_false=node.if_true, nan_is_true=np.array(False)
            )
        search(node, values if values.size else np.array([np.nan]), 0, 2 * max(len(values), 1))
        for field, value in zip(fields, rows.pop()):
            field[at] = value
    added = zip(*rows) if rows else [()] * len(fields)
    return Splits(*(np.append(x, np.array(new, x.dtype)) for x, new in zip(fields, added)))


def _last_key_below(splits: Splits, dtype: DType) -> Array:
    """The greatest key on the low side of each threshold, which the type may not hold."""
    with np.errstate(over="ignore"):
        nearest = splits.threshold.astype(dtype.numpy)
    size = np.abs(nearest).view(dtype.signed.numpy)
    is_strict = np.isin(splits.mode, (LT, GTE))
    is_above = np.where(is_strict, nearest >= splits.threshold, nearest > splits.threshold)
    key = np.where(nearest < 0, -size, size) - is_above
    never = np.where(splits.mode < GTE, -dtype.signed.limits[1], dtype.signed.limits[1] - 1)
    return np.where(np.isnan(nearest), never, key).astype(dtype.signed.numpy)


def lay_out(splits: Splits, roots: Array, dtype: DType) -> Layout:
    low_is_true = splits.mode < GTE
    is_negated = splits.nan_is_true != low_is_true
    of_nan = np.where(splits.nan_is_true, splits.if_true, splits.if_false)
    children = np.stack([of_nan, splits.if_true + splits.if_false - of_nan], 1)
    held = np.append(children, roots)
    if held.max() >= len(children):
        raise ShapeError(f"a tree names the node {held.max()}, of {len(children)}")
    keys = _last_key_below(splits, dtype)
    columns, at = np.unique(2 * splits.feature + is_negated, return_inverse=True)

    def by_slot(of_nodes: Array, of_leaves: Any) -> Array:
        inner: Array = np.append(of_nodes, 0).astype(np.int64)[np.maximum(held, 0)]
        inner[held < 0] = of_leaves
        return inner

    depth, level = 0, roots
    while (level := np.unique(level[level >= 0])).size:
        if (depth := depth + 1) > len(children):
            raise ShapeError("a tree's node is its own descendant")
        level = children[level].reshape(-1)
    return Layout(
        by_slot(np.where(is_negated, ~keys, keys), dtype.signed.limits[1]),
        np.where(held >= 0, 2 * held, np.arange(len(held))),
        columns,
        by_slot(at, 0),
        ~held,
        range(children.size, len(held)),
        depth,
    )


def _keys(x: Value, columns: Array) -> Value:
    features = (columns // 2).astype(np.int32)
    if not np.array_equal(features, range(int(x.shape[1]))):
        x = ops.take(x, ops.constant(features), 1)
    bits = ops.bitcast(x, x.dtype.signed)
    least, most = bits.dtype.limits
    flips = ops.broadcast(ops.constant(columns % 2 == 1), x.shape)
    return ops.where(x.ne(x), least, ops.Select((bits < 0) ^ flips, -(bits & most), bits & most))


def leaf_values(x: Value, layout: Layout, values: Array, table: Table) -> Value:
    """For each tree and each row of x, the row of `values` for the leaf that it reaches."""
    keys = _keys(x, layout.columns)
    has_many_rows = is_dynamic(x.shape[0]) or x.shape[0] >= _ROWS_IN_A_VECTOR
    if has_many_rows and layout.depth and (masks := _as_bit_masks(layout)):
        places, leaves = _first_leaf_left(keys, layout, masks, table), masks.leaves.reshape(-1)
    else:
        places, leaves = _walk(keys, layout, table), np.maximum(layout.leaves, 0)
    return ops.take(table(values[leaves], x.dtype), places)


def _walk(keys: Value, layout: Layout, table: Table) -> Value:
    """The slots of the leaves. Each level takes three lookups."""
    shift = (len(layout.columns) - 1).bit_length()
    index = I32 if len(layout.pairs) << shift < 2**31 else I64
    shape = len(layout.roots), keys.shape[0]  # A vector of rows stays in one tree's cache lines.

    def descend(slots: Value, keys: Value, *tables: Value) -> list[Value]:
        for _ in range(min(layout.depth, _LEVELS_IN_A_TRIP)):
            codes, thresholds = (ops.broadcast_leading(ops.take(x, slots), shape) for x in tables)
            passes = ops.Gather(keys, codes & (1 << shift) - 1, _IN_OWN_ROW, (1, 1)) > thresholds
            slots = (codes >> shift) + ops.convert(passes, index)
        return [ops.broadcast_leading(slots, shape)]

    def goes_on(slots: Value, keys: Value, codes: Value, thresholds: Value) -> Value:
        return ops.reduce(ops.Or, ops.take(thresholds, slots) < keys.dtype.limits[1], (0, 1))

    roots = ops.iota(shape[:1], 0, index) + layout.roots.start
    codes = layout.pairs << shift | layout.slot_columns
    fixed = keys, table(codes, index), table(layout.thresholds, keys.dtype)
    if layout.depth <= _LEVELS_IN_A_TRIP:
        return descend(roots, *fixed)[0]
    return ops.While.of([ops.broadcast_leading(roots, shape)], fixed, goes_on, descend).results[0]


class _BitMasks(NamedTuple):
    """A row for each tree, whose leaves are numbered from left to right."""

    slots: Array
    ruled_out: Array
    """For each of those nodes, a bit for each leaf that cannot be reached if its test passes."""
    leaves: Array


def _as_bit_masks(layout: Layout) -> _BitMasks | None:
    """None if a tree has more leaves than a word has bits."""
    if layout.depth >= _BITS:
        return None
    slots, masks, leaves = (np.zeros((len(layout.roots), _BITS), np.int64) for _ in range(3))

    def visit(tree: int, slot: int, first: int) -> int:
        """Numbers the leaves below a slot from `first` on, and gives the number after them."""
        if first >= _BITS:
            return _BITS + 1
        if layout.leaves[slot] >= 0:
            leaves[tree, first] = layout.leaves[slot]
            return first + 1
        if (middle := visit(tree, layout.pairs[slot], first)) < _BITS:
            slots[tree, middle - 1], masks[tree, middle - 1] = slot, (1 << middle) - (1 << first)
        return visit(tree, layout.pairs[slot] + 1, middle)

    most = 0
    for tree, root in enumerate(layout.roots):
        if (most := max(most, visit(tree, root, 0))) > _BITS:
            return None
    return _BitMasks(slots[:, : most - 1], masks[:, : most - 1], leaves[:, :most])


def _first_leaf_left(keys: Value, layout: Layout, masks: _BitMasks, table: Table) -> Value:
    """QuickScorer: every node is tested, on a vector of rows and with no gather."""
    features = ops.take(ops.matrix_transpose(keys), table(layout.slot_columns[masks.slots], I32))
    thresholds, bits = (
        ops.broadcast_leading(table(x, dtype), features.shape)
        for x, dtype in ((layout.thresholds[masks.slots], keys.dtype), (masks.ruled_out, I32))
    )
    ruled_out = ops.reduce(ops.Or, ops.where(features > thresholds, bits, 0), [1])
    lowest = ops.convert(~ruled_out & ruled_out + 1, F32)
    first = (ops.bitcast(lowest, I32) >> 23 & 0xFF) - 127  # AVX2 cannot count zeros
    return ops.iota(first.shape, 0) * int(masks.leaves.shape[1]) + first
