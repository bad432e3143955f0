"""Logarithms. Each scales x by a power of two into [sqrt(1/2), sqrt(2)), and takes 1 from it."""

from __future__ import annotations

import math
from fractions import Fraction

from tensorweld.ir.node import Value
from tensorweld.ir.ops import Convert, bitcast, where
from tensorweld.ir.types import F32, I32
from tensorweld.maths.coefficients import LOG1P, LOG1P_FRACTION, LOG_RATIO, LOG_RATIO_TAIL
from tensorweld.maths.doubleword import DoubleWord, fast_two_sum
from tensorweld.maths.exponentials import LN2
from tensorweld.maths.floats import (
    bits,
    fma,
    format_of,
    like,
    multiply_add,
    pattern,
    polynomial,
    split,
)


def _shift_toward_one(x: Value) -> tuple[Value, Value]:
    """The k that brings x 2^k near 1: as an addend to a float's bits, and as a float."""
    form = format_of(x.dtype)
    unit = 1 << form.mantissa
    distance = pattern(math.sqrt(0.5), x.dtype) + unit - 1 - bits(x)
    if x.dtype is F32:
        return distance & -unit, Convert(bitcast(distance, I32) >> form.mantissa, F32)
    # Before AVX-512, no x86 vector instruction converts or sign-extends 64-bit integers.
    zero = float(unit + 2048)
    count = bitcast(distance >> form.mantissa ^ pattern(zero, x.dtype), x.dtype) - zero
    return distance & -unit, count


def normalize(x: Value) -> tuple[Value, Value]:
    """f and k in x 2^k = 1 + f."""
    form = format_of(x.dtype)
    subnormal = x < form.tiny
    x = where(subnormal, x * 2.0**form.mantissa, x)
    addend, k = _shift_toward_one(x)
    return bitcast(bits(x) + addend, x.dtype) - 1, where(subnormal, k + form.mantissa, k)


def log_near_one(f: Value) -> Value:
    """log(1 + f). In double precision a division is cheaper than the terms that it saves."""
    if f.dtype is F32:
        return fma(f * f, polynomial(f, LOG1P), f)
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(polynomial(square, LOG_RATIO), square, -f), f)


def with_special_cases(x: Value, logarithm: Value) -> Value:
    """Extend a logarithm of positive finite x to all others."""
    edge = where(x.eq(0), -math.inf, like(math.nan, x))
    return where(x > 0, where(x < math.inf, logarithm, x), edge)


def log(x: Value) -> Value:
    f, k = normalize(x)
    return with_special_cases(x, fma(k, -float(LN2), log_near_one(f)))


def usual_log(x: Value) -> tuple[Value, Value]:
    """Whether x is a positive normal number, and if so `log`'s bits by a shorter chain."""
    addend, k = _shift_toward_one(x)
    f = bitcast(bits(x) + addend, x.dtype) - 1
    return (x >= format_of(x.dtype).tiny) & (x < math.inf), fma(k, -float(LN2), log_near_one(f))


def log2(x: Value) -> Value:
    f, k = normalize(x)
    return with_special_cases(x, fma(log_near_one(f), float(1 / LN2), -k))


def log1p(x: Value) -> Value:
    """The rounded 1 + x only chooses k. Then f = x 2^k - (1 - 2^k) loses nothing of x."""
    rounded = x + 1
    addend, k = _shift_toward_one(rounded)
    four_scales = bitcast(addend + pattern(4, x.dtype), x.dtype)  # 2^k itself may be subnormal
    f = bitcast(bits(x) + addend, x.dtype) - fma(four_scales, -0.25, 1)
    return with_special_cases(rounded, fma(k, -float(LN2), log_near_one(f)))


def log1p_of_fraction(x: Value) -> Value:
    """For a single from 0 to 1, or NaN, as in softplus: it needs no scaling and no special case."""
    return multiply_add(x * x, polynomial(x, LOG1P_FRACTION), x)


def log_precisely(x: Value) -> DoubleWord:
    """The logarithm of a positive finite x, with about 11 bits more than a float has."""
    f, k = normalize(x)
    inverse = 1 / (f + 2)
    high = f * inverse
    s = DoubleWord(high, fma(-high, f, fma(high, -2, f)) * inverse)
    square = s.times(s)
    two_thirds, rest = split(Fraction(2, 3), x.dtype)
    tail = fma(polynomial(square.high, LOG_RATIO_TAIL), square.high, rest)
    curve = square.times(s).times(fast_two_sum(like(two_thirds, x), tail))
    near_one = DoubleWord(s.high * 2, s.low * 2).plus_smaller(curve)
    whole = DoubleWord(*(like(-part, x) for part in split(LN2, x.dtype))).times(k)
    return fast_two_sum(*whole.plus_smaller(near_one))
