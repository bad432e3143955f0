"""Programs as users hold them: `parse`, `load` and `Module`."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends import limits, linalg, onnx, stablehlo
from tensorweld.frontends.text import BYTECODE_MAGIC
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import TensorType
from tensorweld.runtime.forks import no_fork

if TYPE_CHECKING:
    from tensorweld.frontends.linalg.program import Program as LinalgProgram
    from tensorweld.frontends.onnx.program import Program as OnnxProgram

AnyProgram: TypeAlias = "stablehlo.Program | LinalgProgram | OnnxProgram"


class Module:
    """A verified program. `str` gives it as StableHLO text.

    Linalg or ONNX with sparse tensors or open shapes has no such form, and is given as it is.
    """

    def __init__(self, program: AnyProgram) -> None:
        self.program = program

    def __str__(self) -> str:
        is_converted = self.program.format != "stablehlo" and self.program.is_static
        return str(as_stablehlo(self) if is_converted else self.program)

    def __repr__(self) -> str:
        entry = f" @{self.program.entry.name}" if self.program.entry else ""
        return f"<tensorweld.Module{entry} of {self.program.module.file}>"

    def portable_artifact(self) -> bytes:
        """StableHLO's serialized form, which other releases of XLA can read."""
        return as_stablehlo(self).module.portable_artifact()

    def graph(self, argument_types: Sequence[TensorType] | None = None) -> Graph:
        """The program on one device. Open dimensions make `argument_types` necessary."""
        return self.program.graph(argument_types)


@no_fork()
def as_stablehlo(module: Module, numerics: Numerics = Numerics.DEFAULT) -> stablehlo.Program:
    from tensorweld.printing import Signature, print_function

    program = module.program
    if program.format == "stablehlo":
        return program
    if program.format == "linalg" and not program.is_static:
        raise UnsupportedError(
            f"{program.main.location}: @{program.main.name} has sparse tensors or shapes that its "
            "arguments decide, so it can be compiled but has no StableHLO form"
        )
    try:
        graph = (program.under(numerics) if program.format == "linalg" else program).graph()
    except ArgumentError as error:
        advice = "only a model that is given shapes, or specialized, has a StableHLO form"
        raise UnsupportedError(f"{error}: {advice}") from None
    hinted = {destination.param for destination in graph.destinations}
    marks = [
        "{bufferization.writable = true}" * (at in hinted) for at in range(len(graph.main.params))
    ]
    signature = Signature(param_attributes=marks, param_names=program.param_names)
    return stablehlo.parse(print_function(graph.main, signature).text, program.module.file)


def _read_section(section: object, file: str, function: str | None) -> Module:
    """One of `stablehlo.sections`. Its format is told by its content."""
    from tensorweld.frontends.stablehlo.trial import made_safe

    if (
        isinstance(section, bytes)
        and not section.startswith(BYTECODE_MAGIC)
        and linalg.is_linalg(section)
    ):
        return Module(linalg.parse(section.decode(), file, function))
    if isinstance(section, bytes):
        section = made_safe(section, file)
    return Module(stablehlo.Program(section, file, function))


def parse(source: object, *, function: str | None = None) -> Module:
    """Read StableHLO (text, bytecode, a portable artifact or a jaxlib `ir.Module`), linalg text
    or ONNX (bytes or a `ModelProto`).

    `function` chooses the entry; by default it is `@main`, or else the only one there can be.
    """
    if isinstance(source, os.PathLike):
        raise ArgumentError(f"parse takes the program itself: use load for the file {source}")
    return read_all(source, "<input>", function, only_one=True)[0]


def load(path: str | os.PathLike[str], *, function: str | None = None) -> Module:
    """Read a program from a file. Its format is told by its content."""
    return read_path(path, function, only_one=True)[0]


def read_path(
    path: str | os.PathLike[str], function: str | None, only_one: bool = False
) -> list[Module]:
    if onnx.is_onnx_file(path):
        with no_fork():
            return [_model(onnx.load(path), function)]
    data = read_file(path)
    return read_all(data, os.fsencode(path).decode(errors="backslashreplace"), function, only_one)


@no_fork()
def read_all(
    source: object, file: str, function: str | None, only_one: bool = False
) -> list[Module]:
    """The programs in a source: more than one if `// -----` lines split it."""
    if onnx.is_onnx(source):
        return [_model(onnx.parse(source, file), function)]
    found = [stablehlo.only_section(source, file)] if only_one else stablehlo.sections(source, file)
    return [_read_section(section, file, function) for section in found]


def _model(program: OnnxProgram, function: str | None) -> Module:
    if function not in (None, program.main.name):
        raise ArgumentError(f"{program.module.file}: an ONNX model has no entry but its graph")
    return Module(program)


def read_file(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes a path, not {type(path).__name__}: use parse for content")
    try:
        with open(path, "rb") as stream:
            limits.check_text_size(os.fstat(stream.fileno()).st_size, path)
            return read_stream(stream, path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ArgumentError(f"cannot read {os.fspath(path)[:200]}: {reason}") from None


def read_stream(stream: BinaryIO, place: object) -> bytes:
    """In pieces, so that an endless stream ends at the limit."""
    data = io.BytesIO()
    while piece := stream.read(1 << 20):
        limits.check_text_size(data.tell() + len(piece), place)
        data.write(piece)
    return data.getvalue()
