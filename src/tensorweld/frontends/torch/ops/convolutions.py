"""Convolutions, transposed convolutions and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.layers.windows import Window, convolve, mirrored
from tensorweld.frontends.torch.op import Op, wide
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import Shape

Sizes = Sequence[int]


def window_of(sizes: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes) -> Window:
    """One number may stand for all axes."""
    each = ([*x] * (len(sizes) // len(x)) for x in (strides, padding, dilations))
    return tuple(
        ops.WindowAxis(n, step, pad, pad, 1, gap) for n, step, pad, gap in zip(sizes, *each)
    )


def _forward(x: Value, kernel: Value, window: Window, groups: int, shape: Shape) -> Value:
    y = convolve(x, kernel, window, groups, wide(x.dtype))
    return ops.slice_box(y, [0] * y.rank, shape)  # Output padding may leave room for a step more.


def _transposed(x: Value, kernel: Value, window: Window, groups: int, shape: Shape) -> Value:
    """The gradient of the input, which has this shape, of a convolution whose result is like x."""
    reverse = []
    for w, steps, extent in zip(window, x.shape[2:], shape[2:]):
        low = dilated(w.size, w.dilation) - 1 - w.low
        high = extent + w.low - dilated(steps, w.stride)
        reverse.append(ops.WindowAxis(w.size, 1, low, high, w.stride, w.dilation))
    return convolve(x, mirrored(kernel, groups), tuple(reverse), groups, wide(x.dtype))


def _kernel_gradient(x: Value, grad: Value, window: Window, groups: int) -> Value:
    """The result's gradient slides over the input, and the batch is what is summed."""
    sliding = []
    for w, steps, extent in zip(window, grad.shape[2:], x.shape[2:]):
        high = dilated(w.size, w.dilation) + dilated(steps, w.stride) - 1 - extent - w.low
        sliding.append(ops.WindowAxis(steps, w.dilation, w.low, high, 1, w.stride))
    roles = 1, 0, *range(2, x.rank)
    dims = ops.ConvDims(roles, roles, roles)
    return ops.Convolution(x, grad, dims, tuple(sliding), wide(x.dtype), 1, groups)


@imports("convolution _convolution")
def convolution(
    op: Op,
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
    *_: Any,
) -> Value:
    window = window_of(kernel.shape[2:], strides, padding, dilations)
    y = (_transposed if is_transposed else _forward)(x, kernel, window, groups, op.shape)
    return y if bias is None else y + ops.broadcast(ops.convert(bias, y.dtype), y.shape, [1])


@imports("convolution_backward")
def convolution_backward(
    op: Op,
    grad: Value,
    x: Value,
    kernel: Value,
    bias_shape: Any,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    window = window_of(kernel.shape[2:], strides, padding, dilations)
    pair = (grad, x) if is_transposed else (x, grad)
    back = _forward if is_transposed else _transposed
    summed = ops.other_axes(grad.rank, (1,))
    return [
        back(grad, kernel, window, groups, x.shape) if wanted[0] else None,
        _kernel_gradient(*pair, window, groups) if wanted[1] else None,
        ops.reduce(ops.Add, ops.convert(grad, wide(grad.dtype)), summed) if wanted[2] else None,
    ]
