"""Elementary functions and activations that are formulas in the graph's own functions."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.node import Value

_HUGE = 2.0**28
"""From here on, adding 1 to a square changes nothing."""


def clamped(x: Value, low: float, high: float) -> Value:
    return ops.Clamp(ops.splat(low, x.type), x, ops.splat(high, x.type))


def with_sign_of(sign: Value, size: Value) -> Value:
    """`size`, which is not negative, with the sign bit of another float."""
    return ops.where(ops.bitcast(sign, sign.dtype.signed) < 0, -size, size)


def _other_leg(x: Value) -> Value:
    return ops.Sqrt((1 - x) * (1 + x))


def _half_exp(size: Value) -> Value:
    """exp(size) / 2, which stays finite a little longer than exp does."""
    root = ops.Exp(size * 0.5)
    return root * 0.5 * root


def sinh(x: Value) -> Value:
    size = ops.Abs(x)
    grown = ops.Expm1(size)
    near_zero = (grown + grown / (grown + 1)) * 0.5
    return with_sign_of(x, ops.where(size < 40, near_zero, _half_exp(size)))


def cosh(x: Value) -> Value:
    half = _half_exp(ops.Abs(x))
    return half + 0.25 / half


def _log_of_sum(size: Value, excess: Value) -> Value:
    """log(1 + excess), or where the size is huge and that may overflow, log(2 size)."""
    is_huge = size > _HUGE
    logarithm = ops.Log1p(ops.where(is_huge, size, excess))
    return ops.where(is_huge, logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    size = ops.Abs(x)
    return with_sign_of(x, _log_of_sum(size, size + x * x / (1 + ops.Sqrt(1 + x * x))))


def acosh(x: Value) -> Value:
    return _log_of_sum(x, x - 1 + ops.Sqrt(x - 1) * ops.Sqrt(x + 1))


def atanh(x: Value) -> Value:
    return (ops.Log1p(x) - ops.Log1p(-x)) * 0.5


def asin(x: Value) -> Value:
    return ops.Atan2(x, _other_leg(x))


def acos(x: Value) -> Value:
    return ops.Atan2(_other_leg(x), x)


def atan(x: Value) -> Value:
    return ops.Atan2(x, ops.splat(1, x.type))


def floored_remainder(x: Value, y: Value) -> Value:
    """It has the sign of y, unless it is zero."""
    rest = ops.Rem(x, y)
    return ops.where(rest.ne(0) & (rest < 0).ne(y < 0), rest + y, rest)


def truncated(x: Value) -> Value:
    return ops.where(x < 0, ops.Ceil(x), ops.Floor(x))


def floored_quotient(x: Value, y: Value) -> Value:
    """As Python's `//`, which is exact where the floor of a rounded quotient is not."""
    rest = ops.Rem(x, y)
    whole = (x - rest) / y
    whole = ops.where(rest.ne(0) & (rest < 0).ne(y < 0), whole - 1, whole)
    if not x.dtype.is_float:
        return whole
    nearest = ops.where(whole - ops.Floor(whole) > 0.5, ops.Floor(whole) + 1, ops.Floor(whole))
    zero = with_sign_of(x / y, ops.splat(0, x.type))
    return ops.where(y.eq(0), x / y, ops.where(whole.eq(0), zero, nearest))


def relu(x: Value) -> Value:
    return ops.Max(x, ops.splat(0, x.type))


def leaky_relu(x: Value, slope: Value | float) -> Value:
    return ops.where(x < 0, x * slope, x)


def thresholded_relu(x: Value, least: float) -> Value:
    return ops.where(x > least, x, 0)


def softsign(x: Value) -> Value:
    return x / (1 + ops.Abs(x))


def softplus(x: Value) -> Value:
    return relu(x) + ops.Log1p(ops.Exp(-ops.Abs(x)))


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return clamped(x * alpha + beta, 0, 1)


def elu(x: Value, alpha: float) -> Value:
    return ops.where(x < 0, ops.Expm1(x) * alpha, x)


def gelu(x: Value, approximates: bool = False) -> Value:
    if approximates:  # (1 + tanh(y)) / 2 is the logistic function of 2y
        scale = 2 * math.sqrt(2 / math.pi)
        return x * ops.Logistic(x * (x * x * (0.044715 * scale) + scale))
    return x * (ops.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5)
