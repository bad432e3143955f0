"""Indices of several components become one, so that a scatter's scalar loop tests only that."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, row_major_strides

_FEWEST_UPDATES = 1024


def _has_components(op: ops.Scatter) -> bool:
    """Whether each update goes to one element, or one short row, of the leading axes."""
    dims, x, count = op.dims, op.xs[0], len(op.dims.indexed)
    is_plain = dims.indexed == dims.collapsed == tuple(range(count)) and not dims.operand_batch
    is_many = op.indices.size >= count * _FEWEST_UPDATES and 0 < x.size < 2**31
    return count > 1 and is_plain and is_many and op.indices.dtype.bits >= 32 and not op.unique


def linearized(op: ops.Scatter) -> ops.Scatter:
    """On operands with those axes merged. Vector code makes the one index, or -1 to drop it."""
    if not _has_components(op):
        return op
    dims, count = op.dims, len(op.dims.indexed)
    extents, rest = op.xs[0].shape[:count], op.xs[0].shape[count:]
    parts = [ops.index_axis(op.indices, dims.index_vector, at) for at in range(count)]
    place: Value = ops.splat(0, parts[0].type.with_dtype(I32))
    for part, stride in zip(parts, row_major_strides(extents)):
        place += ops.convert(part, I32) * stride
    for part, extent in zip(parts, extents):
        place = ops.where(ops.bitcast(part, part.dtype.unsigned) < extent, place, -1)
    xs = tuple(ops.reshape(x, (math.prod(extents), *rest)) for x in op.xs)
    return ops.Scatter(
        op.body, xs, place, op.updates, ops.IndexingDims(dims.window, (0,), (0,), place.rank)
    )
