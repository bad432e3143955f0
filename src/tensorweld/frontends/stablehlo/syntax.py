"""An MLIR module as plain Python data. `mlir.py` reads it once; the importer walks it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from tensorweld.errors import UnsupportedError
from tensorweld.ir.location import Location
from tensorweld.ir.types import TensorType


@dataclass(frozen=True)
class ForeignType:
    """A type that the graph has no counterpart for."""

    text: str


Declared: TypeAlias = "TensorType | ForeignType | list[Declared]"
"""A type as it is written. A list is a tuple type."""


class Attribute(Protocol):
    @property
    def value(self) -> Any:
        """A number, string, tuple, dict, array or record of dimension numbers."""

    @property
    def text(self) -> str:
        """As MLIR prints it."""

    @property
    def parts(self) -> list[str]:
        """The text of each element of an array."""


@dataclass(slots=True, eq=False)
class Operation:
    """Values are numbers, unique within their function."""

    name: str
    operands: list[int]
    results: range
    types: list[Declared]
    attributes: Mapping[str, Attribute]
    regions: list[HloBlock]
    captures: list[int]
    """The values from outside that its regions use."""
    location: Location
    properties: str = ""
    """The text between `<` and `>`, if the op is of a dialect that MLIR does not know."""

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name].value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.attributes else default

    @property
    def type(self) -> TensorType:
        """The declared type of the first result."""
        return next(tensors_of(self.types[0], self.location))

    @property
    def callee(self) -> str | None:
        """The function that stands for this op."""
        key = _CALLEE_ATTRIBUTES.get(self.name)
        return str(self[key]) if key else None

    def unsupported(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"{self.location}: {self.name} {problem}")


_CALLEE_ATTRIBUTES = {
    "func.call": "callee",
    "stablehlo.composite": "decomposition",
    "enzyme.batch": "fn",
}


@dataclass(slots=True, eq=False)
class HloBlock:
    params: range
    param_types: list[Declared]
    ops: list[Operation]
    results: list[int]
    terminator: str

    def walk(self) -> Iterator[tuple[Operation, int]]:
        """Every op in it, and how many regions deep each lies."""
        pending = [(self, 0)]
        while pending:
            block, depth = pending.pop()
            for op in block.ops:
                pending += [(region, depth + 1) for region in op.regions]
                yield op, depth


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    body: HloBlock | None
    """None for a declaration, and for a function of several blocks."""
    result_types: list[Declared]
    param_locations: list[Location]
    attributes: Mapping[str, Attribute]
    location: Location

    @property
    def is_public(self) -> bool:
        visibility = self.attributes.get("sym_visibility")
        return visibility is None or bool(visibility.value == "public")


def tensors_of(declared: Declared, place: object) -> Iterator[TensorType]:
    """The tensors and tokens of a type, with tuples flattened."""
    if isinstance(declared, ForeignType):
        raise UnsupportedError(f"{place}: the type {declared.text} is not supported")
    if isinstance(declared, list):
        for part in declared:
            yield from tensors_of(part, place)
    else:
        yield declared
