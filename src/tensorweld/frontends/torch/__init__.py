"""ATen graphs in. This package loads `torch` only for a program that has come from it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from tensorweld.errors import ArgumentError, UnsupportedError

if TYPE_CHECKING:
    from tensorweld.frontends.torch.program import AtenProgram


def is_exported(source: object) -> bool:
    return type(source).__name__ == "ExportedProgram"


def check_not_pickled(start: bytes, file: str) -> None:
    """What PyTorch saves is a zip archive of pickles, and unpickling runs code."""
    if start.startswith(b"PK\3\4") and re.search(
        rb"/(data\.pkl|data/|archive_format|models/)", start
    ):
        advice = "if you trust it, give `parse` what `torch.export.load` returns"
        raise UnsupportedError(
            f"{file}: PyTorch's files hold pickles, so they are not read; {advice}"
        )


def parse(source: Any, file: str, function: str | None) -> AtenProgram:
    if function not in (None, "main"):
        raise ArgumentError(f"{file}: an exported program has no entry but its graph")
    from tensorweld.frontends.torch.exported import from_exported

    return from_exported(source, file)
