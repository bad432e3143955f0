"""FFTs, as `FftColumns` between steps that fuse with their neighbours.

Columns are transformed side by side in vector lanes, so the work here is to give every transform
many short columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.fourier import (
    bluestein_tables,
    convolution_length,
    roots_of_unity,
    small_factors,
)
from tensorweld.ir.types import Array
from tensorweld.legalize.lowering import BEFORE_SPLITTING, Context, Lowered, lowers

_LONGEST_COLUMN, _LONGEST_OF_MANY = 1024, 4096
"""A vector's worth of the longest columns, twice over, fills half a MiB."""
_FEWEST_LANES, _MANY_LANES = 6, 64
_LARGEST_TABLE = 1 << 14


@lowers(ops.Fft, table=BEFORE_SPLITTING)
def _fft(op: ops.Fft, context: Context) -> Lowered:
    if op.size == 0 or op.x.size == 0:
        return ops.splat(0, op.type)
    *others, last = range(op.rank - len(op.lengths), op.rank)
    if op.kind in ("FFT", "RFFT"):
        z = _forward(op.x, last, context) if op.kind == "FFT" else _from_real(op.x, context)
        for axis in others:
            z = _forward(z, axis, context)
        return z
    z = op.x
    for axis in others:
        z = _backward(z, axis, context)
    z = _backward(z, last, context) if op.kind == "IFFT" else _to_real(z, op.lengths[-1], context)
    return _scaled(z, 1 / math.prod(op.lengths))


def _scaled(z: Value, factor: float) -> Value:
    if not z.dtype.is_complex:
        return z * factor
    return ops.Complex(ops.Real(z) * factor, ops.Imag(z) * factor)


def _swapped(z: Value) -> Value:
    return ops.Complex(ops.Imag(z), ops.Real(z))


def _times(z: Value, table: Array, *axes: int) -> Value:
    return z * ops.broadcast(ops.constant(table.astype(z.dtype.numpy)), z.shape, axes)


def _backward(z: Value, axis: int, context: Context) -> Value:
    """The inverse, but for its scale."""
    return _swapped(_forward(_swapped(z), axis, context))


def _forward(z: Value, axis: int, context: Context) -> Value:
    matrices = math.prod(z.shape[:axis]), z.shape[axis], math.prod(z.shape[axis + 1 :])
    return ops.reshape(_along_columns(ops.reshape(z, matrices), context), z.shape)


def _fits_panels(batch: int, n: int, columns: int, context: Context) -> bool:
    """Whether there are columns to fill vectors, and a panel of them stays in cache."""
    are_many = context.has_routines and batch * columns >= _MANY_LANES
    fills_lanes = (batch if columns == 1 else columns) >= _FEWEST_LANES
    return fills_lanes and n <= (_LONGEST_OF_MANY if are_many else _LONGEST_COLUMN)


def _convolves_in_panels(batch: int, n: int, columns: int, context: Context) -> bool:
    """Whether the routine can do Bluestein's method itself, in cache."""
    return context.has_routines and _fits_panels(batch, convolution_length(n), columns, context)


