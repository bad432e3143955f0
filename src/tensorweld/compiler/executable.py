"""`compile` and what it returns."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.compiler import targets
from tensorweld.compiler.direct_calls import (
    MOST_DIRECT_CALLS,
    direct_call,
    is_bound_as_given,
    kinds_of,
    makers_among,
)
from tensorweld.compiler.guards import GuardedCache, Trace, subgraph_guard, term_guard, value_guard
from tensorweld.compiler.module import Module
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import Runner, Target, build, rebuild, target_named
from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError, ShapeError, UnsupportedError
from tensorweld.frontends.protocol import (
    Convention,
    Imported,
    Signature,
    SourceProgram,
    dense,
)
from tensorweld.frontends.terms import Term, term
from tensorweld.ir.hidden import Seeds
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.forks import no_fork
from tensorweld.runtime.gpu.arrays import is_on_a_gpu
from tensorweld.runtime.host import address_space_bytes, memory_bytes, thread_count
from tensorweld.tuning.requests import requested

if TYPE_CHECKING:
    from tensorweld.compiler.auto_guards import Guards
    from tensorweld.compiler.traces import StoredTraces

_SPARE_BYTES = {"cpu": 1 << 30, "reference": 0}
"""Padding that is never touched takes no memory on the host. The interpreter takes exact sizes."""
_SPARE_DEVICE_BYTES = 1 << 24
_HASHED_CONSTANT_BYTES = 1 << 24


@dataclass(frozen=True)
class Settings:
    """All that `compile` is told besides the program."""

    target: Target
    options: Options
    threads: int
    specialized: tuple[int, ...] | Literal["auto"]
    seeds: Seeds = field(default_factory=Seeds)
    spare_bytes: int = 0

    @staticmethod
    def checked(
        program: SourceProgram,
        target: Target,
        threads: int | None = None,
        donate: int | Iterable[int] = (),
        numerics: str = "default",
        patterns: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] = (),
        specialize_argnums: int | Iterable[int] | Literal["auto"] = (),
    ) -> Settings:
        count = len(program.param_types)
        options = Options.checked(numerics, patterns, exclude, _positions(donate, count, "donate"))
        options = replace(options, keeps_subnormals=program.keeps_subnormals)
        is_auto = isinstance(specialize_argnums, str) and specialize_argnums == "auto"
        chosen = () if is_auto else _positions(specialize_argnums, count, "specialize_argnums")
        if (options.donate or chosen or is_auto) and program.takes_sequences:
            raise UnsupportedError("donate and specialize_argnums need inputs that are all tensors")
        return Settings(target, options, thread_count(threads), "auto" if is_auto else chosen)

    def build(self, graph: Graph) -> Runner:
        return build(graph, self.target, self.options, self.threads, self.seeds)

    def guards(self, graph: Graph, ignored: Sequence[int] = ()) -> Guards | None:
        if not self.specialized:
            return None
        from tensorweld.compiler.auto_guards import Guards, choose_guards  # it loads the analyses

        if self.specialized != "auto":
            return Guards.on(graph, self.specialized)
        chosen = choose_guards(graph, ignored)
        return chosen if chosen.params or chosen.outcomes.results else None


class CallGuards(NamedTuple):
    """A front end's `Guards`, as steps of a trace."""

    trace: Trace
    settings: Settings
    breaks_graph: bool = True

    @property
    def spare_bytes(self) -> int:
        return self.settings.spare_bytes

    @property
    def exact_params(self) -> Sequence[int]:
        specialized = self.settings.specialized
        return *self.settings.options.donate, *(() if specialized == "auto" else specialized)

    @property
    def poisons_padding(self) -> bool:
        return self.settings.options.checks_memory

    def test(self, test: Term) -> Any:
        return self.trace.guard(lambda: term_guard(test), test)

    def run(self, subgraph: Region, operands: Sequence[int]) -> int:
        from tensorweld.ir.hashing import hash_graph

        graph = Graph(subgraph)
        call = term("run", tuple(operands), hash_graph(graph, _HASHED_CONSTANT_BYTES))
        options = replace(self.settings.options, donate=(), tuning=None)
        build = replace(self.settings, options=options).build
        return cast(int, self.trace.guard(lambda: subgraph_guard(call, build(graph)), call))

    def extend(self, makers: Sequence[Term]) -> int:
        return cast(int, self.test(term("extend", *makers)))

    def restart(self, cause: Exception) -> None:
        pass


