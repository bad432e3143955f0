"""Text as editors and shells save it."""

from __future__ import annotations

import io
import json
import re

from tensorweld.errors import ParseError

BYTECODE_MAGIC = b"ML\xefR"
_SPLIT_MARKER = re.compile(r"^[ \t]*// -----(?:[ \t]*|// IR Dump .*)$", re.MULTILINE)
_BYTE_ORDER_MARK = re.compile("^\ufeff+", re.MULTILINE)
"""Concatenated files have one at the start of each part."""
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a]")
_CODE = re.compile(r"^[ \t]*(?!//)\S", re.MULTILINE)


def starts_like_text(data: bytes) -> bool:
    return not _CONTROL.search(data[:64].decode(json.detect_encoding(data), "replace"))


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
        raise ParseError(f"{place}: not a program: it is not text, MLIR bytecode or an ONNX model")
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
