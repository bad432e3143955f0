"""Scatters with many updates to an element: private copies for threads, and separate chains."""

from __future__ import annotations

import math

from tensorweld.fusion import combiners
from tensorweld.ir import ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.node import Forward, MultiOp, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.types import Shape
from tensorweld.rewrites.indexing.access import lanes_of

_MOST_GROUPS = 8
_CHAINS, _FEWEST_IN_TURN = 4, 1 << 12
_WIDE_WINDOW = 32
"""From here on, threads can each take a part of every window instead."""


def _shifted(axes: Shape) -> Shape:
    return tuple(axis + 1 for axis in axes)


def reorder_updates(
    op: ops.Scatter, numerics: Numerics, thresholds: Thresholds, is_bounded: bool
) -> MultiOp:
    """With `is_bounded`, lanes may have a dynamic bound, which only their own order can stop at."""
    monoid, x = op.monoid, op.xs[0]
    if not monoid or x.dtype.is_narrow or not combiners.may_reorder(monoid, x.dtype, numerics):
        return op
    if op.unique or op.updates[0].size < min(_FEWEST_IN_TURN, 2 * thresholds.group_updates):
        return op
    in_turn = (lambda scatter: scatter) if is_bounded else _interleaved
    plain = _without_unit_windows(op)
    if not (private := _privatized(plain, thresholds)):
        return op if (new := in_turn(plain)) is plain else new
    x, copies = private
    neutral = neutral_element(monoid, x.dtype)
    (total,) = ops.Reduce(op.body, in_turn(copies).results, (neutral,), (0,)).results
    return Forward((monoid(x, total),))


def _privatized(op: ops.Scatter, thresholds: Thresholds) -> tuple[Value, ops.Scatter] | None:
    """The operand with a few of the updates, and a scatter of all others into blank copies."""
    monoid, dims, x, updates = op.monoid, op.dims, op.xs[0], op.updates[0]
    is_plain = not dims.operand_batch and math.prod(op.sizes) < _WIDE_WINDOW and updates.rank
    if not monoid or not is_plain or 0 in (dims.index_vector, x.size, *dims.window):
        return None
    lanes = updates.shape[0]
    least = max(thresholds.group_updates, thresholds.element_updates * x.size)
    most = min(updates.size // least, lanes, _MOST_GROUPS)
    if most < 2:
        return None
    groups = 1 << most.bit_length() - 1
    even = lanes - lanes % groups

    def grouped(value: Value) -> Value:
        shape = groups, lanes // groups, *value.shape[1:]
        return ops.reshape(ops.slice_axis(value, 0, 0, even), shape)

    if even < lanes:
        rest = [ops.slice_axis(value, 0, even, lanes) for value in (op.indices, updates)]
        x = op.with_operands([x, *rest]).results[0]
    neutral = neutral_element(monoid, x.dtype)
    window, collapsed, indexed = map(_shifted, (dims.window, dims.collapsed, dims.indexed))
    batched = ops.IndexingDims(window, collapsed, indexed, dims.index_vector + 1, (0,), (0,))
    blank = ops.broadcast(neutral, (groups, *x.shape))
    return x, ops.Scatter(op.body, (blank,), grouped(op.indices), (grouped(updates),), batched)


def _without_unit_windows(op: ops.Scatter) -> ops.Scatter:
    if not op.dims.window or math.prod(op.sizes) != 1:
        return op
    collapsed = ops.other_axes(op.xs[0].rank, op.dims.operand_batch)
    updates = tuple(ops.reshape(x, lanes_of(op)) for x in op.updates)
    plain: ops.Scatter = op.replace(
        updates=updates, dims=op.dims._replace(window=(), collapsed=collapsed)
    )
    return plain


def _interleaved(op: ops.Scatter) -> ops.Scatter:
    """Takes updates from distant runs in turn, since neighbours often wait for each other."""
    dims, x, updates = op.dims, op.xs[0], op.updates[0]
    axis = max((axis for axis, n in enumerate(updates.shape) if n > 1), default=0)
    if dims.window or dims.index_vector < updates.rank or axis in dims.indices_batch:
        return op
    if updates.size < max(2 * x.size, 1) or max(updates.shape[axis:], default=0) < _FEWEST_IN_TURN:
        return op
    lanes = updates.shape[axis]
    even = lanes - lanes % _CHAINS

    def in_turn(value: Value) -> Value:
        shape = *value.shape[:axis], _CHAINS, lanes // _CHAINS, *value.shape[axis + 1 :]
        runs = ops.reshape(ops.slice_axis(value, axis, 0, even), shape)
        return ops.transpose(runs, (*range(axis), axis + 1, axis, *range(axis + 2, runs.rank)))

    if even < lanes:
        rest = [ops.slice_axis(value, axis, even, lanes) for value in (op.indices, updates)]
        x = op.with_operands([x, *rest]).results[0]
    batch = tuple(at + (at > axis) for at in dims.indices_batch)
    dims = dims._replace(index_vector=dims.index_vector + 1, indices_batch=batch)
    return ops.Scatter(op.body, (x,), in_turn(op.indices), (in_turn(updates),), dims)