def import_for_call(program: SourceProgram, signature: Signature, guards: CallGuards) -> Imported:
    try:
        return program.import_graph(signature, guards.settings.options.numerics, guards)
    except ShapeError as error:
        shapes = ", ".join(str(list(x.shape)) for x in guards.trace.arrays[: len(signature)])
        raise ArgumentError(f"arguments of the shapes {shapes} do not fit: {error}") from None


def specialize_for_call(imported: Imported, trace: Trace, settings: Settings) -> Graph:
    """The graph specialized on its guarded parameters, or the general one past `MAX_VARIANTS`."""
    graph = imported.graph
    operands = imported.convention.operands or range(len(graph.main.params))
    # Sizes have guards of their own.
    sizes = [at for at, n in enumerate(operands) if n >= len(trace.signature)]
    if not (guards := settings.guards(graph, sizes)):
        return graph

    def outcomes(arrays: list[Array]) -> list[Array]:
        return (
            guards.evaluate(lambda at: np.asarray(arrays[operands[at]]))
            if guards.outcomes.results
            else []
        )

    positions = [operands[at] for at in guards.params]
    if trace.guard(lambda: value_guard(positions, computed=outcomes)) is None:
        return graph
    from tensorweld.compiler.specialize import specialize  # A cached program loads no op.

    values = {at: np.asarray(trace.arrays[n]) for at, n in zip(guards.params, positions)}
    return specialize(guards.with_outcomes(graph, outcomes(trace.arrays)), values)


class _Code(NamedTuple):
    convention: Convention
    runner: Runner
    stats: Stats
    """Including the subgraphs that run before it."""
    makers: Sequence[Term] | None
    """None unless shapes alone choose it, and give the sizes of its results."""


