"""Drafts for speculative decoding: what followed the latest tokens when they last occurred."""

from __future__ import annotations

from collections.abc import Callable

_GRAMS = 8, 4, 2
_PRIOR = 0.0, 0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.8, 0.85, 0.85, 0.9
"""By the length of a match, the chance that it goes on, until the sequence itself says more."""
_PRIOR_WEIGHT, _MEMORY = 4, 0.95
ROWS_WITH_DRAFTS = 16
"""A larger step is bound by arithmetic and not by memory, so a draft's rows save nothing."""
_TILE = 4
"""Rows are multiplied so many at a time, so a step takes as long with fewer."""
_MARGIN = 1.15
_LEARNING, _OUTLIER = 0.25, 1.5


class StepCosts:
    """How long steps of few rows take here, which decides only how much is drafted."""

    def __init__(self) -> None:
        self._one = 0.0
        """The seconds for one token."""
        self._ratios = [1.0, *(0.75 + n for n in range(1, ROWS_WITH_DRAFTS // _TILE + 1))]
        """To that, for each count of tiles."""

    def observe(self, rows: int, seconds: float) -> None:
        def blend(old: float, new: float) -> float:
            return old + _LEARNING * (min(new, _OUTLIER * old) - old)

        if rows == 1:
            self._one = min(blend(self._one or seconds, seconds), _OUTLIER * seconds)
        elif rows <= ROWS_WITH_DRAFTS and self._one:
            self._ratios[_tiles(rows)] = blend(self._ratios[_tiles(rows)], seconds / self._one)

    def of_more(self, rows: int, more: int) -> float:
        """What further rows add to a step, in the tokens that this time would otherwise give."""
        before, after = self._ratios[_tiles(rows)], self._ratios[_tiles(rows + more)]
        return _MARGIN * max(after / before - 1, 0) * rows


def _tiles(rows: int) -> int:
    return 0 if rows == 1 else -(-rows // _TILE)


class Drafter:
    """Each token tests the prediction before it, whether or not that was drafted. So drafts stop
    where they would fail, and start again, with no step spent on finding out."""

    def __init__(self, tokens: list[int]) -> None:
        """The list is the sequence's own, which only grows."""
        self._tokens, self._seen = tokens, len(tokens)
        self._following: dict[tuple[int, ...], int] = {}
        """For each n-gram, the position after its last occurrence before the end."""
        self._indexed = self._source = self._matched = 0
        self._hits = [chance * _PRIOR_WEIGHT for chance in _PRIOR]
        self._trials = [float(_PRIOR_WEIGHT)] * len(_PRIOR)
        self._search()

    def draft(self, most: int, cost: Callable[[int], float]) -> list[int]:
        """As many tokens as are expected to gain the most over their cost."""
        self._catch_up()
        if not self._matched:
            return []
        count, best, expected, chance = 0, 0.0, 0.0, 1.0
        for n in range(1, most + 1):
            at = min(self._matched + n - 1, len(_PRIOR) - 1)
            chance *= self._hits[at] / self._trials[at]
            expected += chance
            if (gain := (1 + expected) / (1 + cost(n)) - 1) > best:
                count, best = n, gain
        # A draft that reaches the end of the sequence repeats itself, as the sequence is doing.
        period = self._seen - self._source
        return [self._tokens[self._source + n % period] for n in range(count)]

    def _catch_up(self) -> None:
        while self._seen < len(self._tokens):
            is_hit = self._matched > 0 and self._tokens[self._seen] == self._tokens[self._source]
            if self._matched:
                at = min(self._matched, len(_PRIOR) - 1)
                self._hits[at] = self._hits[at] * _MEMORY + is_hit
                self._trials[at] = self._trials[at] * _MEMORY + 1
            self._seen += 1
            self._source, self._matched = self._source + 1, self._matched + 1 if is_hit else 0
            if self._matched < _GRAMS[0]:
                self._search()

    def _search(self) -> None:
        tokens, end = self._tokens, self._seen
        for at in range(self._indexed + 1, end):
            for n in _GRAMS:
                if n <= at:
                    self._following[tuple(tokens[at - n : at])] = at
        self._indexed = end - 1
        for n in _GRAMS:
            if self._matched < n < end and (
                at := self._following.get(tuple(tokens[end - n : end]), 0)
            ):
                while n < min(at, len(_PRIOR)) and tokens[at - n - 1] == tokens[end - n - 1]:
                    n += 1
                self._source, self._matched = at, n
                return
