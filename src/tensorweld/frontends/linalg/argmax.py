"""Argmax and its kin: reductions that return values from the first point with the best score.

Taken as written they are sequential. Two reductions that are not, one for the best score and one
for the first point that has it, give the same result, ties and NaN included.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tensorweld.frontends.linalg.reductions import Reduction, reduce_loops, without_nan
from tensorweld.frontends.linalg.vectorization import IterationSpace, Vectorized
from tensorweld.frontends.linalg.walks import replace_in
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import I32, I64, scalar_type


class ArgReduction(NamedTuple):
    score: Value
    leader: int
    """The output that holds the best score so far."""
    pick: type[ops.Binary]
    keeps_nan: bool
    """The leader is a plain maximum or minimum, so after a NaN nothing is better."""


def recognize(
    olds: Sequence[Value], news: Sequence[Value], varying: Container[Node]
) -> ArgReduction | None:
    """`varying` has the nodes that depend on any of `olds`."""
    test = next((new.condition for new in news if isinstance(new, ops.Select)), None)
    if not isinstance(test, ops.Compare) or test.direction not in ("GT", "LT"):
        return None
    score, best = (test.y, test.x) if test.x in varying else (test.x, test.y)
    if score in varying or best not in olds or score.dtype.is_bool:
        return None
    leader, pick = (
        olds.index(best),
        ops.Max if (test.direction == "GT") == (score is test.x) else ops.Min,
    )
    keeps_nan = news[leader] in (pick(score, best), pick(best, score))
    if not keeps_nan and news[leader] is not ops.Select(test, score, best):
        return None
    for at, (old, new) in enumerate(zip(olds, news)):
        follows = isinstance(new, ops.Select) and (new.condition, new.if_false) == (test, old)
        if at != leader and not (follows and new.operands[1] not in varying):
            return None
    return ArgReduction(score, leader, pick, keeps_nan)


def select(
    loops: Mapping[Value, int],
    reduced: Value,
    olds: Sequence[Vectorized],
    news: Sequence[Value],
    how: ArgReduction,
) -> list[Vectorized]:
    """Each output's final elements, from its first ones. `reduced` is the loop that is reduced."""
    space, along = IterationSpace(loops), list(loops).index(reduced)
    kept = tuple(axis for axis in space.axes if axis != along)

    def bound(vector: Vectorized) -> Value:
        (scalar,) = parameters([scalar_type(vector.value.dtype)])
        space.bind(scalar, vector)
        return scalar

    def total(term: Value, monoid: type[ops.Binary]) -> Value:
        return bound(Vectorized(reduce_loops(space, term, kept, (along,), monoid), kept))

    number = ops.convert(reduced, I32 if loops[reduced] <= I32.limits[1] else I64)

    def first(condition: Value) -> Value:
        return total(ops.where(condition, number, loops[reduced]), ops.Min)

    score, starts = how.score, list(map(bound, olds))
    if score.dtype.is_float:
        if how.keeps_nan:
            score = ops.where(number < first(score.ne(score)), score, math.nan)
        score = without_nan(Reduction(how.pick, (score,)))
    best = total(score, how.pick)
    wins = best > starts[how.leader] if how.pick is ops.Max else best < starts[how.leader]
    winner = {reduced: ops.convert(first(score.eq(best)), I64)}
    finals = [
        how.pick(start, total(how.score, how.pick))
        if how.keeps_nan and at == how.leader
        else ops.Select(wins, replace_in([new.inputs[1]], winner)[0], start)
        for at, (start, new) in enumerate(zip(starts, news))
    ]
    return [space.vectorize(final) for final in finals]
