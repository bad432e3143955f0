"""What an ONNX value becomes. A graph has only tensors, so import keeps track of the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorweld.ir.node import Value


@dataclass(frozen=True)
class Bounded:
    """A tensor at its capacity: along `axis`, only the first `count` elements exist.

    A model may return it as it is. A node that reads it needs a guard on `count`.
    """

    padded: Value
    count: Value
    axis: int = 0


Item: TypeAlias = "Value | Bounded | tuple[Item, ...] | None"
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


def tensors_in(item: Any) -> list[Value]:
    """Of a bounded tensor, its elements and its count."""
    parts = ((x.padded, x.count) if isinstance(x, Bounded) else (x,) for x in leaves(item))
    return [value for part in parts for value in part]


def with_leaves(item: Any, values: Iterable[Any]) -> Any:
    """The same structure, holding these values."""
    remaining = iter(values)
    return map_leaves(item, lambda _: next(remaining))


def types_of(item: Any) -> Any:
    """Equal for items whose leaves can stand for one another."""
    return map_leaves(item, lambda value: value.type)
