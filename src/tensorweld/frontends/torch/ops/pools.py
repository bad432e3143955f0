"""Pools over the last axes of an image, and their gradients."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.layers.scatters import scatter, scatter_along
from tensorweld.frontends.layers.windows import Window, rounded_up, window_counts
from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.ops.convolutions import Sizes, window_of
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import I32, I64, Shape
from tensorweld.legalize.select_and_scatter import gathered, is_gathered

_UNROLLED_TAPS = 9


def _rank(op: Op) -> int:
    return int(re.findall(r"(\d)d", op.name)[0])


def _has_dynamic_space(op: Op, x: Value) -> bool:
    return any(map(is_dynamic, x.shape[-_rank(op) :]))


def _windows(
    op: Op, shape: Shape, sizes: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes, ceil: bool
) -> tuple[Window, Window]:
    """As stated, and with the padding that `ceil_mode` adds."""
    sizes = [*sizes] * (_rank(op) // len(sizes))
    stated = window_of(sizes, strides or sizes, padding, dilations)
    return stated, tuple(map(rounded_up, stated, shape[-len(sizes) :])) if ceil else stated


def _on_all_axes(window: Window, x: Value) -> Window:
    return (ops.WindowAxis(1),) * (x.rank - len(window)) + window


def _places(x: Value, rank: int) -> Value:
    """Each element's index in its own image."""
    dtype = ops.index_dtype(math.prod(x.shape[-rank:]))
    places: Value = ops.full(x.shape, 0, dtype)
    for axis in range(-rank, 0):
        places = places * x.shape[axis] + ops.iota(x.shape, axis, dtype)
    return places


