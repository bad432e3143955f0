"""Reading whole slices of a table at positions that are data."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value


def take(table: Value, indices: Value, axis: int = 0) -> Value:
    """As `numpy.take`, with indices clamped to the axis."""
    if not table.size or not indices.size:
        shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
        return ops.full(shape, 0, table.dtype)
    window = (*range(axis), *range(axis + indices.rank, table.rank + indices.rank - 1))
    dims = ops.IndexingDims(window, (axis,), (axis,), indices.rank)
    sizes = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    return ops.Gather(table, indices, dims, sizes)
