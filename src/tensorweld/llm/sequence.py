"""One sequence of tokens: its KV caches, and the prefill and decode calls that extend it."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tensorweld.compiler.boundary import Boundary
from tensorweld.compiler.targets import Runner
from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir.ops.random import Seeds
from tensorweld.ir.types import Array, TensorType
from tensorweld.llm.decoder import Decoder
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.program import LoadedProgram

CHUNK = 64
_FEW_TOKENS = 6
"""No more than these are quicker one by one than padded to a chunk."""


class Phase(Enum):
    """The programs of a model. None depends on how long the sequence is."""

    PREFILL = auto()
    """A chunk of tokens, with the logits of one."""
    DECODE = auto()
    SCORE = auto()
    """A chunk of tokens, with all their logits."""

    @property
    def tokens(self) -> int:
        return 1 if self is Phase.DECODE else CHUNK


class InPlace(NamedTuple):
    """Native code that is run on the sequence's own buffers."""

    program: LoadedProgram
    boundary: Boundary

    @property
    def stats(self) -> Stats:
        return self.program.stats


Programs = Callable[[Phase], InPlace | Runner]


class SequenceState:
    """The logits that it returns last until its next call. Lowering `length` rewinds it."""

    def __init__(self, programs: Programs, types: Sequence[TensorType], model: Decoder) -> None:
        self._programs, self._dimensions, self._caches = (
            programs,
            model.dimensions,
            _lazy_zeros(types),
        )
        self._check_weights = model.check_weights
        self.length = 0
        self._ids = np.zeros(CHUNK, np.int32)
        self._start, self._row = np.zeros((), np.int32), np.zeros((), np.int32)
        self._calls: dict[Phase, Callable[[], Array]] = {}

    def step(self, token: int) -> Array:
        self._ids[0] = token
        return self._advance(Phase.DECODE, 1).ravel()

    def prefill(self, ids: Sequence[int]) -> Array:
        """The logits that follow the last of these tokens."""
        alone = len(ids) % CHUNK
        if alone > _FEW_TOKENS:  # A model that scores only a chunk's last row would score padding.
            alone = int(self._dimensions.last_only)
        chunked = ids[: len(ids) - alone]
        for first in range(0, len(chunked), CHUNK):
            logits = self._feed(Phase.PREFILL, chunked[first : first + CHUNK]).ravel()
        for token in ids[len(chunked) :]:
            logits = self.step(token)
        return logits

    def score(self, ids: Sequence[int]) -> Array:
        """The logits that follow each of these tokens."""
        rows = np.empty((len(ids), self._dimensions.vocabulary), np.float32)
        kind = Phase.DECODE if self._dimensions.last_only else Phase.SCORE
        for first in range(0, len(ids), kind.tokens):
            chunk = ids[first : first + kind.tokens]
            rows[first : first + len(chunk)] = self._feed(kind, chunk)[: len(chunk)]
        return rows

    def _feed(self, kind: Phase, chunk: Sequence[int]) -> Array:
        self._ids[: len(chunk)], self._ids[len(chunk) :] = chunk, chunk[-1]
        self._row[()] = len(chunk) - 1
        try:
            return self._advance(kind, len(chunk))
        except ArgumentError:  # It may be only the padding that lies past a table of positions.
            rows = np.stack([self.step(token).copy() for token in chunk])
            return rows[-1] if kind is Phase.PREFILL else rows

    def _advance(self, kind: Phase, count: int) -> Array:
        self._check_weights()
        self._start[()] = self.length
        if kind not in self._calls:
            self._calls[kind] = self._bound(self._programs(kind), self._ids[: kind.tokens])
        logits = self._calls[kind]()
        self.length += count
        return logits

    def _bound(self, program: InPlace | Runner, ids: Array) -> Callable[[], Array]:
        """A call with its buffers bound once, which skips the checks of arguments."""
        inputs, caches = (ids, self._start, self._row), self._caches
        if isinstance(program, Runner):
            caches[:] = map(program.device_put, caches)

            def run() -> Array:
                logits, *caches[:] = program.run(*inputs, *caches)
                return logits

            return run
        (native, boundary), seeds = program, Seeds()
        first, *hidden = native.result_types[0], *native.result_types[1 + len(caches) :]
        logits, *rest = (np.empty(type_.shape, type_.dtype.numpy) for type_ in (first, *hidden))
        arguments, results = (*inputs, *caches), (logits, *caches, *rest)

        def run_in_place() -> Array:
            native.run_on((*arguments, *boundary.arguments(seeds), *results))
            return boundary.results(results)[0]

        return run_in_place


def _lazy_zeros(types: Sequence[TensorType]) -> list[Array]:
    """Zeros that take no memory until they are written, and then only a small page at a time."""
    sizes = [type_.nbytes + -type_.nbytes % mmap.PAGESIZE for type_ in types]
    try:
        region = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        needed = f"{sum(sizes) / 2**30:.1f} GiB"
        raise LimitError(f"there is no room for a cache of {needed}: shorten the context") from None
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages to avoid
        region.madvise(mmap.MADV_NOHUGEPAGE)
    starts = itertools.accumulate(sizes, initial=0)
    return [np.ndarray(t.shape, t.dtype.numpy, region, at) for t, at in zip(types, starts)]