@imports("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(op: Op, x: Value, *geometry: Any) -> list[Value]:
    window = _on_all_axes(_windows(op, x.shape, *geometry)[1], x)
    peaks, places = ops.reduce_window(ops.Max, x, window), _places(x, _rank(op))
    if math.prod(w.size for w in window) > _UNROLLED_TAPS or _has_dynamic_space(op, x):
        return [peaks, ops.ReduceWindow(*ops.arg_reducer(ops.Max, x, places), window).results[1]]
    # Tap by tap, the places are elementwise code, which vectorizes in any layout.
    ends = [w.low for w in window], [w.high for w in window]
    padded = ops.pad(x, *ends, ops.default_init(ops.Max, x.dtype)), ops.pad(places, *ends, -1)
    chosen: Value = ops.full(peaks.shape, -1, places.dtype)
    for tap in itertools.product(*(range(w.size) for w in window)):
        starts = tuple(at * w.dilation for at, w in zip(tap, window))
        spans = (dilated(n, w.stride) for n, w in zip(peaks.shape, window))
        box = starts, tuple(map(operator.add, starts, spans)), tuple(w.stride for w in window)
        value, place = (ops.Slice(y, *box) for y in padded)
        chosen = ops.where(value.ne(value) | value.eq(peaks) & (chosen < 0), place, chosen)
    return [peaks, chosen]


@imports("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def scatter_to_maxima(op: Op, grad: Value, x: Value, places: Value) -> Value:
    batch = x.shape[: -_rank(op)]
    flat = ops.full((*batch, math.prod(x.shape[len(batch) :])), 0, op.wide_dtype)
    lanes = *batch, math.prod(grad.shape[len(batch) :])
    places, grad = ops.reshape(places, lanes), ops.reshape(widened(grad), lanes)
    total = scatter_along(
        flat, places, grad, len(batch), functools.partial(scatter, monoid=ops.Add)
    )
    return ops.reshape(total, x.shape)


@imports("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward(op: Op, grad: Value, x: Value, *arguments: Any) -> Value:
    *geometry, chosen = arguments
    window = _on_all_axes(_windows(op, x.shape, *geometry)[1], x)
    if not is_gathered(window) or _has_dynamic_space(op, x):
        return scatter_to_maxima(op, grad, x, chosen)
    places, zeros = _places(x, _rank(op)), op.operand(0)
    adding = ops.combiner(ops.Add, zeros.dtype)
    return gathered(zeros, ops.convert(chosen, places.dtype), places, widened(grad), window, adding)


def _averaging(
    op: Op,
    shape: Shape,
    sizes: Sizes,
    strides: Sizes,
    padding: Sizes,
    ceil: bool,
    counts_padding: bool,
    divisor: int | None,
) -> tuple[Window, Value]:
    """The window, and what each step is divided by."""
    stated, window = _windows(op, shape, sizes, strides, padding, [1], ceil)
    counts = window_counts(window, shape[-len(window) :], stated if counts_padding else None)
    return window, ops.convert(ops.scalar(divisor, I32) if divisor else counts, op.wide_dtype)


@imports("avg_pool2d avg_pool3d")
def average_pool(op: Op, x: Value, *geometry: Any) -> Value:
    window, counts = _averaging(op, x.shape, *geometry)
    return ops.reduce_window(ops.Add, widened(x), _on_all_axes(window, x)) / op.operand(counts)


@imports("avg_pool2d_backward avg_pool3d_backward")
def average_pool_backward(op: Op, grad: Value, x: Value, *geometry: Any) -> Value:
    window, counts = _averaging(op, x.shape, *geometry)
    reverse = [
        ops.WindowAxis(
            w.size, 1, w.size - 1 - w.low, n + w.low - dilated(steps, w.stride), w.stride
        )
        for w, steps, n in zip(_on_all_axes(window, x), grad.shape, x.shape)
    ]
    return ops.reduce_window(ops.Add, widened(grad) / ops.broadcast(counts, grad.shape), reverse)


# Adaptive pools. Step i of m covers the elements from floor(i * n / m) to ceil((i + 1) * n / m).
# The steps that cover an element follow from the same formula, with n and m exchanged.


def _spans(extent: int, steps: int) -> tuple[Value, Value]:
    at = ops.iota((steps,), 0, I64)
    return at * extent / steps, ((at + 1) * extent + (steps - 1)) / steps


def _adapted(x: Value, shape: Sequence[int], fill: Value) -> tuple[Value, Shape]:
    """With an axis after each of the last that runs over its window, and those new axes."""
    first = x.rank - len(shape)
    for axis, steps in zip(range(first, first + 2 * len(shape), 2), shape):
        extent, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        if steps and extent % steps == 0:
            x = ops.reshape(x, (*before, steps, extent // steps, *after))
            continue
        grid = steps, 1 if extent and steps % extent == 0 else extent // max(steps, 1) + 2
        starts, ends = (ops.broadcast_leading(y, grid) for y in _spans(extent, steps))
        x = ops.take(x, places := starts + ops.iota(grid, 1, I64), axis)
        is_inside = ops.broadcast(places < ends, x.shape, (axis, axis + 1))
        x = ops.where(is_inside, x, ops.broadcast(fill, x.shape))
    return x, tuple(range(first + 1, x.rank, 2))


def _adaptive_sum(x: Value, shape: Sequence[int]) -> Value:
    return ops.reduce(ops.Add, *_adapted(x, shape, ops.scalar(0, x.dtype)))


def _adaptive_mean(total: Value, extents: Sequence[int]) -> Value:
    counts: Value = ops.full(grid := total.shape[-len(extents) :], 1, I64)
    for axis, (extent, steps) in enumerate(zip(extents, grid)):
        starts, ends = _spans(extent, steps)
        counts *= ops.broadcast(ends - starts, grid, [axis])
    return total / ops.broadcast(ops.convert(counts, total.dtype), total.shape)


@imports("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(op: Op, x: Value, _: Any) -> Value:
    rank = _rank(op)
    return _adaptive_mean(_adaptive_sum(widened(x), op.shape[-rank:]), x.shape[-rank:])


@imports("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(op: Op, grad: Value, x: Value) -> Value:
    extents = x.shape[-_rank(op) :]
    return _adaptive_sum(_adaptive_mean(widened(grad), extents), extents)


@imports("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(op: Op, x: Value, _: Any) -> Sequence[Value]:
    body, xs, inits = ops.arg_reducer(ops.Max, x, _places(x, _rank(op)))
    windows, axes = zip(*(_adapted(y, op.shape[-_rank(op) :], init) for y, init in zip(xs, inits)))
    return ops.Reduce(body, windows, inits, axes[0]).results
