"""Convolutions, transposed convolutions and Col2Im."""

from __future__ import annotations

import math
from itertools import chain

from tensorweld.frontends.onnx.broadcasting import broadcast_along
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.scatters import scatter_last
from tensorweld.frontends.onnx.table import imports
from tensorweld.frontends.onnx.windows import (
    Window,
    convolve,
    per_axis,
    split_padding,
    stated_window,
    window_over,
)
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


@imports("Conv")
def convolution(op: Op) -> Value:
    x, kernel = op.input(0), op.input(1)
    window = window_over(op, x.shape[2:], kernel.shape[2:])
    return _biased(op, convolve(x, kernel, window, op["group"], _summed_type(op)))


def _spread(op: Op, window: Window) -> Value:
    """The full transposed convolution, before cropping.

    Where the stride divides the kernel, each remainder of an output's place takes its own part of
    the kernel. Those are computed as more channels, and no product with a zero is left.
    """
    x, kernel, groups, rank = op.input(0), op.input(1), op["group"], len(window)
    inputs, outputs = kernel.shape[:2]
    phases = [w.stride if w.dilation == 1 and w.size % w.stride == 0 else 1 for w in window]
    plain = []
    for w, count in zip(window, phases):
        size, border = w.size // count, dilated(w.size // count, w.dilation) - 1
        plain.append(ops.WindowAxis(size, 1, border, border, w.stride // count, w.dilation))
    sizes = [w.size for w in plain]
    kernel = ops.reshape(kernel, (groups, inputs // groups, outputs, *chain(*zip(sizes, phases))))
    taps, parts = range(3, kernel.rank, 2), range(4, kernel.rank, 2)
    kernel = ops.transpose(ops.Reverse(kernel, tuple(taps)), (0, *parts, 2, 1, *taps))
    kernel = ops.reshape(kernel, (groups * math.prod(phases) * outputs, inputs // groups, *sizes))
    y = convolve(x, kernel, tuple(plain), groups, _summed_type(op))
    batch, _, *steps = y.shape
    y = ops.reshape(y, (batch, groups, *phases, outputs, *steps))
    y = ops.transpose(y, (0, 1, rank + 2, *chain(*((rank + 3 + a, 2 + a) for a in range(rank)))))
    return ops.reshape(y, (batch, groups * outputs, *map(math.prod, zip(steps, phases))))


@imports("ConvTranspose")
def transposed_convolution(op: Op) -> Value:
    x, kernel, mode = op.input(0), op.input(1), op["auto_pad"]
    op.require(x.rank == kernel.rank > 2, f"{kernel.type} is no kernel for {x.type}")
    window, rank = stated_window(op, kernel.shape[2:]), x.rank - 2
    wanted, extra = op.get("output_shape", ())[-rank:], per_axis(op, "output_padding", rank, 0)
    y, ends = _spread(op, window), [(0, 0)] * 2
    for axis, w in enumerate(window):
        low, high = w.low, w.high
        if wanted or mode.startswith("SAME"):
            extent = wanted[axis] if wanted else x.shape[2 + axis] * w.stride
            excess = y.shape[2 + axis] + extra[axis] - extent
            low, high = split_padding(excess, mode) if excess > 0 else (0, excess)
        ends.append((-low, extra[axis] - high))
    lows, highs = zip(*ends)
    return _biased(op, ops.pad(y, lows, highs))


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
