"""erf, lgamma and digamma.

Negative arguments of the last two are rare, and are reflected out of line.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, Floor, Log, RoundEven, SlowPath, convert, where
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F32, F64, I64
from tensorweld.maths.coefficients import (
    DIGAMMA_FAR,
    DIGAMMA_NEAR,
    ERF_FAR,
    ERF_NEAR,
    ERF_ROOT,
    LGAMMA_FAR,
    LGAMMA_NEAR,
)
from tensorweld.maths.doubleword import DoubleWord, fast_two_sum, two_product
from tensorweld.maths.exponentials import one_minus_exp2
from tensorweld.maths.floats import (
    at_most,
    bits,
    flip_sign,
    fma,
    is_negative,
    like,
    polynomial,
    sign_of,
    split,
)
from tensorweld.maths.logarithms import log_precisely
from tensorweld.maths.payne_hanek import HALF_PI
from tensorweld.maths.trigonometry import sin_in_quadrant, tan_in_quadrant

_DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17
_STIRLING_OFFSET = 0.4189385332046727  # (log(2 pi) - 1) / 2


def erf(x: Value) -> Value:
    size = at_most(Abs(x), 4 if x.dtype is F32 else 6)
    near = fma(polynomial(size * size, ERF_NEAR), size, size)
    past_one = size - 1
    if x.dtype is F32:
        root = polynomial(past_one, ERF_ROOT)
        far = fma(-root, root, 1)
    else:
        far = one_minus_exp2(polynomial(past_one, ERF_FAR))
    return flip_sign(where(is_negative(past_one), near, far), sign_of(x))


def lgamma(x: Value) -> Value:
    return _on_both_sides(x, _positive_lgamma, _negative_lgamma)


def digamma(x: Value) -> Value:
    """Always in double precision: in single, its roundings would add up to over 4 ULP."""
    return convert(_on_both_sides(convert(x, F64), _positive_digamma, _negative_digamma), x.dtype)


def _on_both_sides(
    x: Value, positive: Callable[[Value], Value], negative: Callable[[Value], Value]
) -> Value:
    """A reflection cancels near its zeros, so it is always in double precision."""
    slow = Region.of(
        scalar_parameters([x.dtype]), lambda x: convert(negative(convert(x, F64)), x.dtype)
    )
    return SlowPath(x < 0, positive(x), (x,), slow)


def _positive_lgamma(x: Value) -> Value:
    logarithm = log_precisely(x)

    # Under 1, lgamma(x) = lgamma(x + 1) - log(x). The zeros at 1 and 2 are exact factors.
    under_one = x < 1
    t = where(under_one, x - 1, x - 2)
    zeros = two_product(t, where(under_one, x, x - 1))
    high, low = zeros.times(polynomial(t, LGAMMA_NEAR))
    near = where(under_one, (high - logarithm.high) + (low - logarithm.low), high + low)

    inverse = 1 / x
    rest = fma(polynomial(inverse * inverse, LGAMMA_FAR), inverse, _STIRLING_OFFSET)
    far = fma(x - 0.5, logarithm.high - 1, fma(x - 0.5, logarithm.low, rest))
    return where(x.eq(0) | x.eq(math.inf), math.inf, where(x < 3, near, far))


def _times_pi(x: Value) -> tuple[DoubleWord, Value]:
    """pi x, as a remainder and a quadrant."""
    halves = RoundEven(x * 2)
    pi = DoubleWord(*(like(part, x) for part in split(2 * HALF_PI, F64)))
    return pi.times(fma(halves, -0.5, x)), bits(convert(halves, I64))


def _negative_lgamma(x: Value) -> Value:
    """gamma(x) gamma(1 - x) = pi / sin(pi x)"""
    mirrored = fast_two_sum(where(x < -1, -x, 1), where(x < -1, 1, -x))
    slope = Log(mirrored.high - 0.44)  # near enough to digamma, for what rounding 1 - x lost
    reflected = fma(slope, mirrored.low, _positive_lgamma(mirrored.high))
    angle, quadrant = _times_pi(x)
    # A subnormal pi x would lose digits.
    sine = where(x > -1e-20, x, sin_in_quadrant(angle.rounded, quadrant) / math.pi)
    return where(Floor(x).eq(x), math.inf, -Log(Abs(sine)) - reflected)


def _positive_digamma(x: Value) -> Value:
    root, root_rest = _DIGAMMA_ROOT
    distance = x - root
    factor = polynomial(x - 1.25, DIGAMMA_NEAR)
    near = (fma(distance, factor, (factor + 1) * -root_rest) + distance) / x

    y = x - 0.5
    inverse = 1 / (y * y)
    return where(x < 2.5, near, fma(polynomial(inverse, DIGAMMA_FAR), inverse, Log(y)))


def _negative_digamma(x: Value) -> Value:
    """digamma(1 - x) - digamma(x) = pi / tan(pi x)"""
    angle, quadrant = _times_pi(x)
    turned = tan_in_quadrant(angle.high, quadrant + 1)  # -1 / tan(pi x)
    slip = fma(angle.low * turned, turned, angle.low)
    result = fma(turned, math.pi, fma(slip, math.pi, _positive_digamma(1 - x)))
    return where(Floor(x).eq(x), math.nan, where(x > -1e-20, -1 / x, result))
