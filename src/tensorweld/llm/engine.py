"""Runs a decoder: one native call for a token or a chunk of them, on caches that stay in place."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorweld.compiler.boundary import Boundary, expose
from tensorweld.compiler.cache import ProgramCache
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import Runner, build, target_named
from tensorweld.ir import ops
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.module import Destination, Graph
from tensorweld.ir.ops.random import Seeds
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, I32, TensorType, scalar_type
from tensorweld.llm.decoder import Decoder
from tensorweld.llm.files import Progress
from tensorweld.llm.sequence import CHUNK, InPlace, Phase, SequenceState
from tensorweld.processes import in_background
from tensorweld.runtime.abi import NativeProgram, Stats
from tensorweld.runtime.program import LoadedProgram

_CACHES_WORTH_A_PROCESS = 16
"""A shallower model is compiled sooner than a second process loads the compiler."""
_FIRST_CACHE = 3
"""The parameters before the caches are the ids, their start and the row whose logits are wanted."""


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        context: int,
        target: str,
        threads: int,
        options: Options | None = None,
    ) -> None:
        self._options = replace(options or Options(), keeps_subnormals=True)
        self.context, self.dimensions = context, decoder.dimensions
        self._decoder, self._target, self._threads = decoder, target, threads
        self._capacity = context + CHUNK  # The padding of a last chunk is written too.
        self._cache_types = [
            type_.with_shape((*type_.shape[:2], self._capacity, type_.shape[3]))
            for type_ in self.dimensions.caches
        ]
        self._programs: dict[Phase, InPlace | Runner] = {}
        self._compiling = threading.Lock()
        self._idle: list[SequenceState] = []

    def prepare(self, progress: Progress) -> None:
        """Compile what generating needs."""
        for done, kind in enumerate(passes := (Phase.PREFILL, Phase.DECODE)):
            progress("Compiling", done, len(passes))
            self.program(kind)
        progress("Compiling", len(passes), len(passes))

    @property
    def stats(self) -> Stats:
        return self.program(Phase.DECODE).stats

    @contextlib.contextmanager
    def sequence(self) -> Iterator[SequenceState]:
        """An empty sequence. Nothing is cleared, since no program reads past a sequence's end."""
        try:
            sequence = self._idle.pop()
        except IndexError:
            # Only a weak reference, so that dropping the model frees its memory at once.
            programs = functools.partial(Engine.program, weakref.proxy(self))
            sequence = SequenceState(programs, self._cache_types, self._decoder)
        sequence.length = 0
        try:
            yield sequence
        finally:
            self._idle[:] = [sequence]

    def program(self, kind: Phase) -> InPlace | Runner:
        with self._compiling:
            if kind not in self._programs:
                self._programs[kind] = self._compile(kind)
            return self._programs[kind]

    def _compile(self, kind: Phase) -> InPlace | Runner:
        if self._target != "cpu":
            target = target_named(self._target)
            return build(self.graph(kind), target, self._options, self._threads, Seeds())
        with contextlib.ExitStack() as pending:

            def graph() -> Graph:
                # If PREFILL is not in the cache, DECODE is not either.
                if kind is Phase.PREFILL and self._compiles_in_parallel():
                    recipe = self._decoder, self.context, self._options
                    work = functools.partial(_cache_decoding, *recipe)
                    pending.enter_context(in_background(work))
                return self.graph(kind)

            program, boundary = self.native(kind, graph)
            return InPlace(LoadedProgram(program, self._threads), boundary)

    def _compiles_in_parallel(self) -> bool:
        is_deep = len(self._cache_types) >= _CACHES_WORTH_A_PROCESS
        return is_deep and self._threads > 1 and not self._options.tuning

    def native(self, kind: Phase, graph: Callable[[], Graph]) -> tuple[NativeProgram, Boundary]:
        weights = functools.partial(self._decoder.weight, capacity=self._capacity)
        cache = ProgramCache(self._decoder.source, weights=weights)
        exposed, variant = functools.cache(lambda: expose(graph())), f"{kind} {self._capacity}"
        program = cache.program(lambda: exposed()[0], self._options, variant)
        return program, Boundary(*cache.metadata(variant, lambda: exposed()[1]))

    @gc_paused()
    def graph(self, kind: Phase) -> Graph:
        """Its results are the logits and the caches, each of which must replace its parameter."""
        scalars = [scalar_type(I32)] * 2
        params = parameters([TensorType((kind.tokens,), I32), *scalars, *self._cache_types])
        ids, start, row, *caches = params
        logits, *updated = self._decoder.forward(ids, start, caches)
        if kind is Phase.PREFILL:
            logits = ops.DynamicSlice(logits, (row, ops.scalar(0, I32)), (1, logits.shape[1]))
        main = Region(params, (ops.convert(logits, F32), *updated))
        places = (Destination(1 + at, _FIRST_CACHE + at, True) for at in range(len(caches)))
        return Graph(main, kind.name.lower(), destinations=tuple(places))


def _cache_decoding(decoder: Decoder, context: int, options: Options) -> None:
    engine = Engine(decoder, context, "cpu", 1, options)
    engine.native(Phase.DECODE, functools.partial(engine.graph, Phase.DECODE))
