"""ONNX models in. The `onnx` package, which reads them, loads only when a model needs it."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING, Any

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.frontends.onnx.wire import check_not_lfs_pointer, starts_like_model
from tensorweld.frontends.text import BYTECODE_MAGIC, starts_like_text

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.program import OnnxProgram

__all__ = ["check_readable", "is_onnx", "is_onnx_file", "load", "parse", "read"]

_START = 256


def is_onnx(source: object) -> bool:
    """Whether this is a `ModelProto`, or the bytes of one."""
    if isinstance(source, bytes | bytearray | memoryview):
        return starts_like_model(source)
    return type(source).__name__ == "ModelProto"


def is_onnx_file(path: object) -> bool:
    """Reads only the start, since weights may make a model larger than any program text."""
    try:
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            return False  # A pipe can be read only once.
        with open(path, "rb") as stream:
            start = stream.read(_START)
    except OSError:
        return False
    check_not_lfs_pointer(start, os.fspath(path))
    # A download that failed leaves nothing, or a web page.
    is_program = starts_like_text(start) and start[:1] not in (b"", b"<")
    may_be_damaged = os.fspath(path).endswith(".onnx") and not is_program
    return starts_like_model(start) or (may_be_damaged and not start.startswith(BYTECODE_MAGIC))


def parse(source: Any, file: str = "<input>", function: str | None = None) -> OnnxProgram:
    check_readable(file, function)
    return read(Contents.parse(source, file))


def load(path: str | os.PathLike[str], function: str | None = None) -> OnnxProgram:
    check_readable(os.fspath(path), function)
    return read(Contents.load(path))


def read(contents: Contents) -> OnnxProgram:
    check_readable(contents.file)
    from tensorweld.frontends.onnx.model import Model
    from tensorweld.frontends.onnx.program import OnnxProgram

    return OnnxProgram(Model(contents))


def check_readable(file: str, function: str | None = None) -> None:
    if importlib.util.find_spec("onnx") is None:
        advice = "install the `onnx` extra: pip install '.[onnx]' in a clone"
        raise UnsupportedError(f"{file}: reading a model needs the onnx package; {advice}")
    if function not in (None, "main"):
        raise ArgumentError(f"{file}: an ONNX model has no entry but its graph")
