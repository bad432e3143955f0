"""Runs an ONNX export. Its attention is its own, so a page is one sequence's whole cache."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, I32, Array, TensorType, scalar_type
from tensorweld.llm.engine import Engine, EngineSettings, Limits, Phase, Span, lazy_zeros
from tensorweld.llm.export import CHUNK, Export

_FEW_TOKENS = 6
"""No more than these are quicker one by one than padded to a chunk."""


class ExportEngine(Engine[Export]):
    def __init__(self, decoder: Export, settings: EngineSettings) -> None:
        super().__init__(decoder, settings)
        self.limits = Limits(sys.maxsize, settings.context, 2 * CHUNK, 2 * CHUNK, CHUNK)
        capacity = settings.context + CHUNK  # The padding of a last chunk is written too.
        self._cache_types = types = [
            type_.with_shape((*type_.shape[:2], capacity, type_.shape[3]))
            for type_ in self.dimensions.caches
        ]
        self._caches: dict[int, list[Array]] = defaultdict(lambda: lazy_zeros(types))
        self._calls: dict[tuple[int, Phase], Callable[[], Array]] = {}
        self._ids = np.zeros(CHUNK, np.int32)
        self._start, self._row = np.zeros((), np.int32), np.zeros((), np.int32)

    def _main(self, phase: Phase) -> Region:
        scalars = [scalar_type(I32)] * 2
        params = parameters([TensorType((_tokens(phase),), I32), *scalars, *self._cache_types])
        ids, start, row, *caches = params
        logits, *updated = self.decoder.forward(ids, start, caches)
        if phase is Phase.PREFILL:
            logits = ops.DynamicSlice(logits, (row, ops.scalar(0, I32)), (1, logits.shape[1]))
        return Region(params, (ops.convert(logits, F32), *updated))

    def run(self, spans: Sequence[Span]) -> list[Array]:
        self.decoder.check_weights()
        return [self._extend(span) for span in spans]

    def _extend(self, span: Span) -> Array:
        count, last_only = len(span.ids), self.dimensions.last_only
        phase, alone = Phase.PREFILL, count % CHUNK
        if span.scored > 1:
            phase, alone = Phase.SCORE, count * last_only
        elif alone > _FEW_TOKENS:
            # A model that scores only a chunk's last row would score padding.
            alone = int(last_only)
        chunked, rows = span.ids[: count - alone], []
        for first in range(0, len(chunked), CHUNK):
            rows.append(self._feed(phase, chunked[first : first + CHUNK], span, first))
        for at in range(len(chunked), count):
            rows.append(self._feed(Phase.DECODE, span.ids[at : at + 1], span, at))
        logits = np.concatenate(rows) if span.scored > 1 else rows[-1]
        return logits[len(logits) - span.scored :]

    def _feed(self, phase: Phase, chunk: Sequence[int], span: Span, first: int) -> Array:
        (page,), count = span.pages, len(chunk)
        if (page, phase) not in self._calls:
            inputs = self._ids[: _tokens(phase)], self._start, self._row
            self._calls[page, phase] = self._bound(phase, inputs, self._caches[page])
        self._ids[:count], self._ids[count:] = chunk, chunk[-1]
        self._start[()], self._row[()] = span.start + first, count - 1
        try:
            return self._calls[page, phase]()[:count].copy()
        except ArgumentError:  # It may be only the padding that lies past a table of positions.
            if phase is Phase.DECODE:
                raise
            each = enumerate(chunk, first)
            return np.concatenate([self._feed(Phase.DECODE, [x], span, at) for at, x in each])


def _tokens(phase: Phase) -> int:
    return 1 if phase is Phase.DECODE else CHUNK
