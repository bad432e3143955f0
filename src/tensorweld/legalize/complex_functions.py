"""Complex arithmetic and elementary functions on pairs of real tensors.

Errors are a few roundings of the result's modulus, no intermediate overflows unless the result
does, and branch cuts follow the sign of zero as in C99.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import Abs, where
from tensorweld.ir.types import F32, F64, DType

_INF = math.inf
_SAFE = {F32: 2.0**50, F64: 2.0**400}  # between this and its reciprocal, squares can be added
_RESCALE = {F32: 2.0**90, F64: 2.0**700}  # takes every other float into that range


@dataclass(frozen=True)
class Pair:
    re: Value
    im: Value

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Pair) -> Pair:
        re = self.re * other.re - self.im * other.im
        return Pair(re, self.re * other.im + self.im * other.re)

    def __neg__(self) -> Pair:
        return Pair(-self.re, -self.im)

    def map(self, function: Callable[[Value], Value]) -> Pair:
        return Pair(function(self.re), function(self.im))

    def convert(self, dtype: DType) -> Pair:
        return self.map(lambda part: ops.convert(part, dtype))

    def constant(self, number: float) -> Pair:
        """A real number of this one's type."""
        return Pair(ops.splat(number, self.re.type), ops.splat(0, self.re.type))

    def equals(self, number: float) -> Value:
        return self.re.eq(number) & self.im.eq(0)

    @property
    def is_nan(self) -> Value:
        return self.re.ne(self.re) | self.im.ne(self.im)

    @property
    def is_infinite(self) -> Value:
        return Abs(self.re).eq(_INF) | Abs(self.im).eq(_INF)

    @property
    def larger_part(self) -> Value:
        return ops.Max(Abs(self.re), Abs(self.im))


def choose(condition: Value, if_true: Pair, if_false: Pair) -> Pair:
    return Pair(
        where(condition, if_true.re, if_false.re), where(condition, if_true.im, if_false.im)
    )


def _copysign(size: Value, sign: Value) -> Value:
    """`size`, negated where the sign bit of `sign` is set."""
    return where(ops.bitcast(sign, sign.dtype.signed) < 0, -size, size)


def _largest(x: Value) -> float:
    return float(np.finfo(x.dtype.numpy).max)


def _by_range(size: Value, function: Callable[[float], float]) -> Value:
    """A function of the power of two that makes a number of this size safe to square."""
    safe, rescale = _SAFE[size.dtype], _RESCALE[size.dtype]
    usual = ops.splat(function(1), size.type)
    return where(
        size > safe, function(1 / rescale), where(size < 1 / safe, function(rescale), usual)
    )


def _balanced(z: Pair, size: Value) -> Pair:
    scale = _by_range(size, float)
    return z.map(lambda part: part * scale)


def _norm(z: Pair) -> Value:
    """The squared modulus, which is infinite if either part is, even beside a NaN."""
    return where(z.is_infinite, _INF, z.re * z.re + z.im * z.im)


def modulus(z: Pair) -> Value:
    if z.re.dtype is not F64:
        return ops.convert(ops.Sqrt(_norm(z.convert(F64))), z.re.dtype)
    size = z.larger_part
    return ops.Sqrt(_norm(_balanced(z, size))) * _by_range(size, lambda scale: 1 / scale)


def _angle(z: Pair) -> Value:
    return ops.Atan2(z.im, z.re)


def compare(z: Pair, w: Pair, direction: str) -> Value:
    """Complex numbers are ordered by real part, then by imaginary part."""
    by_imaginary = ops.Compare(z.im, w.im, direction)
    if direction == "NE":
        return z.re.ne(w.re) | by_imaginary
    tie = z.re.eq(w.re) & by_imaginary
    return tie if direction == "EQ" else tie | ops.Compare(z.re, w.re, direction[0] + "T")


def _extremum(direction: str, z: Pair, w: Pair) -> Pair:
    return choose(z.is_nan | (~w.is_nan & compare(z, w, direction)), z, w)


_maximum = functools.partial(_extremum, "GE")
_minimum = functools.partial(_extremum, "LE")


