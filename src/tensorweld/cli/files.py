"""The options and the file handling that the subcommands share."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics

if TYPE_CHECKING:
    from tensorweld.compiler.module import Module

ProgramArgument = Annotated[
    str,
    typer.Argument(
        help="StableHLO (text, bytecode or artifact), linalg or ONNX; - is standard input."
    ),
]
FunctionOption = Annotated[
    str | None, typer.Option(help="The entry function, if it is not @main or the only one.")
]
NumericsOption = Annotated[Numerics, typer.Option(help="How far rounding may change.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def read_modules(program: str, function: str | None = None) -> list[Module]:
    """The programs in a file: more than one if `// -----` lines split it."""
    from tensorweld.compiler import module  # --help need not load the compiler.
    from tensorweld.frontends import onnx, stablehlo

    function = function and function.removeprefix("@")
    if program == "-":
        data, file = module.read_stream(sys.stdin.buffer), "<stdin>"
    elif onnx.is_onnx_file(program):
        return [module.load(program, function=function)]
    else:
        data, file = module.read_file(program), program
    if model := module.read_model(data, file, function):
        return [model]
    return [module.read_section(part, file, function) for part in stablehlo.sections(data, file)]


def write_output(data: bytes, path: Path | None) -> None:
    """Write finished output, so that a run that fails leaves an older file as it was."""
    if path is None or str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
        return
    try:
        path.write_bytes(data)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
