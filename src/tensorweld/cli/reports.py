"""What `explain`, `bench` and `tune` share: how a program is compiled, and how tables are shown."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorweld.cli.files import prints_to_terminal, read_modules, write_lines
from tensorweld.cli.inputs import announce_random, make_arguments, position_of
from tensorweld.diagnose.sample_inputs import passing_checks
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tensorweld.compiler.module import Module
    from tensorweld.diagnose.jobs import Job


_WIDTH_IN_FILES = 132


def read_jobs(
    program: str,
    function: str | None,
    inputs: Sequence[str] | None,
    shapes: Sequence[str] | None,
    seed: int | None,
    donate: Sequence[str] | None,
    specialize: Sequence[str] | None,
    threads: int | None,
    numerics: Numerics,
    target: str = "cpu",
) -> Iterator[tuple[Module, Job]]:
    """Without a seed the program will not be run, and arguments that no file gives are zeros."""
    from tensorweld.diagnose.jobs import module_job  # --help need not load the compiler.

    for module in read_modules(program, function):
        names = module.program.param_names
        arguments, made_up = make_arguments(module.program, inputs or (), shapes or (), seed)
        fixed = [position_of(name, names) for name in specialize or ()]
        if missing := [names[at] for at in fixed if at in made_up]:
            raise ArgumentError(f"--specialize {missing[0]} needs its value: give its --input")
        if seed is not None:
            announce_random(made_up, seed)
        options = {
            "target": target,
            "threads": threads,
            "numerics": numerics,
            "donate": [position_of(name, names) for name in donate or ()],
            "specialize_argnums": fixed,
        }
        call = functools.partial(module_job, module, **options)
        yield module, passing_checks(call, arguments, made_up)


def show(reports: Sequence[RenderableType], output: Path | None) -> None:
    from rich.console import Console, Group, NewLine

    from tensorweld.diagnose.terminal import as_text

    content = Group(*[part for report in reports for part in (NewLine(), report)][1:])
    if output is None and prints_to_terminal():
        Console().print(content)
    else:
        write_lines([as_text(content, _WIDTH_IN_FILES)], output)
