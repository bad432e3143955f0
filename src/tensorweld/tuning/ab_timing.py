"""A/B timing: whether one variant is faster than another by more than the noise.

The two are timed in pairs, in alternating order, so that drift in the machine's speed hits both.
A sign test decides, so that an outlier costs only one pair.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.tuning.measure import Buffer, Clock, Variant

_SAMPLE_SECONDS = 1e-3
_MOST_CALLS = 1000
_LONG_SECONDS = 0.005
"""Whatever the other variant left in the caches makes no difference to a call this long."""
_VERY_LONG_SECONDS = 0.2
"""Nor does it matter to one this long that it is the first."""
_HOPELESS = 1.15
_LOSSES_WHEN_LATE, _GRACE_SECONDS = 2, 0.5
_ROUNDS_FOR_OTHER_MODES = 7


class SignTest(NamedTuple):
    margin: float
    """A pair is a win only if it is by more than this fraction."""
    most_rounds: int
    alpha: float = 0.01
    """The significance level, for each time that the wins are counted."""


class Comparison(NamedTuple):
    is_faster: bool
    ratio: float
    """The challenger's time over the incumbent's."""


@functools.cache
def _wins_needed(rounds: int, alpha: float) -> int:
    tail = 0
    for wins in range(rounds, -1, -1):
        tail += math.comb(rounds, wins)
        if tail > alpha * 2**rounds:
            break
    return wins + 1


class AbTimer:
    """Times all variants of a workload on the same buffers, so that none has better addresses."""

    def __init__(self, clock: Clock, buffers: Sequence[Buffer]) -> None:
        self._clock, self._buffers = clock, buffers

    def seconds(self, variant: Variant) -> float:
        """The least time of one call."""
        buffers = variant.placed(self._buffers)
        first = self._clock.seconds(variant, 0, buffers, 1)
        if first > _VERY_LONG_SECONDS:
            return first
        samples = 1 if first > _LONG_SECONDS else 3
        return min(self._clock.seconds(variant, 0, buffers, _calls(first)) for _ in range(samples))

    def compare(
        self,
        challenger: Variant,
        incumbent: Variant,
        seconds: float,
        test: SignTest,
        deadline: float,
    ) -> Comparison:
        """`seconds` is about how long a call takes. Past the deadline, a few losses end it."""
        ratios: list[float] = []
        most_losses = test.most_rounds - _wins_needed(test.most_rounds, test.alpha)
        for ratio in self._ratios(challenger, incumbent, 0, seconds):
            ratios.append(ratio)
            wins, rounds = sum(x < 1 - test.margin for x in ratios), len(ratios)
            if wins >= _wins_needed(rounds, test.alpha):
                is_faster = not self._regresses_in_other_modes(challenger, incumbent, seconds, test)
                return Comparison(is_faster, statistics.median(ratios))
            is_hopeless = min(ratios) > (_HOPELESS if rounds > 1 else 2 * _HOPELESS)
            is_late = self._clock.now() > deadline + _GRACE_SECONDS
            if is_hopeless or rounds - wins > (_LOSSES_WHEN_LATE if is_late else most_losses):
                break
        return Comparison(False, statistics.median(ratios))

    def _regresses_in_other_modes(
        self, challenger: Variant, incumbent: Variant, seconds: float, test: SignTest
    ) -> bool:
        for mode in range(1, len(incumbent.runs)):
            ratios = self._ratios(challenger, incumbent, mode, seconds)
            median = statistics.median(next(ratios) for _ in range(_ROUNDS_FOR_OTHER_MODES))
            if median > 1 + test.margin:
                return True
        return False

    def _ratios(
        self, first: Variant, second: Variant, mode: int, seconds: float
    ) -> Iterator[float]:
        def sample(variant: Variant) -> float:
            buffers = variant.placed(self._buffers)
            if seconds < _LONG_SECONDS:
                self._clock.seconds(variant, mode, buffers, 1)
            return self._clock.seconds(variant, mode, buffers, _calls(seconds))

        while True:
            yield sample(first) / sample(second)
            yield 1 / (sample(second) / sample(first))


def _calls(seconds: float) -> int:
    return min(math.ceil(_SAMPLE_SECONDS / seconds), _MOST_CALLS)
