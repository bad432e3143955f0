"""What an ONNX value becomes. A graph has only tensors, so import keeps track of the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from tensorweld.ir.node import Value

Item: TypeAlias = "Value | tuple[Item, ...] | None"
"""A tuple is a sequence. An optional is its element, or None if it has none."""


def map_leaves(item: Any, function: Callable[[Any], Any]) -> Any:
    """Also for structures like an item's that hold arrays, where a list is a sequence too."""
    if type(item) in (tuple, list):
        return tuple(map_leaves(part, function) for part in item)
    return None if item is None else function(item)


def leaves(item: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(item, found.append)
    return found


def with_leaves(item: Any, values: Iterable[Any]) -> Any:
    """The same structure, holding these values."""
    remaining = iter(values)
    return map_leaves(item, lambda _: next(remaining))


def types_of(item: Any) -> Any:
    """Equal for items whose leaves can stand for one another."""
    return map_leaves(item, lambda value: value.type)
