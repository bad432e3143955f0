"""MLIR's linalg on tensors in. xDSL, which reads the text, loads only when a program needs it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from tensorweld.errors import UnsupportedError

if TYPE_CHECKING:
    from tensorweld.frontends.linalg.program import LinalgProgram

__all__ = ["is_linalg", "parse"]

_COMPANIONS = b"tensor|arith|math|scf|affine|bufferization|sparse_tensor|memref|vector|index|cf"
_COMPANIONS += b"|complex|util|hal|ml_program|tm_tensor|iree_linalg_ext"


def _mentions(text: bytes, dialects: bytes) -> bool:
    """Whether an op of one of these dialects stands outside comments, strings and attributes."""
    op = rb"(?:%s)\.[\w.]++" % dialects
    pattern = rb'//[^\n]*|("%s"\s*\(|(?<![\w.#!@%%$-])%s(?!\s*=))|"(?:[^"\\\n]++|\\.)*+"'
    return any(found[1] for found in re.finditer(pattern % (op, op), text))


def is_linalg(text: bytes) -> bool:
    if b"linalg." in text and _mentions(text, b"linalg"):
        return True
    if _mentions(text, b"stablehlo|chlo|vhlo|mhlo"):
        return False
    return b"sparse_tensor.encoding" in text or _mentions(text, _COMPANIONS)


def parse(text: str, file: str, function: str | None = None) -> LinalgProgram:
    try:
        from tensorweld.frontends.linalg.program import LinalgProgram
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "xdsl":
            raise
        advice = "install the `linalg` extra: pip install '.[linalg]' in a clone"
        raise UnsupportedError(f"{file}: reading linalg needs xDSL; {advice}") from None
    return LinalgProgram(text, file, function)
