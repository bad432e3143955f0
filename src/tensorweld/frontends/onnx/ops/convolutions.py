"""Convolutions, transposed convolutions and Col2Im."""

from __future__ import annotations

import math

from tensorweld.frontends.layers.broadcasting import broadcast_along
from tensorweld.frontends.layers.scatters import scatter_last
from tensorweld.frontends.layers.windows import (
    Window,
    convolve,
    mirrored,
)
from tensorweld.frontends.onnx.integers import integer_convolution, per_channel
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.qdq import Quantized, quantized_input, scaled, sums_exactly
from tensorweld.frontends.onnx.table import imports
from tensorweld.frontends.onnx.windows import per_axis, split_padding, stated_window, window_over
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import F32, DType


def _summed_type(op: Op) -> DType:
    x, kernel = op.input(0), op.input(1)
    op.require(x.dtype is kernel.dtype, f"{x.type} and {kernel.type} differ in element type")
    return F32 if x.dtype.is_narrow else x.dtype


def _biased(op: Op, y: Value) -> Value:
    if (bias := op.optional(2)) is not None:
        y += broadcast_along(ops.convert(bias, y.dtype), 1, y.shape)
    return ops.convert(y, op.input(0).dtype)


def _on_bytes(op: Op, kernel: Quantized | None, window: Window) -> Value | None:
    """The convolution, if its input is bytes with one scale, and its kernel has one an output."""
    if not kernel or kernel.axis not in (None, 0) or not (x := quantized_input(op, 0)):
        return None
    if x.axis is not None or not sums_exactly(math.prod(kernel.codes.shape[1:])):
        return None
    total = integer_convolution(x.codes, kernel.codes, x.zero, kernel.zero, window, op["group"])
    return scaled(op, total, x.scale, per_channel(kernel.scale, total.rank))


@imports("Conv")
def convolution(op: Op) -> Value:
    x, kernel = op.input(0), op.input(1)
    window = window_over(op, x.shape[2:], kernel.shape[2:])
    y = _on_bytes(op, quantized_input(op, 1), window)
    return _biased(op, y or convolve(x, kernel, window, op["group"], _summed_type(op)))


def _mirrored_bytes(op: Op) -> Quantized | None:
    if not (kernel := quantized_input(op, 1)) or kernel.axis not in (None, 1):
        return None
    codes = mirrored(kernel.codes, op["group"])
    if kernel.axis is None:
        return kernel._replace(codes=codes)
    scale, zero = (op.folded(ops.concat([x] * op["group"], 0)) for x in (kernel.scale, kernel.zero))
    return Quantized(codes, scale, zero, 0)


@imports("ConvTranspose")
def transposed_convolution(op: Op) -> Value:
    x, kernel, mode, groups = op.input(0), op.input(1), op["auto_pad"], op["group"]
    op.require(x.rank == kernel.rank > 2, f"{kernel.type} is no kernel for {x.type}")
    sizes, rank = kernel.shape[2:], x.rank - 2
    wanted, extra = op.get("output_shape", ())[-rank:], per_axis(op, "output_padding", rank, 0)
    window = []
    for axis, (w, extent) in enumerate(zip(stated_window(op, sizes), x.shape[2:])):
        low, high, border = w.low, w.high, dilated(w.size, w.dilation) - 1
        if wanted:
            excess = dilated(extent, w.stride) + border + extra[axis] - wanted[axis]
        else:
            excess = border + 1 + extra[axis] - w.stride
        if wanted or mode.startswith("SAME"):
            low, high = split_padding(excess, mode) if excess > 0 else (0, excess)
        ends = border - low, border - high + extra[axis]
        window.append(ops.WindowAxis(w.size, 1, *ends, w.stride, w.dilation))
    y = _on_bytes(op, _mirrored_bytes(op), tuple(window))
    return _biased(
        op, y or convolve(x, mirrored(kernel, groups), tuple(window), groups, _summed_type(op))
    )


@imports("Col2Im")
def columns_to_image(op: Op) -> Value:
    x, extents, sizes = op.input(0), op.ints(1) or [], op.ints(2) or []
    window = window_over(op, extents, sizes)
    grid = (*sizes, *(w.steps(n) for w, n in zip(window, extents)))
    batch, channels, blocks = x.shape[0], x.shape[1] // math.prod(sizes), grid[len(sizes) :]
    op.require(x.shape[2:] == (math.prod(blocks),), f"the image has {math.prod(blocks)} blocks")
    padded = [w.low + n + w.high for w, n in zip(window, extents)]
    dtype = ops.index_dtype(math.prod(padded))
    places: Value = ops.full(grid, 0, dtype)
    for axis, (w, extent) in enumerate(zip(window, padded)):
        offsets, steps = ops.iota(grid, axis, dtype), ops.iota(grid, axis + len(sizes), dtype)
        places = places * extent + offsets * w.dilation + steps * w.stride
    columns = ops.reshape(x, (batch, channels, places.size))
    image = scatter_last(ops.reshape(places, [places.size]), columns, math.prod(padded), ops.Add)
    limits = (batch, channels, *(w.low + n for w, n in zip(window, extents)))
    image = ops.reshape(image, (batch, channels, *padded))
    return ops.slice_box(image, (0, 0, *(w.low for w in window)), limits)
