"""`tensorweld compile`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tensorweld.cli import options
from tensorweld.cli.files import read_modules, write_lines
from tensorweld.cli.inputs import position_of
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics

_RANGE = re.compile(r"\s*(-?[0-9]{1,18})\s*(?:\.\.\s*(-?[0-9]{1,18})\s*)?")


def compile(
    program: options.ProgramPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where to save it.")
    ],
    cpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The processor to run on, such as x86-64-v3; by default this one."
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="NAME=1..32",
            help="The sizes to cover: of a dimension, or of each axis of an argument (x=1..32x3).",
        ),
    ] = None,
    donate: options.Donate = None,
    numerics: options.Numerics = Numerics.DEFAULT,
    function: options.Function = None,
    as_json: options.Json = False,
) -> None:
    """Compile a program to a folder that runs with no compiler: from NumPy alone, or from C."""
    from tensorweld.compiler.executable import Settings, spare_bytes  # --help is quick.
    from tensorweld.compiler.saved.saving import save
    from tensorweld.compiler.targets import target_named

    ranges = _read_ranges(shapes or ())
    module, *others = read_modules(program, function)
    if others:
        raise ArgumentError(f"{program} holds {1 + len(others)} programs, and a folder holds one")
    source = module.program
    donated = [position_of(name, source.param_names) for name in donate or ()]
    settings = Settings.checked(source, target_named("cpu"), None, donated, numerics)
    saved = save(source, settings.options, spare_bytes("cpu"), output, cpu, ranges)
    count = len(saved["variants"])
    summary = f"saved {output}: {count} variant{'s' * (count > 1)} for {saved['cpu']['name']}"
    write_lines([json.dumps(saved) if as_json else summary])


def _read_ranges(texts: Sequence[str]) -> dict[str, Any]:
    ranges: dict[str, Any] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        found = [_RANGE.fullmatch(part) for part in re.split("[x,]", sizes)]
        axes = [(int(x[1]), int(x[2] or x[1])) for x in found if x]
        if not name.strip() or len(axes) != len(found):
            raise ArgumentError(f"--shape takes NAME=1..32 or NAME=1..32x3, not {text!r}")
        if name.strip() in ranges:
            raise ArgumentError(f"--shape gives {name.strip()} twice")
        ranges[name.strip()] = axes[0] if len(axes) == 1 else axes
    return ranges