def _divide(z: Pair, w: Pair) -> Pair:
    """Smith's method: divide through by the larger part of w."""
    near_overflow = ops.Max(z.larger_part, w.larger_part) > _largest(z.re) / 2
    scale = where(near_overflow, 0.5, ops.splat(1, z.re.type))
    swapped = Abs(w.re) < Abs(w.im)
    z, w = (choose(swapped, Pair(v.im, v.re), v).map(lambda part: part * scale) for v in (z, w))
    # Where the ratio would be 0/0 or inf/inf, the quotient is still infinite or zero.
    degenerate = w.equals(0) | Abs(w.im).eq(_INF)
    ratio = where(degenerate, 0, w.im / w.re)
    denominator = where(degenerate, w.re, w.re + w.im * ratio)
    cross = z.re * ratio
    im = where(swapped, cross - z.im, z.im - cross)
    return Pair((z.re + z.im * ratio) / denominator, im / denominator)


def _sign(z: Pair) -> Pair:
    scaled = _balanced(z, z.larger_part)
    length = ops.Sqrt(_norm(scaled))
    return choose(z.equals(0), z, scaled.map(lambda part: part / length))


def _sqrt(z: Pair) -> Pair:
    """The larger part of the root comes from a sum that cannot cancel, and gives the smaller."""
    size = z.larger_part
    scaled = _balanced(z, size)
    larger: Value = ops.Sqrt((Abs(scaled.re) + ops.Sqrt(_norm(scaled))) * 0.5)
    larger *= _by_range(size, lambda scale: scale**-0.5)
    smaller = where(z.equals(0), 0, Abs(z.im) / (larger * 2))
    root = choose(z.re < 0, Pair(smaller, larger), Pair(larger, smaller))
    root = root.map(lambda part: where(Abs(z.im).eq(_INF), _INF, part))
    return Pair(root.re, _copysign(root.im, z.im))


def _rsqrt(z: Pair) -> Pair:
    return _divide(z.constant(1), _sqrt(z))


def _polar(radius: Value, angle: Value) -> Pair:
    """A zero angle or a zero radius holds, however infinite the other is."""
    z = Pair(radius * ops.Cos(angle), where(angle.eq(0), angle, radius * ops.Sin(angle)))
    return choose(radius.eq(0) & ~ops.IsFinite(angle), z.constant(0), z)


def _cbrt(z: Pair) -> Pair:
    eighth = where(z.larger_part > _SAFE[F64], 0.125, ops.splat(1, z.re.type))
    radius = ops.Cbrt(modulus(z.map(lambda part: part * eighth)))
    return _polar(where(eighth < 1, radius * 2, radius), _angle(z) / 3)


def _exponential(power: type[ops.Unary], limit: float, x: Value, angle: Value) -> Pair:
    """Past the limit power(x) overflows, though its products with a sine and a cosine may not."""
    large = x > limit - 1
    radius = power(where(large, x * 0.5, x))
    rest = where(large, radius, 1)
    z = _polar(radius, angle)
    return Pair(z.re * rest, where(angle.eq(0), angle, z.im * rest))


def _exp(z: Pair) -> Pair:
    return _exponential(ops.Exp, math.log(_largest(z.re)), z.re, z.im)


def _exp2(z: Pair) -> Pair:
    return _exponential(ops.Exp2, math.log2(_largest(z.re)), z.re, z.im * math.log(2))


def _expm1(z: Pair) -> Pair:
    sin, cos, exp = ops.Sin(z.im), ops.Cos(z.im), _exp(z)
    cos_minus_one = where(cos > 0, -(sin * sin) / (cos + 1), cos - 1)
    return Pair(where(Abs(z.re) < 1, ops.Expm1(z.re) * cos + cos_minus_one, exp.re - 1), exp.im)


def _logistic(z: Pair) -> Pair:
    """The exponential is taken on the side where it cannot overflow."""
    negative, one = z.re < 0, z.constant(1)
    small = _exp(choose(negative, z, -z))
    return _divide(choose(negative, small, one), one + small)


def _log_given_excess(z: Pair, excess: Value) -> Pair:
    """`excess` is |z|^2 - 1, computed with enough care for the unit circle's neighbourhood."""
    size = z.larger_part
    far = ops.Log(_norm(_balanced(z, size))) * 0.5 - _by_range(size, math.log)
    return Pair(where(Abs(excess) < 0.5, ops.Log1p(excess) * 0.5, far), _angle(z))


def _log(z: Pair) -> Pair:
    larger, smaller = z.larger_part, ops.Min(Abs(z.re), Abs(z.im))
    return _log_given_excess(z, (larger - 1) * (larger + 1) + smaller * smaller)


def _log2(z: Pair) -> Pair:
    return _log(z).map(lambda part: part / math.log(2))


def _log1p(z: Pair) -> Pair:
    return _log_given_excess(Pair(z.re + 1, z.im), z.re * (z.re + 2) + z.im * z.im)


