"""A test case: one graph with its inputs, which can be run at any level of the IR."""

from __future__ import annotations

import functools
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import TARGETS, Run
from tensorweld.diagnose.faults.comparison import (
    Comparison,
    Oracle,
    Results,
    Tolerance,
)
from tensorweld.diagnose.faults.perturbation import Perturbation
from tensorweld.errors import CheckError, Error, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.interpreter import interpret
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.opt_bisect import OptBisect, bisecting, program_after
from tensorweld.ir.precise import precise_region
from tensorweld.ir.steps import Loop, Program
from tensorweld.ir.types import Array, TensorType, reinterpret
from tensorweld.legalize import resolve_calls
from tensorweld.processes import ChildDied, isolated
from tensorweld.rewrites import optimize_graph
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.process import runtime

T = TypeVar("T")
Arrays = Sequence[Array]

_LEAST_SECONDS = 10
_SLOWDOWN = 200
"""How much slower scalar code may be than the interpreter, which multiplies with BLAS."""


class ArgumentWritten(Exception):
    pass


class Fault(NamedTuple):
    kind: str
    """Equal for faults that look alike."""
    message: str = ""
    comparisons: Sequence[Comparison] = ()


def timeout(reference_seconds: float) -> float:
    """How long a run may take before it counts as a hang."""
    return _LEAST_SECONDS + _SLOWDOWN * reference_seconds


def check_run(
    run: Callable[[], Results], oracle: Oracle
) -> tuple[Fault | None, Sequence[Comparison]]:
    """An error that refuses the program is no fault, and is left to the caller."""
    try:
        actual = run()
    except (ChildDied, CheckError, ArgumentWritten) as error:
        return Fault(type(error).__name__, str(error)), ()
    except Error:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} in {frame.name}"
        return Fault(kind, f"{kind} ({frame.filename}:{frame.lineno}): {error}"), ()
    comparisons = oracle.compare(actual)
    is_right = all(comparison.ok for comparison in comparisons)
    return None if is_right else Fault("mismatch", "", comparisons), comparisons


def named(arrays: Iterable[Array]) -> Results:
    return {f"result{at}": array for at, array in enumerate(arrays)}


def _viewed(arrays: Arrays, types: Sequence[TensorType]) -> list[Array]:
    return list(map(reinterpret, arrays, types))


