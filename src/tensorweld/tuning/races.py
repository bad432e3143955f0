"""Decides whether one trial is faster than another by more than the noise.

The two are timed in pairs, in turns of who goes first, so that a change in the machine's speed hits
both. Only the sign of each pair counts, so that an interruption costs one pair and decides nothing.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.tuning.trials import Buffer, Clock, Trial

_SAMPLE_SECONDS = 1e-3
_MOST_CALLS = 1000
_LONG_SECONDS = 0.005
"""Whatever the other trial left in the caches makes no difference to a call this long."""
_VERY_LONG_SECONDS = 0.2
"""Nor does it matter to one this long that it is the first."""
_HOPELESS = 1.15
_LOSSES_WHEN_LATE, _GRACE_SECONDS = 2, 0.5
_ROUNDS_FOR_OTHER_WAYS = 7


class Rules(NamedTuple):
    margin: float
    """A pair is a win only if it is by more than this fraction."""
    most_rounds: int
    chance: float = 0.01
    """That equally fast trials give enough wins, each time the count is looked at."""


class Outcome(NamedTuple):
    is_faster: bool
    ratio: float
    """The challenger's time over the holder's."""


@functools.cache
def _wins_needed(rounds: int, chance: float) -> int:
    tail = 0
    for wins in range(rounds, -1, -1):
        tail += math.comb(rounds, wins)
        if tail > chance * 2**rounds:
            break
    return wins + 1


class Track:
    """Buffers on which all trials of one subject are timed, so that none has better addresses."""

    def __init__(self, clock: Clock, buffers: Sequence[Buffer]) -> None:
        self._clock, self._buffers = clock, buffers

    def seconds(self, trial: Trial) -> float:
        """Of one call, at best."""
        buffers = trial.placed(self._buffers)
        first = self._clock.seconds(trial, 0, buffers, 1)
        if first > _VERY_LONG_SECONDS:
            return first
        samples = 1 if first > _LONG_SECONDS else 3
        return min(self._clock.seconds(trial, 0, buffers, _calls(first)) for _ in range(samples))

    def race(
        self, challenger: Trial, holder: Trial, seconds: float, rules: Rules, deadline: float
    ) -> Outcome:
        """`seconds` is about how long a call takes. Past the deadline, few losses end the race."""
        ratios: list[float] = []
        most_losses = rules.most_rounds - _wins_needed(rules.most_rounds, rules.chance)
        for ratio in self._ratios(challenger, holder, 0, seconds):
            ratios.append(ratio)
            wins, rounds = sum(x < 1 - rules.margin for x in ratios), len(ratios)
            if wins >= _wins_needed(rounds, rules.chance):
                is_faster = not self._loses_elsewhere(challenger, holder, seconds, rules)
                return Outcome(is_faster, statistics.median(ratios))
            is_hopeless = min(ratios) > (_HOPELESS if rounds > 1 else 2 * _HOPELESS)
            is_late = self._clock.now() > deadline + _GRACE_SECONDS
            if is_hopeless or rounds - wins > (_LOSSES_WHEN_LATE if is_late else most_losses):
                break
        return Outcome(False, statistics.median(ratios))

    def _loses_elsewhere(
        self, challenger: Trial, holder: Trial, seconds: float, rules: Rules
    ) -> bool:
        for way in range(1, len(holder.runs)):
            ratios = self._ratios(challenger, holder, way, seconds)
            median = statistics.median(next(ratios) for _ in range(_ROUNDS_FOR_OTHER_WAYS))
            if median > 1 + rules.margin:
                return True
        return False

    def _ratios(self, first: Trial, second: Trial, way: int, seconds: float) -> Iterator[float]:
        def sample(trial: Trial) -> float:
            buffers = trial.placed(self._buffers)
            if seconds < _LONG_SECONDS:
                self._clock.seconds(trial, way, buffers, 1)
            return self._clock.seconds(trial, way, buffers, _calls(seconds))

        while True:
            yield sample(first) / sample(second)
            yield 1 / (sample(second) / sample(first))


def _calls(seconds: float) -> int:
    return min(math.ceil(_SAMPLE_SECONDS / seconds), _MOST_CALLS)
