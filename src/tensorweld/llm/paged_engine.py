"""Runs a checkpoint: a flat list of tokens from any sequences, on one paged KV cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, I32, Array, TensorType
from tensorweld.llm.checkpoint import Checkpoint
from tensorweld.llm.engine import Engine, EngineSettings, Limits, Phase, Span, lazy_zeros
from tensorweld.llm.files import Progress
from tensorweld.runtime.host import address_space_bytes, memory_bytes

PAGE_TOKENS = 32
_CONTEXTS, _SHARE_OF_MEMORY = 8, 4
"""Running sequences have room for so many full contexts, within this part of the memory."""

T = TypeVar("T")


class Batch(NamedTuple, Generic[T]):
    """A step's inputs. Each but the last two has a row for each token."""

    ids: T
    positions: T
    slots: T
    """The page, and the place in it, that the token's key and value are written to."""
    tables: T
    """The pages of the token's sequence."""
    cos: T
    sin: T
    scored: T
    """The rows whose logits are wanted."""
    counts: T
    """Of the tokens, of the scored rows, and of the pages in the longest table."""


class PagedEngine(Engine[Checkpoint]):
    def __init__(self, decoder: Checkpoint, settings: EngineSettings) -> None:
        super().__init__(decoder, settings)
        self._table_pages = -(-settings.context // PAGE_TOKENS)
        self._retained_pages = -(-settings.retained // PAGE_TOKENS)
        if settings.target == "cpu":
            # Strict numerics fix the order of each sum, whatever the tile that it is computed in.
            self.is_batch_invariant = True
            self._options = replace(self._options, numerics=Numerics.STRICT)
            self.limits = Limits(self._pages(_CONTEXTS), PAGE_TOKENS, 128, 64)
        else:  # The cache and the logits are allocated, and copied, at their capacities.
            self.limits = Limits(self._pages(2), PAGE_TOKENS, 64, 16)
        self._calls: dict[Phase, tuple[Batch[Array], Callable[[], Array]]] = {}

    def _pages(self, contexts: int) -> int:
        page_bytes = PAGE_TOKENS * sum(type_.nbytes for type_ in self.dimensions.caches)
        room = int(min(memory_bytes(), address_space_bytes())) // _SHARE_OF_MEMORY // page_bytes
        wanted = max(contexts * self._table_pages, self._retained_pages)
        return max(min(wanted, room), self._table_pages)

    def prepare(self, progress: Progress) -> None:
        super().prepare(progress)
        for cache in self._caches if self.settings.preallocates else ():
            cache[:, : self._retained_pages] = 0

    def can_share(self, prompt_length: int) -> bool:
        return not self.decoder.architecture.rope.stretches(prompt_length)

    def _batch_types(self, phase: Phase) -> Batch[TensorType]:
        is_one = phase is Phase.DECODE
        tokens, scored = (1, 1) if is_one else (self.limits.step_tokens, self.limits.step_scored)
        angles = TensorType((tokens, len(self.decoder.architecture.rope.frequencies)), F32)

        def integers(*shape: int) -> TensorType:
            return TensorType(shape, I32)

        rows = integers(tokens), integers(tokens), integers(tokens, 2)
        tables = integers(tokens, self._table_pages)
        return Batch(*rows, tables, angles, angles, integers(scored), integers(3))

    def _cache_types(self) -> list[TensorType]:
        """Keys have a page's positions last, so that no sum runs along a vector."""
        types = []
        for at, type_ in enumerate(self.dimensions.caches):
            _, heads, _, channels = type_.shape
            page = (PAGE_TOKENS, channels) if at % 2 else (channels, PAGE_TOKENS)
            types.append(type_.with_shape((heads, self.limits.pages, *page)))
        return types

    def _main(self, phase: Phase) -> Region:
        from tensorweld.llm.llama import Llama  # compiled code from the cache needs no graph

        inputs = self._batch_types(phase)
        params = parameters([*inputs, *self._cache_types()])
        model = Llama(self.decoder, Batch(*params[: len(inputs)]), self.is_batch_invariant)
        return Region(params, model.forward(params[len(inputs) :]))

    @cached_property
    def _caches(self) -> list[Array]:
        return lazy_zeros(self._cache_types())

    def run(self, spans: Sequence[Span]) -> list[Array]:
        phase = Phase.DECODE if len(spans) == len(spans[0].ids) == 1 else Phase.PREFILL
        if phase not in self._calls:
            batch = Batch(*lazy_zeros(self._batch_types(phase)))
            self._calls[phase] = batch, self._bound(phase, batch, self._caches)
        batch, call = self._calls[phase]
        self._fill(batch, spans)
        logits = call()
        ends = itertools.accumulate(span.scored for span in spans)
        return [logits[end - span.scored : end] for span, end in zip(spans, ends)]

    def _fill(self, batch: Batch[Array], spans: Sequence[Span]) -> None:
        ids, positions, lengths, scored = (list[int]() for _ in range(4))
        slots = []
        for span in spans:
            own = range(span.start, span.start + len(span.ids))
            batch.tables[len(ids) : len(ids) + len(own), : len(span.pages)] = span.pages
            ids += span.ids
            positions += own
            slots += [(span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in own]
            lengths += [max(span.prompt_length, at + 1) for at in own]
            scored += range(len(ids) - span.scored, len(ids))
        count = len(ids)
        batch.ids[:count], batch.positions[:count], batch.slots[:count] = ids, positions, slots
        rope = self.decoder.architecture.rope
        batch.cos[:count], batch.sin[:count] = rope.at(np.array(positions, np.float32), lengths)
        batch.scored[: len(scored)] = scored
        batch.counts[:] = count, len(scored), max(positions) // PAGE_TOKENS + 1
