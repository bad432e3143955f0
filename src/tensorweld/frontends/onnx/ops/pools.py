"""Pooling over windows of an image."""

from __future__ import annotations

import math

from tensorweld.frontends.layers.scatters import scatter_last
from tensorweld.frontends.layers.windows import (
    Window,
    rounded_up,
    window_counts,
)
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.frontends.onnx.windows import stated_window, window_over
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64


def _windows(op: Op, x: Value) -> tuple[Window, Window]:
    """On all axes of x: the window as stated, and with the padding that `ceil_mode` adds."""
    sizes = x.shape[2:] if op.type.startswith("Global") else op["kernel_shape"]
    stated = (ops.WindowAxis(1),) * 2 + window_over(op, x.shape[2:], sizes)
    if not op.get("ceil_mode") or op["auto_pad"].startswith("SAME"):
        return stated, stated
    return stated, tuple(map(rounded_up, stated, x.shape))


def _pooled(op: Op, monoid: type[ops.Binary], x: Value) -> Value:
    if op.type.startswith("Global"):
        axes = range(2, x.rank)
        return ops.keep_dims(ops.reduce(monoid, x, axes), axes, x)
    return ops.reduce_window(monoid, x, _windows(op, x)[1])


@imports("MaxPool", "GlobalMaxPool")
def max_pool(op: Op) -> list[Value]:
    x = op.input(0)
    if not op.wants(1):
        return [_pooled(op, ops.Max, x)]
    choice = ops.arg_reducer(ops.Max, x, ops.linear_indices(x.shape))
    best, place = ops.ReduceWindow(*choice, _windows(op, x)[1]).results
    if op["storage_order"]:  # Within an image, the first axis moves fastest.
        rest, place = place, ops.splat(0, place.type)
        for extent in reversed(x.shape[2:]):
            place, rest = (
                place * extent + ops.Rem(rest, ops.splat(extent, rest.type)),
                rest / extent,
            )
        place += rest * math.prod(x.shape[2:])
    return [best, ops.convert(place, I64)]


@imports("GlobalAveragePool")
def global_average_pool(op: Op) -> Value:
    x = op.input(0)
    return ops.convert(_pooled(op, ops.Add, ops.widened(x)) / math.prod(x.shape[2:]), x.dtype)


@imports("AveragePool")
def average_pool(op: Op) -> Value:
    x = op.input(0)
    total = _pooled(op, ops.Add, ops.widened(x))
    (stated, whole), counts_padding = _windows(op, x), op.get("count_include_pad")
    if counts_padding and any(w.high > own.high for w, own in zip(whole, stated)):
        raise op.unsupported(
            "count_include_pad is not supported where ceil_mode takes a window past the padding: "
            "ONNX's reference and its runtimes divide that window by different counts"
        )
    counts = window_counts(whole[2:], x.shape[2:], stated[2:] if counts_padding else None)
    divisors = op.folded(ops.convert(counts, total.dtype))
    return ops.convert(total / ops.broadcast(divisors, total.shape), x.dtype)


@imports("LpPool", "GlobalLpPool")
def lp_pool(op: Op) -> Value:
    x, p = ops.widened(op.input(0)), op["p"]
    total = _pooled(op, ops.Add, ops.Pow(ops.Abs(x), ops.splat(p, x.type)))
    return ops.convert(ops.Pow(total, ops.splat(1 / p, total.type)), op.input(0).dtype)


@imports("MaxUnpool")
def max_unpool(op: Op) -> Value:
    x, places = op.input(0), op.input(1)
    op.require(places.shape == x.shape, f"{places.type} are no indices for {x.type}")
    window = zip(stated_window(op, op["kernel_shape"]), x.shape[2:], strict=True)
    extents = ((n - 1) * w.stride + w.size - w.low - w.high for w, n in window)
    shape = op.sizes(2) or (*x.shape[:2], *extents)
    places = op.within(places, 0, math.prod(shape) - 1, "an index")
    places, x = (ops.reshape(y, [x.size]) for y in (places, x))
    return ops.reshape(scatter_last(places, x, math.prod(shape)), shape)
