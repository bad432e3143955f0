"""Sets of calls, as the values that their sizes may have, which guards cut into smaller sets."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.frontends.terms import FUNCTIONS, Term
from tensorweld.ir.types import Array

MOST_POINTS = 1 << 25
_TRIES = 200

Factor = dict[Term, Array]
"""Variables that guards relate, with one entry for each of their joint values."""


def variables_in(size: Any) -> Iterator[Term]:
    """A variable is a term that reads an array."""
    if isinstance(size, Term) and size.function in FUNCTIONS:
        for argument in size.arguments:
            yield from variables_in(argument)
    elif isinstance(size, Term):
        yield size


def evaluate(size: Any, values: Mapping[Term, Any]) -> Any:
    """At one point, or on arrays at many."""
    if not isinstance(size, Term):
        return size
    if size.function not in FUNCTIONS:
        return values[size]
    function = np.minimum if size.function == "min" else FUNCTIONS[size.function]
    return function(*(evaluate(argument, values) for argument in size.arguments))


class Region(NamedTuple):
    """A product of factors, less the points where some sizes are zero."""

    factors: tuple[Factor, ...] = ()
    nonzero: tuple[Term, ...] = ()

    def has(self, variable: Term) -> bool:
        return any(variable in factor for factor in self.factors)

    def with_variable(self, variable: Term, low: int, high: int) -> Region:
        _check_points(high - low + 1)
        return self._replace(factors=(*self.factors, {variable: np.arange(low, high + 1)}))

    def sample(self) -> dict[Term, int] | None:
        """Its last point, if that will do. None if it is empty."""
        lengths, chance = list(map(_length, self.factors)), random.Random(0)
        for attempt in range(_TRIES if all(lengths) else 0):
            places = (chance.randrange(n) if attempt else n - 1 for n in lengths)
            point = {x: int(xs[at]) for f, at in zip(self.factors, places) for x, xs in f.items()}
            if all(evaluate(size, point) for size in self.nonzero):
                return point
        return None

    def values_of(self, size: Term) -> Array:
        return np.asarray(evaluate(size, self._joined(set(variables_in(size)))[0]))

    def split(self, size: Term, low: int, high: int) -> tuple[Region, Region]:
        """Where the size is from `low` to `high`, and where it is not."""
        if low == high == 0 and (solved := self._solved(size)):
            return solved, self._replace(nonzero=(*self.nonzero, size))
        joint, rest = self._joined(set(variables_in(size)))
        values = evaluate(size, joint)
        is_inside = (low <= values) & (values <= high)
        inside, outside = (
            self._replace(factors=(*rest, _chosen(joint, mask))) for mask in (is_inside, ~is_inside)
        )
        return inside, outside

    def _joined(self, variables: set[Term]) -> tuple[Factor, list[Factor]]:
        """One factor with all these variables, and the other factors."""
        joint: Factor = {}
        for factor in self.factors:
            if not variables.isdisjoint(factor):
                before, added = _length(joint) if joint else 1, _length(factor)
                _check_points(before * added)
                joint = {x: np.repeat(xs, added) for x, xs in joint.items()}
                joint |= {x: np.tile(xs, before) for x, xs in factor.items()}
        return joint, [factor for factor in self.factors if variables.isdisjoint(factor)]

    def _solved(self, zero: Term) -> Region | None:
        """Where one variable follows from others, as a total does. Their product is never made."""
        used, summands = list(variables_in(zero)), list(_summands(zero))
        alone = [f for f in self.factors if len(f) == 1 and used.count(next(iter(f))) == 1]
        for factor in sorted(alone, key=_length, reverse=True) if len(set(used)) > 1 else ():
            ((variable, allowed),) = factor.items()
            if variable in summands or Term("*", (variable, -1)) in summands:
                joint, rest = self._joined(set(used) - {variable})
                others = evaluate(zero, joint | {variable: 0})
                joint[variable] = -others if variable in summands else others
                joint = _chosen(joint, np.isin(joint[variable], allowed))
                return self._replace(factors=(*(f for f in rest if f is not factor), joint))
        return None


def _summands(size: Any) -> Iterator[Any]:
    if isinstance(size, Term) and size.function == "+":
        for argument in size.arguments:
            yield from _summands(argument)
    else:
        yield size


def _length(factor: Factor) -> int:
    return len(next(iter(factor.values())))


def _chosen(factor: Factor, mask: Array) -> Factor:
    return factor if mask.all() else {x: xs[mask] for x, xs in factor.items()}


def _check_points(count: int) -> None:
    if count > MOST_POINTS:
        raise LimitError(
            f"sizes that the program relates have {count:,} combinations in these ranges, past "
            f"the limit of {MOST_POINTS:,}: save narrower ranges"
        )
