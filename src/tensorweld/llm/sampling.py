"""Choosing the next token from its logits."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np

from tensorweld.errors import ArgumentError, Error
from tensorweld.ir.types import Array

_GROUP = 256
_COLDEST = 1e-30
"""A lower temperature could be 0 in single precision."""


def whole_number(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


class Sampler:
    """Applies the temperature, then top-k, then top-p. A temperature of 0 takes the likeliest."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise ArgumentError(f"temperature must be a number, 0 or more, not {temperature!r}")
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise ArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_p = float(temperature), float(top_p or 1)
        self._top_k = 0 if top_k is None else whole_number(top_k, "top_k", 0)
        seed = None if seed is None else whole_number(seed, "seed", 0)
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise Error(f"the model gave token {best} the logit {peak}: its weights may be damaged")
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
