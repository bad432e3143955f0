"""Fourier transforms, in which a last axis holds real and imaginary parts, and mel filters."""

from __future__ import annotations

from tensorweld.frontends.layers.broadcasting import broadcast_along
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F64


def _transform(op: Op, x: Value, length: int, inverts: bool) -> Value:
    """Along the axis before the parts, which is first cut or padded to fit the length."""
    op.require(x.shape[-1] in (1, 2), f"the last axis of {x.type} must have 1 or 2 parts")
    op.require(length > 0, "the length must be positive")
    is_half = op["onesided"]
    taken = length // 2 + 1 if is_half and inverts else length
    # A signal's mean can dwarf its other bins, and ONNX expects those to be accurate all the same.
    wide = ops.pad_axis(
        ops.widened(x) if inverts else ops.convert(x, F64), -2, 0, taken - x.shape[-2]
    )
    parts = [ops.slice_axis(wide, x.rank - 1, n, n + 1) for n in range(x.shape[-1])]
    real, *others = (ops.reshape(part, wide.shape[:-1]) for part in parts)
    if is_half and not inverts:
        op.require(not others, "only a real signal has a one-sided transform")
        y = ops.Fft(real, "RFFT", (length,))
    else:
        signal = ops.Complex(real, others[0] if others else ops.splat(0, real.type))
        y = ops.Fft(signal, "IRFFT" if is_half else "IFFT" if inverts else "FFT", (length,))
    stacked = ops.concat(
        [ops.reshape(part, (*y.shape, 1)) for part in ops.complex_parts(y)], y.rank
    )
    return ops.convert(stacked, x.dtype)


@imports("DFT")
def fourier_transform(op: Op) -> Value:
    x, inverts = op.input(0), bool(op["inverse"])
    axis = op.axis((op.ints(2, "axis") or [-2])[0], x.rank)
    op.require(axis < x.rank - 1, "the last axis holds the parts of each number")
    usual = 2 * (x.shape[axis] - 1) if inverts and op["onesided"] else x.shape[axis]
    (length,) = op.ints(1) or [usual]
    order = (*ops.other_axes(x.rank - 1, (axis,)), axis, x.rank - 1)
    y = _transform(op, ops.transpose(x, order), length, inverts)
    return ops.transpose(y, map(order.index, range(x.rank)))


@imports("STFT")
def short_time_transform(op: Op) -> Value:
    x, step, window = op.input(0), op.array(1).item(), op.optional(2)
    x = x if x.rank == 3 else ops.reshape(x, (*x.shape, 1))
    (length,) = op.ints(3) or [x.shape[1] if window is None else window.size]
    op.require(step > 0 and length <= x.shape[1], f"{x.type} has no frames of {length}")
    shape = (x.shape[1] - length) // step + 1, length
    frames = ops.take(x, ops.iota(shape, 0) * step + ops.iota(shape, 1), 1)
    if window is not None:
        frames *= broadcast_along(window, 2, frames.shape)
    return _transform(op, frames, length, inverts=False)


@imports("MelWeightMatrix")
def mel_weights(op: Op) -> Value:
    """Triangles whose corners are evenly spaced in log(1 + hertz / 700)."""
    filters, length = op.array(0).item(), op.array(1).item()
    shape = length // 2 + 1, filters
    rate, low, high = (
        broadcast_along(ops.convert(op.input(at), F64), 0, shape) for at in (2, 3, 4)
    )
    low, high = ops.Log1p(low / 700), ops.Log1p(high / 700)
    pitches = (low + (high - low) * (ops.iota(shape, 1, F64) + n) / (filters + 2) for n in range(3))
    left, peak, right = (ops.Floor(ops.Expm1(x) * 700 * (length + 1) / rate) for x in pitches)
    at = ops.iota(shape, 0, F64)
    slope = ops.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    weights = ops.where(at.eq(peak), 1, ops.Max(slope, ops.splat(0, slope.type)))
    return ops.convert(weights, op.dtype("output_datatype"))
