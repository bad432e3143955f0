"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.torch.op import (
    Op,
    Scalar,
    as_value,
    at_least_vector,
    axes_of,
    axis_of,
    flattened,
    widened,
)
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, I64

Axes = int | Sequence[int] | None

_MONOIDS = {
    "sum": ops.Add, "prod": ops.Mul, "amax": ops.Max, "amin": ops.Min, "max": ops.Max,
    "min": ops.Min, "any": ops.Or, "all": ops.And, "argmax": ops.Max, "argmin": ops.Min,
    "cumsum": ops.Add, "cumprod": ops.Mul, "cummax": ops.Max, "cummin": ops.Min,
}  # fmt: skip


@imports("sum prod amax amin max.default min.default mean")
def reduce(op: Op, x: Value, dims: Axes = None, keepdim: bool = False) -> Value:
    x, axes = widened(ops.convert(x, op.dtype)), axes_of(x, dims)
    total = ops.mean(x, axes) if op.name == "mean" else ops.reduce(_MONOIDS[op.name], x, axes)
    return ops.reshape(total, op.shape)


@imports("prims.sum prims.prod prims.amax prims.amin")
def reduce_listed(op: Op, x: Value, dims: Sequence[int] | None, output_dtype: Any) -> Value:
    return x if dims == [] else reduce(op, x, dims)


@imports("any all")
def quantify(op: Op, x: Value, dims: Axes = None, keepdim: bool = False) -> Value:
    axes = () if dims == [] else axes_of(x, dims)
    return ops.reshape(ops.reduce(_MONOIDS[op.name], ops.convert(x, BOOL), axes), op.shape)


@imports("argmax argmin max.dim min.dim")
def extreme(op: Op, x: Value, dim: int | None, keepdim: bool) -> Value | list[Value]:
    x, axis = (flattened(x), 0) if dim is None else (at_least_vector(x), axis_of(x, dim))
    place = ops.reshape(ops.arg_extreme(monoid := _MONOIDS[op.name], x, axis), op.shape)
    if op.name.startswith("arg"):
        return place
    return [ops.reshape(ops.reduce(monoid, x, [axis]), op.shape), place]


@imports("var.correction var_mean.correction")
def variance(
    op: Op, x: Value, dims: Axes, correction: Scalar | None, keepdim: bool
) -> Value | list[Value]:
    x, axes = widened(x), axes_of(x, dims)
    mean = ops.mean(x, axes)
    first, *others = (y * y for y in ops.complex_parts(x - ops.broadcast_over(mean, axes, x)))
    total = ops.reshape(ops.reduce(ops.Add, sum(others, first), axes), op.shape)
    count = ops.scalar(math.prod(x.shape[axis] for axis in axes), total.dtype)
    freedom = count - as_value(1 if correction is None else correction, count.dtype)
    spread = total / op.operand(ops.Max(freedom, ops.splat(0, freedom.type)))
    return spread if op.name == "var" else [spread, ops.reshape(mean, op.shape)]


@imports("prims.var")
def variance_listed(op: Op, x: Value, dims: Axes, correction: float, output_dtype: Any) -> Any:
    return variance(op, x, dims, correction, False)


@imports("cumsum cumprod")
def cumulative(op: Op, x: Value, dim: int) -> Value:
    x = widened(ops.convert(x, op.dtype))
    return ops.cumulative(_MONOIDS[op.name], x, dim % x.rank) if x.rank else x


def _scan(body: Region, xs: Sequence[Value], axis: int) -> Sequence[Value]:
    """In a logarithmic number of passes, for any associative body."""
    shift, steps = 1, ops.iota(xs[0].shape, axis) if xs[0].rank else xs[0]
    while xs[0].rank and shift < int(xs[0].shape[axis]):
        earlier = (ops.pad_axis(x, axis, shift, -shift) for x in xs)
        joined = ops.apply_each(body, *earlier, *xs)
        xs, shift = [ops.where(steps < shift, *pair) for pair in zip(xs, joined)], shift * 2
    return xs


@imports("cummax cummin")
def cumulative_extreme(op: Op, x: Value, dim: int) -> Sequence[Value]:
    """Ties and NaNs go to the later element."""

    def pick(a: Value, i: Value, b: Value, j: Value) -> tuple[Value, Value]:
        moves = b.ne(b) | (b >= a if op.name == "cummax" else b <= a)
        return ops.where(moves, b, a), ops.where(moves, j, i)

    places = ops.iota(x.shape, dim, I64) if x.rank else ops.scalar(0, I64)
    body = Region.of(scalar_parameters([x.dtype, I64] * 2), pick)
    return _scan(body, [x, places], axis_of(x, dim))


@imports("logcumsumexp _logcumsumexp")
def log_cumulative_sum(op: Op, x: Value, dim: int) -> Value:
    def log_add(a: Value, b: Value) -> Value:
        top = ops.Max(a, b)
        return ops.where(ops.IsFinite(top), top + ops.Log1p(ops.Exp(ops.Min(a, b) - top)), top)

    body = Region.of(scalar_parameters([op.wide_dtype] * 2), log_add)
    return _scan(body, [op.operand(x)], axis_of(x, dim))[0]
