"""Finds the long substrings that repeat in a sequence, such as a model's layers in its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_SEED = 3
"""Items. A repeat is grown from two equal runs of this length."""
_MOST_CANDIDATES = 64


class Item(NamedTuple):
    token: int
    """Equal for items that are alike."""
    size: int
    budget: float
    """What it contributes to paying for the cuts around an occurrence."""
    cut_cost: float
    """Of a cut just before it."""


Repeat = list[range]


def find_repeats(items: Sequence[Item], least_size: int, least_saved: int) -> list[Repeat]:
    """None overlap. A repeat saves all its occurrences but one, and the best is taken first."""
    finder, taken, found = _Finder(items, least_size), bytearray(len(items)), []
    for repeat in sorted(finder.candidates(), key=finder.saved, reverse=True):
        free = [x for x in repeat if taken.find(1, x.start, x.stop) < 0]
        if finder.saved(free) >= least_saved:
            found.append(free)
            for span in free:
                taken[span.start : span.stop] = b"\1" * len(span)
    return found


class _Finder:
    def __init__(self, items: Sequence[Item], least_size: int) -> None:
        self._least_size = least_size
        numbers: dict[int, int] = {}
        self._text = "".join(chr(numbers.setdefault(x.token, len(numbers))) for x in items)
        self._sizes = [0, *itertools.accumulate(x.size for x in items)]
        self._budgets = [0, *itertools.accumulate(x.budget for x in items)]
        self._cuts = [*(x.cut_cost for x in items), 0]

    def saved(self, repeat: Repeat) -> int:
        return sum(map(self._size, repeat[1:]))

    def candidates(self) -> Iterator[Repeat]:
        matches = sorted(self._matches(), key=lambda x: self._size(x[0]), reverse=True)
        patterns: set[str] = set()
        for span, distance in matches:
            if len(patterns) == _MOST_CANDIDATES or self._size(span) < self._least_size:
                return
            if len(span) >= distance:
                span = self._period(range(span.start, span.stop + distance), distance)
            else:
                span = self._trimmed(span)
            if span and (pattern := self._text[span.start : span.stop]) not in patterns:
                patterns.add(pattern)
                yield [*filter(self._pays, self._occurrences(pattern, span.start))]

    def _size(self, span: range) -> int:
        return self._sizes[span.stop] - self._sizes[span.start]

    def _pays(self, span: range) -> bool:
        cost = (self._cuts[span.start] + self._cuts[span.stop]) / 2
        budget = self._budgets[span.stop] - self._budgets[span.start]
        return cost <= budget and self._size(span) >= self._least_size

    def _matches(self) -> Iterator[tuple[range, int]]:
        """Each longest span that recurs at the distance at which one of its seeds next does."""
        text, latest, ends = self._text, dict[str, int](), dict[int, int]()
        for at in range(len(text) - _SEED + 1):
            start = latest.get(seed := text[at : at + _SEED])
            latest[seed] = at
            if start is None or start < ends.get(distance := at - start, 0):
                continue
            stop = start
            while start and text[start - 1] == text[start - 1 + distance]:
                start -= 1
            while stop + distance < len(text) and text[stop] == text[stop + distance]:
                stop += 1
            ends[distance] = stop
            yield range(start, stop), distance

    def _cheapest(self, places: Iterable[int]) -> int:
        return min(places, key=self._cuts.__getitem__)

    def _period(self, run: range, period: int) -> range:
        """The fewest periods of a tandem repeat that pay for their cuts, from the cheapest."""
        # The first period may be cut more cheaply than the others, so the second is judged.
        start = self._cheapest(run[period : 2 * period]) - period
        if self._cuts[start + period] < math.inf:
            for length in range(period, (run.stop - start) // 2 + 1, period):
                if self._pays(range(start + period, start + period + length)):
                    return range(start, start + length)
        return range(0)

    def _trimmed(self, span: range) -> range:
        """To the cheapest cuts near its ends."""
        margin = len(span) // 4 + 1
        stops = range(span.stop, span.stop - margin, -1)
        return range(self._cheapest(span[:margin]), self._cheapest(stops))

    def _occurrences(self, pattern: str, known: int) -> Iterator[range]:
        """One of them starts at the known place, so that a periodic pattern keeps its phase."""
        for at, end in (0, known), (known, len(self._text)):
            while (at := self._text.find(pattern, at, end)) >= 0:
                yield range(at, at := at + len(pattern))
