"""Ops whose results are exact, but that processors have no instruction for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import cast

import ml_dtypes
import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops import (
    Abs,
    Compare,
    Floor,
    ReducePrecision,
    SlowPath,
    Splat,
    While,
    bitcast,
    convert,
    where,
)
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BF16, F16, F32, DType
from tensorweld.maths.floats import (
    bits,
    flip_sign,
    fma,
    format_of,
    is_negative,
    like,
    pattern,
    sign_of,
    split,
)

_MODERATE = 2.0**60
_NEAR = 16
"""More than the furthest miss that the error of a two-part reciprocal can bridge."""


def sign(x: Value) -> Value:
    positive = where(x > 0, 1, x)
    return where(x < 0, -1, positive) if x.dtype.is_float or x.dtype.is_signed else positive


def round_away(x: Value) -> Value:
    # Adding a whole half would round the float before 0.5 up to 1.
    under_half = 0.5 - 2.0 ** -(format_of(x.dtype).mantissa + 2)
    return flip_sign(Floor(Abs(x) + under_half), sign_of(x))


def ordered_bits(x: Value) -> Value:
    """An integer of the same width that is ordered as the float is in total order."""
    if ml_dtypes.finfo(x.dtype.numpy).min > 0:
        return bits(x)
    signed = bitcast(x, x.dtype.signed)
    return signed ^ (signed >> x.dtype.bits - 1 & signed.dtype.limits[1])


def compare_in_total_order(op: Compare) -> Value:
    key = bits if op.direction in ("EQ", "NE") else ordered_bits
    return Compare(key(op.x), key(op.y), op.direction)


def shift_right_rounding(word: Value, count: int, addend: int = 0) -> Value:
    """(word + addend) / 2^count, to the nearest even. `addend` is a multiple of 2^(count + 1)."""
    return word + (word >> count & 1) + ((1 << count - 1) - 1 + addend) >> count


def reduce_precision(op: ReducePrecision) -> Value:
    result, info = op.x, ml_dtypes.finfo(op.dtype.numpy)
    if (dropped := info.nmant - op.mantissa_bits) > 0:
        result = bitcast(shift_right_rounding(bits(result), dropped) << dropped, op.dtype)
    if op.exponent_bits < info.nexp:
        wide = convert(result, F32) if op.dtype.is_narrow else result
        size, top = Abs(wide), 2 ** (op.exponent_bits - 1)
        kept = where(size >= 2.0**top, math.inf, where(size < 2.0 ** (2 - top), 0, size))
        result = convert(flip_sign(kept, sign_of(wide)), op.dtype)
    if op.dtype in (F16, BF16):  # A test on the bits spares widening them.
        return where(bits(op.x) & 0x7FFF > pattern(math.inf, op.dtype), op.x, result)
    return where(op.x.ne(op.x), op.x, result)


def _exact_quotients(x: Value) -> float:
    """Under this, a rounded quotient is at most one more than the true whole quotient."""
    return 2.0 ** format_of(x.dtype).mantissa


def _corrected_remainder(x: Value, y: Value, guess: Value) -> Value:
    """The guess is the whole quotient, or one more."""
    # The sign, unlike the value, survives a flush to zero.
    rest = fma(-guess, y, x)
    return where(is_negative(rest), fma(1 - guess, y, x), rest)


def _short_remainder(x: Value, y: Value) -> Value:
    """For x and y that are not negative, and whose quotient is under `_exact_quotients`."""
    return where(x < y, x, _corrected_remainder(x, y, Floor(x / y)))


def _long_remainder(x: Value, y: Value) -> Value:
    """Long division, whose digits are as large as `_short_remainder` allows."""
    radix = _exact_quotients(x)
    (first,) = While.of(
        (y,), (x,), lambda step, x: x / step >= radix, lambda step, _: (step * radix,)
    ).results
    return While.of(
        (x, first),
        (y,),
        lambda _, step, y: step >= y,
        lambda rest, step, _: (_short_remainder(rest, step), step * (1 / radix)),
    ).results[0]


def is_moderate(divisor: Value) -> bool:
    """Whether it is a constant whose reciprocal is far from both ends of the range of floats."""
    is_constant = isinstance(divisor, Splat) and divisor.dtype.is_float
    return is_constant and 1 / _MODERATE < abs(cast(Splat, divisor).value) < _MODERATE


def remainder(x: Value, y: Value) -> Value:
    size = Abs(x)
    if isinstance(y, Splat) and is_moderate(y):
        divisor, most = like(abs(y.value), x), _exact_quotients(x) / 4
        (below,) = split(1 / Fraction(abs(y.value)), x.dtype, 1)
        above = float(np.nextafter(below, math.inf, dtype=x.dtype.numpy))
        short = _corrected_remainder(size, divisor, Floor(size * above))
        long = size >= abs(y.value) * most
    else:
        divisor = Abs(y)
        short = _short_remainder(size, divisor)
        long = (size / divisor >= _exact_quotients(x)) & (divisor > 0)
    slow = Region.of(scalar_parameters([x.dtype] * 2), _long_remainder)
    return flip_sign(SlowPath(long & (size < math.inf), short, (size, divisor), slow), sign_of(x))


@functools.lru_cache(1024)
def exact_reciprocal(divisor: float, dtype: DType) -> tuple[float, float] | None:
    """Floats for which fma(x, high, x * low) is x / divisor correctly rounded, if there are any.

    They have one sign, which keeps infinities and zeros. The formula errs by so little that only a
    quotient next to the midpoint of two floats can be misrounded, and each of those is tried.
    """
    if not 1 / _MODERATE < abs(divisor) < _MODERATE:
        return None
    high, low = (math.copysign(x, divisor) for x in split(1 / Fraction(abs(divisor)), dtype))
    check = Region.of(scalar_parameters([dtype]), lambda x: fma(x, high, x * low).eq(x / divisor))
    hardest = np.array([*near_midpoints(divisor, dtype)], dtype.numpy)
    return (high, low) if evaluate_each(check, hardest)[0].all() else None


def near_midpoints(divisor: float, dtype: DType) -> Iterator[int]:
    """Significands of p bits that, times 2^p or twice that, are nearly a multiple of its own."""
    top = 2 << format_of(dtype).mantissa
    y = int(math.frexp(abs(divisor))[0] * top)
    twos = y & -y
    odd = y // twos
    for scale, miss in itertools.product((top, 2 * top), range(twos, _NEAR + 1, twos)):
        for residue in miss, -miss:
            first = residue // twos * pow(scale // twos, -1, odd) % odd
            yield from (x for x in range(first, top, odd) if 2 * x >= top)


def is_finite(x: Value) -> Value:
    return Abs(x) < math.inf
