"""The tuner's interface to the CPU back end, and its entry point for a graph."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.errors import ArgumentError
from tensorweld.fusion.blocks import to_steps
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.steps import Program
from tensorweld.ir.types import Array
from tensorweld.memory.donation import Donations, donations_of
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.host import available_cores, host_machine, thread_count
from tensorweld.runtime.program import LoadedProgram, aligned_copy
from tensorweld.schedule.contractions import CONTRACTION
from tensorweld.schedule.knobs import LOOPS
from tensorweld.tuning import tuner
from tensorweld.tuning.database import CPU, TuningDatabase
from tensorweld.tuning.measure import Backend, BuildResult, Clock, Run
from tensorweld.tuning.progress import progress
from tensorweld.tuning.requests import Report

CLOCK = Clock()


class CpuBackend:
    device = CPU
    kinds: Sequence[str] = CONTRACTION, LOOPS

    def __init__(self, options: Options) -> None:
        self._options, self.machine = options, host_machine()
        # Tuning records hold for any thread count, so one found with few must not slow more.
        wanted = thread_count(options.tuning and options.tuning.threads)
        self._threads = dict.fromkeys([wanted, max(wanted, available_cores())])
        self.name = f"{self.machine.name}, {wanted} thread{'s' * (wanted > 1)}"

    def schedule(self, program: Program) -> Program:
        return pipeline.schedule(program, self.machine)

    def generate(self, program: Program, donations: Donations, kind: str | None) -> BuildResult:
        tiled = pipeline.tiled(program, self.machine) if kind == LOOPS else self.schedule(program)
        native = pipeline.native_program(tiled, donations, self.machine, self._options)

        def load() -> list[Run]:
            return [LoadedProgram(native, threads).run_on for threads in self._threads]

        return BuildResult(hash(native.llvm), native.aliases, load)

    def upload(self, array: Array) -> Array:
        return aligned_copy(np.asarray(array))


def tune_graph(
    graph: Graph,
    options: Options,
    backend: Backend,
    database: TuningDatabase,
    in_lines: bool = False,
) -> Report:
    assert options.tuning
    with gc_paused():
        donations = donations_of(graph, options.donate)
        cpu = backend.machine if isinstance(backend, CpuBackend) else None
        main = pipeline.simplify(graph, options, cpu=cpu)
        program = to_steps(main, options.numerics, backend.machine, donations)
    with progress(options.tuning.seconds, in_lines) as show:
        is_strict = options.numerics is Numerics.STRICT
        context = tuner.TuningContext(backend, options.tuning, database, is_strict, show, CLOCK)
        report = tuner.tune(program, donations, context)
    logging.getLogger("tensorweld.tuning").info("%s: %s", graph.name, report)
    return report


def backend_named(target: str, options: Options) -> Backend:
    if target == "cpu":
        return CpuBackend(options)
    if target not in list(Dialect):
        targets = ["cpu", *(dialect.value for dialect in Dialect)]
        raise ArgumentError(f"the target to tune for must be one of {targets}, not {target!r}")
    from tensorweld.compiler.gpu_tuning import GpuBackend

    return GpuBackend(Dialect(target), options)
