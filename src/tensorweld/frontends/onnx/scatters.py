"""Graph builders for scatters. An update whose index is out of bounds is dropped."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I64

Monoid = type[ops.Binary] | None
"""A scatter's combiner. None overwrites."""


def scatter(
    x: Value, indices: Value, updates: Value, dims: ops.IndexingDims, monoid: Monoid
) -> Value:
    if not updates.size:
        return x
    body = Region.of(scalar_parameters([x.dtype] * 2), monoid or (lambda old, new: new))
    return ops.Scatter(body, (x,), indices, (updates,), dims).results[0]


def scatter_last(places: Value, updates: Value, extent: int, monoid: Monoid = None) -> Value:
    """Zeros whose last axis has this extent, with `updates[..., i]` at `[..., places[i]]`."""
    last = updates.rank - 1
    zeros = ops.full((*updates.shape[:last], extent), 0, updates.dtype)
    dims = ops.IndexingDims(tuple(range(last)), (last,), (last,), 1)
    return scatter(zeros, places, updates, dims, monoid)


def prefix_ranks(mask: Value) -> Value:
    """For each element of a vector, how many up to it are true, less one."""
    return ops.cumulative(ops.Add, ops.convert(mask, I64), 0) - 1


def nonzero(mask: Value) -> tuple[Value, Value]:
    """The indices of a vector's true elements, padded with zeros, and their count."""
    count = ops.reduce(ops.Add, ops.convert(mask, I64), [0])
    return scatter_last(
        ops.where(mask, prefix_ranks(mask), -1), ops.iota(mask.shape, 0, I64), mask.size
    ), count
