"""Graph builders for gathers and scatters. An update whose index is out of bounds is dropped."""

from __future__ import annotations

from collections.abc import Callable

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


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """The other axes of the indices may be shorter than those of x."""
    if not indices.size:
        return ops.full(indices.shape, 0, x.dtype)
    return ops.Gather(_corner(x, indices, axis), indices, _along(x, axis), (1,) * x.rank)


def _corner(x: Value, indices: Value, axis: int) -> Value:
    limits = *indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :]
    return ops.slice_box(x, [0] * x.rank, limits)


def _along(x: Value, axis: int) -> ops.IndexingDims:
    others = ops.other_axes(x.rank, (axis,))
    return ops.IndexingDims((), (axis,), (axis,), x.rank, others, others)


def scatter_along(
    x: Value,
    indices: Value,
    updates: Value,
    axis: int,
    scatter: Callable[[Value, Value, Value, ops.IndexingDims], Value],
) -> Value:
    """The inverse of `take_along`, by a function like `scatter`."""
    corner = _corner(x, indices, axis)
    result = scatter(corner, indices, updates, _along(x, axis))
    origin = (ops.scalar(0, I64),) * x.rank
    return result if corner is x else ops.DynamicUpdateSlice(x, result, origin)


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
