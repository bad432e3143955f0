"""Reading programs and writing results, from and to files or the standard streams."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tensorweld.errors import ArgumentError
from tensorweld.files import note_input, write_files

if TYPE_CHECKING:
    from tensorweld.compiler.module import Module


def read_modules(
    program: str, function: str | None = None, *, may_replace: bool = False
) -> list[Module]:
    """The programs in a file: more than one if `// -----` lines split it.

    With `may_replace` the output is the same program, and may take the place of any but a model.
    """
    from tensorweld.compiler.module import Module  # --help is quick.
    from tensorweld.frontends.reading import read_all, read_path, read_stream

    function = function and function.removeprefix("@")
    if program != "-":
        programs = read_path(program, function)
    else:
        programs = read_all(read_stream(standard_input(), "<stdin>"), "<stdin>", function)
    if not may_replace or not all(x.is_mlir for x in programs):
        with contextlib.suppress(OSError):  # Standard input need not have a descriptor.
            note_input(standard_input().fileno() if program == "-" else program)
    return list(map(Module, programs))


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise ArgumentError("standard input is closed")
    return sys.stdin.buffer


def write_lines(lines: Iterable[str], path: Path | None = None) -> None:
    write_output("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"), path)


def write_output(data: bytes, path: Path | None = None) -> None:
    """Write finished output, so that a run that fails leaves an older file as it was."""
    if path is None or str(path) == "-":
        _print(data)
    else:
        write_files({path: data})


def _print(data: bytes) -> None:
    if sys.stdout is None:
        raise ArgumentError("standard output is closed")
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise  # The reader has had enough, and Typer ends quietly.
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would try the same bytes again as it exits
        raise ArgumentError(f"cannot write to standard output: {error.strerror}") from None


def prints_to_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()
