"""FFTs, as `FftColumns` between steps that fuse with their neighbours.

Columns are transformed side by side in vector lanes, so the work here is to give every transform
many short columns.
"""

from __future__ import annotations

import math

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.fourier import small_factors
from tensorweld.ir.types import Array
from tensorweld.legalize.lowering import BEFORE_SPLITTING, Context, Lowered, lowers

_LONGEST_COLUMN = 1024
"""A vector's worth of such columns, twice over, fills a quarter of a MiB."""
_FEWEST_LANES = 6
_LARGEST_TABLE = 1 << 14


@lowers(ops.Fft, table=BEFORE_SPLITTING)
def _fft(op: ops.Fft, context: Context) -> Lowered:
    if op.size == 0 or op.x.size == 0:
        return ops.splat(0, op.type)
    *others, last = range(op.rank - len(op.lengths), op.rank)
    if op.kind in ("FFT", "RFFT"):
        z = _forward(op.x, last) if op.kind == "FFT" else _from_real(op.x)
        for axis in others:
            z = _forward(z, axis)
        return z
    z = op.x
    for axis in others:
        z = _backward(z, axis)
    z = _backward(z, last) if op.kind == "IFFT" else _to_real(z, op.lengths[-1])
    return _scaled(z, 1 / math.prod(op.lengths))


def _scaled(z: Value, factor: float) -> Value:
    if not z.dtype.is_complex:
        return z * factor
    return ops.Complex(ops.Real(z) * factor, ops.Imag(z) * factor)


def _swapped(z: Value) -> Value:
    return ops.Complex(ops.Imag(z), ops.Real(z))


def _times(z: Value, table: Array, *axes: int) -> Value:
    return z * ops.broadcast(ops.constant(table.astype(z.dtype.numpy)), z.shape, axes)


def _roots(powers: Array, n: int) -> Array:
    """Powers of the root of unity. Whole quarter turns are exact."""
    quarters = (8 * powers + n) // (2 * n)
    rest = np.exp(-0.5j * np.pi * (4 * powers - quarters * n) / n)
    return np.asarray(rest * np.array([1, -1j, -1, 1j])[quarters % 4])


def _backward(z: Value, axis: int) -> Value:
    """The inverse, but for its scale."""
    return _swapped(_forward(_swapped(z), axis))


def _forward(z: Value, axis: int) -> Value:
    matrices = math.prod(z.shape[:axis]), z.shape[axis], math.prod(z.shape[axis + 1 :])
    return ops.reshape(_along_columns(ops.reshape(z, matrices)), z.shape)


def _along_columns(z: Value) -> Value:
    batch, n, columns = z.shape
    if n == 1:
        return z
    if not small_factors(n):
        return _bluestein(z)
    rows = _middle_divisor(n)
    fills_lanes = (batch if columns == 1 else columns) >= _FEWEST_LANES
    if n > _LONGEST_COLUMN or (not fills_lanes and rows * columns >= _FEWEST_LANES):
        return _cooley_tukey(z, rows)
    return ops.Complex(*ops.FftColumns(ops.Real(z), ops.Imag(z)).results)


def _middle_divisor(n: int) -> int:
    return next(divisor for divisor in range(math.isqrt(n), 0, -1) if n % divisor == 0)


def _cooley_tukey(z: Value, rows: int) -> Value:
    """Each column as a matrix: transform its columns, apply twiddles, and transform its rows."""
    batch, n, columns = z.shape
    width = n // rows
    z = _forward(ops.reshape(z, (batch, rows, width, columns)), 1)
    # A large table of twiddle factors is the product of two small ones.
    groups = _middle_divisor(width) if n > _LARGEST_TABLE else 1
    z, down = ops.reshape(z, (batch, rows, groups, width // groups, columns)), np.arange(rows)
    z = _times(z, _roots(np.outer(down, range(width // groups)), n), 1, 3)
    if groups > 1:
        z = _times(z, _roots(np.outer(down, range(0, width, width // groups)), n), 1, 2)
    z = ops.transpose(ops.reshape(z, (batch, rows, width, columns)), (0, 2, 1, 3))
    return ops.reshape(_forward(z, 1), (batch, n, columns))


def _bluestein(z: Value) -> Value:
    """Bluestein's method for any length: a convolution with a chirp, at a convenient length."""
    n = z.shape[1]
    padded = min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = _roots(np.arange(n) ** 2 % (2 * n), 2 * n)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _forward(ops.pad_axis(_times(z, chirp, 1), 1, 0, padded - n), 1)
    convolved = _backward(_times(spectrum, np.fft.fft(kernel) / padded, 1), 1)
    return _times(ops.slice_axis(convolved, 1, 0, n), chirp, 1)


def _from_real(x: Value) -> Value:
    """The even and the odd elements are the parts of one transform of half the length."""
    *batch, n = x.shape
    last, half = len(batch), n // 2
    if n % 2:
        spectrum = _forward(ops.Complex(x, ops.splat(0, x.type)), last)
        return ops.slice_axis(spectrum, last, 0, half + 1)
    pairs = ops.reshape(x, (*batch, half, 2))
    parts = (ops.reshape(ops.slice_axis(pairs, last + 1, k, k + 1), (*batch, half)) for k in (0, 1))
    z = _forward(ops.Complex(*parts), last)
    z = ops.concat([z, ops.slice_axis(z, last, 0, 1)], last)
    return _scaled(_with_mirror_image(z, -1j * _roots(np.arange(half + 1), n)), 0.5)


def _to_real(z: Value, n: int) -> Value:
    """The inverse of `_from_real`, but for its scale. What must be real is taken to be."""
    last, half = z.rank - 1, n // 2
    place = ops.iota(z.shape, last)
    z = ops.Complex(ops.Real(z), ops.where(place.eq(0) | (place * 2).eq(n), 0, ops.Imag(z)))
    if n % 2:
        mirrored = ops.conjugate(ops.Reverse(ops.slice_axis(z, last, 1, half + 1), (last,)))
        return ops.Real(_backward(ops.concat([z, mirrored], last), last))
    z = _with_mirror_image(z, 1j * _roots(-np.arange(half + 1), n))
    z = _backward(ops.slice_axis(z, last, 0, half), last)
    parts = [ops.reshape(part(z), (*z.shape, 1)) for part in (ops.Real, ops.Imag)]
    return ops.reshape(ops.concat(parts, z.rank), (*z.shape[:-1], n))


def _with_mirror_image(z: Value, twiddles: Array) -> Value:
    mirrored = ops.conjugate(ops.Reverse(z, (z.rank - 1,)))
    return z + mirrored + _times(z - mirrored, twiddles, z.rank - 1)
