"""Graph builders for reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.ir.node import Operand, Value
from tensorweld.ir.ops.build import bitcast, broadcast, convert, index_dtype, iota, reshape, where
from tensorweld.ir.ops.constants import constant, scalar
from tensorweld.ir.ops.elementwise import Add, And, Binary, Max, Min, Select
from tensorweld.ir.ops.functions import Exp, Log, Log1p
from tensorweld.ir.ops.indexing import Scatter
from tensorweld.ir.ops.reductions import Reduce, ReduceWindow, WindowAxis, combiner, neutral_element
from tensorweld.ir.ops.shape import other_axes
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import I64, U64, DType


def default_init(monoid: type[Binary], dtype: DType) -> Value:
    """The result for no elements. An empty sum is +0."""
    return scalar(0, dtype) if monoid is Add else neutral_element(monoid, dtype)


def reduce(
    monoid: type[Binary], x: Value, axes: Iterable[int], init: Operand | None = None
) -> Value:
    axes = tuple(sorted(axes))
    if init is None and not axes:
        return x
    if not isinstance(init, Value):
        init = default_init(monoid, x.dtype) if init is None else scalar(init, x.dtype)
    return Reduce(combiner(monoid, x.dtype), (x,), (init,), axes).results[0]


def mean(x: Value, axes: Sequence[int]) -> Value:
    return reduce(Add, x, axes) / math.prod(x.shape[axis] for axis in axes)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    """For an x whose maximum is 0. Terms of 1 would absorb the rest, so they are counted apart."""
    ones = reduce(Add, convert(x.eq(0), x.dtype), axes)
    rest = reduce(Add, where(x.eq(0), 0, Exp(x)), axes)
    return where(ones > 0, Log1p(rest + (ones - 1)), Log(rest))


def broadcast_over(reduced: Value, axes: Iterable[int], like: Value) -> Value:
    """A reduction's result, broadcast along the axes that it reduced."""
    return broadcast(reduced, like.shape, other_axes(like.rank, tuple(axes)))


def keep_dims(reduced: Value, axes: Iterable[int], like: Value) -> Value:
    """A reduction's result, with an extent of 1 for each axis that it reduced."""
    gone = set(axes)
    return reshape(reduced, (1 if axis in gone else n for axis, n in enumerate(like.shape)))


def reduce_window(monoid: type[Binary], x: Value, window: Iterable[WindowAxis]) -> Value:
    body, init = combiner(monoid, x.dtype), default_init(monoid, x.dtype)
    return ReduceWindow(body, (x,), (init,), tuple(window)).results[0]


def cumulative(monoid: type[Binary], x: Value, axis: int, backwards: bool = False) -> Value:
    """An inclusive scan."""
    if not x.size:
        return x
    extent, window = x.shape[axis], [WindowAxis(1)] * x.rank
    window[axis] = WindowAxis(extent, **{"high" if backwards else "low": extent - 1})
    return reduce_window(monoid, x, window)


def pick_extreme(direction: str, a: Value, i: Value, b: Value, j: Value) -> tuple[Value, Value]:
    """The combiner of an argmax (GT) or argmin (LT). NaN wins, and ties go to the lower index."""
    beats, ties = a > b if direction == "GT" else a < b, a.eq(b)
    if a.dtype.is_float:
        beats, ties = beats | a.ne(a) & b.eq(b), ties | a.ne(a) & b.ne(b)
    first = beats | ties & (i < j)
    return Select(first, a, b), Select(first, i, j)


def arg_reducer(
    monoid: type[Binary], x: Value, indices: Value
) -> tuple[Region, tuple[Value, ...], tuple[Value, ...]]:
    """The body, operands and inits of a reduction to an extremum and its first index."""
    params = scalar_parameters([x.dtype, indices.dtype] * 2)
    body = Region.of(params, functools.partial(pick_extreme, "GT" if monoid is Max else "LT"))
    inits = neutral_element(monoid, x.dtype), neutral_element(Min, indices.dtype)
    return body, (x, indices), inits


def arg_extreme(monoid: type[Binary], x: Value, axis: int) -> Value:
    """Argmax or argmin."""
    indices = iota(x.shape, axis, index_dtype(x.shape[axis]))
    return Reduce(*arg_reducer(monoid, x, indices), (axis,)).results[1]


def scatter_mask(op: Scatter) -> Value:
    """For each element of the updates, whether its window is in bounds."""
    dims, shape, starts = op.dims, op.xs[0].shape, convert(op.indices, I64)
    if dims.index_vector == starts.rank:
        starts = reshape(starts, (*starts.shape, 1))
    last = constant(np.array([shape[axis] - op.sizes[axis] for axis in dims.indexed], "u8"))
    fits = bitcast(starts, U64) <= broadcast(last, starts.shape, [dims.index_vector])
    return broadcast_over(reduce(And, fits, [dims.index_vector]), dims.window, op.updates[0])