def _along_columns(z: Value, context: Context) -> Value:
    batch, n, columns = z.shape
    if n == 1:
        return z
    if not small_factors(n):
        if not _convolves_in_panels(batch, n, columns, context):
            rows = _middle_divisor(n)
            if rows > 1 and _convolves_in_panels(batch, n // rows, rows * columns, context):
                return _cooley_tukey(z, rows, context)
            return _bluestein(z, context)
    elif not _fits_panels(batch, n, columns, context):
        rows = _middle_divisor(n)
        if n > _LONGEST_COLUMN or (rows > 1 and rows * columns >= _FEWEST_LANES):
            return _cooley_tukey(z, rows, context)
    return ops.Complex(*ops.FftColumns((ops.Real(z), ops.Imag(z))).results)


def _has_hartley(batch: Sequence[int], n: int, context: Context) -> bool:
    fits = n > 1 and _fits_panels(math.prod(batch), n, 1, context)
    return context.has_routines and fits and bool(small_factors(n))


def _hartley(x: Value) -> Value:
    """Along the last axis. It is its own inverse, but for the scale."""
    signals = ops.reshape(x, (x.size // x.shape[-1], x.shape[-1], 1))
    return ops.reshape(ops.FftColumns((signals,)).results[0], x.shape)


def _middle_divisor(n: int) -> int:
    return next(divisor for divisor in range(math.isqrt(n), 0, -1) if n % divisor == 0)


def _cooley_tukey(z: Value, rows: int, context: Context) -> Value:
    """Each column as a matrix: transform its columns, apply twiddles, and transform its rows."""
    batch, n, columns = z.shape
    width = n // rows
    z = _forward(ops.reshape(z, (batch, rows, width, columns)), 1, context)
    # A large table of twiddle factors is the product of two small ones.
    groups = _middle_divisor(width) if n > _LARGEST_TABLE else 1
    z, down = ops.reshape(z, (batch, rows, groups, width // groups, columns)), np.arange(rows)
    z = _times(z, roots_of_unity(np.outer(down, range(width // groups)), n), 1, 3)
    if groups > 1:
        z = _times(z, roots_of_unity(np.outer(down, range(0, width, width // groups)), n), 1, 2)
    z = ops.transpose(ops.reshape(z, (batch, rows, width, columns)), (0, 2, 1, 3))
    return ops.reshape(_forward(z, 1, context), (batch, n, columns))


def _bluestein(z: Value, context: Context) -> Value:
    """Bluestein's method for any length: a convolution with a chirp."""
    n = z.shape[1]
    chirp, kernel = bluestein_tables(n)
    spectrum = _forward(ops.pad_axis(_times(z, chirp, 1), 1, 0, len(kernel) - n), 1, context)
    convolved = _backward(_times(spectrum, kernel, 1), 1, context)
    return _times(ops.slice_axis(convolved, 1, 0, n), chirp, 1)


def _from_real(x: Value, context: Context) -> Value:
    """The even and the odd elements are the parts of one transform of half the length."""
    *batch, n = x.shape
    last, half = len(batch), n // 2
    if n % 2 and _has_hartley(batch, n, context):
        h = _hartley(x) * 0.5
        upper = ops.Reverse(ops.slice_axis(h, last, half + 1, n), (last,))
        mirrored = ops.concat([ops.slice_axis(h, last, 0, 1), upper], last)
        lower = ops.slice_axis(h, last, 0, half + 1)
        return ops.Complex(mirrored + lower, mirrored - lower)
    if n % 2:
        spectrum = _forward(ops.Complex(x, ops.splat(0, x.type)), last, context)
        return ops.slice_axis(spectrum, last, 0, half + 1)
    pairs = ops.reshape(x, (*batch, half, 2))
    parts = (ops.reshape(ops.slice_axis(pairs, last + 1, k, k + 1), (*batch, half)) for k in (0, 1))
    z = _forward(ops.Complex(*parts), last, context)
    z = ops.concat([z, ops.slice_axis(z, last, 0, 1)], last)
    return _scaled(_with_mirror_image(z, -1j * roots_of_unity(np.arange(half + 1), n)), 0.5)


def _to_real(z: Value, n: int, context: Context) -> Value:
    """The inverse of `_from_real`, but for its scale. What must be real is taken to be."""
    last, half = z.rank - 1, n // 2
    place = ops.iota(z.shape, last)
    z = ops.Complex(ops.Real(z), ops.where(place.eq(0) | (place * 2).eq(n), 0, ops.Imag(z)))
    if n % 2:
        mirrored = ops.conjugate(ops.Reverse(ops.slice_axis(z, last, 1, half + 1), (last,)))
        z = ops.concat([z, mirrored], last)
        if _has_hartley(z.shape[:-1], n, context):
            return _hartley(ops.Real(z) - ops.Imag(z))
        return ops.Real(_backward(z, last, context))
    z = _with_mirror_image(z, 1j * roots_of_unity(-np.arange(half + 1), n))
    z = _backward(ops.slice_axis(z, last, 0, half), last, context)
    parts = [ops.reshape(part(z), (*z.shape, 1)) for part in (ops.Real, ops.Imag)]
    return ops.reshape(ops.concat(parts, z.rank), (*z.shape[:-1], n))


def _with_mirror_image(z: Value, twiddles: Array) -> Value:
    mirrored = ops.conjugate(ops.Reverse(z, (z.rank - 1,)))
    return z + mirrored + _times(z - mirrored, twiddles, z.rank - 1)
