"""Sequences and optionals. Equal tensors stay stacked until an op needs them apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeGuard, cast

from tensorweld.frontends.onnx.carries import with_room
from tensorweld.frontends.onnx.items import Item, Stack, as_row, leaves, row_type, stacked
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


def _element(op: Op, stack: Stack, at: Value) -> Value:
    row = op.apply("Gather", stack.rows, at)
    if not stack.lengths:
        return row
    return op.truncated(row, op.apply("Gather", stack.lengths, at), stack.axis)


def _apart(op: Op, sequence: Item) -> tuple[Value, ...]:
    if isinstance(sequence, Stack):
        reason = "it needs the elements of a sequence apart"
        count = op.context.environment.specialize(sequence.rows.shape[0], reason)
        return *sequence.head, *(_element(op, sequence, ops.scalar(n, I64)) for n in range(count))
    if not isinstance(sequence, tuple):
        raise op.invalid("its first input must be a sequence")
    return cast(tuple[Value, ...], sequence)


def _is_all_rows(sequence: Item) -> TypeGuard[Stack]:
    return isinstance(sequence, Stack) and not sequence.head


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


def _spliced(op: Op, sequence: Item, start: int, limit: int, *new: Value) -> Item:
    """With these elements in place of those from `start` to `limit`."""
    if not (isinstance(sequence, Stack) and start >= len(sequence.head) and _fit(sequence, new)):
        elements = _apart(op, sequence)
        return *elements[:start], *new, *elements[limit:]
    rows, lengths, skipped = sequence.rows, sequence.lengths, len(sequence.head)

    def spliced(x: Value, added: Iterable[Value]) -> Value:
        before = ops.slice_axis(x, 0, 0, start - skipped)
        parts = before, *map(as_row, added), ops.slice_axis(x, 0, limit - skipped, x.shape[0])
        return ops.concat([x for x in parts if not same(x.shape[:1], [0])] or parts, 0)

    lengths = lengths and spliced(lengths, (ops.scalar(x.shape[sequence.axis], I64) for x in new))
    rows = spliced(rows, (with_room(x, rows.shape[1:]) if lengths else x for x in new))
    return replace(sequence, rows=rows, lengths=lengths)


def _fit(stack: Stack, elements: Sequence[Value]) -> bool:
    row, ragged = row_type(stack.rows), stack.axis if stack.lengths else None
    return all(
        (x.dtype, x.rank) == (row.dtype, len(row.shape))
        and all(
            n <= m if a == ragged else n == m for a, (n, m) in enumerate(zip(x.shape, row.shape))
        )
        for x in elements
    )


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
    if _is_all_rows(sequence):
        return _element(op, sequence, position)
    return _apart(op, sequence)[_position(op, 1, _length(op, sequence) - 1)]


@imports("SequenceInsert")
def insert(op: Op) -> list[Item]:
    at = _position(op, 2, _length(op, op.item(0)))
    return [_spliced(op, op.item(0), at, at, op.input(1))]


@imports("SequenceErase")
def erase(op: Op) -> list[Item]:
    at = _position(op, 1, _length(op, op.item(0)) - 1)
    return [_spliced(op, op.item(0), at, at + 1)]


@imports("SequenceMap")
def map_(op: Op) -> list[Item]:
    count, items = _length(op, op.item(0)), [op.item(at) for at in range(len(op.items))]
    sequences = [item for item in items if not isinstance(item, Value)]
    op.require(all(_length(op, x) == count for x in sequences), "the sequences differ in length")
    run, true = op.scope.importer.run_graph, ops.scalar(True, BOOL)

    def step(counter: Value, mapped: Sequence[Item]) -> Sequence[Item]:
        row = [_element(op, x, counter) if isinstance(x, Stack) else x for x in items]
        ends, results = (_length(op, x) for x in mapped), leaves(run(op, "body", row))
        return [true, *(_spliced(op, x, n, n, y) for x, n, y in zip(mapped, ends, results))]

    if all(map(_is_all_rows, sequences)):
        return Loop(
            op, step, ops.scalar(count, I64), true, ((),) * op.output_count, tuple
        ).outputs()
    columns = [(x,) * count if isinstance(x, Value) else _apart(op, x) for x in items]
    rows = [run(op, "body", row) for row in zip(*columns)]
    return [tuple(row[at] for row in rows) for at in range(op.output_count)]


def _chunks(x: Value, axis: int, size: int, is_ragged: bool, squeezes: bool) -> Stack:
    extent = x.shape[axis]
    count, lengths = extent // size + is_ragged, None
    if is_ragged:
        x = ops.pad_axis(x, axis, 0, count * size - extent)
        lengths = ops.Min(extent - ops.iota((count,), 0, I64) * size, ops.full((count,), size, I64))
    rows = ops.reshape(x, (*x.shape[:axis], count, *[size] * (not squeezes), *x.shape[axis + 1 :]))
    rows = ops.transpose(rows, (axis, *ops.other_axes(rows.rank, (axis,))))
    return Stack(rows, (), lengths, axis * is_ragged)


@imports("SplitToSequence")
def split(op: Op) -> list[Item]:
    x, given = op.input(0), op.optional(1)
    axis, sizes = op.axis(op["axis"], x.rank), op.sizes(1) if given else [1]
    assert sizes is not None
    squeezes = not (given or op["keepdims"])
    if not given or given.rank == 0:
        op.require(sizes[0] > 0, f"parts of {sizes[0]} do not make up a tensor")
        whole, rest = divmod(x.shape[axis], sizes[0])
        if is_dynamic(whole) or whole > _FEW:
            return [_chunks(x, axis, sizes[0], bool(rest), squeezes)]
        sizes = sizes * whole + [rest] * bool(rest)
    parts = pieces(op, x, axis, sizes)
    return [tuple(ops.index_axis(part, axis, 0) if squeezes else part for part in parts)]


@imports("ConcatFromSequence")
def concat(op: Op) -> Value:
    sequence, axis, adds_axis = op.item(0), op["axis"], bool(op["new_axis"])
    last = _joined_rows(op, sequence, axis, adds_axis) if isinstance(sequence, Stack) else None
    parts = cast(Stack, sequence).head if last else _apart(op, sequence)
    if adds_axis:
        places = ((x, op.axis(axis, x.rank + 1)) for x in parts)
        parts = tuple(ops.reshape(x, (*x.shape[:a], 1, *x.shape[a:])) for x, a in places)
    return joined(op, [*parts, *leaves(last)], axis)


def _joined_rows(op: Op, stack: Stack, axis: int, adds_axis: bool) -> Value | None:
    rows, lengths = stack.rows, stack.lengths
    at = op.axis(axis, rows.rank - 1 + adds_axis)
    if same(rows.shape[:1], [0]) or (lengths and (adds_axis or at != stack.axis)):
        return None
    x = ops.transpose(rows, (*range(1, at + 1), 0, *range(at + 1, rows.rank)))
    if adds_axis:
        return x
    grid = x.shape[at : at + 2]
    x = ops.reshape(x, (*x.shape[:at], grid[0] * grid[1], *x.shape[at + 2 :]))
    if not lengths:
        return x
    exists = ops.iota(grid, 1, I64) < ops.broadcast_leading(lengths, grid)
    return op.apply("Compress", x, ops.reshape(exists, (exists.size,)), axis=at)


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
