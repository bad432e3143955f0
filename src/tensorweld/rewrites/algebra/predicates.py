"""Predicates on the variables of an identity."""

from __future__ import annotations

import math

import ml_dtypes

from tensorweld.analysis.value_ranges import range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value

_MOST_SCATTERS = 32  # accumulating into one another


def is_finite(x: Value) -> bool:
    return range_of(x).is_finite


def is_nonzero(x: Value) -> bool:
    return not x.dtype.is_complex and not range_of(x).has_zero


def has_clear_sign(x: Value) -> bool:
    return not x.dtype.is_complex and range_of(x).sign_is_clear


def lacks_minus_zero(x: Value) -> bool:
    """A sum is -0 only if both its terms are."""
    for _ in range(_MOST_SCATTERS):
        if isinstance(x, Result) and isinstance(x.op, ops.Scatter) and x.op.monoid is ops.Add:
            x = x.op.xs[0]
    terms = x.inputs if isinstance(x, ops.Add) else (x,)
    return any(
        has_clear_sign(term)
        or is_nonzero(term)
        or (isinstance(term, ops.Convert) and term.x.dtype.is_integer)
        for term in terms
    )


def lies_in(x: Value, low: float, high: float) -> bool:
    return range_of(x).within(low, high)


def greatest(x: Value) -> int:
    return int(range_of(x).high)


def has_normal_inverse(c: Value) -> bool:
    """Whether each element and its inverse are normal floats, which nothing flushes."""
    tiny = float(ml_dtypes.finfo(c.dtype.numpy).smallest_normal)
    return lies_in(c, tiny, 1 / tiny) or lies_in(c, -1 / tiny, -tiny)


def is_power_of_two(c: Value) -> bool:
    """Of either sign."""
    return isinstance(c, ops.Splat) and abs(math.frexp(float(c.value))[0]) == 0.5


def scales_up_exactly(first: Value, second: Value) -> bool:
    """Whether x * first is exact, or else overflows as x * (first * second) does."""
    if not isinstance(first, ops.Splat) or not isinstance(second, ops.Splat):
        return False
    sizes = abs(float(first.value)), abs(float(second.value))
    largest = float(ml_dtypes.finfo(first.dtype.numpy).max)
    return is_power_of_two(first) and min(sizes) >= 1 and math.prod(sizes) <= largest
