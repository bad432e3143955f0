"""A loaded model, and one run of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import ArgumentError, LimitError, UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.llm.engine import Engine, Phase
from tensorweld.llm.generation_config import GenerationConfig
from tensorweld.llm.requests import Decoding, Scoring, StopReason
from tensorweld.llm.sampling import LogitProcessor, Sampler, Sampling, whole_number
from tensorweld.llm.scheduler import Scheduler
from tensorweld.llm.text import Messages, Text, stop_strings
from tensorweld.runtime.abi import Stats

_TOKENS_BEFORE = 4
"""How much of a prompt is decoded with its continuation, to tell whether that opens a word."""

Prompt = Iterable[int] | str | Messages
Tools = Sequence[Mapping[str, Any]]


class Generation:
    """An iterator over new token ids or pieces of text, which counts and times its tokens."""

    def __init__(self, model: Model, request: Decoding, as_text: bool) -> None:
        self._model, self._request, self._as_text = model, request, as_text
        self._is_closed = False
        self.prompt_ids = list(request.tokens)
        self.ids: list[int] = []
        """The new tokens so far. One that ends the text is not among them."""
        self.stop_reason: StopReason | None = None

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> Any:
        request = self._request
        while not self._is_closed:
            self._model._scheduler.wait(request)
            if not request.output:
                self._end()
                break
            token, text = request.output.popleft()
            self.ids += [] if token is None else [token]
            if text if self._as_text else token is not None:
                return text if self._as_text else token
        raise StopIteration

    def _end(self) -> None:
        self._is_closed, self.stop_reason = True, self._request.stop_reason
        if self._request.error:
            raise self._request.error
        if self.stop_reason == "context":
            tokens = f"the prompt's {len(self.prompt_ids)} and {len(self.ids)} new tokens"
            raise self._model._full(tokens)

    def close(self) -> None:
        """Stop early, and give the cache back. Any thread may, even while another waits."""
        self._is_closed = self._request.is_done = True

    __del__ = close

    @property
    def reused_tokens(self) -> int:
        """How many of the prompt's tokens were found in the cache."""
        return self._request.reused or 0

    @property
    def prefill_tokens_per_s(self) -> float | None:
        """The throughput on the prompt's other tokens."""
        seconds = self._request.prefill_seconds * bool(self._request.chosen)
        return (len(self.prompt_ids) - self.reused_tokens) / seconds if seconds else None

    @property
    def decode_tokens_per_s(self) -> float | None:
        """The throughput after the first token. Time spent in the caller's loop is not counted."""
        seconds = self._request.decode_seconds
        return (self._request.chosen - 1) / seconds if seconds else None


class Model:
    """Made by `load`. Generations that are under way, on any threads, share their steps."""

    def __init__(
        self,
        name: str,
        engine: Engine[Any],
        text: Text,
        defaults: GenerationConfig,
        end_ids: frozenset[int],
        positions: int | None,
    ) -> None:
        self._name, self._engine, self._text, self._defaults = name, engine, text, defaults
        self._end_ids = frozenset(x for x in end_ids if 0 <= x < engine.dimensions.vocabulary)
        self._positions, self._scheduler = positions, Scheduler(engine)

    def __repr__(self) -> str:
        return f"<tensorweld.llm.Model {self._name}>"

    @property
    def context(self) -> int:
        """How many tokens a prompt and its continuation may have together."""
        return self._engine.settings.context

    @property
    def temperature(self) -> float | None:
        """What the model's generation config recommends, if that is sampling."""
        return self._defaults.temperature

    @property
    def stats(self) -> Stats:
        """The statistics of the program that decodes one token."""
        return self._engine.program(Phase.DECODE).stats

    def encode(
        self,
        prompt: str | Messages,
        chat: bool | None = None,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids of a prompt, as `generate` makes them."""
        if not isinstance(prompt, str):
            return self._text.encode_chat(prompt, tools, template_args)
        if self._is_chat(chat):
            turn = {"role": "user", "content": prompt}
            return self._text.encode_chat([turn], tools, template_args)
        _refuse_outside_chat(tools, template_args)
        return self._text.encode(prompt)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these tokens, without the special ones."""
        return self._text.decode(self._checked(ids))

    def logits(self, ids: Iterable[int]) -> Array:
        """`[len(ids), vocabulary]`: row i scores the token that follows `ids[i]`."""
        request = Scoring(self._fitting(self._checked(ids), 0), self._engine.dimensions.vocabulary)
        try:
            self._scheduler.wait(request)
        finally:
            request.is_done = True
        if request.error:
            raise request.error
        return request.logits

    def generate(
        self,
        ids: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        stop_at_eos: bool = True,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat: bool | None = None,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
        speculate: bool = True,
        as_text: bool | None = None,
    ) -> Generation:
        """Continue token ids with token ids, and text or a list of messages with text.

        Text is a user's turn in the model's chat template, unless it has none or `chat` is false.
        A setting that is None is taken from the model's generation config.
        """
        count = whole_number(max_new_tokens, "max_new_tokens", 0)
        chosen = self._sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            seed=seed,
        )
        stops = self._defaults.stop if stop is None else stop_strings(stop)
        given: Any = ids
        is_messages = isinstance(ids, list | tuple) and bool(ids) and isinstance(ids[0], Mapping)
        if is_text := isinstance(ids, str) or is_messages:
            given = self.encode(given, chat, tools=tools, template_args=template_args)
        else:
            _refuse_outside_chat(tools, template_args)
        if not (prompt := self._fitting(self._checked(given), min(count, 1))):
            raise ArgumentError("the prompt has no tokens")
        as_text, text = is_text if as_text is None else as_text, None
        if as_text or stops:
            is_turn = is_messages or (is_text and self._is_chat(chat))
            text = self._text.stream([] if is_turn else prompt[-_TOKENS_BEFORE:], stops)
        lengths = len(prompt), len(prompt) + count
        processor = LogitProcessor(chosen, self._defaults.constraints, self._end_ids, lengths)
        request = Decoding(
            prompt,
            count,
            self.context,
            Sampler(chosen, processor),
            self._end_ids if stop_at_eos else (),
            text,
            speculate and self._engine.is_batch_invariant,
        )
        return Generation(self, request, as_text)

    def generate_many(
        self, prompts: Iterable[Prompt], *arguments: Any, **options: Any
    ) -> list[list[Any]]:
        """What `list(generate(prompt, ...))` gives for each prompt, decoded as one batch."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts must be a list, not {type(prompts).__name__}")
        runs = [self.generate(prompt, *arguments, **options) for prompt in prompts]
        try:
            for run in runs:
                run._request.runs_ahead = True
                self._scheduler.submit(run._request)
            return [list(run) for run in runs]
        finally:
            for run in runs:
                run.close()

    def _is_chat(self, chat: bool | None) -> bool:
        return "default" in self._text.templates if chat is None else chat

    def _sampling(self, temperature: float, **given: Any) -> Sampling:
        given = {name: value for name, value in given.items() if value is not None}
        chosen = Sampling(temperature, **{**self._defaults.sampling, **given})
        if chosen.temperature and self._defaults.not_for_sampling:
            raise UnsupportedError(self._defaults.not_for_sampling)
        if (last := max(chosen.logit_bias, default=0)) >= self._engine.dimensions.vocabulary:
            raise ArgumentError(f"logit_bias has the token {last}, which is past the vocabulary")
        return chosen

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


def _refuse_outside_chat(tools: Tools | None, template_args: Mapping[str, Any] | None) -> None:
    if tools or template_args:
        raise ArgumentError("tools and template_args need a prompt that goes into a chat template")
