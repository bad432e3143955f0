"""Types and strings in MLIR's syntax."""

from __future__ import annotations

import functools
import re

from tensorweld.ir.types import TOKEN, DType, Kind, TensorType

CHECK = "tensorweld.check"
"""The attribute that makes a barrier on a condition and a value a run-time check: its message."""

_BARE_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_ESCAPED = re.compile(rb'[^ -~]|["\\]')


@functools.cache
def foreign_type(text: str) -> TensorType:
    """A type that only an `Opaque` op can read. To every other op it is a token."""
    return TensorType((0,), DType(text, Kind.TOKEN, 8, "bool"))


@functools.lru_cache(maxsize=4096)
def mlir_type(type_: TensorType) -> str:
    """A negative extent is dynamic."""
    if type_.is_token:
        return "!stablehlo.token" if type_ == TOKEN else type_.dtype.name
    axes = list(enumerate(type_.shape))
    extents = "".join("?x" if n < 0 or axis in type_.bounded else f"{n}x" for axis, n in axes)
    if not type_.bounded:
        return f"tensor<{extents}{type_.dtype}>"
    bounds = ", ".join(str(n) if axis in type_.bounded else "?" for axis, n in axes)
    return f"tensor<{extents}{type_.dtype}, #stablehlo.bounds<{bounds}>>"


@functools.lru_cache(maxsize=4096)
def mlir_string(text: str) -> str:
    data = text.encode(errors="surrogateescape")
    escaped = _ESCAPED.sub(lambda found: rb"\%02X" % ord(found[0]), data)
    return f'"{escaped.decode()}"'


def mlir_name(name: str) -> str:
    """The name of a symbol or an attribute, quoted if it must be."""
    return name if _BARE_NAME.fullmatch(name) else mlir_string(name)
