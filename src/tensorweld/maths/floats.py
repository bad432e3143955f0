"""The steps that the algorithms share: bit fields, polynomials and rounding to integers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tensorweld.ir.node import Operand, Value
from tensorweld.ir.ops import Fma, bitcast, splat, where
from tensorweld.ir.types import DType

Coefficients = Mapping[int, Sequence[float]]
"""A polynomial for each width of float, lowest power first."""
_LONGEST_ESTRIN = 11
"""The terms of longer polynomials fall too slowly, and their powers take too many registers."""


class Format(NamedTuple):
    """The layout of a float type."""

    mantissa: int
    bias: int
    tiny: float
    """The least normal number."""
    sign_bit: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, and leaves that in the low bits."""
        return 1.5 * 2.0**self.mantissa


@functools.cache
def format_of(dtype: DType) -> Format:
    info = ml_dtypes.finfo(dtype.numpy)
    return Format(int(info.nmant), 1 - int(info.minexp), 2.0**info.minexp, 1 << dtype.bits - 1)


def like(number: Operand, x: Value) -> Value:
    return number if isinstance(number, Value) else splat(number, x.type)


def bits(x: Value) -> Value:
    return bitcast(x, x.dtype.unsigned)


def pattern(number: float, dtype: DType) -> int:
    """The bits of a number in a float type."""
    return int(np.array(number, dtype.numpy).view(f"u{dtype.itemsize}"))


def fma(x: Value, y: Operand, z: Operand) -> Value:
    return Fma(x, like(y, x), like(z, x))


def multiply_add(x: Value, y: Operand, z: Operand) -> Value:
    """Where nothing cancels, so that a rounded product will do on a processor with no FMA."""
    return Fma(x, like(y, x), like(z, x), is_exact=False)


def at_least(x: Value, low: float) -> Value:
    """One instruction, unlike `Max`. NaN passes through."""
    return where(x < low, low, x)


def at_most(x: Value, high: float) -> Value:
    return where(x > high, high, x)


def sign_of(x: Value) -> Value:
    """The sign bit, in place."""
    return bits(x) & format_of(x.dtype).sign_bit


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return bitcast(x, x.dtype.signed) < 0


def flip_sign(x: Value, sign: Value) -> Value:
    return bitcast(bits(x) ^ sign, x.dtype)


def polynomial(x: Value, coefficients: Coefficients, scale: float = 1) -> Value:
    """Horner's rule for the low terms, which decide the error, and less latency for the others."""
    terms = [like(c * scale, x) for c in coefficients[x.dtype.bits]]
    if len(terms) > _LONGEST_ESTRIN:
        square = x * x
        terms[3:] = [multiply_add(horner(square, terms[4::2]), x, horner(square, terms[3::2]))]
    elif x.dtype.bits == 64:
        terms[1:] = [_estrin(x, terms[1:])]
    return horner(x, terms)


def _estrin(x: Value, terms: Sequence[Value]) -> Value:
    pairs = [horner(x, terms[at : at + 2]) for at in range(0, len(terms), 2)]
    return _estrin(x * x, pairs) if len(pairs) > 1 else pairs[0]


def horner(x: Value, terms: Sequence[Value]) -> Value:
    return functools.reduce(lambda total, term: multiply_add(total, x, term), reversed(terms))


def split(number: Fraction, dtype: DType, parts: int = 2) -> list[float]:
    """Floats that sum to a positive constant. None is negative, so reducing -0 by it gives -0."""
    found = []
    for _ in range(parts):
        part = dtype.numpy.type(float(number))
        if Fraction(float(part)) > number:
            part = np.nextafter(part, dtype.numpy.type(0))
        found.append(float(part))
        number -= Fraction(float(part))
    return found


def reduce_argument(x: Value, period: Fraction, parts: int, offset: int = 0) -> tuple[Value, Value]:
    """Cody-Waite: r in x = n * period + r, for the nearest n; and a word ending in n + offset."""
    rounder = format_of(x.dtype).rounder + offset
    shifted = multiply_add(x, float(1 / period), rounder)
    n = shifted - rounder
    for part in split(period, x.dtype, parts) if parts > 1 else [float(period)]:
        x = fma(n, -part, x)
    return x, bits(shifted)


def power_of_two(biased: Value, dtype: DType) -> Value:
    """The float whose exponent field is the low bits of this word."""
    return bitcast(biased << format_of(dtype).mantissa, dtype)
