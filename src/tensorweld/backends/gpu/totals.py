"""The running values of a stage's reductions: in one thread, and combined across threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from tensorweld.backends.gpu.code import Code
from tensorweld.backends.gpu.grid import ceil_div, power_above
from tensorweld.ir.index import ZERO, Index, clip, within
from tensorweld.ir.kernel import Reduction, Stage
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Substitution

_TERMS_IN_A_BLOCK = 1024
_MOST_FOLDED = 16
"""How many other lanes' values one thread combines between two barriers."""

Values = Sequence[Value]
"""One for each total of each reduction."""


def exchange_bytes(stage: Stage) -> int:
    """At most this much local memory for each thread goes to combining one output's totals."""
    return sum(2 * total.dtype.itemsize for r in stage.reductions for total in r.accumulators)


class Combiner(NamedTuple):
    """All of a stage's reductions, as one."""

    reductions: Sequence[Reduction]

    @property
    def variables(self) -> Values:
        return [total for reduction in self.reductions for total in reduction.accumulators]

    @property
    def neutral(self) -> Values:
        return [x for reduction in self.reductions for x in reduction.neutral or ()]

    @property
    def inits(self) -> Values:
        return [x for reduction in self.reductions for x in reduction.inits]

    @property
    def terms(self) -> Values:
        return [x for reduction in self.reductions for x in reduction.summands]

    def _each(self, xs: Values, ys: Values) -> Iterator[tuple[Reduction, Values, Values]]:
        left, right = iter(xs), iter(ys)
        for reduction in self.reductions:
            count = len(reduction.accumulators)
            yield reduction, [*islice(left, count)], [*islice(right, count)]

    def add_terms(self, totals: Values, terms: Values) -> Values:
        return [x for r, xs, ys in self._each(totals, terms) for x in r.combine(xs, ys)]

    def join(self, earlier: Values, later: Values) -> Values:
        return [x for r, xs, ys in self._each(earlier, later) for x in r.body.inline(*xs, *ys)]


class Totals:
    """`size` sets of running values, in a thread's registers or in local memory."""

    def __init__(self, code: Code, combiner: Combiner, size: int = 1, is_local: bool = False):
        self.code, self.combiner, self.size = code, combiner, size
        make = code.local if is_local else code.private
        self._tensors = [make(variable.dtype, size) for variable in combiner.variables]

    def get(self, at: Index = ZERO) -> Values:
        return [self.code.read(tensor, at) for tensor in self._tensors]

    def set(self, values: Values, at: Index = ZERO) -> None:
        self.code.store([Element(tensor, at, x) for tensor, x in zip(self._tensors, values)])

    def absorb(self, values: Values, at: Index = ZERO) -> None:
        self.set(self.combiner.join(self.get(at), values), at)

    @contextmanager
    def summing(
        self, at: Substitution, end: Index, first: Index, step: int, terms: int, unroll: int = 0
    ) -> Iterator[tuple[Index, Totals]]:
        """A loop with this many terms in a trip, and the totals to add them to.

        A long sum is taken in blocks, so that small terms are not lost against a large total.
        """
        code, reductions, trips = self.code, self.combiner.reductions, ceil_div(end.hi, step)
        may_block = all(r.neutral for r in reductions) and any(r.is_float_sum for r in reductions)
        if not may_block or trips * terms <= 4 * _TERMS_IN_A_BLOCK:
            with code.loop(end, first, step, unroll) as trip:
                yield trip, self
            return
        span = step * max(_TERMS_IN_A_BLOCK // terms, power_above(math.sqrt(trips)))
        with code.loop(end, ZERO, span) as start:
            block = Totals(code, self.combiner, self.size)
            with code.unrolled(self.size) as n:
                block.set([*map(at, self.combiner.neutral)], n)
            with code.loop(clip(end - start, 0, span), first, step) as trip:
                yield code.below(start + trip, end.hi), block
            with code.unrolled(self.size) as n:
                self.absorb(block.get(n), n)


class Team(NamedTuple):
    """The threads that share an output."""

    number: Index
    lane: Index
    lanes: int
    spacing: int
    """How far apart in the workgroup its lanes are."""

    @staticmethod
    def of(code: Code, lanes: int, across: int) -> Team:
        teams = code.threads // lanes
        if across:
            return Team(code.thread % teams, code.thread // teams, lanes, teams)
        return Team(code.thread // lanes, code.thread % lanes, lanes, 1)


def combine_lanes(totals: Totals, team: Team) -> bool:
    """Leaves the team's total in its first lane. Returns whether it went through local memory."""
    code, lanes, spacing, lane = totals.code, team.lanes, team.spacing, team.lane
    place, places, is_holder = code.thread, code.threads, within(lane, 0, lanes)
    if code.wave and spacing == 1:
        shuffled = min(lanes, code.wave)
        for bit in reversed(range(shuffled.bit_length() - 1)):
            totals.absorb([code.shuffle(x, 1 << bit) for x in totals.get()])
        is_holder = within(lane % shuffled, 0, 0)
        place, places = place // shuffled, places // shuffled
        lane, lanes = lane // shuffled, lanes // shuffled
    if lanes == 1:
        return False
    shared = Totals(code, totals.combiner, places, is_local=True)
    while lanes > 1:
        with code.when(is_holder & within(lane, 0, lanes - 1)):
            shared.set(totals.get(), place)
        code.barrier()
        folded = min(lanes, _MOST_FOLDED)
        lanes //= folded
        with code.when(is_holder & within(lane, 0, lanes - 1)), code.loop(folded - 1) as n:
            totals.absorb(shared.get(place + (n + 1) * (lanes * spacing)))
    return True
