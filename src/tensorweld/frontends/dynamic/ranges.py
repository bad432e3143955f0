"""Interval arithmetic on dynamic dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction

from tensorweld.ir.dims import Apply, Atom, Monomial, Symbol, is_dynamic, terms_of

Range = tuple[int, int]
RangeOf = Callable[[Symbol], Range]
_Number = int | Fraction


def declared_range(symbol: Symbol) -> Range:
    return symbol.low, symbol.high


def range_of(size: int, of_symbol: RangeOf = declared_range) -> Range:
    """The least and the greatest value, or bounds on them."""
    low, high = _sum_range(terms := terms_of(size), of_symbol, (0, 0))
    if not any(isinstance(atom, Apply) for monomial in terms for atom in monomial):
        return low, high
    relaxed, slack = _relaxed(size)
    relaxed_low, relaxed_high = _sum_range(relaxed, of_symbol, slack)
    return max(low, relaxed_low), min(high, relaxed_high)


def _relaxed(size: int) -> tuple[dict[Monomial, Fraction], tuple[Fraction, Fraction]]:
    """With `a // c` as `a / c` less a fraction, so that in `n - 4 * (n // 4)` the `n`s cancel.

    Gives the terms, and the range of what they leave out.
    """
    terms: dict[Monomial, Fraction] = {}
    low = high = Fraction()
    for monomial, factor in terms_of(size).items():
        match monomial:
            case (Apply("//", dividend, divisor),) if not is_dynamic(divisor):
                parts, (below, above) = _relaxed(dividend)
                scale = Fraction(factor, divisor)
                ends = (below - divisor + 1) * scale, above * scale
                low, high = low + min(ends), high + max(ends)
            case _:
                parts, scale = {monomial: Fraction(1)}, Fraction(factor)
        for part, weight in parts.items():
            terms[part] = terms.get(part, 0) + weight * scale
    return terms, (low, high)


def _sum_range(
    terms: Mapping[Monomial, _Number], of_symbol: RangeOf, slack: tuple[_Number, _Number]
) -> Range:
    low, high = slack
    for monomial, factor in terms.items():
        corners = itertools.product(*(_atom_range(atom, of_symbol) for atom in monomial))
        ends = [factor * math.prod(corner) for corner in corners]
        low, high = low + min(ends), high + max(ends)
    return math.ceil(low), math.floor(high)


def _atom_range(atom: Atom, of_symbol: RangeOf) -> Range:
    if isinstance(atom, Symbol):
        return of_symbol(atom)
    left, right = range_of(atom.left, of_symbol), range_of(atom.right, of_symbol)
    if atom.function == "min":
        return min(left[0], right[0]), min(left[1], right[1])
    ends = [a // max(b, 1) for a in left for b in right]
    return min(ends), max(ends)
