"""What an ONNX value becomes. A graph has only tensors, so import keeps track of the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.dims import resolved, same
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, TensorType

Item: TypeAlias = "Value | tuple[Item, ...] | Stack | Strings | Map | Maps | None"
"""A tuple is a sequence. An optional is its element, or None if it has none."""


@dataclass(frozen=True)
class Stack:
    """A sequence whose elements are the rows of one tensor, so that its length may be dynamic."""

    rows: Any
    head: tuple[Any, ...] = ()
    """Elements of other types, which come first."""
    lengths: Any = None
    """If the elements differ in extent along `axis`, each one's. Its row is padded."""
    axis: int = 0


@dataclass(frozen=True)
class Strings:
    """A tensor of strings, each as its number in the vocabulary."""

    codes: Any


@dataclass(frozen=True)
class Map:
    """An input that is a dict."""

    keys: Any
    values: Any


@dataclass(frozen=True)
class Maps:
    """A sequence of maps that have the same keys. Each row has one's values."""

    keys: tuple[Any, ...]
    rows: Any


def map_leaves(item: Any, function: Callable[[Any], Any]) -> Any:
    """Also for structures like an item's that hold arrays, where a list is a sequence too."""
    if type(item) in (tuple, list):
        return tuple(map_leaves(part, function) for part in item)
    if type(item) is Stack:
        parts = map_leaves((item.rows, item.head, item.lengths), function)
        return Stack(parts[0], parts[1], parts[2], item.axis)
    if type(item) is Strings:
        return Strings(function(item.codes))
    if type(item) is Map:
        return Map(*map_leaves((item.keys, item.values), function))
    if type(item) is Maps:
        return Maps(item.keys, function(item.rows))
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


def kinds_of(item: Any) -> Any:
    """Equal for items that differ in extents at most."""
    return map_leaves(item, lambda value: (value.rank, value.dtype))


def as_row(x: Value) -> Value:
    return ops.reshape(x, (1, *x.shape))


def row_type(rows: Value) -> TensorType:
    return rows.type.with_shape(rows.shape[1:])


def stacked(elements: Sequence[Any], type_: TensorType, ragged_axis: int | None = None) -> Stack:
    """With rows of this type. If an element has another, all are the head."""
    none = ops.full((0, *type_.shape), 0, type_.dtype)
    if ragged_axis is not None:
        return Stack(none, tuple(elements), ops.full((0,), 0, I64), ragged_axis)
    if elements and all(x.type == type_ for x in elements):
        return Stack(ops.concat([*map(as_row, elements)], 0))
    return Stack(none, tuple(elements))


def stacked_like(item: Item, other: Item, greatest: Callable[[int], int] = resolved) -> Item:
    """The item as a stack, if it is a sequence that only so could take the other's length.

    `greatest` bounds an extent that differs from one element to the next.
    """
    if isinstance(item, tuple) and isinstance(other, Stack):
        return stacked(item, row_type(other.rows), other.axis if other.lengths else None)
    if not (isinstance(item, tuple) and isinstance(other, tuple) and len(item) != len(other)):
        return item
    if not isinstance(last := max(item, other, key=len)[-1], Value):
        return item
    shape = tuple(map(greatest, last.shape))
    ragged = (axis for axis, n in enumerate(shape) if not same([n], [last.shape[axis]]))
    return stacked(item, last.type.with_shape(shape), next(ragged, None))
