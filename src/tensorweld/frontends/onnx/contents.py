"""A model's file in memory. Reading it needs neither protobuf nor the `onnx` package."""

from __future__ import annotations

import hashlib
import io
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.errors import ArgumentError, LimitError, ParseError
from tensorweld.frontends.onnx import wire
from tensorweld.ir.types import Array

_ALIGNMENT = 64


class Contents:
    def __init__(self, stream: BinaryIO, file: str, path: Path | None = None) -> None:
        self.file, self.path = file, path
        self.added: dict[str, Array] = {}
        """What a session's options put in place of the initializers with these names."""
        self._stamp = None if isinstance(stream, io.BytesIO) else stamp(os.fstat(stream.fileno()))
        try:
            wire.check_not_lfs_pointer(stream.read(256), "the model file")
            self.messages, spans = wire.without_weights(stream, stream.seek(0, os.SEEK_END))
            self.raw_data = {at: _aligned_copy(stream, span) for at, span in spans.items()}
            """Of the large initializers, by their positions."""
        except ParseError as error:
            raise ParseError(f"{file}: {error}") from None
        except ValueError as error:
            raise ParseError(f"{file}: not a whole ONNX model: {error}") from None

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Contents:
        try:
            with open(path, "rb") as stream:
                source = stream if stream.seekable() else io.BytesIO(stream.read())
                return Contents(source, os.fspath(path), Path(path))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ArgumentError(f"cannot read {os.fspath(path)[:200]}: {reason}") from None

    @staticmethod
    def parse(source: Any, file: str = "<input>") -> Contents:
        """From bytes or a `ModelProto`."""
        if not isinstance(source, bytes | bytearray | memoryview):
            from google.protobuf.message import EncodeError

            try:
                source = source.SerializeToString()
            except (EncodeError, ValueError):
                problem = "a ModelProto is past protobuf's limit of 2 GiB: pass the model's path"
                raise LimitError(f"{file}: {problem}") from None
        return Contents(io.BytesIO(source), file)

    def digest(self, others: Iterable[tuple[int, ...] | None] = ()) -> str | None:
        """`others` are the stamps of the files of its external weights.

        An importer may look at a weight's values, so they count too. Hashing them would take
        longer than the import, and their files' stamps stand for them.
        """
        stamps = [*[self._stamp] * bool(self.raw_data), *others]
        return None if None in stamps or self.added else f"{self._hash} {self.file!r} {stamps}"

    @cached_property
    def _hash(self) -> str:
        return hashlib.sha256(self.messages).hexdigest()


def stamp(status: os.stat_result) -> tuple[int, ...] | None:
    """Any later write changes it. None if one could still come within its clock's tick."""
    tick = 5 * 10**7 if status.st_ctime_ns % 10**9 else 3 * 10**9
    if time.time_ns() - status.st_ctime_ns < tick:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _aligned_copy(stream: BinaryIO, span: wire.Field) -> Array:
    """Not a mapping: within a message, a weight lies at any address."""
    size = span.end - span.content
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    data = buffer[-buffer.ctypes.data % _ALIGNMENT :][:size]
    stream.seek(span.content)
    assert isinstance(stream, io.BufferedIOBase)
    if stream.readinto(data.data) != size:
        raise ParseError("the file got shorter while it was being read")
    return data
