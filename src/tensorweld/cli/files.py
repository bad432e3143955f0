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
    typer.Argument(help="StableHLO (text or bytecode), linalg or ONNX; - is standard input."),
]
FunctionOption = Annotated[
    str | None, typer.Option(help="The entry function, if it is not @main or the only one.")
]
NumericsOption = Annotated[Numerics, typer.Option(help="How far rounding may change.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def read_modules(program: str, function: str | None = None) -> list[Module]:
    """The programs in a file: more than one if `// -----` lines split it."""
    from tensorweld.compiler.module import read_all, read_path, read_stream  # --help is quick.

    function = function and function.removeprefix("@")
    if program != "-":
        return read_path(program, function)
    if sys.stdin is None:
        raise ArgumentError("standard input is closed")
    return read_all(read_stream(sys.stdin.buffer, "<stdin>"), "<stdin>", function)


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
