"""Payne-Hanek argument reduction: the remainder of any double by pi / 2.

x is an integer times a power of two. Of 2 / pi, the bits that make whole periods of it and the bits
too small to matter are left out, and the window between them is multiplied in integers.
"""

from __future__ import annotations

from fractions import Fraction
from itertools import pairwise

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops import Convert, Literal, Lookup, bitcast
from tensorweld.ir.types import F64, I32, I64
from tensorweld.maths.doubleword import DoubleWord, fast_two_sum
from tensorweld.maths.floats import bits, flip_sign, like, sign_of, split

_LIMB = 28  # bits: two products of limbs and a carry fit one word
_MASK = (1 << _LIMB) - 1
_WINDOW = 7  # limbs: no double is within 2^-62 of a multiple of pi / 2
_LEADING_ZEROS = 2  # limbs of the table before the binary point, for x under 2^53
_TABLE_LIMBS = 45


def _half_pi(precision: int) -> Fraction:
    """The sum of k! / (2k + 1)!!, which gains a bit with each term."""
    total, term, k = 0, 1 << precision, 0
    while term:
        k += 1
        total, term = total + term, term * k // (2 * k + 1)
    return Fraction(total, 1 << precision)


HALF_PI = _half_pi(_LIMB * _TABLE_LIMBS)


def _limbs_of_inverse() -> Literal:
    digits = int((1 << _LIMB * (_TABLE_LIMBS - _LEADING_ZEROS)) / HALF_PI)
    limbs = [digits >> _LIMB * place & _MASK for place in reversed(range(_TABLE_LIMBS))]
    return Literal(np.array(limbs, np.uint64))


def reduce_huge(x: Value) -> tuple[Value, Value]:
    """r, and a word that ends in n, for x = n pi / 2 + r. |x| is at least 1."""
    integer = bits(x) & (1 << 52) - 1 | 1 << 52
    exponent = (bits(x) >> 52 & 0x7FF) - 1075
    skipped = exponent + (_LEADING_ZEROS * _LIMB - 2)  # the window's first two bits count n
    first, shift = Convert(skipped / _LIMB, I32), skipped - skipped / _LIMB * _LIMB
    table = _limbs_of_inverse()
    words = [Lookup(table, first + k) for k in range(_WINDOW + 1)]
    window = [(a << _LIMB | b) >> _LIMB - shift & _MASK for a, b in pairwise(words)][::-1]

    product: list[Value] = []
    carry = like(0, integer)
    for limb, limb_below in zip(window, [carry, *window]):
        column = limb * (integer & _MASK) + limb_below * (integer >> _LIMB) + carry
        product.append(column & _MASK)
        carry = column >> _LIMB

    # Reading the fraction as a signed number rounds n to nearest.
    top, point = bitcast(product.pop(), I64), _LIMB - 2
    quadrant = top + (1 << point - 1) >> point
    turns = DoubleWord(Convert(top - (quadrant << point), F64) * 2.0**-point, like(0, x))
    for place, limb in enumerate(product[:1:-1], 1):
        term = Convert(bitcast(limb, I64), F64) * 2.0 ** -(point + place * _LIMB)
        high, low = fast_two_sum(turns.high, term)
        turns = DoubleWord(high, turns.low + low)
    r = turns.times(DoubleWord(*(like(part, x) for part in split(HALF_PI, F64)))).rounded
    negated = bitcast(x, I64) >> 63
    # x - x is NaN for an infinite x, and otherwise changes nothing.
    return flip_sign(r, sign_of(x)) + (x - x), bits((quadrant ^ negated) - negated)
