"""A whole program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.ir.region import Region


class Destination(NamedTuple):
    """A parameter that may be overwritten, and a result that the program would like to be there.

    It is no part of the graph, so it is no dependence and it outlives every rewrite.
    """

    result: int
    param: int
    is_required: bool = False
    """The result is copied there, if it cannot be computed there."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A program whose shapes are all known, with its calls inlined.

    If it has effects, the last parameter and the last result of `main` are `ORDER` tokens.
    """

    main: Region
    name: str = "main"
    callbacks: Sequence[Callable[..., Any]] = field(default=(), repr=False)
    """The Python callables that callback custom calls refer to by index."""
    destinations: tuple[Destination, ...] = ()
    legalized: Region | None = None
    """`main` after rewriting and legalization, if the cache had to run them to find its key."""
