"""StableHLO and CHLO in: `parse(source).graph()`. jaxlib loads only when a program needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorweld.errors import ArgumentError, ParseError
from tensorweld.frontends import limits
from tensorweld.frontends.text import BYTECODE_MAGIC, decode, is_exported, split_sections

if TYPE_CHECKING:
    from tensorweld.frontends.stablehlo.program import StablehloProgram

__all__ = ["only_section", "parse", "parse_untrusted", "sections"]


def parse(source: object, file: str = "<input>", function: str | None = None) -> StablehloProgram:
    """Read text, bytecode, a portable artifact or a jaxlib `ir.Module`, which is left unchanged."""
    from tensorweld.frontends.stablehlo.program import StablehloProgram

    return StablehloProgram(only_section(source, file), file, function)


def parse_untrusted(section: object, file: str, function: str | None) -> StablehloProgram:
    """One of `sections`, which may be damaged bytecode that would crash MLIR's reader."""
    from tensorweld.frontends.stablehlo.program import StablehloProgram
    from tensorweld.frontends.stablehlo.untrusted import sanitized

    return StablehloProgram(
        sanitized(section, file) if isinstance(section, bytes) else section, file, function
    )


def only_section(source: object, file: str) -> object:
    found = sections(source, file)
    if len(found) > 1:
        problem = f"it holds {len(found)} programs between `// -----` lines"
        raise ParseError(f"{file}: {problem}; pass one of them")
    return found[0]


def sections(source: object, file: str) -> list[object]:
    """The programs in a source, which `// -----` lines may split. Text comes back as UTF-8."""
    from tensorweld.frontends.stablehlo.mlir import is_module

    if is_module(source):
        return [source]
    if not isinstance(source, str | bytes | bytearray | memoryview):
        raise ArgumentError(f"a program is text, bytes or an MLIR module, not {type(source)}")
    limits.check_text_size(len(source), file)
    if not isinstance(source, str):
        if (data := bytes(source)).startswith(BYTECODE_MAGIC):
            return [data]
        if is_exported(data):
            from tensorweld.frontends.stablehlo.exported import read_exported

            return [read_exported(data, file)]
        source = decode(data, file)
    texts = split_sections(source)
    if not texts:
        raise ParseError(f"{file}: the program is empty")
    encoded = [text.encode(errors="replace") for text in texts]
    for text in encoded:
        limits.check_text(text, file)
    return list(encoded)
