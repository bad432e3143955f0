"""Programs as users hold them: `parse`, `load` and `Module`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends import stablehlo
from tensorweld.frontends.protocol import SourceProgram
from tensorweld.frontends.reading import read_all, read_path
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import TensorType
from tensorweld.runtime.forks import no_fork

if TYPE_CHECKING:
    from tensorweld.frontends.stablehlo.program import StablehloProgram


class Module:
    """A verified program. `str` gives it as StableHLO text.

    Linalg or ONNX with sparse tensors or dynamic shapes has no such form, and is given as it is.
    """

    def __init__(self, program: SourceProgram) -> None:
        self.program = program

    def __str__(self) -> str:
        from tensorweld.frontends.stablehlo.program import StablehloProgram

        is_converted = not isinstance(self.program, StablehloProgram) and self.program.is_static
        return str(as_stablehlo(self.program) if is_converted else self.program)

    def __repr__(self) -> str:
        return f"<tensorweld.Module of {self.program.module.file}>"

    def portable_artifact(self) -> bytes:
        """StableHLO's serialized form, which other releases of XLA can read."""
        return as_stablehlo(self.program).module.portable_artifact()

    def graph(self, argument_types: Sequence[TensorType] | None = None) -> Graph:
        """The program on one device. Dynamic dimensions make `argument_types` necessary."""
        return self.program.graph(argument_types)


@no_fork()
def as_stablehlo(
    program: SourceProgram,
    numerics: Numerics = Numerics.DEFAULT,
    types: Sequence[TensorType] | None = None,
) -> StablehloProgram:
    """With `types`, the program for arguments of those types."""
    from tensorweld.frontends.stablehlo.program import StablehloProgram
    from tensorweld.printing import Signature, print_function

    if isinstance(program, StablehloProgram) and types is None:
        return program
    try:
        graph = program.graph(types, numerics)
    except ArgumentError as error:
        advice = "the program can be compiled, but has a StableHLO form only for fixed shapes"
        raise UnsupportedError(f"{error}: {advice}") from None
    hinted = {destination.param for destination in graph.destinations}
    marks = [
        "{bufferization.writable = true}" * (at in hinted) for at in range(len(graph.main.params))
    ]
    signature = Signature(param_attributes=marks, param_names=program.param_names)
    return stablehlo.parse(print_function(graph.main, signature).text, program.module.file)


def parse(source: object, *, function: str | None = None) -> Module:
    """Read StableHLO (text, bytecode, a portable artifact or a jaxlib `ir.Module`), linalg text
    or ONNX (bytes or a `ModelProto`).

    `function` chooses the entry; by default it is `@main`, or else the only one there can be.
    """
    if isinstance(source, os.PathLike):
        raise ArgumentError(f"parse takes the program itself: use load for the file {source}")
    return Module(read_all(source, "<input>", function, only_one=True)[0])


def load(path: str | os.PathLike[str], *, function: str | None = None) -> Module:
    """Read a program from a file. Its format is told by its content."""
    return Module(read_path(path, function, only_one=True)[0])
