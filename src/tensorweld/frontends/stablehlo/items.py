"""What an MLIR value becomes. The graph has no tuples, so import tracks them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from tensorweld.frontends.stablehlo.syntax import Declared
from tensorweld.ir.node import Value

Item: TypeAlias = "Value | list[Item]"
"""A list is a tuple."""


def map_leaves(item: Item, function: Callable[[Value], Value]) -> Any:
    if isinstance(item, Value):
        return function(item)
    return [map_leaves(part, function) for part in item]


def leaves(item: Item) -> list[Value]:
    found: list[Value] = []

    def note(value: Value) -> Value:
        found.append(value)
        return value

    map_leaves(item, note)
    return found


def with_leaves(items: list[Item], values: Iterable[Value]) -> list[Item]:
    """Items of the same structure that hold these values."""
    remaining = iter(values)
    return list(map_leaves(items, lambda _: next(remaining)))


def as_declared(types: list[Declared], values: Iterator[Value]) -> list[Item]:
    """Values grouped into the tuples that these types have."""
    return [as_declared(t, values) if isinstance(t, list) else next(values) for t in types]
