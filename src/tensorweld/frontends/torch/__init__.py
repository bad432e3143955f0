"""ATen graphs in. This package loads `torch` only for a program that has come from it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorweld.errors import ArgumentError

if TYPE_CHECKING:
    from tensorweld.frontends.torch.program import AtenProgram


def is_exported(source: object) -> bool:
    return type(source).__name__ == "ExportedProgram"


def parse(source: Any, file: str, function: str | None) -> AtenProgram:
    if function not in (None, "main"):
        raise ArgumentError(f"{file}: an exported program has no entry but its graph")
    from tensorweld.frontends.torch.exported import from_exported

    return from_exported(source, file)
