"""Ops whose results are exact, but that processors have no instruction for."""

from __future__ import annotations

import math

import ml_dtypes

from tensorweld.ir.node import Value
from tensorweld.ir.ops import (
    Abs,
    Compare,
    Floor,
    ReducePrecision,
    SlowPath,
    While,
    bitcast,
    convert,
    where,
)
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F32
from tensorweld.maths.floats import bits, flip_sign, fma, format_of, is_negative, sign_of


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
    return where(op.x.ne(op.x), op.x, result)


def _exact_quotients(x: Value) -> float:
    """Under this, a rounded quotient is at most one more than the true whole quotient."""
    return 2.0 ** format_of(x.dtype).mantissa


def _short_remainder(x: Value, y: Value) -> Value:
    """For x and y that are not negative, and whose quotient is under `_exact_quotients`."""
    guess = Floor(x / y)
    # The sign, unlike the value, survives a flush to zero.
    quotient = where(is_negative(fma(-guess, y, x)), guess - 1, guess)
    return where(x < y, x, fma(-quotient, y, x))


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


def remainder(x: Value, y: Value) -> Value:
    size, divisor = Abs(x), Abs(y)
    long = (size / divisor >= _exact_quotients(x)) & (divisor > 0) & (size < math.inf)
    slow = Region.of(scalar_parameters([x.dtype] * 2), _long_remainder)
    rest = SlowPath(long, _short_remainder(size, divisor), (size, divisor), slow)
    return flip_sign(rest, sign_of(x))


def is_finite(x: Value) -> Value:
    return Abs(x) < math.inf
