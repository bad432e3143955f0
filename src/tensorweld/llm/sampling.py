"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from tensorweld.errors import ArgumentError, Error
from tensorweld.ir.types import Array

_GROUP, _HUGE = 256, 1e20
_COLDEST = 1e-30
"""A lower temperature could be 0 in single precision."""


def whole_number(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _check(value: object, name: str, holds: Callable[[Any], bool], wanted: str) -> None:
    if not (isinstance(value, Real) and holds(value)):
        raise ArgumentError(f"{name} must be {wanted}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """What a caller chooses. Making one checks it."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        _check(self.temperature, "temperature", lambda x: 0 <= x < _HUGE, "a number, 0 or more")
        whole_number(self.top_k, "top_k", 0)
        _check(self.top_p, "top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
        _check(self.min_p, "min_p", lambda x: 0 <= x <= 1, "from 0 to 1")
        penalty = self.repetition_penalty
        _check(penalty, "repetition_penalty", lambda x: 1 / _HUGE < x < _HUGE, "a number above 0")
        for name in "presence_penalty", "frequency_penalty":
            _check(getattr(self, name), name, lambda x: abs(x) < _HUGE, "a number")
        if not isinstance(self.logit_bias, Mapping):
            raise ArgumentError("logit_bias must be a dict from token ids to numbers")
        for token, bias in self.logit_bias.items():
            whole_number(token, "a token in logit_bias", 0)
            _check(bias, "a bias in logit_bias", lambda x: x < _HUGE, "a number")
        if self.seed is not None:
            whole_number(self.seed, "seed", 0)


class Constraints(NamedTuple):
    """What only a checkpoint asks for. A phrase acts on its last token, once the rest have come."""

    biases: Sequence[tuple[tuple[int, ...], float]] = ()
    bad_words: Sequence[tuple[int, ...]] = ()
    no_repeat: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    forced_last: Sequence[int] = ()
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()


class LogitProcessor:
    """Biases, penalties and bans, in the order of transformers. It follows one growing sequence."""

    def __init__(
        self, chosen: Sampling, rules: Constraints, ends: Collection[int], lengths: tuple[int, int]
    ) -> None:
        """`lengths` are the prompt's, and the sequence's when it has all its new tokens."""
        self._chosen, self._rules, self._ends = chosen, rules, list(ends)
        self._first, self._last = lengths
        self._biases = [*rules.biases, *(((x,), bias) for x, bias in chosen.logit_bias.items())]
        banned = (x for x in rules.bad_words if len(x) > 1 or x[0] not in ends)
        self._biases += ((phrase, -math.inf) for phrase in banned)
        self._counts_new = bool(chosen.presence_penalty or chosen.frequency_penalty)
        self.is_idle = not (
            self._biases or any(rules) or self._counts_new or chosen.repetition_penalty != 1
        )
        self._read, self._seen, self._new = 0, set[int](), Counter[int]()
        self._following: dict[tuple[int, ...], set[int]] = defaultdict(set)

    def _catch_up(self, tokens: list[int]) -> None:
        size = self._rules.no_repeat
        self._seen.update(tokens[self._read :])
        self._new.update(tokens[max(self._read, self._first) :])
        for at in range(max(self._read, size - 1), len(tokens) if size else 0):
            self._following[tuple(tokens[at + 1 - size : at])].add(tokens[at])
        self._read = len(tokens)

    def __call__(self, logits: Array, tokens: list[int]) -> Array:
        self._catch_up(tokens)
        chosen, rules, logits, length = self._chosen, self._rules, logits.copy(), len(tokens)
        for (*before, token), bias in self._biases:
            if len(before) <= length and tokens[length - len(before) :] == before:
                logits[token] += bias
        if (penalty := chosen.repetition_penalty) != 1:
            old = logits[seen := np.fromiter(self._seen, int, len(self._seen))]
            logits[seen] = np.where(old < 0, old * float(penalty), old / float(penalty))
        if self._counts_new:
            counts = np.fromiter(self._new.values(), np.float32)
            logits[list(self._new)] -= chosen.presence_penalty + chosen.frequency_penalty * counts
        if 0 < rules.no_repeat <= length:
            before = tokens[length + 1 - rules.no_repeat :]
            logits[list(self._following.get(tuple(before), ()))] = -math.inf
        if length < max(rules.min_length, self._first + rules.min_new_tokens):
            logits[self._ends] = -math.inf
        if rules.forced_last and length == self._last - 1:
            logits[:], logits[list(rules.forced_last)] = -math.inf, 0
        logits[
            [*rules.suppressed, *(rules.suppressed_first if length == self._first else ())]
        ] = -math.inf
        return logits


class Sampler:
    """Applies the temperature, top-k, top-p and min-p. A temperature of 0 takes the likeliest."""

    def __init__(self, chosen: Sampling, processor: LogitProcessor | None = None) -> None:
        self._temperature, self._top_k = float(chosen.temperature), chosen.top_k
        self._top_p, self._min_p = float(chosen.top_p), float(chosen.min_p)
        self._process = None if processor is None or processor.is_idle else processor
        self._random = np.random.default_rng(chosen.seed) if chosen.temperature else None

    def __call__(self, logits: Array, sequence: list[int]) -> int:
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise Error(f"the model gave token {best} the logit {peak}: its weights may be damaged")
        if self._process:
            logits = self._process(logits, sequence)
            if not math.isfinite(peak := logits[best := int(logits.argmax())]):
                raise ArgumentError("the biases and the generation config leave no token to choose")
        if self._random is None:
            return best
        tokens = None
        if 0 < self._top_k < len(logits):
            tokens = np.sort(logits.argpartition(-self._top_k)[-self._top_k :])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - peak) / max(self._temperature, _COLDEST))
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        if self._min_p:
            weights = np.where(weights < self._min_p, 0, weights)
        # A group first and then one of its tokens, since running sums do not vectorize.
        groups = np.add.reduceat(weights, np.arange(0, len(weights), _GROUP))
        first = _GROUP * _draw(groups, self._random)
        place = first + _draw(weights[first : first + _GROUP], self._random)
        return place if tokens is None else int(tokens[place])


def _draw(weights: Array, random: np.random.Generator) -> int:
    bounds = weights.cumsum(dtype=np.float64)
    return int(bounds.searchsorted((1 - random.random()) * bounds[-1]))


def _nucleus(weights: Array, share: float) -> Array:
    """The places of the fewest weights that make up this share of their sum."""
    total = weights.sum()
    # The rest weigh less than the share to be dropped, even all together, and need no sorting.
    candidates = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    ranked = candidates[np.argsort(-weights[candidates], kind="stable")]
    return ranked[: weights[ranked].cumsum(dtype=np.float64).searchsorted(share * total) + 1]
