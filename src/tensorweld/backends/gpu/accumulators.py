"""The accumulators of a stage's reductions: in one thread, and reduced across threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import ceil_div, power_above
from tensorweld.ir.index import ZERO, Index, clip, within
from tensorweld.ir.kernel import Reduction, Stage
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Substitution

_SUMMANDS_IN_A_BLOCK = 1024
_MOST_FAN_IN = 16
"""How many lanes' accumulators one thread combines between two barriers."""

Values = Sequence[Value]
"""One for each accumulator of each reduction."""


def cross_lane_bytes(stage: Stage) -> int:
    """The most local memory that a thread needs for one output's cross-lane reduction."""
    return sum(2 * acc.dtype.itemsize for acc in stage.accumulators)


class Combiner(NamedTuple):
    """All of a stage's reductions, as one."""

    reductions: Sequence[Reduction]

    @property
    def variables(self) -> Values:
        return [acc for reduction in self.reductions for acc in reduction.accumulators]

    @property
    def neutral(self) -> Values:
        return [x for reduction in self.reductions for x in reduction.neutral or ()]

    @property
    def inits(self) -> Values:
        return [x for reduction in self.reductions for x in reduction.inits]

    @property
    def summands(self) -> Values:
        return [x for reduction in self.reductions for x in reduction.summands]

    def _each(self, xs: Values, ys: Values) -> Iterator[tuple[Reduction, Values, Values]]:
        left, right = iter(xs), iter(ys)
        for reduction in self.reductions:
            count = len(reduction.accumulators)
            yield reduction, [*islice(left, count)], [*islice(right, count)]

    def add_summands(self, accs: Values, summands: Values) -> Values:
        return [x for r, xs, ys in self._each(accs, summands) for x in r.combine(xs, ys)]

    def join(self, earlier: Values, later: Values) -> Values:
        return [x for r, xs, ys in self._each(earlier, later) for x in r.body.inline(*xs, *ys)]


class Accumulators:
    """`size` sets of accumulators, in a thread's registers or in local memory."""

    def __init__(
        self, code: KernelBuilder, combiner: Combiner, size: int = 1, is_local: bool = False
    ):
        self.code, self.combiner, self.size = code, combiner, size
        make = code.local if is_local else code.private
        self._tensors = [make(variable.dtype, size) for variable in combiner.variables]

    def get(self, at: Index = ZERO) -> Values:
        return [self.code.read(tensor, at) for tensor in self._tensors]

    def set(self, values: Values, at: Index = ZERO) -> None:
        self.code.store([Element(tensor, at, x) for tensor, x in zip(self._tensors, values)])

    def accumulate(self, values: Values, at: Index = ZERO) -> None:
        self.set(self.combiner.join(self.get(at), values), at)

    @contextmanager
    def reduction_loop(
        self, at: Substitution, end: Index, first: Index, step: int, summands: int, unroll: int = 0
    ) -> Iterator[tuple[Index, Accumulators]]:
        """A loop with this many summands in a trip, and the accumulators to add them to.

        A long sum is taken in blocks, so that small summands are not lost against a large one.
        """
        code, reductions, trips = self.code, self.combiner.reductions, ceil_div(end.hi, step)
        may_block = all(r.neutral for r in reductions) and any(r.is_float_sum for r in reductions)
        if not may_block or trips * summands <= 4 * _SUMMANDS_IN_A_BLOCK:
            with code.loop(end, first, step, unroll) as trip:
                yield trip, self
            return
        span = step * max(_SUMMANDS_IN_A_BLOCK // summands, power_above(math.sqrt(trips)))
        with code.loop(end, ZERO, span) as start:
            block = Accumulators(code, self.combiner, self.size)
            with code.unrolled(self.size) as n:
                block.set([*map(at, self.combiner.neutral)], n)
            with code.loop(clip(end - start, 0, span), first, step) as trip:
                yield code.below(start + trip, end.hi), block
            with code.unrolled(self.size) as n:
                self.accumulate(block.get(n), n)


class Team(NamedTuple):
    """The threads that share an output."""

    number: Index
    lane: Index
    lanes: int
    spacing: int
    """The stride between its lanes' thread ids."""

    @staticmethod
    def of(code: KernelBuilder, lanes: int, across: int) -> Team:
        teams = code.threads // lanes
        if across:
            return Team(code.thread % teams, code.thread // teams, lanes, teams)
        return Team(code.thread // lanes, code.thread % lanes, lanes, 1)


def reduce_across_lanes(accs: Accumulators, team: Team) -> bool:
    """Leaves the team's result in its first lane. Returns whether it used local memory."""
    code, lanes, spacing, lane = accs.code, team.lanes, team.spacing, team.lane
    place, places, is_holder = code.thread, code.threads, within(lane, 0, lanes)
    if code.wave and spacing == 1:
        shuffled = min(lanes, code.wave)
        for bit in reversed(range(shuffled.bit_length() - 1)):
            accs.accumulate([code.shuffle(x, 1 << bit) for x in accs.get()])
        is_holder = within(lane % shuffled, 0, 0)
        place, places = place // shuffled, places // shuffled
        lane, lanes = lane // shuffled, lanes // shuffled
    if lanes == 1:
        return False
    partials = Accumulators(code, accs.combiner, places, is_local=True)
    while lanes > 1:
        with code.when(is_holder & within(lane, 0, lanes - 1)):
            partials.set(accs.get(), place)
        code.barrier()
        fan_in = min(lanes, _MOST_FAN_IN)
        lanes //= fan_in
        with code.when(is_holder & within(lane, 0, lanes - 1)), code.loop(fan_in - 1) as n:
            accs.accumulate(partials.get(place + (n + 1) * (lanes * spacing)))
    return True
