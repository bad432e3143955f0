"""The custom syntax of Enzyme's ops, whose dialect jaxlib does not have."""

from __future__ import annotations

import re

from tensorweld.errors import UnsupportedError

READ = ("enzyme.batch", "enzymexla.rotate", "enzymexla.wrap", "enzymexla.extend")
DIFFERENTIATION = tuple(
    f"enzyme.{name}"
    for name in ("autodiff", "autodiff_region", "fwddiff", "fwddiff_region", "jacobian")
)

_CUSTOM_OP = re.compile(
    rb'//[^\n]*|"(?:[^"\\\n]++|\\.)*+"|(?<![\w.#!@%$-])(enzyme\.\w+)'
    rb'(?:\s*(@(?:[\w$.]+|"[^"\n]*"))\s*(\([^)]*\)))?'
)


def differentiation_error(place: object, name: str) -> UnsupportedError:
    advice = "tensorweld does not differentiate, so run Enzyme's `enzyme` pass first"
    return UnsupportedError(f"{place}: {name} is not supported: {advice}")


def in_generic_syntax(text: bytes, file: str) -> bytes:
    """The text with each `enzyme.batch` as MLIR reads an op that it does not know."""

    def generic(found: re.Match[bytes]) -> bytes:
        name, callee, operands = found.groups()
        if name and name.decode() in DIFFERENTIATION:
            line = text.count(b"\n", 0, found.start()) + 1
            raise differentiation_error(f"{file}:{line}", name.decode())
        if name != b"enzyme.batch" or not callee:
            return found[0]
        return b'"%s"%s <{fn = %s}>' % (name, operands, callee)

    return _CUSTOM_OP.sub(generic, text) if b"enzyme." in text else text
