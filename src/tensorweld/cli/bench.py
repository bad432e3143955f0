"""`tensorweld bench`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from tensorweld.cli import options
from tensorweld.cli.files import write_lines
from tensorweld.cli.reports import read_jobs, show
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics


def bench(
    program: options.ProgramPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file named *.json gets that form.")
    ] = None,
    as_json: options.Json = False,
    xla: Annotated[bool, typer.Option("--xla", help="Time XLA on it too.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="How long to keep calling it.")] = 1.0,
    inputs: options.Input = None,
    shapes: options.Shape = None,
    seed: options.Seed = 0,
    donate: options.Donate = None,
    specialize: options.Specialize = None,
    target: options.CompiledTarget = "cpu",
    threads: options.Threads = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    function: options.Function = None,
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
        peer = time_on_xla(module, job.unpadded, seconds, target) if xla else None
        results.append((benchmark(job, seconds), peer))
    if as_json or (output and output.suffix.lower() == ".json"):
        write_lines((json.dumps(timing_table.as_record(*result)) for result in results), output)
    else:
        show([timing_table.as_table(*result) for result in results], output)
