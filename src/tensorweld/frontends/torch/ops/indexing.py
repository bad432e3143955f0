"""Gathers and scatters. An index that is out of range fails the call."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.layers.broadcasting import broadcast_to, common_shape
from tensorweld.frontends.layers.functions import floored_quotient
from tensorweld.frontends.layers.scatters import (
    Monoid,
    nonzero,
    prefix_ranks,
    scatter,
    scatter_along,
    scatter_last,
    take_along,
)
from tensorweld.frontends.torch.op import (
    BAD_INDEX,
    Op,
    Scalar,
    as_value,
    at_least_vector,
    axis_of,
    flattened,
    widened,
)
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import dims_in
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I64, U8, Shape

_MONOIDS = {
    None: None, "add": ops.Add, "sum": ops.Add, "mean": ops.Add, "multiply": ops.Mul,
    "prod": ops.Mul, "amax": ops.Max, "amin": ops.Min,
}  # fmt: skip


def positions(op: Op, indices: Value, extent: int, wraps: bool = False) -> Value:
    """If it `wraps`, negative indices count from the end."""
    indices = ops.convert(indices, I64)
    places = ops.where(indices < 0, indices + extent, indices) if wraps else indices
    if not op.name.startswith("_unsafe"):
        problem = f"{BAD_INDEX}: it must be from {-extent if wraps else 0} to {extent - 1}, but is"
        op.check((places >= 0) & (places < extent), indices, problem)
    return places


@imports("embedding")
def embedding(op: Op, table: Value, indices: Value, *_: Any) -> Value:
    return ops.take(table, positions(op, indices, table.shape[0]))


@imports("index_select")
def index_select(op: Op, x: Value, dim: int, indices: Value) -> Value:
    x, axis = at_least_vector(x), axis_of(x, dim)
    return ops.reshape(ops.take(x, positions(op, indices, x.shape[axis]), axis), op.shape)


@imports("gather")
def gather(op: Op, x: Value, dim: int, indices: Value, sparse_grad: bool) -> Value:
    x, axis = at_least_vector(x), axis_of(x, dim)
    places = positions(op, at_least_vector(indices), x.shape[axis])
    return ops.reshape(take_along(x, places, axis), op.shape)


@imports("take")
def take(op: Op, x: Value, indices: Value) -> Value:
    return ops.take(flattened(x), positions(op, indices, x.size, wraps=True))


def _reduced(
    how: str | None,
    with_self: bool,
    x: Value,
    places: Value,
    updates: Value,
    dims: ops.IndexingDims,
) -> Value:
    monoid: Monoid = _MONOIDS[how]
    if monoid and not with_self:
        neutral = ops.broadcast(ops.default_init(monoid, x.dtype), updates.shape)
        x = scatter(x, places, neutral, dims, None)
    total = scatter(x, places, updates, dims, monoid)
    if how != "mean":
        return total
    own, ones = ops.full(x.shape, with_self, I64), ops.full(updates.shape, 1, I64)
    counts = scatter(own, places, ones, dims, ops.Add)
    counts = ops.convert(ops.where(counts.eq(0), 1, counts), x.dtype)
    return total / counts if x.dtype.is_inexact else floored_quotient(total, counts)


@imports("scatter scatter_add scatter_reduce")
def scatter_elements(
    op: Op,
    x: Value,
    dim: int,
    indices: Value,
    source: Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if not indices.size:
        return x
    x, axis, indices = at_least_vector(x), axis_of(x, dim), at_least_vector(indices)
    source = as_value(source, x.dtype)
    updates = (
        ops.slice_box(source, [0] * x.rank, indices.shape)
        if source.rank
        else ops.broadcast(source, indices.shape)
    )
    how = "sum" if op.name == "scatter_add" else reduce
    combine = functools.partial(_reduced, how, include_self)
    places = positions(op, indices, x.shape[axis])
    return ops.reshape(scatter_along(x, places, updates, axis, combine), op.shape)


@imports("index_add index_copy index_reduce")
def scatter_slices(
    op: Op,
    x: Value,
    dim: int,
    indices: Value,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
    alpha: Scalar = 1,
) -> Value:
    x, axis = at_least_vector(x), axis_of(x, dim)
    places = positions(op, flattened(indices), x.shape[axis])
    source = ops.reshape(source, (*x.shape[:axis], places.size, *x.shape[axis + 1 :]))
    source = (
        source if alpha == 1 else source * ops.broadcast(as_value(alpha, x.dtype), source.shape)
    )
    dims = ops.IndexingDims(ops.other_axes(x.rank, (axis,)), (axis,), (axis,), 1)
    how = "sum" if op.name == "index_add" else reduce
    return ops.reshape(_reduced(how, include_self, x, places, source, dims), op.shape)


@imports("put")
def put(op: Op, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    return ops.reshape(
        index_put(op, flattened(x), [flattened(indices)], flattened(source), accumulate), x.shape
    )


@imports("embedding_dense_backward")
def embedding_backward(
    op: Op, grad: Value, indices: Value, count: int, padding: int, by_frequency: bool
) -> Value:
    grad, places = widened(grad), ops.convert(indices, I64)
    places = ops.where(places.eq(padding), -1, places)

    def total(terms: Value) -> Value:
        dims = ops.IndexingDims((places.rank,), (0,), (0,), places.rank)
        return scatter(ops.full(op.shape, 0, grad.dtype), places, terms, dims, ops.Add)

    if not by_frequency:
        return total(grad)
    counts = total(ops.splat(1, grad.type))
    return total(grad) / ops.where(counts.eq(0), 1, counts)


# Advanced indexing


def _coordinates(flat: Value, shape: Shape) -> list[Value]:
    return [
        ops.Rem(flat / math.prod(shape[axis + 1 :]), ops.splat(extent, flat.type))
        for axis, extent in enumerate(shape)
    ]


def _true_places(op: Op, mask: Value) -> Value:
    return op.truncated(*nonzero(flattened(ops.convert(mask, BOOL))))


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def _addressing(
    op: Op, x: Value, indices: Sequence[Value | None]
) -> tuple[Value, ops.IndexingDims, Shape]:
    """The index vectors, how they address x, and the shape of what they select."""
    columns: list[Value | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            columns += _coordinates(_true_places(op, index), index.shape)
        else:
            columns.append(index and positions(op, index, x.shape[len(columns)], wraps=True))
    given = {axis: column for axis, column in enumerate(columns) if column is not None}
    axes, lanes = tuple(given), common_shape(*(column.shape for column in given.values()))
    parts = [ops.reshape(ops.broadcast(y, lanes), (*lanes, 1)) for y in given.values()]
    rest = [x.shape[axis] for axis in ops.other_axes(x.rank, axes)]
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # Lanes lead unless they are adjacent.
    window = *range(first), *range(first + len(lanes), len(lanes) + len(rest))
    dims = ops.IndexingDims(window, axes, axes, len(lanes))
    return ops.concat(parts, len(lanes)), dims, (*rest[:first], *lanes, *rest[first:])


def _repeats(op: Op, x: Value, indices: Sequence[Value | None]) -> Shape | None:
    """If the indices only repeat elements, as in nearest upsampling: each extent and its count."""
    given = [index for index in indices if index is not None]
    first, paired = len(indices) - len(given), [(n, 1) for n in x.shape]
    if not all(indices[first:]) or dims_in(
        (x.shape[first : len(indices)], *(y.shape for y in given))
    ):
        return None
    for axis, index in enumerate(given, first):
        is_along = index.shape == (index.size, *[1] * (len(indices) - 1 - axis))
        if not is_along or not x.size or _is_mask(index):
            return None
        count, known = index.size // x.shape[axis], op.context.constant(index)
        if known is None or not np.array_equal(known.flat, np.arange(x.shape[axis]).repeat(count)):
            return None
        paired[axis] = x.shape[axis], count
    return tuple(n for pair in paired for n in pair)


@imports("index.Tensor _unsafe_index.Tensor")
def index(op: Op, x: Value, indices: Sequence[Value | None]) -> Value:
    if paired := _repeats(op, x, indices):
        return ops.reshape(ops.broadcast(x, paired, range(0, len(paired), 2)), op.shape)
    places, dims, shape = _addressing(op, x, indices)
    if not x.size:
        return ops.full(shape, 0, x.dtype)
    sizes = tuple(1 if axis in dims.indexed else n for axis, n in enumerate(x.shape))
    return ops.Gather(x, places, dims, sizes)


@imports("index_put _unsafe_index_put _index_put_impl")
def index_put(
    op: Op, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool, *_: Any
) -> Value:
    source, (*skipped, last) = ops.convert(source, x.dtype), indices
    if last is not None and _is_mask(last) and not any(skipped):
        end = len(skipped) + last.rank
        if all(n == 1 for n in source.shape[: max(source.rank - x.rank + end, 0)]):
            # No count of the mask's elements is needed.
            mask = ops.broadcast(ops.convert(last, BOOL), x.shape, range(len(skipped), end))
            new = ops.broadcast(broadcast_to(source, x.shape[end:]), x.shape)
            return ops.where(mask, x + new if accumulate else new, x)
    places, dims, shape = _addressing(op, x, indices)
    if accumulate and (paired := _repeats(op, x, indices)):
        copies = ops.reshape(widened(broadcast_to(source, shape)), paired)
        return widened(x) + ops.reduce(ops.Add, copies, range(1, len(paired), 2))
    return scatter(x, places, broadcast_to(source, shape), dims, ops.Add if accumulate else None)


@imports("masked_scatter")
def masked_scatter(op: Op, x: Value, mask: Value, source: Value) -> Value:
    mask = flattened(op.operand(mask, BOOL))
    count = ops.reduce(ops.Add, ops.convert(mask, I64), [0])
    op.check(count <= source.size, count, f"the source has {source.size} elements, and the mask")
    new = ops.take(flattened(source), prefix_ranks(mask))
    return ops.reshape(ops.where(mask, new, flattened(op.operand(x, x.dtype))), op.shape)


# Results whose shapes are data


@imports("nonzero")
def non_zero(op: Op, x: Value) -> Value:
    flat = _true_places(op, x)
    columns = _coordinates(ops.reshape(flat, (flat.size, 1)), x.shape)
    return ops.concat(columns, 1) if columns else ops.full((flat.size, 0), 0, I64)


@imports("masked_select")
def masked_select(op: Op, x: Value, mask: Value) -> Value:
    shape = common_shape(x.shape, mask.shape)
    return ops.take(
        flattened(ops.broadcast(x, shape)), _true_places(op, ops.broadcast(mask, shape))
    )


@imports("repeat_interleave.Tensor")
def repeat_interleave(op: Op, counts: Value, output_size: int | None) -> Value:
    counts = ops.convert(flattened(counts), I64)
    op.check(counts >= 0, counts, "a count must not be negative, but is")
    total = ops.reduce(ops.Add, counts, [0])
    if output_size is None:
        (output_size,) = op.context.sizes(total)
    op.check(total.eq(output_size), total, f"the output size is {output_size}, and the counts' sum")
    ends = ops.cumulative(ops.Add, counts, 0)
    steps = scatter_last(ends, ops.splat(1, ends.type), output_size, ops.Add)
    return ops.cumulative(ops.Add, steps, 0)
