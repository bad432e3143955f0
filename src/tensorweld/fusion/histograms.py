"""Privatization of a scatter with many updates to few elements, so that threads can divide it."""

from __future__ import annotations

import math

from tensorweld.fusion import combiners
from tensorweld.ir import ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.types import Shape

_MOST_GROUPS = 8
_WIDE_WINDOW = 32
"""From here on, threads can each take a part of every window instead."""


def _shifted(axes: Shape) -> Shape:
    return tuple(axis + 1 for axis in axes)


def privatize(op: ops.Scatter, numerics: Numerics, thresholds: Thresholds) -> Node:
    monoid, dims, x, updates = op.monoid, op.dims, op.xs[0], op.updates[0]
    if not monoid or x.dtype.is_narrow or not combiners.may_reorder(monoid, x.dtype, numerics):
        return op
    is_plain = not op.unique and not dims.operand_batch and math.prod(op.sizes) < _WIDE_WINDOW
    if not is_plain or not updates.rank or 0 in (dims.index_vector, x.size, *dims.window):
        return op
    lanes = updates.shape[0]
    least = max(thresholds.group_updates, thresholds.element_updates * x.size)
    most = min(updates.size // least, lanes, _MOST_GROUPS)
    if most < 2:
        return op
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
    copies = ops.Scatter(op.body, (blank,), grouped(op.indices), (grouped(updates),), batched)
    return Forward((monoid(x, ops.Reduce(op.body, copies.results, (neutral,), (0,)).results[0]),))
