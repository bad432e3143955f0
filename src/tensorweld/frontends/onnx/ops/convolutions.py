"""Convolutions, and the ops that run one backwards."""

from __future__ import annotations

import math

from tensorweld.frontends.onnx.broadcasting import along
from tensorweld.frontends.onnx.folds import scattered
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.frontends.onnx.windows import (
    convolve,
    per_axis,
    split_padding,
    stated_window,
    window_over,
)
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import F32
from tensorweld.legalize.tensors import index_dtype, iota


def _biased(op: Op, x: Value, kernel: Value, window: tuple[ops.WindowAxis, ...]) -> Value:
    op.require(x.dtype is kernel.dtype, f"{x.type} and {kernel.type} differ in element type")
    y = convolve(x, kernel, window, op["group"], F32 if x.dtype.is_narrow else x.dtype)
    if (bias := op.optional(2)) is not None:
        y += along(ops.convert(bias, y.dtype), 1, y.shape)
    return ops.convert(y, x.dtype)


@imports("Conv")
def convolution(op: Op) -> Value:
    x, kernel = op.input(0), op.input(1)
    return _biased(op, x, kernel, window_over(op, x.shape[2:], kernel.shape[2:]))


@imports("ConvTranspose")
def transposed_convolution(op: Op) -> Value:
    x, kernel, groups, mode = op.input(0), op.input(1), op["group"], op["auto_pad"]
    inputs, outputs, *sizes = kernel.shape
    extents, rank = x.shape[2:], len(sizes)
    op.require(x.rank == kernel.rank > 2, f"{kernel.type} is no kernel for {x.type}")
    wanted, extra = op.get("output_shape", ())[-rank:], per_axis(op, "output_padding", rank, 0)
    window = []
    for axis, w in enumerate(stated_window(op, sizes)):
        border, low, high = dilated(w.size, w.dilation) - 1, w.low, w.high
        whole = dilated(extents[axis], w.stride) + border + extra[axis]
        if wanted or mode.startswith("SAME"):
            excess = whole - (wanted[axis] if wanted else extents[axis] * w.stride)
            low, high = split_padding(excess, mode) if excess > 0 else (0, excess)
        low, high = border - low, border - high + extra[axis]
        window.append(ops.WindowAxis(w.size, 1, low, high, w.stride, w.dilation))
    kernel = ops.Reverse(kernel, tuple(range(2, kernel.rank)))
    kernel = ops.reshape(kernel, (groups, inputs // groups, outputs, *sizes))
    kernel = ops.transpose(kernel, (0, 2, 1, *range(3, kernel.rank)))
    kernel = ops.reshape(kernel, (groups * outputs, inputs // groups, *sizes))
    return _biased(op, x, kernel, tuple(window))


@imports("Col2Im")
def columns_to_image(op: Op) -> Value:
    x, extents, sizes = op.input(0), op.ints(1) or [], op.ints(2) or []
    window = window_over(op, extents, sizes)
    grid = (*sizes, *(w.steps(n) for w, n in zip(window, extents)))
    batch, channels, blocks = x.shape[0], x.shape[1] // math.prod(sizes), grid[len(sizes) :]
    op.require(x.shape[2:] == (math.prod(blocks),), f"the image has {math.prod(blocks)} blocks")
    padded = [w.low + n + w.high for w, n in zip(window, extents)]
    dtype = index_dtype(math.prod(padded))
    places: Value = ops.full(grid, 0, dtype)
    for axis, (w, extent) in enumerate(zip(window, padded)):
        offsets, steps = iota(grid, axis, dtype), iota(grid, axis + len(sizes), dtype)
        places = places * extent + offsets * w.dilation + steps * w.stride
    image = scattered(
        ops.combiner(ops.Add, x.dtype),
        ops.full((batch, channels, math.prod(padded)), 0, x.dtype),
        ops.reshape(places, [places.size]),
        ops.reshape(x, (batch, channels, places.size)),
    )
    limits = (batch, channels, *(w.low + n for w, n in zip(window, extents)))
    image = ops.reshape(image, (batch, channels, *padded))
    return ops.slice_box(image, (0, 0, *(w.low for w in window)), limits)
