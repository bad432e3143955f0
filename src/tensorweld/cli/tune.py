"""`tensorweld tune`."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Annotated

import typer

from tensorweld.cli import options
from tensorweld.cli.files import write_lines
from tensorweld.cli.reports import read_jobs, show
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics
from tensorweld.tuning.requests import DEFAULT_SECONDS, Report, Request

if TYPE_CHECKING:
    from rich.console import RenderableType


def tune(
    program: options.ProgramPath,
    seconds: Annotated[
        float,
        typer.Option("--budget", "--seconds", help="How many seconds to spend on a program."),
    ] = DEFAULT_SECONDS,
    target: options.CompiledTarget = "cpu",
    as_json: options.Json = False,
    afresh: Annotated[bool, typer.Option("--afresh", help="Ignore saved tuning records.")] = False,
    inputs: options.Input = None,
    shapes: options.Shape = None,
    donate: options.Donate = None,
    specialize: options.Specialize = None,
    threads: options.Threads = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    function: options.Function = None,
) -> None:
    """Measure schedules for a program's kernels, and remember the best for later compiles."""
    from tensorweld.compiler.tuning import backend_named, tune_graph  # --help needs no compiler.
    from tensorweld.tuning.database import TuningDatabase

    if not 0 < seconds < math.inf:
        raise ArgumentError(f"--budget must be a positive number of seconds, not {seconds}")
    jobs = read_jobs(program, function, inputs, shapes, None, donate, specialize, threads, numerics)
    reports = []
    for _, job in jobs:
        # An argument that no file gives is zeros here, and the tuner makes up a better one.
        bare = *job.unpadded, *job.arrays[len(job.unpadded) :]
        given = [array if x.any() else None for array, x in zip(job.arrays, bare)]
        request = Request(seconds, job.threads, given, afresh)
        tuned = dataclasses.replace(job.options, tuning=request)
        backend = backend_named(target, tuned)
        reports.append(tune_graph(job.graph, tuned, backend, TuningDatabase(backend.device), True))
    if as_json:
        write_lines(json.dumps(dataclasses.asdict(report)) for report in reports)
    else:
        show(list(map(_as_table, reports)), None)


def _as_table(report: Report) -> RenderableType:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    from tensorweld.diagnose.formatting import duration

    table = Table("kernel", "choice", box=None, pad_edge=False, collapse_padding=True)
    for heading in ("runs", "default", "best", "tried", "dropped"):
        table.add_column(heading, justify="right")
    table.add_column("outcome")
    table.add_column("schedule", overflow="fold")
    for row in report.kernels:
        times = map(duration, (row.default_seconds, row.tuned_seconds))
        counts = map(str, (row.tried, row.wrong + row.failed))
        knobs = " ".join(f"{name}={value}" for name, value in (row.schedule or {}).items())
        table.add_row(row.kernel, row.kind, str(row.runs), *times, *counts, row.outcome, knobs)
    if not report.kernels:
        conclusion = "No kernel is large enough to tune."
    elif any(row.outcome in ("tuned", "saved") for row in report.kernels):
        conclusion = f"With its tuning records the program runs {report.speedup:.2f} times as fast."
    else:
        conclusion = "Nothing made the program faster by more than the noise: the defaults stay."
    opening = Text(f"Tuned for {report.seconds:.1f} s on {report.device}.")
    return Group(opening, *([table] if report.kernels else []), Text(conclusion))
