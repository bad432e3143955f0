"""exp and the functions made from it. Each writes x as n ln 2 + r and scales a polynomial in r."""

from __future__ import annotations

from fractions import Fraction

from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, bitcast, where
from tensorweld.maths.coefficients import EXP, EXP2, EXPM1, TANH
from tensorweld.maths.doubleword import DoubleWord, fast_two_sum
from tensorweld.maths.floats import (
    at_least,
    at_most,
    bits,
    fma,
    format_of,
    like,
    multiply_add,
    polynomial,
    power_of_two,
    reduce_argument,
)

LN2 = Fraction("0.69314718055994530941723212145817656807550013436")


def _clamp_to_range(x: Value, unit: float) -> Value:
    """Past these ends, 2^(x / unit) is 0 or infinite.

    At the lower one `_scale` multiplies by 0 itself. So a masked score of attention does not
    underflow, which is slow on processors that keep subnormals in microcode.
    """
    form = format_of(x.dtype)
    return at_most(at_least(x, -2 * form.bias * unit), (form.bias + 2) * unit)


def _scale(x: Value, twice_biased: Value) -> Value:
    """x 2^n, in two halves so that it overflows and underflows gradually."""
    mantissa = format_of(x.dtype).mantissa
    first = twice_biased >> 1 << mantissa
    second = (twice_biased << mantissa) - first
    return x * bitcast(first, x.dtype) * bitcast(second, x.dtype)


def _reduce_whole_range(x: Value) -> tuple[Value, Value]:
    return reduce_argument(_clamp_to_range(x, float(LN2)), LN2, 2, 2 * format_of(x.dtype).bias)


def _reduce_to_fraction(x: Value, offset: int) -> tuple[Value, Value]:
    """2^r for the r in x = n + r; and a word ending in n + offset."""
    rounder = format_of(x.dtype).rounder + offset
    shifted = x + rounder
    r = x - (shifted - rounder)
    return multiply_add(polynomial(r, EXP2), r, 1), bits(shifted)


def exp(x: Value) -> Value:
    r, n = _reduce_whole_range(x)
    return _scale(multiply_add(polynomial(r, EXP), r, 1), n)


def usual_exp(x: Value) -> tuple[Value, Value]:
    """Whether the result is a normal number, and if so `exp`'s bits by a shorter chain."""
    bias = format_of(x.dtype).bias
    r, n = reduce_argument(x, LN2, 2, bias - 1)  # An even offset breaks ties as `exp` does.
    result = multiply_add(polynomial(r, EXP), r, 1) * power_of_two(n + 1, x.dtype)
    return Abs(x) < (bias - 3) * float(LN2), result


def scaled_exp(x: Value, n: Value) -> Value:
    """exp(x) 2^n, for a small x and a word that ends in n, which is within twice the bias."""
    r, more = reduce_argument(x, LN2, 2, 2 * format_of(x.dtype).bias)
    return _scale(multiply_add(polynomial(r, EXP), r, 1), n + more)


def exp_precisely(x: DoubleWord) -> Value:
    """Within one ULP, and so exact wherever a float holds the result."""
    r, n = _reduce_whole_range(x.high)
    # Where x was clamped, its low word means nothing.
    low = where(Abs(x.high) < format_of(r.dtype).bias, x.low, 0)
    head = fast_two_sum(like(1, r), r)
    curve = r * r * polynomial(r, EXPM1)
    return _scale(head.high + (fma(low, head.high + curve, head.low) + curve), n)


def exp2(x: Value) -> Value:
    return _scale(*_reduce_to_fraction(_clamp_to_range(x, 1), 2 * format_of(x.dtype).bias))


def one_minus_exp2(x: Value) -> Value:
    """For an x whose power of two is a normal number."""
    fraction, n = _reduce_to_fraction(x, format_of(x.dtype).bias)
    return fma(-fraction, power_of_two(n, x.dtype), 1)


def expm1(x: Value) -> Value:
    form = format_of(x.dtype)
    inside = at_most(at_least(x, -form.mantissa), (form.bias + 1.25) * float(LN2))
    r, n = reduce_argument(inside, LN2, 2, form.bias - 1)
    half_scale = power_of_two(n, x.dtype)  # 2^n itself may overflow where the result does not
    half = fma(fma(r * r, polynomial(r, EXPM1), r), half_scale, half_scale - 0.5)
    return where(Abs(x) < 2.0 ** -(form.mantissa + 2), x, half + half)


def logistic(x: Value) -> Value:
    """2^n / (2^n + exp(-r)), with both terms lifted so that a subnormal result is still right."""
    form = format_of(x.dtype)
    lift = form.mantissa + 8
    inside = at_most(at_least(x, -(form.bias + form.mantissa + 1) * float(LN2)), form.mantissa)
    r, n = reduce_argument(inside, LN2, 2, form.bias + lift)
    mirrored = {x.dtype.bits: [-c * (-1) ** k for k, c in enumerate(EXP[x.dtype.bits])]}
    scale = power_of_two(n, x.dtype)
    return scale / (scale + multiply_add(polynomial(r, mirrored, 2.0**lift), r, 2.0**lift))


def tanh(x: Value) -> Value:
    """The addition formula, on tanh(r) and tanh(n ln 2 / 2) = (2^n - 1) / (2^n + 1)."""
    form = format_of(x.dtype)
    saturated = form.mantissa / 2
    # One part of the period is enough: its error grows with n, but the slope falls much faster.
    r, n = reduce_argument(at_most(at_least(x, -saturated), saturated), LN2 / 2, 1, form.bias)
    square = r * r
    small = r * multiply_add(polynomial(square, TANH), square, 1)
    scale = power_of_two(n, x.dtype)
    above, below = 1 + scale, 1 - scale
    return fma(above, small, -below) / fma(-below, small, above)
