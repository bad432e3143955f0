"""The tables of lowerings. Each replaces one kind of op, and is registered where it is defined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorweld.dataclass import dataclass
from tensorweld.errors import UnsupportedError
from tensorweld.ir.location import UNKNOWN
from tensorweld.ir.node import Node, Value
from tensorweld.ir.numerics import Numerics


@dataclass(frozen=True)
class Context:
    """What a lowering may know beyond the op itself."""

    numerics: Numerics
    callbacks: Sequence[Callable[..., Any]] = ()
    native: bool = True
    """False when the result goes to the interpreter, which must not share generated algorithms."""
    in_loop: bool = False
    has_routines: bool = True
    """Whether the target has the CPU back end's routines, and LAPACK."""


Lowered = Value | Sequence[Value] | None
"""One value for each of the op's results, or None if the op may stay."""
Lowering = Callable[[Any, Context], Lowered]
Table = dict[type[Node], Lowering]
_F = TypeVar("_F", bound=Lowering)

BEFORE_SPLITTING: Table = {}
"""Lowerings that may read and make complex numbers."""
AFTER_SPLITTING: Table = {}
"""Lowerings that see no complex number, and only bodies that are elementwise on scalars."""


def lowers(*ops: type[Node], table: Table = AFTER_SPLITTING) -> Callable[[_F], _F]:
    """Register a lowering. What it makes is lowered in turn."""

    def register(lowering: _F) -> _F:
        table.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def place_of(node: Node) -> str:
    """The start of a message about this node."""
    return "" if node.location == UNKNOWN else f"{node.location}: "


def refusal(node: Node, problem: str) -> UnsupportedError:
    return UnsupportedError(place_of(node) + problem)
