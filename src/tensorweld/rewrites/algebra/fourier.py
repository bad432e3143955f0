"""The spectrum of a real signal is Hermitian, so half of it is enough."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY
from tensorweld.rewrites.rule import fed_by, rule


def _is_worth_halving(op: ops.Fft, context: Context) -> bool:
    return context.native and op.size >= HEAVY and op.lengths[-1] > 8


def _reflected(z: Value, axes: range) -> Value:
    """The element at -k, modulo the extents."""
    for axis in axes:
        rest = ops.Reverse(ops.slice_axis(z, axis, 1, z.shape[axis]), (axis,))
        z = ops.concat([ops.slice_axis(z, axis, 0, 1), rest], axis)
    return z


@rule(ops.Fft, needs=Numerics.DEFAULT)
@fed_by(ops.Convert)
def fft_of_real(op: ops.Fft, context: Context) -> Value | None:
    """The FFT of a real signal is its RFFT, followed by the mirror image of that."""
    if op.kind != "FFT" or not isinstance(op.x, ops.Convert) or op.x.x.dtype.is_complex:
        return None
    if not _is_worth_halving(op, context):
        return None
    half, last = ops.Fft(ops.convert(op.x.x, op.dtype.real), "RFFT", op.lengths), op.rank - 1
    inner = ops.Reverse(ops.slice_axis(half, last, 1, (op.lengths[-1] + 1) // 2), (last,))
    mirrored = _reflected(inner, range(op.rank - len(op.lengths), last))
    return ops.concat([half, ops.conjugate(mirrored)], last)


@rule(ops.Real, needs=Numerics.DEFAULT)
@fed_by(ops.Fft)
def real_of_ifft(op: ops.Real, context: Context) -> Value | None:
    """The real part of an IFFT is the IRFFT of the spectrum's Hermitian part."""
    inverse = op.x
    if not isinstance(inverse, ops.Fft) or inverse.kind != "IFFT":
        return None
    if not _is_worth_halving(inverse, context) or not context.used_once(inverse):
        return None
    z, last, n = inverse.x, op.rank - 1, inverse.lengths[-1]
    upper = ops.Reverse(ops.slice_axis(z, last, n - n // 2, n), (last,))
    mirrored = ops.concat([ops.slice_axis(z, last, 0, 1), upper], last)
    mirrored = _reflected(mirrored, range(op.rank - len(inverse.lengths), last))
    doubled = ops.slice_axis(z, last, 0, n // 2 + 1) + ops.conjugate(mirrored)
    return ops.Fft(doubled, "IRFFT", inverse.lengths) * 0.5
