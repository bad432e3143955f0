"""Protobuf's wire format, as far as it takes to tell a model and to keep its weights out of it.

The protobuf library would hold one copy of every weight and hand out a second.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from tensorweld.errors import ParseError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MODEL_NUMBERS, _MODEL_MESSAGES = {1, 5}, {2, 3, 4, 6, 7, 8, 14, 20, 25, 26}
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_LARGE = 1 << 16
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Field(NamedTuple):
    number: int
    kind: int
    start: int
    content: int
    end: int


def check_not_lfs_pointer(start: bytes, what: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise ParseError(f"{what} is a Git LFS pointer, not the data: fetch it with `git lfs pull`")


def starts_like_model(start: bytes | bytearray | memoryview) -> bool:
    """Whether these are the first bytes of a `ModelProto`. No text starts with a backspace."""
    if start[:1] == b"\x08":
        return True
    try:  # Serializers may write the fields in another order.
        fields = list(_fields(io.BytesIO(start), 0, len(start)))
    except ValueError:
        return False
    return {1, _GRAPH} <= {field.number for field in fields} and all(
        field.number in (_MODEL_NUMBERS if field.kind == _VARINT else _MODEL_MESSAGES)
        for field in fields
    )


def without_weights(stream: BinaryIO, size: int) -> tuple[bytes, dict[int, Field]]:
    """The model less its large `raw_data`, and where that is, by the initializer's position."""
    spans: dict[int, Field] = {}
    count = 0

    def copied(field: Field) -> bytes:
        stream.seek(field.start)
        return stream.read(field.end - field.start)

    def rewritten(message: Field, parts: list[bytes]) -> bytes:
        content = b"".join(parts)
        return _varint(message.number << 3 | _DELIMITED) + _varint(len(content)) + content

    def initializer(tensor: Field) -> bytes:
        nonlocal count
        count += 1
        if tensor.end - tensor.content <= _LARGE:
            return copied(tensor)
        fields = list(_fields(stream, tensor.content, tensor.end))
        spans.update((count - 1, f) for f in fields if f[:2] == (_RAW_DATA, _DELIMITED))
        return rewritten(tensor, [copied(f) for f in fields if f[:2] != (_RAW_DATA, _DELIMITED)])

    def graph(message: Field) -> bytes:
        fields = _fields(stream, message.content, message.end)
        wanted = _INITIALIZER, _DELIMITED
        return rewritten(message, [(initializer if f[:2] == wanted else copied)(f) for f in fields])

    wanted = _GRAPH, _DELIMITED
    parts = [(graph if f[:2] == wanted else copied)(f) for f in _fields(stream, 0, size)]
    return b"".join(parts), spans


def _fields(stream: BinaryIO, start: int, end: int) -> Iterator[Field]:
    while start < end:
        stream.seek(start)
        head = stream.read(20)
        tag, used = _read_varint(head, 0)
        kind, size = tag & 7, _FIXED_BYTES.get(tag & 7)
        if kind == _DELIMITED:
            size, used = _read_varint(head, used)
        elif kind == _VARINT:
            size = _read_varint(head, used)[1] - used
        if size is None:
            raise ValueError(f"byte {start:,} starts no field")
        if start + used + size > end:
            raise ValueError(f"it is cut short, {start + used + size - end:,} bytes or more")
        yield Field(tag >> 3, kind, start, start + used, start + used + size)
        start += used + size


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for at, byte in enumerate(data[start:]):
        number |= (byte & 127) << 7 * at
        if byte < 128:
            return number, start + at + 1
    raise ValueError("it is cut short")


def _varint(number: int) -> bytes:
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])