@dataclass(frozen=True, eq=False)
class Case:
    graph: Graph
    arrays: Arrays
    options: Options
    target: str
    threads: int | None
    tolerance: Tolerance
    allowed_numerics: Numerics
    """The numerics by which the two sides may differ."""
    fails_fast: bool = False
    seconds: float | None = None
    """How long the interpreter may take, if the graph is not known to end."""

    def with_defined_padding(self) -> Case:
        """With zeros past each count, so that whole results can be compared."""

        def visit(node: Node) -> Node | None:
            if ops.is_hint(node):
                return ops.Prefix(node.x, node.axis, node.count, ops.scalar(0, node.dtype))
            return None

        return replace(self, graph=replace(self.graph, main=self.graph.main.transform(visit)))

    def safely(self, run: Callable[[], Arrays], seconds: float | None) -> Arrays:
        """Callbacks must run in this process, since they may enter any library."""
        return run() if seconds is None or self.graph.callbacks else isolated(run, seconds)

    def interpret(self, graph: Graph, seconds: float | None) -> Arrays:
        run = TARGETS["reference"](graph, self.options, None).run
        arrays = _viewed(self.arrays, graph.main.param_types)
        may_not_end = any(isinstance(node, ops.While) for node in graph.main.all_nodes())
        return self.safely(lambda: run(*arrays), seconds if may_not_end else None)

    def perturbed(self, sample: int, seconds: float) -> Arrays:
        graph = resolve_calls(self.graph)
        if self.options.numerics.reorders:
            graph = replace(graph, main=precise_region(graph.main))
        noisy = Perturbation(self.allowed_numerics, sample).graph(graph)
        return self.reference[0] if noisy.main == graph.main else self.interpret(noisy, seconds)

    @cached_property
    def reference(self) -> tuple[Arrays, float]:
        """The interpreter's results, and how long it took."""
        start = time.perf_counter()
        return self.interpret(self.graph, self.seconds), time.perf_counter() - start

    @cached_property
    def oracle(self) -> Oracle:
        results, seconds = self.reference

        def sample(numbers: range) -> Sequence[Results]:
            runs = (functools.partial(self.perturbed, n, timeout(seconds)) for n in numbers)
            return [named(results), *map(named, until_stopped(runs))]

        is_fast = self.options.numerics is Numerics.FAST
        return Oracle(named(results), self.tolerance, sample, is_fast, self.fails_fast)

    def rewritten(self, seconds: float) -> Arrays:
        options = self.options
        graph = optimize_graph(
            self.graph, options.numerics, options.patterns, options.exclude, True
        )
        return self.interpret(graph, seconds)

    def legalized(self, seconds: float) -> Arrays:
        cpu = host_machine() if self.target == "cpu" else None
        main = pipeline.simplify(self.graph, self.options, cpu=cpu)
        results = self.interpret(replace(self.graph, main=main), seconds)
        return _viewed(results, self.graph.main.result_types)

    def inlined(self, seconds: float) -> Arrays:
        return self._kernels_after("inlined", seconds)

    def fused(self, seconds: float) -> Arrays:
        return self._kernels_after("fused", seconds)

    def tiled(self, seconds: float) -> Arrays:
        return self._kernels_after("tiled", seconds)

    def _kernels_after(self, stage: str, seconds: float) -> Arrays:
        compile_ = functools.partial(TARGETS[self.target], self.graph, self.options, self.threads)
        if not isinstance(program := program_after(stage, compile_), Program):
            raise UnsupportedError(f"the target {self.target} has no {stage} kernels")
        arrays = _viewed(self.arrays, program.types[0])
        may_not_end = any(isinstance(step, Loop) for step in program.main.all_steps())
        results = self.safely(lambda: interpret(program, arrays), seconds if may_not_end else None)
        return _viewed(results, self.graph.main.result_types)

    def compiled(self, seconds: float | None) -> Arrays:
        run = TARGETS[self.target](self.graph, self.options, self.threads).run
        # A device's driver does not survive `fork`.
        return self.safely(lambda: self._on_copies(run), seconds if self.target == "cpu" else None)

    def _on_copies(self, run: Run) -> Arrays:
        copies = [np.array(array, order="C") for array in self.arrays]
        results = run(*copies)
        writable = {*self.options.donate, *(hint.param for hint in self.graph.destinations)}
        for at, (copy, array) in enumerate(zip(copies, self.arrays)):
            if at not in writable and copy.tobytes() != array.tobytes():
                raise ArgumentWritten(f"argument {at} was overwritten, though it was not donated")
        return results

    def run(self, level: Level, opt_bisect: OptBisect, seconds: float) -> Arrays:
        runtime()  # It is no part of the program, so it may come from the cache.
        with bisecting(opt_bisect):
            return level(self, seconds)

    def fault(self, level: Level, opt_bisect: OptBisect | None = None) -> Fault | None:
        """What goes wrong when it is run this way. A refusal shows nothing, and so is no fault."""
        run = functools.partial(
            self.run, level, opt_bisect or OptBisect(), timeout(self.reference[1])
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                return check_run(lambda: named(run()), self.oracle)[0]
        except Error:
            return None


Level = Callable[[Case, float], Arrays]
"""Compiles a case down to one level of the IR, and runs that with a timeout in seconds."""
GRAPH_LEVELS = Case.rewritten, Case.legalized


def until_stopped(runs: Iterable[Callable[[], T]]) -> Iterable[T]:
    """A loop that iterates to convergence may never end once it is perturbed."""
    for run in runs:
        try:
            yield run()
        except (ChildDied, Error):
            return
