"""Double-word arithmetic: a number as the sum of two floats, for about twice the precision."""

from __future__ import annotations

from typing import NamedTuple

from tensorweld.ir.node import Value
from tensorweld.maths.floats import fma


class DoubleWord(NamedTuple):
    high: Value
    low: Value

    @property
    def rounded(self) -> Value:
        return self.high + self.low

    def times(self, other: DoubleWord | Value) -> DoubleWord:
        if isinstance(other, DoubleWord):
            high, low = self.times(other.high)
            return DoubleWord(high, fma(self.high, other.low, low))
        high, low = two_product(self.high, other)
        return DoubleWord(high, fma(self.low, other, low))

    def plus_smaller(self, other: DoubleWord) -> DoubleWord:
        high, low = fast_two_sum(self.high, other.high)
        return DoubleWord(high, low + (self.low + other.low))


def fast_two_sum(larger: Value, smaller: Value) -> DoubleWord:
    """`larger` is 0, or has no smaller an exponent than `smaller`."""
    high = larger + smaller
    return DoubleWord(high, smaller - (high - larger))


def two_product(x: Value, y: Value) -> DoubleWord:
    high = x * y
    return DoubleWord(high, fma(x, y, -high))
