"""A sequence that the scheduler extends, and what becomes of its logits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container
from typing import Literal

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.llm.drafting import Drafter
from tensorweld.llm.pages import Page
from tensorweld.llm.sampling import Sampler
from tensorweld.llm.text import TextStream

StopReason = Literal["eos", "length", "stop", "context"]

_RUN_AHEAD = 16
"""A sequence keeps its place in the batch while its reader is busy, for up to so many tokens."""


class Request(ABC):
    """Only the thread that runs a step changes it, but any may set `is_done`."""

    reuses = True

    def __init__(self, prompt: list[int]) -> None:
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.pages: list[Page] = []
        self.computed = 0
        """How many of the tokens have their keys and values in the pages."""
        self.reused: int | None = None
        """How many of the prompt's were found in the cache."""
        self.is_submitted = self.is_done = False
        self.error: Exception | None = None

    @property
    def has_output(self) -> bool:
        return False

    @property
    def is_paused(self) -> bool:
        return False

    def draft(self, most: int, cost: Callable[[int], float]) -> list[int]:
        return []

    @abstractmethod
    def scored(self, count: int) -> int:
        """How many of the next so many tokens it needs the logits of."""

    @abstractmethod
    def advance(self, count: int, draft: list[int], logits: Array, seconds: float) -> None:
        """Take the outcome of a step on its next so many tokens, and a draft after them."""


class Scoring(Request):
    reuses = False

    def __init__(self, prompt: list[int], vocabulary: int) -> None:
        super().__init__(prompt)
        self.logits = np.empty((len(prompt), vocabulary), np.float32)
        self.is_done = not prompt

    def scored(self, count: int) -> int:
        return count

    def advance(self, count: int, draft: list[int], logits: Array, seconds: float) -> None:
        self.logits[self.computed : self.computed + count] = logits
        self.computed += count
        self.is_done = self.computed == len(self.tokens)


class Decoding(Request):
    def __init__(
        self,
        prompt: list[int],
        count: int,
        context: int,
        sampler: Sampler,
        end_ids: Container[int],
        text: TextStream | None,
        speculates: bool,
    ) -> None:
        super().__init__(prompt)
        self._wanted, self._context = len(prompt) + count, context
        self._sample, self._end_ids, self._text = sampler, end_ids, text
        self._drafter = Drafter(self.tokens) if speculates else None
        self.output: deque[tuple[int | None, str]] = deque()
        """Each token with the text that it settles. What is left at the end has no token."""
        self.runs_ahead = False
        self.stop_reason: StopReason | None = None if count else "length"
        self.is_done = not count
        self.prefill_seconds = self.decode_seconds = 0.0
        self.chosen = 0

    @property
    def has_output(self) -> bool:
        return bool(self.output)

    @property
    def is_paused(self) -> bool:
        return len(self.output) >= _RUN_AHEAD and not self.runs_ahead

    def draft(self, most: int, cost: Callable[[int], float]) -> list[int]:
        most = min(most, min(self._wanted, self._context) - len(self.tokens) - 1)
        return self._drafter.draft(most, cost) if self._drafter and self.chosen else []

    def scored(self, count: int) -> int:
        return int(self.computed + count == len(self.tokens))

    def advance(self, count: int, draft: list[int], logits: Array, seconds: float) -> None:
        """Each token is sampled as it would be with no draft, which only says if the next row is
        of the right token. So a draft changes neither the distribution nor a seed's result."""
        if self.chosen:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds
        computed = self.computed + count
        for at, row in enumerate(logits):
            token = self._sample(row, self.tokens)
            self.chosen += 1
            if reason := "eos" if token in self._end_ids else self._append(token):
                self._finish(reason)
            if reason or draft[at : at + 1] != [token]:
                break
            computed += 1
        self.computed = computed

    def _append(self, token: int) -> StopReason | None:
        self.tokens.append(token)
        self.output.append((token, self._text.step(token) if self._text else ""))
        if self._text and self._text.has_stopped:
            return "stop"
        if len(self.tokens) == self._wanted:
            return "length"
        return "context" if len(self.tokens) == self._context else None

    def _finish(self, reason: StopReason) -> None:
        if self._text:
            self.output.append((None, self._text.rest()))
        self.stop_reason, self.is_done = reason, True
