"""An engine compiles a decoder's programs, and runs them on KV caches that stay in place."""

from __future__ import annotations

import contextlib
import functools
import itertools
import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tensorweld.compiler.boundary import Boundary, expose
from tensorweld.compiler.cache import ProgramCache
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import Runner, build, target_named
from tensorweld.errors import LimitError
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.hidden import Seeds
from tensorweld.ir.module import Destination, Graph
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array, TensorType
from tensorweld.llm.decoder import Decoder
from tensorweld.llm.files import Progress
from tensorweld.processes import in_background
from tensorweld.runtime.abi import NativeProgram, Stats
from tensorweld.runtime.program import LoadedProgram

_CACHES_WORTH_A_PROCESS = 16
"""A shallower model is compiled sooner than a second process loads the compiler."""

D = TypeVar("D", bound=Decoder)


class Phase(Enum):
    """The programs of a model. None depends on how long a sequence is."""

    PREFILL = auto()
    """Several tokens."""
    DECODE = auto()
    """One token."""
    SCORE = auto()
    """For an export, whose PREFILL gives the logits of one token: those of all."""


class Span(NamedTuple):
    """The tokens that a step adds to one sequence."""

    ids: Sequence[int]
    start: int
    """The position of the first."""
    pages: Sequence[int]
    """The sequence's page table, which covers these tokens too."""
    scored: int
    """How many of the last tokens have their logits returned."""
    prompt_length: int = 0
    """Dynamic rope scaling depends on it."""


class Limits(NamedTuple):
    """What a scheduler must keep to."""

    pages: int
    page_tokens: int
    step_tokens: int
    step_scored: int
    granule: int = 1
    """A prompt is divided only at multiples of this. If it is 1, results do not depend on how."""


class EngineSettings(NamedTuple):
    context: int
    retained: int
    """How many tokens the cache may grow to, to keep those of finished sequences."""
    preallocates: bool = False
    target: str = "cpu"
    threads: int = 1
    options: Options = Options()


class InPlace(NamedTuple):
    """Native code that is run on the engine's own buffers."""

    program: LoadedProgram
    boundary: Boundary

    @property
    def stats(self) -> Stats:
        return self.program.stats


class Engine(ABC, Generic[D]):
    limits: Limits
    is_batch_invariant = False
    """Whether a token's logits have the same bits whatever else is in its step."""

    def __init__(self, decoder: D, settings: EngineSettings) -> None:
        self.decoder, self.settings, self.dimensions = decoder, settings, decoder.dimensions
        self._options = replace(settings.options, keeps_subnormals=True)
        self._programs: dict[Phase, InPlace | Runner] = {}
        self._compiling = threading.Lock()

    @abstractmethod
    def run(self, spans: Sequence[Span]) -> list[Array]:
        """One step. Each span's logits, `[scored, vocabulary]`, last until the next."""

    @abstractmethod
    def _main(self, phase: Phase) -> Region:
        """Its last parameters are the caches. Its results are the logits and the new caches."""

    def can_share(self, prompt_length: int) -> bool:
        """Whether such a prompt's keys and values are those of any other with the same prefix."""
        return True

    def prepare(self, progress: Progress) -> None:
        """Compile what generating needs."""
        for done, phase in enumerate(phases := (Phase.PREFILL, Phase.DECODE)):
            progress("Compiling", done, len(phases))
            self.program(phase)
        progress("Compiling", len(phases), len(phases))

    def program(self, phase: Phase) -> InPlace | Runner:
        with self._compiling:
            if phase not in self._programs:
                self._programs[phase] = self._compile(phase)
            return self._programs[phase]

    def _compile(self, phase: Phase) -> InPlace | Runner:
        target, threads = self.settings.target, self.settings.threads
        if target != "cpu":
            return build(self.graph(phase), target_named(target), self._options, threads, Seeds())
        with contextlib.ExitStack() as pending:

            def graph() -> Graph:
                # If PREFILL is not in the cache, DECODE is not either.
                if phase is Phase.PREFILL and self._compiles_in_parallel():
                    work = functools.partial(_precompile, type(self), self.decoder, self.settings)
                    pending.enter_context(in_background(work))
                return self.graph(phase)

            program, boundary = self.native(phase, graph)
            return InPlace(LoadedProgram(program, threads), boundary)

    def _compiles_in_parallel(self) -> bool:
        is_deep = len(self.dimensions.caches) >= _CACHES_WORTH_A_PROCESS
        return is_deep and self.settings.threads > 1 and not self._options.tuning

    def native(self, phase: Phase, graph: Callable[[], Graph]) -> tuple[NativeProgram, Boundary]:
        cache = ProgramCache(self.decoder.source, weights=self.decoder.weight)
        exposed = functools.cache(lambda: expose(graph()))
        variant = f"{phase} {self.settings.context} {self.limits}"
        program = cache.program(lambda: exposed()[0], self._options, variant)
        return program, Boundary(*cache.metadata(variant, lambda: exposed()[1]))

    @gc_paused()
    def graph(self, phase: Phase) -> Graph:
        main, count = self._main(phase), len(self.dimensions.caches)
        first = len(main.params) - count
        places = (Destination(1 + at, first + at, True) for at in range(count))
        return Graph(main, phase.name.lower(), destinations=tuple(places))

    def _bound(
        self, phase: Phase, inputs: Sequence[Array], caches: list[Array]
    ) -> Callable[[], Array]:
        """A call with its buffers bound once, which skips the checks of arguments."""
        program = self.program(phase)
        if isinstance(program, Runner):
            caches[:] = map(program.device_put, caches)

            def run() -> Array:
                logits, *caches[:] = program.run(*inputs, *caches)
                return np.asarray(logits)

            return run
        (native, boundary), seeds = program, Seeds()
        first, *hidden = native.result_types[0], *native.result_types[1 + len(caches) :]
        logits, *rest = lazy_zeros([first, *hidden])
        arguments, results = (*inputs, *caches), (logits, *caches, *rest)
        if boundary.is_trivial:
            buffers = (*arguments, *results)

            def run_unchecked() -> Array:
                native.run_on(buffers)
                return logits

            return run_unchecked

        def run_in_place() -> Array:
            native.run_on((*arguments, *boundary.arguments(seeds), *results))
            return boundary.results(results)[0]

        return run_in_place


def _precompile(kind: type[Engine[D]], decoder: D, settings: EngineSettings) -> None:
    engine = kind(decoder, settings)
    engine.native(Phase.DECODE, functools.partial(engine.graph, Phase.DECODE))


def lazy_zeros(types: Sequence[TensorType]) -> list[Array]:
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
