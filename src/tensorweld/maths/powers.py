"""Powers and roots."""

from __future__ import annotations

import functools
import math
import operator

from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, Floor, Pow, SlowPath, Splat, Sqrt, While, bitcast, convert, where
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F64, I32
from tensorweld.maths.doubleword import DoubleWord
from tensorweld.maths.exponentials import LN2, exp_precisely, scaled_exp
from tensorweld.maths.floats import (
    bits,
    flip_sign,
    fma,
    format_of,
    horner,
    like,
    pattern,
    sign_of,
)
from tensorweld.maths.logarithms import log_near_one, log_precisely, normalize, with_special_cases

_SHORT_EXPONENTS = {-3, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 2.5, 3, 4}  # three roundings at most
_MODERATE = 1.68  # below it, the power of any float is in the range of `scaled_exp`
_SAFE_POWER = 2.0**900  # up to it, and down to its reciprocal, a low word does not underflow
_UNROLLED_BITS = 6  # any larger power of 2 or more overflows, so programs seldom ask for one


class WholePower(Pow):
    """A float to a power that is known to be a whole number, of so many binary digits."""

    digits: int
    may_be_negative: bool


def rsqrt(x: Value) -> Value:
    return 1 / Sqrt(x)


def cbrt(x: Value) -> Value:
    """Refine a guess at the inverse root, which needs no division."""
    form, half = format_of(x.dtype), x.dtype.bits // 2
    small = Abs(x) < 2.0**-60  # lifted, so that neither it nor the last residual is subnormal
    size = where(small, Abs(x) * 2.0**72, Abs(x))
    # A float's bits are nearly linear in its logarithm.
    start = pattern(1, x.dtype) * 4 // 3 - int(0.066 * 2**form.mantissa)
    inverse = bitcast(start - (bits(size) >> half) * (2**half // 3), x.dtype)
    for terms in (3,) if x.dtype.bits == 32 else (3, 2):
        error = fma(-(size * inverse), inverse * inverse, 1)
        series = horner(error, [like(c, x) for c in (1 / 3, 2 / 9, 14 / 81)[:terms]])
        inverse = fma(inverse * error, series, inverse)
    square = inverse * inverse
    root = size * square
    root = fma(fma(-(root * root), root, size), square * (1 / 3), root)
    root = flip_sign(where(small, root * 2.0**-24, root), sign_of(x))
    return where((size > 0) & (size < math.inf), root, x)


def power(x: Value, y: Value) -> Value:
    if isinstance(y, Splat) and is_special_exponent(y):
        return (_short_power if y.value in _SHORT_EXPONENTS else _moderate_power)(x, y.value)
    return _integer_power(x, y) if x.dtype.is_integer else float_power(x, y, log_of_size(x))


def is_special_exponent(y: Splat) -> bool:
    """A moderate one has so many bits that no power but that of 1 needs to be exact."""
    if not y.dtype.is_float:
        return False
    return y.value in _SHORT_EXPONENTS or (abs(y.value) < _MODERATE and y.value * 1024 % 1 > 0)


def _moderate_power(x: Value, exponent: float) -> Value:
    """Only the power of two needs extra precision, and a multiply-add has that."""
    form, (f, k) = format_of(x.dtype), normalize(x)
    shifted = fma(k, -exponent, form.rounder)
    fraction = fma(k, -exponent, form.rounder - shifted)
    result = scaled_exp(fma(log_near_one(f), exponent, fraction * float(LN2)), bits(shifted))
    of_zero, of_infinity = (0.0, math.inf)[:: 1 if exponent > 0 else -1]
    edge = where(x.eq(0), of_zero, where(Abs(x).eq(math.inf), of_infinity, like(math.nan, x)))
    return where((x > 0) & (x < math.inf), result, edge)


def _short_power(x: Value, exponent: float) -> Value:
    """One factor at a time, so that nothing overflows or underflows before the result does."""
    whole, half = divmod(abs(exponent), 1)
    factors = [Abs(x) if half else x] * int(whole)
    if half:
        factors.append(Abs(where(x.eq(-math.inf), x, Sqrt(x))))
    if exponent < 0:
        return functools.reduce(operator.truediv, factors, like(1, x))
    return functools.reduce(operator.mul, factors)


def log_of_size(x: Value) -> DoubleWord:
    logarithm = log_precisely(Abs(x))
    return logarithm._replace(high=with_special_cases(Abs(x), logarithm.high))


def float_power(x: Value, y: Value, logarithm: DoubleWord) -> Value:
    size, result = Abs(x), exp_precisely(logarithm.times(y))
    result = where(size.eq(1) | y.eq(0), 1, result)
    fractional = Floor(y).ne(y)
    odd = Floor(y * 0.5).ne(y * 0.5) & ~fractional
    result = where(odd, flip_sign(result, sign_of(x)), result)
    return where(fractional & (x < 0) & (x > -math.inf), math.nan, result)


def whole_power(op: WholePower) -> Value:
    """Squares and products in about twice the precision, from the exponent's first digit on."""
    x, count = convert(op.x, F64), convert(Abs(op.y), I32)
    first, *factors = (where((count & 1 << n).ne(0), x, 1) for n in reversed(range(op.digits)))
    if op.dtype is not F64:
        result = functools.reduce(lambda total, factor: total * total * factor, factors, first)
        return convert(
            where(op.y < 0, 1 / result, result) if op.may_be_negative else result, op.dtype
        )
    total = DoubleWord(first, like(0, x))
    for factor in factors:
        total = total.times(total).times(factor)
    size, result = Abs(total.high), where(x.eq(0), total.high, total.rounded)
    result = where(op.y < 0, 1 / result, result) if op.may_be_negative else result
    is_extreme = ((size < 1 / _SAFE_POWER) | (size > _SAFE_POWER)) & x.ne(0)
    return SlowPath(is_extreme, result, op.inputs, Region.of(scalar_parameters([F64] * 2), Pow))


def _square_and_multiply(result: Value, base: Value, count: Value) -> tuple[Value, Value, Value]:
    return where((count & 1).ne(0), result * base, result), base * base, count >> 1


def _power_by_loop(base: Value, count: Value) -> Value:
    start = like(1, base), base, count
    return While.of(start, (), lambda *state: state[2].ne(0), _square_and_multiply).results[0]


def _integer_power(x: Value, y: Value) -> Value:
    count = bits(where(y < 0, y & 1, y) if y.dtype.is_signed else y)
    state = like(1, x), x, count
    for _ in range(_UNROLLED_BITS):
        state = _square_and_multiply(*state)
    slow = Region.of(scalar_parameters([x.dtype, count.dtype]), _power_by_loop)
    result = SlowPath(state[2].ne(0), state[0], (x, count), slow)
    return where((y < 0) & Abs(x).ne(1), 0, result) if y.dtype.is_signed else result
