"""Sequences and optionals. They exist only during import, so their lengths are known."""

from __future__ import annotations

from typing import Any

from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.slicing import joined, pieces
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I64


def _sequence(op: Op) -> tuple[Any, ...]:
    elements = op.items[0]
    if not isinstance(elements, tuple):
        raise op.invalid("its first input must be a sequence")
    return elements


def _position(op: Op, at: int, length: int, last: int) -> int:
    """The one in an optional input, or else `last`, which is the greatest that is allowed."""
    (position,) = op.ints(at) or [last]
    problem = f"a sequence of {length} has no position {position}"
    op.require(-length <= position <= last, problem)
    return position + length if position < 0 else position


@imports("SequenceEmpty", "SequenceConstruct")
def construct(op: Op) -> list[Item]:
    return [tuple(op.inputs)]


@imports("SequenceLength")
def length(op: Op) -> Value:
    return ops.scalar(len(_sequence(op)), I64)


@imports("SequenceAt")
def element_at(op: Op) -> Value:
    elements = _sequence(op)
    return elements[_position(op, 1, len(elements), len(elements) - 1)]


@imports("SequenceInsert")
def insert(op: Op) -> list[Item]:
    elements = _sequence(op)
    at = _position(op, 2, len(elements), len(elements))
    return [(*elements[:at], op.input(1), *elements[at:])]


@imports("SequenceErase")
def erase(op: Op) -> list[Item]:
    elements = _sequence(op)
    at = _position(op, 1, len(elements), len(elements) - 1)
    return [elements[:at] + elements[at + 1 :]]


@imports("SequenceMap")
def map_(op: Op) -> list[Item]:
    count, items = len(_sequence(op)), [op.item(at) for at in range(len(op.items))]
    columns = [item if isinstance(item, tuple) else (item,) * count for item in items]
    op.require(all(len(column) == count for column in columns), "the sequences differ in length")
    rows = [op.scope.importer.run_graph(op, "body", row) for row in zip(*columns)]
    return [tuple(row[at] for row in rows) for at in range(op.output_count)]


@imports("SplitToSequence")
def split(op: Op) -> list[Item]:
    x, given = op.input(0), op.optional(1)
    axis, sizes = op.axis(op["axis"], x.rank), op.ints(1) if given else [1]
    assert sizes is not None
    if not given or given.rank == 0:
        op.require(sizes[0] > 0, f"parts of {sizes[0]} do not make up a tensor")
        whole, rest = divmod(x.shape[axis], sizes[0])
        sizes = sizes * whole + [rest] * bool(rest)
    parts = pieces(op, x, axis, sizes)
    if not given and not op["keepdims"]:
        parts = [ops.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return [tuple(parts)]


@imports("ConcatFromSequence")
def concat(op: Op) -> Value:
    parts, axis = _sequence(op), op["axis"]
    if parts and op["new_axis"]:
        axis = op.axis(axis, parts[0].rank + 1)
        parts = tuple(ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    return joined(op, parts, axis)


@imports("Optional")
def optional(op: Op) -> list[Item]:
    return [op.item(0)]


@imports("OptionalHasElement")
def has_element(op: Op) -> Value:
    return ops.scalar(bool(op.items) and op.items[0] is not None, BOOL)


@imports("OptionalGetElement")
def get_element(op: Op) -> list[Item]:
    op.require(op.items[0] is not None, "the optional is empty")
    return [op.items[0]]
