"""Shows how far the tuner has got: as a bar on a terminal, and elsewhere as lines or not at all."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Show = Callable[[float, str], None]
"""Takes the seconds that have passed, and what is being done."""


@contextmanager
def progress(seconds: float, in_lines: bool = False) -> Iterator[Show]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield _line_printer(seconds) if in_lines else lambda passed, doing: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("tuning"),
        BarColumn(),
        TextColumn("{task.completed:.0f}/{task.total:.0f} s  {task.description}", markup=False),
    )
    # A thread that redraws it would disturb the timings.
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=seconds)
        yield lambda passed, doing: bar.update(
            task, completed=passed, description=doing, refresh=True
        )


def _line_printer(seconds: float) -> Show:
    latest = ""

    def show(passed: float, doing: str) -> None:
        nonlocal latest
        if doing != latest:
            print(f"tuning {passed:3.0f}/{seconds:.0f} s  {doing}", file=sys.stderr, flush=True)
        latest = doing

    return show
