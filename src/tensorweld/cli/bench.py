"""`tensorweld bench`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from tensorweld.cli.files import (
    FunctionOption,
    JsonOption,
    NumericsOption,
    ProgramArgument,
    write_output,
)
from tensorweld.cli.inputs import InputOption, SeedOption, ShapeOption
from tensorweld.cli.reports import (
    CompiledTargetOption,
    DonateOption,
    SpecializeOption,
    ThreadsOption,
    read_jobs,
    show,
)
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics


def bench(
    program: ProgramArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file named *.json gets that form.")
    ] = None,
    as_json: JsonOption = False,
    xla: Annotated[bool, typer.Option("--xla", help="Time XLA on it too.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling it.")] = 1.0,
    inputs: InputOption = None,
    shapes: ShapeOption = None,
    seed: SeedOption = 0,
    donate: DonateOption = None,
    specialize: SpecializeOption = None,
    target: CompiledTargetOption = "cpu",
    threads: ThreadsOption = None,
    numerics: NumericsOption = Numerics.DEFAULT,
    function: FunctionOption = None,
) -> None:
    """Time a program, and each of its kernels against this machine's measured peaks."""
    if xla:
        import jax  # noqa: F401  (it can quiet XLA's log only before MLIR has loaded)

        from tensorweld.diagnose.xla import time_on_xla
    from tensorweld.diagnose import timing, timing_table  # --help need not load the compiler.

    benchmark = timing.benchmark
    if target != "cpu":
        from tensorweld.diagnose.device_timing import benchmark

    if not math.isfinite(seconds):
        raise ArgumentError(f"--seconds must be finite, not {seconds}")
    jobs = read_jobs(
        program, function, inputs, shapes, seed, donate, specialize, threads, numerics, target
    )
    results = []
    for module, job in jobs:
        peer = (
            time_on_xla(module, job.arrays[: len(job.param_names)], seconds, target)
            if xla
            else None
        )
        results.append((benchmark(job, seconds), peer))
    if as_json or (output and output.suffix.lower() == ".json"):
        lines = (f"{json.dumps(timing_table.as_record(*result))}\n" for result in results)
        write_output("".join(lines).encode(), output)
    else:
        show([timing_table.as_table(*result) for result in results], output)
