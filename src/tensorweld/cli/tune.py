"""`tensorweld tune`."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Annotated

import typer

from tensorweld.cli.files import (
    FunctionOption,
    JsonOption,
    NumericsOption,
    ProgramArgument,
    write_output,
)
from tensorweld.cli.inputs import InputOption, ShapeOption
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
from tensorweld.tuning.requests import DEFAULT_SECONDS, Report, Request

if TYPE_CHECKING:
    from rich.console import RenderableType


def tune(
    program: ProgramArgument,
    seconds: Annotated[
        float,
        typer.Option("--budget", "--seconds", help="How many seconds to spend on a program."),
    ] = DEFAULT_SECONDS,
    target: CompiledTargetOption = "cpu",
    as_json: JsonOption = False,
    afresh: Annotated[bool, typer.Option("--afresh", help="Ignore earlier verdicts.")] = False,
    inputs: InputOption = None,
    shapes: ShapeOption = None,
    donate: DonateOption = None,
    specialize: SpecializeOption = None,
    threads: ThreadsOption = None,
    numerics: NumericsOption = Numerics.DEFAULT,
    function: FunctionOption = None,
) -> None:
    """Measure schedules for a program's kernels, and remember the best for later compiles."""
    from tensorweld.compiler.tuning import backend_named, tune_graph  # --help needs no compiler.
    from tensorweld.tuning.verdicts import Verdicts

    if not 0 < seconds < math.inf:
        raise ArgumentError(f"--budget must be a positive number of seconds, not {seconds}")
    jobs = read_jobs(program, function, inputs, shapes, None, donate, specialize, threads, numerics)
    reports = []
    for _, job in jobs:
        # An argument that no file gives is zeros here, and the tuner makes up a better one.
        given = [array if array.any() else None for array in job.arrays]
        request = Request(seconds, job.threads, given, afresh)
        options = dataclasses.replace(job.options, tuning=request)
        backend = backend_named(target, options)
        reports.append(tune_graph(job.graph, options, backend, Verdicts(backend.device), True))
    if as_json:
        lines = (f"{json.dumps(dataclasses.asdict(report))}\n" for report in reports)
        write_output("".join(lines).encode(), None)
    else:
        show(list(map(_as_table, reports)), None)


def _as_table(report: Report) -> RenderableType:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    from tensorweld.diagnose.wording import duration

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
        conclusion = f"With its verdicts the program runs {report.speedup:.2f} times as fast."
    else:
        conclusion = "Nothing made the program faster by more than the noise: the defaults stay."
    opening = Text(f"Tuned for {report.seconds:.1f} s on {report.device}.")
    return Group(opening, *([table] if report.kernels else []), Text(conclusion))
