"""Sequences and optionals. Equal tensors stay stacked until an op needs them apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from tensorweld.frontends.onnx.items import Item, Stack, as_row, row_type, stacked
from tensorweld.frontends.onnx.iteration import Loop
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.slicing import joined, pieces
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic, same
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I64

_FEW = 16
"""So many parts of a tensor are separate slices, as those of a Split are."""


def _apart(op: Op, sequence: Item) -> tuple[Value, ...]:
    if isinstance(sequence, Stack):
        rows, reason = sequence.rows, "it needs the elements of a sequence apart"
        count = op.context.environment.specialize(rows.shape[0], reason)
        return *sequence.head, *(ops.index_axis(rows, 0, at) for at in range(count))
    if not isinstance(sequence, tuple):
        raise op.invalid("its first input must be a sequence")
    return cast(tuple[Value, ...], sequence)


def _rows(sequence: Item) -> Value | None:
    return sequence.rows if isinstance(sequence, Stack) and not sequence.head else None


def _length(op: Op, sequence: Item) -> int:
    if isinstance(sequence, Stack):
        return len(sequence.head) + cast(Value, sequence.rows).shape[0]
    return len(_apart(op, sequence))


def _position(op: Op, at: int, last: int) -> int:
    """The one in an optional input, or else `last`, which is the greatest that is allowed."""
    (position,), length = op.sizes(at) or [last], _length(op, op.item(0))
    problem = f"a sequence of {length} has no position {position}"
    op.require(-length <= position <= last, problem)
    return position + length if position < 0 else position


def _spliced(rows: Value, start: int, limit: int, new: Sequence[Value]) -> Value:
    parts = ops.slice_axis(rows, 0, 0, start), *new, ops.slice_axis(rows, 0, limit, rows.shape[0])
    return ops.concat([x for x in parts if not same(x.shape[:1], [0])] or parts, 0)


@imports("SequenceEmpty", "SequenceConstruct")
def construct(op: Op) -> list[Item]:
    return [tuple(op.inputs)]


@imports("SequenceLength")
def length(op: Op) -> Value:
    return ops.scalar(_length(op, op.item(0)), I64)


@imports("SequenceAt")
def element_at(op: Op) -> Value:
    sequence, position = op.item(0), ops.reshape(op.input(1), ())
    if isinstance(sequence, tuple) and sequence and op.constant(position) is None:
        sequence = stacked(sequence, _apart(op, sequence)[0].type)
    if rows := _rows(sequence):
        return op.apply("Gather", rows, position)
    return _apart(op, sequence)[_position(op, 1, _length(op, sequence) - 1)]


@imports("SequenceInsert")
def insert(op: Op) -> list[Item]:
    sequence, new = op.item(0), op.input(1)
    at = _position(op, 2, _length(op, sequence))
    if isinstance(sequence, Stack) and new.type == row_type(sequence.rows):
        rows, place = sequence.rows, at - len(sequence.head)
        if place >= 0:
            return [Stack(_spliced(rows, place, place, [as_row(new)]), sequence.head)]
    elements = _apart(op, sequence)
    return [(*elements[:at], new, *elements[at:])]


@imports("SequenceErase")
def erase(op: Op) -> list[Item]:
    sequence = op.item(0)
    at = _position(op, 1, _length(op, sequence) - 1)
    if rows := _rows(sequence):
        return [Stack(_spliced(rows, at, at + 1, []))]
    elements = _apart(op, sequence)
    return [elements[:at] + elements[at + 1 :]]


@imports("SequenceMap")
def map_(op: Op) -> list[Item]:
    count, items = _length(op, op.item(0)), [op.item(at) for at in range(len(op.items))]
    sequences = [item for item in items if not isinstance(item, Value)]
    op.require(all(_length(op, x) == count for x in sequences), "the sequences differ in length")
    run, true = op.scope.importer.run_graph, ops.scalar(True, BOOL)

    def step(counter: Value, _: Sequence[Item]) -> Sequence[Item]:
        row = [ops.dynamic_index(x.rows, counter) if isinstance(x, Stack) else x for x in items]
        return [true, *run(op, "body", row)]

    loop = Loop(op, step, ops.scalar(count, I64), true, (), tuple)
    if all(map(_rows, sequences)) and count and loop.roll():
        return [*map(Stack, loop.outputs())]
    columns = [(x,) * count if isinstance(x, Value) else _apart(op, x) for x in items]
    rows = [run(op, "body", row) for row in zip(*columns)]
    return [tuple(row[at] for row in rows) for at in range(op.output_count)]


@imports("SplitToSequence")
def split(op: Op) -> list[Item]:
    x, given = op.input(0), op.optional(1)
    axis, sizes = op.axis(op["axis"], x.rank), op.sizes(1) if given else [1]
    assert sizes is not None
    before, after, squeezes = x.shape[:axis], x.shape[axis + 1 :], not (given or op["keepdims"])
    if not given or given.rank == 0:
        op.require(sizes[0] > 0, f"parts of {sizes[0]} do not make up a tensor")
        whole, rest = divmod(x.shape[axis], sizes[0])
        if (is_dynamic(whole) or whole > _FEW) and not rest:
            rows = ops.reshape(x, (*before, whole, *sizes[squeezes:], *after))
            return [Stack(ops.transpose(rows, (axis, *ops.other_axes(rows.rank, (axis,)))))]
        sizes = sizes * int(whole) + [rest] * bool(rest)
    parts = pieces(op, x, axis, sizes)
    return [tuple(ops.reshape(part, before + after) if squeezes else part for part in parts)]


@imports("ConcatFromSequence")
def concat(op: Op) -> Value:
    sequence, axis = op.item(0), op["axis"]
    parts = list(sequence.head if isinstance(sequence, Stack) else _apart(op, sequence))
    if op["new_axis"]:
        places = (op.axis(axis, x.rank + 1) for x in parts)
        parts = [ops.reshape(x, (*x.shape[:a], 1, *x.shape[a:])) for x, a in zip(parts, places)]
    if isinstance(sequence, Stack) and not same(sequence.rows.shape[:1], [0]):
        rows = sequence.rows
        at = op.axis(axis, rows.rank - 1 + bool(op["new_axis"]))
        rows = ops.transpose(rows, (*range(1, at + 1), 0, *range(at + 1, rows.rank)))
        if not op["new_axis"]:
            count, extent, *after = rows.shape[at:]
            rows = ops.reshape(rows, (*rows.shape[:at], count * extent, *after))
        parts.append(rows)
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