def _pow(z: Pair, w: Pair) -> Pair:
    log = _log(z)
    turn = w.im * log.im
    # A real power is the more accurate, where its two factors stay in range.
    direct = ops.Pow(modulus(z), w.re) * ops.Exp(-turn)
    radius = where(ops.IsFinite(direct) & (direct > 0), direct, ops.Exp(w.re * log.re - turn))
    result = _polar(radius, w.re * log.im + where(w.im.eq(0), 0, w.im * log.re))
    return choose(w.equals(0) | z.equals(1), z.constant(1), result)


def hyperbolic(x: Value) -> tuple[Value, Value, Value]:
    """sinh x and cosh x, both over a third number that is 1 unless they are near overflow."""
    large = Abs(x) > math.log(_largest(x)) - 1
    less_one = ops.Expm1(where(large, Abs(x) * 0.5, Abs(x)))
    exp = less_one + 1
    sinh = where(large, exp, less_one + less_one / exp) * 0.5
    return _copysign(sinh, x), (exp + 1 / exp) * 0.5, where(large, exp, 1)


def _wave(in_phase: Value, quadrature: Value, y: Value) -> Pair:
    """in_phase * cosh y + i * quadrature * sinh y. An exact zero survives any other factor."""
    sinh, cosh, rest = hyperbolic(y)
    re = where(in_phase.eq(0), in_phase, in_phase * cosh * rest)
    signed_zero = _copysign(quadrature, y)
    im = where(quadrature.eq(0), signed_zero, quadrature * sinh * rest)
    return Pair(re, where(y.eq(0) & quadrature.ne(quadrature), y, im))


def _sin(z: Pair) -> Pair:
    return _wave(ops.Sin(z.re), ops.Cos(z.re), z.im)


def _cos(z: Pair) -> Pair:
    return _wave(ops.Cos(z.re), -ops.Sin(z.re), z.im)


def _tanh(z: Pair) -> Pair:
    """(sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), whose denominator cannot cancel."""
    sinh, cosh, rest = hyperbolic(z.re)
    sin, cos = ops.Sin(z.im), ops.Cos(z.im)
    denominator = sinh * sinh + cos * cos
    re = where(Abs(z.re) > 20, ops.Sign(z.re), sinh * cosh / denominator)
    im = where(Abs(z.re).eq(_INF) & sin.ne(sin), 0, sin * cos / (denominator * rest))
    return Pair(re, where(z.im.eq(0), z.im, im))


def _times_i(z: Pair) -> Pair:
    return Pair(-z.im, z.re)


def _tan(z: Pair) -> Pair:
    return -_times_i(_tanh(_times_i(z)))


def _atan2(y: Pair, x: Pair) -> Pair:
    size = ops.Max(x.larger_part, y.larger_part)
    x, y = _balanced(x, size), _balanced(y, size)
    return -_times_i(_log(_divide(x + _times_i(y), _sqrt(x * x + y * y))))


def _in_double(function: Callable[..., Pair]) -> Callable[..., Pair]:
    """For functions whose roundings would add up, or be magnified, in single precision."""

    def widened(*zs: Pair) -> Pair:
        return function(*[z.convert(F64) for z in zs]).convert(zs[0].re.dtype)

    return widened


FUNCTIONS: dict[type[Node], Callable[..., Pair]] = {
    ops.Add: Pair.__add__,
    ops.Sub: Pair.__sub__,
    ops.Mul: Pair.__mul__,
    ops.Neg: Pair.__neg__,
    ops.Div: _divide,
    ops.Max: _maximum,
    ops.Min: _minimum,
    ops.Clamp: lambda low, z, high: _minimum(_maximum(z, low), high),
    ops.Exp: _exp,
    ops.Sin: _sin,
    ops.Cos: _cos,
    ops.Sign: _in_double(_sign),
    ops.Sqrt: _sqrt,
    ops.Rsqrt: _in_double(_rsqrt),
    ops.Cbrt: _in_double(_cbrt),
    ops.Exp2: _in_double(_exp2),
    ops.Expm1: _in_double(_expm1),
    ops.Logistic: _in_double(_logistic),
    ops.Log: _in_double(_log),
    ops.Log2: _in_double(_log2),
    ops.Log1p: _in_double(_log1p),
    ops.Pow: _in_double(_pow),
    ops.Tanh: _in_double(_tanh),
    ops.Tan: _in_double(_tan),
    ops.Atan2: _in_double(_atan2),
}
"""The elementwise ops whose operands and result are all complex."""
