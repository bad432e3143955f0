"""A loaded model, and one run of it."""

from __future__ import annotations

import time
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir.types import Array
from tensorweld.llm.engine import Engine
from tensorweld.llm.sampling import Sampler, whole_number
from tensorweld.llm.text import Messages, Text
from tensorweld.runtime.abi import Stats

_TOKENS_BEFORE = 4
"""How much of a prompt is decoded with its continuation, to tell whether that opens a word."""


class Generation:
    """An iterator over new token ids or pieces of text, which counts and times its tokens."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt_ids = prompt
        self.ids: list[int] = []
        """The new tokens so far. One that ends the text is not among them."""
        self.stop_reason: Literal["eos", "length", "context"] | None = None
        self._pieces: Iterator[Any] = iter(())
        self._prefill_seconds = self._decode_seconds = 0.0
        self._steps = 0

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Any:
        return next(self._pieces)

    def close(self) -> None:
        """Stop early, and give the cache back."""
        self._pieces = iter(())

    @property
    def prefill_tokens_per_s(self) -> float | None:
        """The prompt's throughput, up to the choice of the first new token."""
        return len(self.prompt_ids) / self._prefill_seconds if self._prefill_seconds else None

    @property
    def decode_tokens_per_s(self) -> float | None:
        """The throughput after the first token. Time spent in the caller's loop is not counted."""
        return self._steps / self._decode_seconds if self._steps else None


class Model:
    """Made by `load`. Any number of generations may be under way at once, on any threads."""

    def __init__(
        self, name: str, engine: Engine, text: Text, end_ids: frozenset[int], positions: int | None
    ) -> None:
        self._positions = positions
        self._name, self._engine, self._text, self._end_ids = name, engine, text, end_ids

    def __repr__(self) -> str:
        return f"<tensorweld.llm.Model {self._name}>"

    @property
    def context(self) -> int:
        """How many tokens a prompt and its continuation may have together."""
        return self._engine.context

    @property
    def stats(self) -> Stats:
        """The statistics of the program that decodes one token."""
        return self._engine.stats

    def encode(self, prompt: str | Messages, chat: bool | None = None) -> list[int]:
        """The token ids of a prompt, as `generate` makes them."""
        if not isinstance(prompt, str):
            return self._text.encode_chat(prompt)
        if self._is_chat(chat):
            return self._text.encode_chat([{"role": "user", "content": prompt}])
        return self._text.encode(prompt)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these tokens, without the special ones."""
        return self._text.decode(self._checked(ids))

    def logits(self, ids: Iterable[int]) -> Array:
        """`[len(ids), vocabulary]`: row i scores the token that follows `ids[i]`."""
        with self._engine.sequence() as sequence:
            return sequence.score(self._fitting(self._checked(ids), 0))

    def generate(
        self,
        ids: Iterable[int] | str | Messages,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        stop_at_eos: bool = True,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool | None = None,
    ) -> Generation:
        """Continue token ids with token ids, and text or a list of messages with text.

        Text is a user's turn in the model's chat template, unless it has none or `chat` is false.
        """
        count = whole_number(max_new_tokens, "max_new_tokens", 0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        given: Any = ids
        is_messages = isinstance(ids, list | tuple) and ids and isinstance(ids[0], Mapping)
        is_text = isinstance(ids, str) or is_messages
        prompt = self._checked(self.encode(given, chat) if is_text else given)
        if not prompt:
            raise ArgumentError("the prompt has no tokens")
        run = Generation(self._fitting(prompt, min(count, 1)))
        # With no cycle, a run that is dropped half way gives its cache back at once.
        tally, end_ids = weakref.proxy(run), self._end_ids if stop_at_eos else ()
        run._pieces = self._tokens(tally, count, sampler, end_ids)
        if is_text:
            before = [] if is_messages or self._is_chat(chat) else prompt[-_TOKENS_BEFORE:]
            run._pieces = self._text.stream(run._pieces, before)
        return run

    def _is_chat(self, chat: bool | None) -> bool:
        return self._text.template is not None if chat is None else chat

    def _tokens(
        self, run: Generation, count: int, sample: Sampler, end_ids: Container[int]
    ) -> Iterator[int]:
        with self._engine.sequence() as sequence:
            for step in range(count):
                if len(run.prompt_ids) + step == self.context:
                    run.stop_reason = "context"
                    raise self._full(f"the prompt's {len(run.prompt_ids)} and {step} new tokens")
                began = time.perf_counter()
                if step:
                    token = sample(sequence.step(run.ids[-1]))
                    run._decode_seconds += time.perf_counter() - began
                    run._steps = step
                else:
                    token = sample(sequence.prefill(run.prompt_ids))
                    run._prefill_seconds = time.perf_counter() - began
                if token in end_ids:
                    run.stop_reason = "eos"
                    return
                run.ids.append(token)
                yield token
        run.stop_reason = "length"

    def _checked(self, ids: Iterable[int]) -> list[int]:
        try:
            array = np.asarray(ids if hasattr(ids, "__array__") else list(ids))
        except (TypeError, ValueError):
            array = np.asarray(None)
        if (
            isinstance(ids, bytes)
            or array.ndim != 1
            or (array.size and array.dtype.kind not in "iu")
        ):
            raise ArgumentError(f"token ids must be a flat list of integers, not {ids!r:.80}")
        vocabulary = self._engine.dimensions.vocabulary
        for at in np.flatnonzero((array < 0) | (array >= vocabulary))[:1]:
            raise ArgumentError(
                f"token id {array[at]} at position {at} is out of range: "
                f"the vocabulary of {self._name} has ids 0 to {vocabulary - 1}"
            )
        return list(array.tolist())

    def _fitting(self, ids: list[int], spare: int) -> list[int]:
        if len(ids) + spare > self.context:
            raise self._full(f"the prompt's {len(ids)} tokens")
        return ids

    def _full(self, tokens: str) -> LimitError:
        most = self._positions
        remedy = "that is the model's limit"
        if most is None or most > self.context:
            remedy = "load the model with a larger context" + (f", up to {most}" if most else "")
        return LimitError(
            f"the context is full: it holds {self.context} tokens, and {tokens} leave no room; "
            + remedy
        )
