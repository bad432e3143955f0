"""One index for each row of a few elements, as `choose` has: selects, which vectorize and fuse."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise
from tensorweld.rewrites.indexing.access import Indexing, grid_of, lanes_of, operand_of

_MOST_READ, _MOST_WRITTEN = 4, 8
_FEWEST_ROWS = 64


def as_selects(op: Indexing) -> Node:
    x, dims, rows = operand_of(op), op.dims, math.prod(grid_of(op))
    if len(dims.indexed) != 1 or math.prod(op.sizes) != 1 or op.indices.dtype.bits < 8:
        return op
    (axis,), in_order = dims.indexed, sorted(zip(dims.indices_batch, dims.operand_batch))
    extent, batch = x.shape[axis], [own for _, own in in_order]
    is_one_each = math.prod(x.shape[own] for own in batch) == math.prod(lanes_of(op)) == rows
    if not is_one_each or rows * extent != x.size or batch != sorted(batch) or rows < _FEWEST_ROWS:
        return op
    line = *x.shape[:axis], 1, *x.shape[axis + 1 :]
    at = ops.reshape(op.indices, line)
    if isinstance(op, ops.Gather):
        return ops.reshape(_chosen(x, at, axis), op.shape) if 0 < extent <= _MOST_READ else op
    if not 0 < extent <= _MOST_WRITTEN or not is_elementwise(op.body):
        return op
    is_hit = ops.iota(x.shape, axis, at.dtype).eq(ops.broadcast(at, x.shape))
    updates = (ops.broadcast(ops.reshape(each, line), x.shape) for each in op.updates)
    combined = apply_each(op.body, *op.xs, *updates)
    return Forward(tuple(ops.Select(is_hit, new, old) for new, old in zip(combined, op.xs)))


def _chosen(x: Value, at: Value, axis: int) -> Value:
    result = ops.slice_axis(x, axis, 0, 1)
    for n in range(1, x.shape[axis]):
        result = ops.Select(at >= n, ops.slice_axis(x, axis, n, n + 1), result)
    return result
