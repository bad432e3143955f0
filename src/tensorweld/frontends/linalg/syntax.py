"""A linalg program as plain data, the same whether it was written in custom or generic syntax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorweld.cached import cached_property
from tensorweld.errors import Error, ShapeError, UnsupportedError
from tensorweld.frontends.declared import describe
from tensorweld.ir.location import Location, current_location
from tensorweld.ir.types import Shape, TensorType

NEXT_OPERAND = -(1 << 63)
"""In a list of offsets, sizes or strides, stands for the next operand."""


def shape_error(problem: str) -> ShapeError:
    return ShapeError(f"{current_location.get()}: {problem}")


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"{current_location.get()}: {what} is not supported")


class Type(NamedTuple):
    """A scalar is a tensor of rank 0, and `index` is i64."""

    tensor: TensorType
    is_scalar: bool = False
    format: str = ""
    """SciPy's name for the storage of a sparse tensor."""
    block: Shape = ()
    handle: str = ""
    """The type as written, if it is one of IREE's runtime objects."""

    @property
    def is_sparse(self) -> bool:
        return bool(self.format)

    def __str__(self) -> str:
        name = self.tensor.dtype.name if self.is_scalar else describe(self.tensor)
        return self.handle or (f"sparse {name} ({self.format.upper()})" if self.format else name)


@dataclass(eq=False)
class SsaValue:
    """An SSA value."""

    type: Type
    text: str = ""


@dataclass(eq=False)
class Operation:
    name: str
    location: Location
    operands: list[SsaValue] = field(default_factory=list)
    results: list[SsaValue] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[LinalgBlock] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"it needs the attribute `{name}`")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @property
    def type(self) -> TensorType:
        """The declared type of the first result."""
        return self.results[0].type.tensor


@dataclass(eq=False)
class LinalgBlock:
    params: list[SsaValue]
    ops: list[Operation]
    results: list[SsaValue]
    """What its terminator yields."""

    @cached_property
    def free(self) -> list[SsaValue]:
        """The values from outside that it uses."""
        defined = {*self.params, *(result for op in self.ops for result in op.results)}
        inner = (name for op in self.ops for region in op.regions for name in region.free)
        used = (*(name for op in self.ops for name in op.operands), *inner, *self.results)
        return [name for name in dict.fromkeys(used) if name not in defined]

    def walk(self) -> Iterator[Operation]:
        pending = [self]
        while pending:
            for op in pending.pop().ops:
                pending += op.regions
                yield op


@dataclass(eq=False)
class Function:
    name: str
    location: Location
    body: LinalgBlock | None
    is_public: bool
    writable: tuple[int, ...]
    """The parameters marked `bufferization.writable = true`."""


class Source(NamedTuple):
    file: str
    functions: dict[str, Function]
    globals: dict[str, Operation]
    initializers: list[LinalgBlock]
    errors: dict[str, Error]
    """Why each of these symbols could not be read."""

    @property
    def op_count(self) -> int:
        bodies = (function.body for function in self.functions.values() if function.body)
        return sum(1 + sum(1 for _ in body.walk()) for body in bodies)
