"""Loop nests with explicit vectors: what a schedule turns a stage into.

An expression is a vector if it depends on a `Lane`. It is hoisted as far as its symbols allow,
but never out of the nearest `Scope`, which keeps a load after the store that it depends on.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tensorweld.dataclass import dataclass
from tensorweld.ir.index import ZERO, Axis, Index
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Tensor, Variable
from tensorweld.ir.types import TensorType


class Lane(Axis):
    """The position within a vector."""


def lanes(width: int) -> Index:
    return ZERO if width == 1 else Lane("lane", width)


def padded(width: int) -> int:
    """The width, rounded up to a power of two. The extra lanes are never stored."""
    return 1 << (width - 1).bit_length()


def strip_mine(start: int, end: int, step: int) -> list[tuple[int, int, int]]:
    """The start, trip count and step of the main loop and of the remainder, where they exist."""
    trips, rest = divmod(end - start, step)
    return [loop for loop in ((start, trips, step), (end - rest, 1, rest)) if loop[1] * loop[2]]


def width_of(node: Node) -> int:
    for symbol in node.symbols:
        if type(symbol) is Lane:
            return symbol.extent
    return 1


class Subvector(Value):
    """Some consecutive lanes of a vector, as a narrower vector or a scalar."""

    x: Value
    start: int
    width: int

    def infer(self) -> TensorType:
        others = frozenset(symbol for symbol in self.symbols if type(symbol) is not Lane)
        vars(self)["symbols"] = others | lanes(self.width).symbols
        return self.x.type


class Quotient(Index):
    """By a positive divisor that is known only at run time. x is never negative."""

    x: Index
    divisor: Index

    def bounds(self) -> tuple[int, int]:
        return 0, self.x.hi // self.divisor.lo


class Remainder(Quotient):
    def bounds(self) -> tuple[int, int]:
        return 0, self.divisor.hi - 1


class Product(Index):
    """Neither factor is ever negative. LLVM can strength-reduce it, as nothing clips it."""

    x: Index
    y: Index

    def bounds(self) -> tuple[int, int]:
        return self.x.lo * self.y.lo, self.x.hi * self.y.hi


def divide(x: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor.is_constant:
        return x // divisor.lo, x % divisor.lo
    return Quotient(x, divisor), Remainder(x, divisor)


@dataclass(frozen=True)
class Carry:
    """A loop-carried value: `inside` is a phi of `init` and `next`, and `after` its last value."""

    inside: Variable
    init: Value
    next: Value
    after: Variable


@dataclass(frozen=True)
class For:
    axis: Axis
    body: list[Statement]
    carries: tuple[Carry, ...] = ()
    trips: Index | None = None
    """A dynamic trip count, which may be zero."""


class Element(NamedTuple):
    tensor: Tensor
    offset: Index
    value: Value


@dataclass(frozen=True)
class Store:
    """Computes every value and only then stores them, so they may overwrite what they load."""

    elements: tuple[Element, ...]


@dataclass(frozen=True)
class Read:
    """A load that is never hoisted, from a tensor that is being updated."""

    variable: Variable
    tensor: Tensor
    offset: Index


@dataclass(frozen=True)
class Prefetch:
    """The offset may lie past the tensor's end."""

    tensor: Tensor
    offset: Index
    level: int = 1
    """The cache that it fills."""


@dataclass(frozen=True)
class Fence:
    """Computes the values, and keeps later loads from being scheduled before theirs."""

    values: tuple[Value, ...]


@dataclass(frozen=True)
class If:
    condition: Value
    body: list[Statement]


@dataclass(frozen=True)
class Scope:
    body: list[Statement]
    locals: tuple[Tensor, ...] = ()
    """Small tensors that live only here."""


@dataclass(frozen=True, eq=False)
class Microkernel:
    """A function that many loop nests share."""

    pointers: tuple[Tensor, ...]
    sizes: tuple[Axis, ...]
    body: list[Statement]


@dataclass(frozen=True)
class Call:
    callee: Microkernel
    pointers: tuple[tuple[Tensor, Index], ...]
    sizes: tuple[Index, ...]
    work: int
    """About how many instructions it executes."""


Statement: TypeAlias = For | Store | Read | Prefetch | Fence | If | Scope | Call


@dataclass(frozen=True)
class Tasks:
    """A kernel's code: `body` is run once for each value of `task`, in any order."""

    task: Index
    body: list[Statement]
    first: Index
    """The start of the range of consecutive tasks that this thread is running."""
