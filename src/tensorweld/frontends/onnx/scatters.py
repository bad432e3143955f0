"""Writing at places that are data. An update whose place is outside the tensor is dropped."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I64

Monoid = type[ops.Binary] | None
"""How an update joins the element that is there. Without one, it takes that element's place."""


def put(x: Value, indices: Value, updates: Value, dims: ops.IndexingDims, monoid: Monoid) -> Value:
    if not updates.size:
        return x
    body = Region.of(scalar_parameters([x.dtype] * 2), monoid or (lambda old, new: new))
    return ops.Scatter(body, (x,), indices, (updates,), dims).results[0]


def placed(places: Value, updates: Value, extent: int, monoid: Monoid = None) -> Value:
    """Zeros whose last axis has this extent, with `updates[..., i]` at `[..., places[i]]`."""
    last = updates.rank - 1
    zeros = ops.full((*updates.shape[:last], extent), 0, updates.dtype)
    dims = ops.IndexingDims(tuple(range(last)), (last,), (last,), 1)
    return put(zeros, places, updates, dims, monoid)


def numbered(mask: Value) -> Value:
    """For each element of a vector, how many up to it are true, less one."""
    return ops.cumulative(ops.Add, ops.convert(mask, I64), 0) - 1


def true_positions(mask: Value) -> tuple[Value, Value]:
    """Those of a vector, followed by zeros, and how many they are."""
    count = ops.reduce(ops.Add, ops.convert(mask, I64), [0])
    return placed(
        ops.where(mask, numbered(mask), -1), ops.iota(mask.shape, 0, I64), mask.size
    ), count
