"""`compile` and what it returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorweld.compiler.guards import Guard, GuardedCache, Trace, value_guard
from tensorweld.compiler.module import Module
from tensorweld.compiler.options import Options
from tensorweld.compiler.specialize import choose_guards, specialize
from tensorweld.compiler.targets import Runner, Target, build, target_named
from tensorweld.errors import ArgumentError, ShapeError, UnsupportedError
from tensorweld.frontends.graph_breaks import Subgraph
from tensorweld.frontends.protocol import Imported, Signature, SourceProgram
from tensorweld.ir.module import Graph
from tensorweld.ir.ops.random import Seeds
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.forks import no_fork
from tensorweld.runtime.host import thread_count
from tensorweld.tuning.requests import requested


@dataclass(frozen=True)
class Settings:
    """All that `compile` is told besides the program."""

    target: Target
    options: Options
    threads: int
    specialized: tuple[int, ...] | Literal["auto"]
    seeds: Seeds = field(default_factory=Seeds)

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

    def guarded_params(self, graph: Graph) -> tuple[int, ...]:
        return choose_guards(graph) if self.specialized == "auto" else self.specialized


class CallGuards(NamedTuple):
    """Tells a front end the values that decide its shapes, and guards the code on them."""

    trace: Trace
    settings: Settings
    breaks_graph: bool = True

    def argument(self, position: int) -> Array:
        self.trace.guard(lambda: value_guard([position], None))
        return np.array(self.trace.arrays[position])

    def result(self, subgraph: Subgraph) -> Array:
        def compiled() -> Guard:
            options = replace(self.settings.options, donate=(), tuning=None)
            runner = replace(self.settings, options=options).build(Graph(subgraph.region))
            run, operands = runner.run, subgraph.operands

            def test(arrays: list[Array]) -> bytes:
                arrays += (results := run(*[arrays[at] for at in operands]))
                return results[0].tobytes()

            return Guard(test, stats=runner.stats)

        outcome, type_ = self.trace.guard(compiled), subgraph.region.result_types[0]
        assert isinstance(outcome, bytes)
        return np.frombuffer(outcome, type_.dtype.numpy).reshape(type_.shape)


def import_for_call(program: SourceProgram, signature: Signature, guards: CallGuards) -> Imported:
    try:
        return program.import_graph(signature, guards.settings.options.numerics, guards)
    except ShapeError as error:
        given = (f"{name}: {list(x or ())}" for name, x in zip(program.param_names, signature))
        raise ArgumentError(f"the arguments ({', '.join(given)}) do not fit: {error}") from None


def specialize_for_call(imported: Imported, trace: Trace, settings: Settings) -> Graph:
    """The graph specialized on its guarded parameters, or the general one past `MAX_VARIANTS`."""
    params = settings.guarded_params(imported.graph)
    positions = [imported.operands[at] if imported.operands else at for at in params]
    if not params or trace.guard(lambda: value_guard(positions)) is None:
        return imported.graph
    return specialize(imported.graph, {at: trace.arrays[n] for at, n in zip(params, positions)})


class _Code(NamedTuple):
    imported: Imported
    runner: Runner
    stats: Stats
    """Including the subgraphs that run before it."""


class Executable:
    """A compiled program. Call it with one array for each parameter, from any number of threads.

    A sequence is a list of arrays, and an empty optional is None. A program with dynamic
    dimensions is compiled for each new set of shapes, when it is called.
    """

    @no_fork()
    def __init__(self, program: SourceProgram, settings: Settings) -> None:
        self._program, self._settings = program, settings
        self._cache: GuardedCache[_Code] = GuardedCache()
        self._latest: _Code | None = None
        self._static: Imported | None = None
        self._declared = tuple(type_.shape for type_ in program.param_types)
        if program.is_static:
            self._static = program.import_graph(self._declared, settings.options.numerics, None)
            if not settings.guarded_params(self._static.graph):
                self._latest = self._cache.lookup(self._declared, [], self._compile)

    def __repr__(self) -> str:
        return f"<tensorweld.Executable @{self._program.main.name}>"

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        binding = self._program.bind(arguments)
        self._latest = code = self._cache.lookup(binding.signature, binding.arrays, self._compile)
        imported = code.imported
        return imported.results(code.runner.run(*imported.arguments(binding)), binding)

    @property
    def stats(self) -> Stats:
        """Kernels, allocations, copies, scratch bytes and host calls, of the latest call's code."""
        if self._latest:
            return self._latest.stats
        if self._static:
            return self._settings.build(self._static.graph).stats
        raise ArgumentError(
            "the program has dynamic or sparse tensors, so it has no stats until it is called"
        )

    def _compile(self, trace: Trace) -> _Code:
        signature, settings = trace.signature, self._settings
        imported = self._static if signature == self._declared else None
        imported = imported or import_for_call(
            self._program, signature, CallGuards(trace, settings)
        )
        runner = settings.build(specialize_for_call(imported, trace, settings))
        parts = map(dataclasses.astuple, (runner.stats, *(guard.stats for guard in trace.guards)))
        return _Code(imported, runner, Stats(*map(sum, zip(*parts))))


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
    settings = replace(settings, options=replace(settings.options, tuning=tuning))
    return Executable(module.program, settings)


def _positions(given: Any, count: int, option: str) -> tuple[int, ...]:
    """Argument positions, which count from the end if they are negative."""
    positions = set()
    for at in given if np.iterable(given) and not isinstance(given, str) else [given]:
        if isinstance(at, bool) or not isinstance(at, Integral) or not -count <= int(at) < count:
            raise ArgumentError(f"{option}: {at!r} is not the position of one of {count} arguments")
        positions.add(int(at) % count)
    return tuple(sorted(positions))
