"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value


def _along(x: Value, axis: int, kind: str, length: int) -> Value:
    order = *ops.other_axes(x.rank, (axis,)), axis
    y = ops.Fft(ops.transpose(x, order), kind, (length,))
    return ops.transpose(y, map(order.index, range(x.rank)))


def _scaled(y: Value, lengths: Sequence[int], normalization: int, is_inverse: bool) -> Value:
    """PyTorch divides by the count to the power 0, 1/2 or 1. An inverse has divided already."""
    power = is_inverse - normalization / 2
    return y * int(math.prod(lengths)) ** power if power else y


@imports("_fft_c2c")
def complex_transform(
    op: Op, x: Value, axes: Sequence[int], normalization: int, is_forward: bool
) -> Value:
    for axis in axes:
        x = _along(x, axis, "FFT" if is_forward else "IFFT", x.shape[axis])
    return _scaled(x, [x.shape[axis] for axis in axes], normalization, not is_forward)


@imports("_fft_r2c")
def from_real(op: Op, x: Value, axes: Sequence[int], normalization: int, is_half: bool) -> Value:
    if not is_half:
        return complex_transform(op, ops.convert(x, op.dtype), axes, normalization, True)
    y = complex_transform(
        op, _along(widened(x), axes[-1], "RFFT", x.shape[axes[-1]]), axes[:-1], 0, True
    )
    return _scaled(y, [x.shape[axis] for axis in axes], normalization, False)


@imports("_fft_c2r")
def to_real(op: Op, x: Value, axes: Sequence[int], normalization: int, length: int) -> Value:
    x = ops.slice_axis(x, axes[-1], 0, length // 2 + 1)
    y = _along(complex_transform(op, x, axes[:-1], 2, False), axes[-1], "IRFFT", length)
    return _scaled(y, [y.shape[axis] for axis in axes], normalization, True)
