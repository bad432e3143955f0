"""Products of quantized tensors, taken on their bytes.

The bytes are multiplied as they are, and the zero points come out through sums:
`sum((a - p) * (b - q)) = sum(a * b) - p * sum(b - q) - q * sum(a)`. The sums of a weight are taken
once, when the program is loaded.
"""

from __future__ import annotations

import math

from tensorweld.errors import ShapeError
from tensorweld.frontends.layers.broadcasting import broadcast_all, broadcast_along, broadcast_to
from tensorweld.frontends.layers.windows import (
    Window,
    convolve,
)
from tensorweld.frontends.onnx.matmul import matmul
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I16, I32, DType

_EXACT_IN_F32 = 2**24 // 255**2
"""Summands."""


def nonzero(zero: Value | None) -> Value | None:
    """A zero point, unless it is known to change nothing."""
    return None if ops.is_plus_zero(zero) else zero


def centred(x: Value, zero: Value | None, dtype: DType = I32) -> Value:
    x = ops.convert(x, dtype)
    return x if zero is None else x - broadcast_to(ops.convert(zero, dtype), x.shape)


def _less(total: Value, zero: Value, sums: Value) -> Value:
    return total - broadcast_to(ops.Mul(*broadcast_all(ops.convert(zero, I32), sums)), total.shape)


def integer_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """Each zero point broadcasts against its operand, and is the same along the sum."""
    a_zero, b_zero = nonzero(a_zero), nonzero(b_zero)
    if min(a.rank, b.rank) < 2:
        return matmul(centred(a, a_zero), centred(b, b_zero))
    total = matmul(a, b, I32)
    for zero, other, axis in ((a_zero, centred(b, b_zero), -2), (b_zero, centred(a, None), -1)):
        if zero is not None:
            axes = [axis % other.rank]
            total = _less(total, zero, ops.keep_dims(ops.reduce(ops.Add, other, axes), axes, other))
    return total


def per_channel(x: Value, rank: int) -> Value:
    return ops.reshape(x, (x.size, *[1] * (rank - 2)))


def integer_convolution(
    x: Value, kernel: Value, x_zero: Value | None, zeros: Value | None, window: Window, groups: int
) -> Value:
    """The kernel has one zero point, or one for each output channel."""
    if x_zero is not None and x_zero.size != 1:
        raise ShapeError(f"the input must have one zero point, not {x_zero.type}")
    x_zero, zeros = nonzero(x_zero), nonzero(zeros)
    x_zero, spread = (
        x_zero and ops.reshape(x_zero, ()),
        zeros and broadcast_along(zeros, 0, kernel.shape),
    )
    if kernel.shape[1] == 1 and math.prod(kernel.shape[2:]) <= _EXACT_IN_F32:
        # A dot instruction sums along channels, and a depthwise convolution does not.
        operands = centred(x, x_zero, F32), centred(kernel, spread, F32)
        return ops.convert(convolve(*operands, window, groups, F32), I32)
    if (x_zero or zeros) and any(w.base_dilation > 1 for w in window):
        # The taps that meet an element, and so their sum, differ from phase to phase.
        return convolve(centred(x, x_zero, I16), centred(kernel, spread, I16), window, groups, I32)
    if x_zero is not None:
        x = ops.pad(x, (0, 0, *(w.low for w in window)), (0, 0, *(w.high for w in window)), x_zero)
        window = tuple(w._replace(low=0, high=0) for w in window)
    total = convolve(x, kernel, window, groups, I32)
    if x_zero is not None:
        sums = ops.reduce(ops.Add, centred(kernel, spread), range(1, kernel.rank))
        total = _less(total, x_zero, per_channel(sums, x.rank))
    if zeros is not None:
        total = _less(total, per_channel(zeros, x.rank), _patch_sums(x, window, groups, total))
    return total


def _patch_sums(x: Value, window: Window, groups: int, result: Value) -> Value:
    """For each element of a convolution's result, the sum of the inputs that it has read."""
    (batch, channels, *space), (_, outputs, *steps) = x.shape, result.shape
    grouped = ops.reshape(ops.convert(x, I32), (batch, groups, channels // groups, *space))
    sums = ops.reduce(ops.Add, grouped, [2])
    sums = ops.reduce_window(ops.Add, sums, (ops.WindowAxis(1),) * 2 + window)
    shape = batch, groups, outputs // groups, *steps
    return ops.reshape(ops.broadcast(sums, shape, ops.other_axes(len(shape), (2,))), result.shape)
