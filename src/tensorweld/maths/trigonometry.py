"""sin, cos and tan reduce x to a quadrant and a remainder; sin and cos share nearly all ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, SlowPath, convert, where
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F64
from tensorweld.maths.coefficients import ATAN, COS, SIN, TAN
from tensorweld.maths.floats import (
    flip_sign,
    fma,
    format_of,
    is_negative,
    multiply_add,
    polynomial,
    reduce_argument,
    sign_of,
    split,
)
from tensorweld.maths.payne_hanek import HALF_PI, reduce_huge

# Up to here, three floats hold enough of pi / 2 for the argument nearest to any multiple of it.
_MODERATE = {32: 2.0**18, 64: 2.0**40}


def _periodic(x: Value, finish: Callable[[Value, Value], Value]) -> Value:
    def huge(x: Value) -> Value:
        r, quadrant = reduce_huge(convert(x, F64))
        return finish(convert(r, x.dtype), convert(quadrant, x.dtype.unsigned))

    usual = finish(*reduce_argument(x, HALF_PI, 3))
    slow = Region.of(scalar_parameters([x.dtype]), huge)
    return SlowPath(Abs(x) > _MODERATE[x.dtype.bits], usual, (x,), slow)


def _sine(r: Value) -> Value:
    square = r * r
    return r * multiply_add(polynomial(square, SIN), square, 1)


def _cosine(r: Value) -> Value:
    square = r * r
    return multiply_add(polynomial(square, COS), square, 1)


def _is_odd(quadrant: Value) -> Value:
    return (quadrant & 1).ne(0)


def _negate_in_second_half(x: Value, quadrant: Value) -> Value:
    return flip_sign(x, quadrant << x.dtype.bits - 2 & format_of(x.dtype).sign_bit)


def sin_in_quadrant(r: Value, quadrant: Value) -> Value:
    return _negate_in_second_half(where(_is_odd(quadrant), _cosine(r), _sine(r)), quadrant)


def _cos_in_quadrant(r: Value, quadrant: Value) -> Value:
    return _negate_in_second_half(where(_is_odd(quadrant), _sine(r), _cosine(r)), quadrant + 1)


def tan_in_quadrant(r: Value, quadrant: Value) -> Value:
    square = r * r
    tangent = fma(r * square, polynomial(square, TAN), r)
    return where(_is_odd(quadrant), -1 / tangent, tangent)


def sin(x: Value) -> Value:
    return _periodic(x, sin_in_quadrant)


def cos(x: Value) -> Value:
    return _periodic(x, _cos_in_quadrant)


def tan(x: Value) -> Value:
    return _periodic(x, tan_in_quadrant)


def _angle(ratio: Value, steep: Value) -> Value:
    square = ratio * ratio
    angle = fma(ratio * square, polynomial(square, ATAN), ratio)
    high, low = split(HALF_PI, ratio.dtype)
    return where(steep, high - (angle - low), angle)


def atan(y: Value) -> Value:
    """`atan2(y, 1)`, bit for bit."""
    height = Abs(y)
    inverse = 1 / height
    return flip_sign(_angle(where(inverse < height, inverse, height), height > 1), sign_of(y))


def atan2(y: Value, x: Value) -> Value:
    """The angle from the nearer axis, added to or taken from that axis's own."""
    height, width = Abs(y), Abs(x)
    steep = height > width
    ratio = where(steep, width, height) / where(steep, height, width)
    # Only 0 / 0 and inf / inf need this.
    ratio = where(height.eq(width), convert(height > 0, x.dtype), ratio)
    angle = _angle(ratio, steep)
    return flip_sign(where(is_negative(x), math.pi - angle, angle), sign_of(y))