class Executable:
    """A compiled program. Call it with one array for each parameter, from any number of threads.

    A sequence is a list of arrays, and an empty optional is None. A program with dynamic
    dimensions is compiled when it is called, once for each bucket of sizes.
    """

    @no_fork()
    def __init__(self, program: SourceProgram, settings: Settings) -> None:
        self._program, self._settings = program.instance(), settings
        self._cache: GuardedCache[_Code] = GuardedCache()
        self._direct: dict[Hashable, tuple[_Code, Callable[..., tuple[Any, ...]]]] = {}
        self._latest: _Code | None = None
        self._dialect = targets.dialect_of(settings.target)
        self._declared = tuple(type_.shape for type_ in program.param_types)
        if program.is_static and not (settings.specialized and settings.guards(self._static.graph)):
            self._latest = self._cache.lookup(self._declared, [], self._compile)

    @cached_property
    def _static(self) -> Imported:
        return self._program.import_graph(self._declared, self._settings.options.numerics, None)

    def __repr__(self) -> str:
        return f"<tensorweld.Executable @{self._program.main.name}>"

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if self._direct and (known := self._direct.get(kinds_of(arguments))):
            self._latest, call = known
            return call(*arguments)
        if self._dialect and any(map(is_on_a_gpu, arguments)):
            from tensorweld.compiler.device_arrays import bind_on_device

            binding = bind_on_device(self._program, self._dialect, arguments)
        else:
            binding = self._program.bind(arguments)
        is_as_given = is_bound_as_given(arguments, binding)
        self._latest = code = self._cache.lookup(binding.signature, binding.arrays, self._compile)
        convention, run = code.convention, code.runner.run
        has_room = len(self._direct) < MOST_DIRECT_CALLS and self._program.binds_by_type
        if is_as_given and has_room and code.makers is not None:
            call = direct_call(run, convention, code.makers, binding)
            self._direct[kinds_of(arguments)] = code, call
        return convention.results(run(*convention.arguments(binding)), binding)

    @property
    def stats(self) -> Stats:
        """Kernels, allocations, copies, scratch bytes and host calls, of the latest call's code."""
        if self._latest:
            return self._latest.stats
        if self._program.is_static:
            return self._settings.build(self._static.graph).stats
        raise ArgumentError(
            "the program has dynamic or sparse tensors, so it has no stats until it is called"
        )

    def save(
        self,
        folder: str | os.PathLike[str],
        cpu: str | None = None,
        shapes: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder for `load_executable`, an `InferenceSession` or a C program.

        `cpu` names the processor that it is for, by default this one. `shapes` gives the sizes to
        cover for each dynamic dimension, as in `{"batch": (1, 32)}`.
        """
        from tensorweld.compiler.saved.saving import save

        settings = self._settings
        if settings.target is not targets.cpu:
            raise UnsupportedError("only an executable for the target 'cpu' can be saved")
        save(self._program, settings.options, settings.spare_bytes, folder, cpu, shapes)

    def _compile(self, trace: Trace) -> _Code:
        if not (found := (stored := self._stored_traces()) and stored.replay(trace)):
            found = self._import_and_build(trace)
            if stored := self._stored_traces():  # The import may have read further files.
                stored.store(trace, *found)
        runners = found[1], *(guard.runner for guard in trace.guards if guard.runner)
        parts = (dataclasses.astuple(runner.stats) for runner in runners)
        counts = (count for cut in found[0].cuts for count in cut.counts if count)
        makers = makers_among(trace.guards) if all(x.reads_only_shapes for x in counts) else None
        return _Code(*found, Stats(*map(sum, zip(*parts))), makers)

    def _import_and_build(self, trace: Trace) -> tuple[Convention, Runner]:
        program, signature, settings = self._program, trace.signature, self._settings
        if signature == self._declared and program.is_static:
            imported = self._static
        else:
            imported = import_for_call(program, signature, CallGuards(trace, settings))
        operands = imported.convention.operands
        if (tuning := settings.options.tuning) and operands:  # on this call's sizes
            tuning = replace(
                tuning, arguments=dense(np.asarray(trace.arrays[at]) for at in operands)
            )
            settings = replace(settings, options=replace(settings.options, tuning=tuning))
        return imported.convention, settings.build(specialize_for_call(imported, trace, settings))

    def _stored_traces(self) -> StoredTraces | None:
        program, settings = self._program, self._settings
        options = settings.options
        if settings.target is not targets.cpu or settings.specialized or options.donate:
            return None
        from tensorweld.compiler.cache import ProgramCache, depends_on_source_alone
        from tensorweld.compiler.traces import StoredTraces

        if (digest := program.digest) is None or not depends_on_source_alone(options):
            return None
        return StoredTraces(
            ProgramCache(digest, repr((options, settings.spare_bytes))),
            lambda x: rebuild(x, options, settings.threads, settings.seeds, program.weight),
        )


def compile(
    module: Module,
    target: str = "cpu",
    threads: int | None = None,
    donate: int | Iterable[int] = (),
    tune: bool | float = False,
    *,
    numerics: str = "default",
    patterns: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    specialize_argnums: int | Iterable[int] | Literal["auto"] = (),
    checked: bool = False,
) -> Executable:
    """Optimize a module and compile it to native code.

    The target "reference" runs it on the NumPy interpreter instead, with no rewrites. The program
    may overwrite the arguments in `donate`. It is compiled again for each new value of those in
    `specialize_argnums`, a few times at most; further values share general code. `checked`
    tests every load and store, and raises `CheckError` on one that is not sound. With `tune`, which
    may be a number of seconds, schedules are first measured, and the best are remembered.
    """
    if not isinstance(module, Module):
        raise ArgumentError(
            f"compile takes a Module from parse or load, not {type(module).__name__}"
        )
    chosen = target_named(target, checked)
    if (tuning := requested(tune, threads)) and target == "reference":
        raise ArgumentError("the target 'reference' is an interpreter: it has no schedules to tune")
    with no_fork():
        choices = threads, donate, numerics, patterns, exclude, specialize_argnums
        settings = Settings.checked(module.program, chosen, *choices)
    options = replace(settings.options, tuning=tuning, checks_memory=checked)
    return Executable(
        module.program, replace(settings, options=options, spare_bytes=spare_bytes(target))
    )


def spare_bytes(target: str) -> int:
    usable = min(memory_bytes(), address_space_bytes())
    return min(_SPARE_BYTES.get(target, _SPARE_DEVICE_BYTES), int(usable) // 6)


def _positions(given: Any, count: int, option: str) -> tuple[int, ...]:
    """Argument positions, which count from the end if they are negative."""
    positions = set()
    for at in given if np.iterable(given) and not isinstance(given, str) else [given]:
        if isinstance(at, bool) or not isinstance(at, Integral) or not -count <= int(at) < count:
            raise ArgumentError(f"{option}: {at!r} is not the position of one of {count} arguments")
        positions.add(int(at) % count)
    return tuple(sorted(positions))
