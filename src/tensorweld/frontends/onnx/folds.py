"""Reductions as graphs, for the importers of several families."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from tensorweld.fusion.combiners import pick_extreme
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import DType
from tensorweld.legalize.tensors import index_dtype, iota


def start_of(monoid: type[ops.Binary], dtype: DType) -> Value:
    """The result for no elements. An empty sum is +0."""
    return ops.scalar(0, dtype) if monoid is ops.Add else neutral_element(monoid, dtype)


def fold(monoid: type[ops.Binary], x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(sorted(axes))
    if not axes:
        return x
    body = ops.combiner(monoid, x.dtype)
    return ops.Reduce(body, (x,), (start_of(monoid, x.dtype),), axes).results[0]


def mean(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return fold(ops.Add, x, axes) / math.prod(x.shape[axis] for axis in axes)


def log_of_exp_sum(x: Value, axes: Sequence[int]) -> Value:
    """Where the maximum was subtracted, terms of 1 would swallow the rest, so they are counted."""
    ones = fold(ops.Add, ops.convert(x.eq(0), x.dtype), axes)
    rest = fold(ops.Add, ops.where(x.eq(0), 0, ops.Exp(x)), axes)
    return ops.where(ones > 0, ops.Log1p(rest + (ones - 1)), ops.Log(rest))


def spread(total: Value, axes: Iterable[int], like: Value) -> Value:
    """A reduction's result, repeated along the axes that it took away."""
    return ops.broadcast(total, like.shape, ops.other_axes(like.rank, tuple(axes)))


def with_unit_axes(total: Value, axes: Iterable[int], like: Value) -> Value:
    """A reduction's result, with an extent of 1 for each axis that it took away."""
    gone = set(axes)
    return ops.reshape(total, (1 if axis in gone else n for axis, n in enumerate(like.shape)))


def sliding(monoid: type[ops.Binary], x: Value, window: Iterable[ops.WindowAxis]) -> Value:
    body, start = ops.combiner(monoid, x.dtype), start_of(monoid, x.dtype)
    return ops.ReduceWindow(body, (x,), (start,), tuple(window)).results[0]


def running(monoid: type[ops.Binary], x: Value, axis: int, backwards: bool = False) -> Value:
    """Each element combined with all before it, or with all after it."""
    if not x.size:
        return x
    extent, window = x.shape[axis], [ops.WindowAxis(1)] * x.rank
    window[axis] = ops.WindowAxis(extent, **{"high" if backwards else "low": extent - 1})
    return sliding(monoid, x, window)


def choosing(
    monoid: type[ops.Binary], x: Value, positions: Value
) -> tuple[Region, tuple[Value, ...], tuple[Value, ...]]:
    """The body, operands and inits with which a reduction finds an extreme and its first place."""
    params = scalar_parameters([x.dtype, positions.dtype] * 2)
    body = Region.of(params, functools.partial(pick_extreme, "GT" if monoid is ops.Max else "LT"))
    return body, (x, positions), (start_of(monoid, x.dtype), start_of(ops.Min, positions.dtype))


def place_of_extreme(monoid: type[ops.Binary], x: Value, axis: int) -> Value:
    """Where the maximum or minimum first is."""
    positions = iota(x.shape, axis, index_dtype(x.shape[axis]))
    return ops.Reduce(*choosing(monoid, x, positions), (axis,)).results[1]
