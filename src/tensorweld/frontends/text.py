"""Text as editors and shells save it."""

from __future__ import annotations

import io
import json
import re

from tensorweld.errors import ParseError

BYTECODE_MAGIC = b"ML\xefR"
_FARTHEST_ROOT = 256
_SPLIT_MARKER = re.compile(r"^[ \t]*// -----(?:[ \t]*|// IR Dump .*)$", re.MULTILINE)
_BYTE_ORDER_MARK = re.compile("^\ufeff+", re.MULTILINE)
"""Concatenated files have one at the start of each part."""
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a]")
_CODE = re.compile(r"^[ \t]*(?!//)\S", re.MULTILINE)


def starts_like_text(data: bytes) -> bool:
    """Zero bytes alone suggest a wide encoding, so that must also give a program's first signs."""
    encoding = json.detect_encoding(data)
    start = data[:256].decode(encoding, "replace")
    is_guessed = encoding.endswith(("-be", "-le"))
    return not _CONTROL.search(start) and (not is_guessed or start[:3].isascii())


def is_exported(data: bytes) -> bool:
    """A FlatBuffer starts with the offset of its root table, and this one holds an artifact."""
    has_root = 4 <= int.from_bytes(data[:4], "little") < _FARTHEST_ROOT
    return has_root and not starts_like_text(data) and BYTECODE_MAGIC in data


def decode_text(data: bytes, place: str, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise ParseError(
            f"{place}: the text is cut off or damaged, or is not {error.encoding.upper()}: "
            f"{error.reason} at byte {error.start}"
        ) from None


def decode(data: bytes, place: str) -> str:
    if not starts_like_text(data):
        formats = "MLIR bytecode, a whole file of jax.export or an ONNX model"
        raise ParseError(f"{place}: not a program: it is not text, {formats}")
    # MLIR ignores the bytes of a comment, so one in a legacy code page does no harm.
    return decode_text(data, place, "surrogateescape")


def split_sections(text: str) -> list[str]:
    """The programs between `// -----` lines, each padded so that it keeps its line numbers."""
    text = io.StringIO(text, newline=None).read() if "\r" in text else text
    text = _BYTE_ORDER_MARK.sub("", text) if "\ufeff" in text else text
    sections, lines = [], 0
    for section in _SPLIT_MARKER.split(text) if "// -----" in text else [text]:
        if _CODE.search(section):
            sections.append("\n" * lines + section)
        lines += section.count("\n")
    return sections
