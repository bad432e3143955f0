"""Sorts, order statistics and searches. NaN is greater than any number."""

from __future__ import annotations

import math
from typing import Any

from tensorweld.frontends.layers.scatters import take_along
from tensorweld.frontends.torch.op import (
    Op,
    Scalar,
    as_value,
    at_least_vector,
    axis_of,
    flattened,
)
from tensorweld.frontends.torch.ops.arithmetic import common_type
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I64


def _key(x: Value) -> Value:
    """Its total order is PyTorch's."""
    return ops.where(x.ne(x), math.nan, ops.where(x.eq(0), 0, x)) if x.dtype.is_float else x


def sorted_along(x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """Stably, with the places that the elements came from."""
    places = ops.iota(x.shape, axis, ops.index_dtype(x.shape[axis]))
    params = scalar_parameters([x.dtype, x.dtype, places.dtype, places.dtype])
    left, right = map(_key, params[:2])
    body = Region(
        params, (ops.Compare(left, right, "GT" if descending else "LT", x.dtype.is_float),)
    )
    values, places = ops.Sort(body, (x, places), axis).results
    return values, places


@imports("sort")
def sort(
    op: Op, x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> list[Value]:
    found = sorted_along(at_least_vector(x), axis_of(x, dim), descending)
    return [ops.reshape(y, x.shape) for y in found]


@imports("topk")
def top(op: Op, x: Value, count: int, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    x, axis = at_least_vector(x), axis_of(x, dim)
    order = *ops.other_axes(x.rank, (axis,)), axis
    key = _key(ops.transpose(x, order))
    key = key if largest else -key if x.dtype.is_float else ~key
    if x.dtype.is_float and not largest:  # Negation need not flip the sign of a NaN.
        key = ops.where(
            key.ne(key), ops.bitcast(ops.full(key.shape, -1, x.dtype.signed), x.dtype), key
        )
    places = ops.transpose(ops.TopK(key, count).results[1], map(order.index, range(x.rank)))
    return [ops.reshape(y, op.shape) for y in (take_along(x, places, axis), places)]


def _picked(op: Op, found: tuple[Value, Value], rank: Value, axis: int) -> list[Value]:
    """From each sorted row, the element of this rank."""
    rank = ops.keep_dims(rank, [axis], found[0])
    return [ops.reshape(take_along(y, rank, axis), op.shape) for y in found]


@imports("kthvalue")
def kth_value(op: Op, x: Value, k: int, dim: int, keepdim: bool) -> list[Value]:
    found = sorted_along(at_least_vector(x), axis := axis_of(x, dim))
    return [ops.reshape(ops.slice_axis(y, axis, k - 1, k), op.shape) for y in found]


@imports("median nanmedian")
def median(op: Op, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | list[Value]:
    if dim is None and not x.size:
        return op.operand(math.nan if x.dtype.is_float else x.dtype.limits[0], x.dtype)
    x, axis = (flattened(x), 0) if dim is None else (at_least_vector(x), axis_of(x, dim))
    numbers = ops.reduce(ops.Add, ops.convert(x.eq(x), I64), [axis])
    rank = (numbers - 1) / 2
    if op.name == "median":
        rank = ops.where(numbers < x.shape[axis], numbers, rank)
    found = _picked(op, sorted_along(x, axis), rank, axis)
    return found[0] if dim is None else found


@imports("mode")
def mode(op: Op, x: Value, dim: int, keepdim: bool) -> list[Value]:
    """The least of the commonest values, at its last place."""
    values, _ = found = sorted_along(at_least_vector(x), axis := axis_of(x, dim))
    steps = ops.iota(values.shape, axis, I64)
    starts = ops.where(values.ne(ops.pad_axis(values, axis, 1, -1)), steps, 0)
    lengths = steps - ops.cumulative(ops.Max, starts, axis)
    return _picked(op, found, ops.arg_extreme(ops.Max, lengths, axis), axis)


def search(rows: Value, x: Value, right: bool) -> Value:
    """A binary search in the last axis."""
    length, shape = int(rows.shape[-1]), x.shape
    x = flattened(x) if rows.rank == 1 else x
    low: Value = ops.full(x.shape, 0, I64)
    high: Value = ops.full(x.shape, length, I64)
    for _ in range(length.bit_length()):
        middle = (low + high) >> 1
        pivot, is_open = take_along(rows, middle, rows.rank - 1), low < high
        is_before = pivot > x if right else pivot >= x
        low = ops.where(is_open & ~is_before, middle + 1, low)
        high = ops.where(is_open & is_before, middle, high)
    return ops.reshape(low, shape)


@imports("searchsorted")
def search_sorted(
    op: Op,
    rows: Value,
    x: Scalar,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
) -> Value:
    dtype = common_type(op, rows, x)
    rows = rows if sorter is None else take_along(rows, sorter, rows.rank - 1)
    return search(ops.convert(rows, dtype), as_value(x, dtype), right or side == "right")


@imports("bucketize")
def bucketize(op: Op, x: Scalar, edges: Value, out_int32: bool, right: bool) -> Value:
    dtype = common_type(op, x, edges)
    return search(ops.convert(edges, dtype), as_value(x, dtype), right)
