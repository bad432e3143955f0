"""Tells a source's format by its content, and has that front end parse it."""

from __future__ import annotations

import io
import os
from typing import BinaryIO

from tensorweld.errors import ArgumentError
from tensorweld.frontends import limits, linalg, onnx, stablehlo, torch
from tensorweld.frontends.protocol import SourceProgram
from tensorweld.frontends.text import BYTECODE_MAGIC
from tensorweld.runtime.forks import no_fork


@no_fork()
def read_path(
    path: str | os.PathLike[str], function: str | None, only_one: bool = False
) -> list[SourceProgram]:
    if onnx.is_onnx_file(path):
        return [onnx.load(path, function)]
    data = read_file(path)
    return read_all(data, os.fsencode(path).decode(errors="backslashreplace"), function, only_one)


@no_fork()
def read_all(
    source: object, file: str, function: str | None, only_one: bool = False
) -> list[SourceProgram]:
    """The programs in a source: more than one if `// -----` lines split it."""
    if torch.is_exported(source):
        return [torch.parse(source, file, function)]
    if isinstance(source, bytes):
        torch.check_not_pickled(source[:256], file)
    if onnx.is_onnx(source):
        return [onnx.parse(source, file, function)]
    found = [stablehlo.only_section(source, file)] if only_one else stablehlo.sections(source, file)
    return [_read_mlir(section, file, function) for section in found]


def _read_mlir(section: object, file: str, function: str | None) -> SourceProgram:
    is_text = isinstance(section, bytes) and not section.startswith(BYTECODE_MAGIC)
    if isinstance(section, bytes) and is_text and linalg.is_linalg(section):
        return linalg.parse(section.decode(), file, function)
    return stablehlo.parse_untrusted(section, file, function)


def read_file(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes a path, not {type(path).__name__}: use parse for content")
    try:
        with open(path, "rb") as stream:
            limits.check_text_size(os.fstat(stream.fileno()).st_size, path)
            return read_stream(stream, path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ArgumentError(f"cannot read {os.fspath(path)[:200]}: {reason}") from None


def read_stream(stream: BinaryIO, place: object) -> bytes:
    """In pieces, so that an endless stream ends at the limit."""
    data = io.BytesIO()
    while piece := stream.read(1 << 20):
        limits.check_text_size(data.tell() + len(piece), place)
        data.write(piece)
    return data.getvalue()
