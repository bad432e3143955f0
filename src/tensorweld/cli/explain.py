"""`tensorweld explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from tensorweld.cli import options
from tensorweld.cli.files import write_lines, write_output
from tensorweld.cli.reports import read_jobs, show
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics


def explain(
    program: options.ProgramPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file named *.html or *.json gets that form."),
    ] = None,
    as_json: options.Json = False,
    as_html: Annotated[
        bool, typer.Option("--html", help="Print a page with the kernel graph and lifetimes.")
    ] = False,
    stages: Annotated[
        bool, typer.Option("--stages", help="List each kernel's stages, and all declined fusions.")
    ] = False,
    code: Annotated[bool, typer.Option("--code", help="Print each kernel as pseudo-code.")] = False,
    inputs: options.Input = None,
    shapes: options.Shape = None,
    donate: options.Donate = None,
    specialize: options.Specialize = None,
    target: options.CompiledTarget = "cpu",
    threads: options.Threads = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    function: options.Function = None,
) -> None:
    """Show a program's kernels, copies and memory, and why it was not fused further."""
    from tensorweld.diagnose import page, terminal  # --help need not load the compiler.
    from tensorweld.diagnose.api import report_of
    from tensorweld.diagnose.explanation import Explanation

    if as_json and as_html:
        raise ArgumentError("choose one of --json and --html")
    suffix = output.suffix.lower() if output else ""
    jobs = read_jobs(
        program, function, inputs, shapes, None, donate, specialize, threads, numerics, target
    )
    summaries = [report_of(job).summary for _, job in jobs]
    if as_json or (suffix == ".json" and not as_html):
        write_lines((Explanation(summary).json() for summary in summaries), output)
    elif as_html or suffix in (".html", ".htm"):
        write_output(page.render(summaries).encode(), output)
    else:
        show([terminal.explanation(summary, stages, code) for summary in summaries], output)
