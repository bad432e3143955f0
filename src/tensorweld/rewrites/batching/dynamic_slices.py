"""Batched dynamic slices and updates: views if they are strided, else gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.analysis.scalar_evolution import AddRec
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, Shape
from tensorweld.rewrites.batching.batch import (
    Batch,
    Operand,
    UnbatchableError,
    as_batch,
    reshaped,
    shifted,
)


class _StridedAccess(NamedTuple):
    """Blocks that move along one axis only, by a fixed step, and are never clamped."""

    axis: int
    first: int
    step: int
    """Positive: an access that runs backwards is given from its far end."""
    backwards: bool
    others: list[Value]
    """The starts, with zero for `axis`."""


def _strided_access(shape: Shape, starts: Sequence[Operand], sizes: Shape) -> _StridedAccess | None:
    moving = [(a, s) for a, s in enumerate(starts) if isinstance(s, Batch) and sizes[a] < shape[a]]
    if len(moving) != 1:
        return None
    axis, start = moving[0]
    places, last = start.recurrence, start.count - 1
    if places is None or not places.step or not places.within(0, shape[axis] - sizes[axis], last):
        return None
    zero = ops.scalar(0, start.dtype)
    others = [zero if isinstance(s, Batch) else s for s in starts]
    return _StridedAccess(axis, places.span(last)[0], abs(places.step), places.step < 0, others)


def _with(items: Sequence[int], at: int, *new: int) -> Shape:
    return (*items[:at], *new, *items[at + 1 :])


def _split_axes(rank: int, axis: int) -> Shape:
    """The axes of a batch in which the members lie along `axis`, one after another."""
    return _with(shifted(range(rank)), axis, 0, axis + 1)


def _starts_at(access: _StridedAccess, first: int) -> tuple[Value, ...]:
    starts = list(access.others)
    starts[access.axis] = ops.scalar(first, starts[access.axis].dtype)
    return tuple(starts)


def _block(x: Value, starts: Sequence[Value], sizes: Shape) -> Value:
    known = [int(start.value) for start in starts if isinstance(start, ops.Splat)]
    if len(known) < len(starts):
        return ops.DynamicSlice(x, tuple(starts), sizes)
    firsts = [min(max(start, 0), n - size) for start, n, size in zip(known, x.shape, sizes)]
    return ops.slice_box(x, firsts, map(sum, zip(firsts, sizes)))


def view_of_blocks(x: Value, starts: Sequence[Operand], sizes: Shape, count: int) -> Batch | None:
    """Each member's block of x, if slices and a reshape can give them."""
    access = _strided_access(x.shape, starts, sizes)
    if access is None:
        return None
    axis, step, size = access.axis, access.step, sizes[access.axis]
    if size == 1:
        extent = (count - 1) * step + 1
        span = _block(x, _starts_at(access, access.first), _with(sizes, axis, extent))
        if step > 1:
            strides = _with([1] * x.rank, axis, step)
            span = ops.Slice(span, (0,) * x.rank, span.shape, strides)
        rows = reshaped(span, _with(sizes, axis, count, 1))
    else:
        # Whole steps are cut out, beginning early if the last would pass the end.
        early = max(0, access.first + count * step - x.shape[axis])
        if size > step or early > access.first:
            return None
        span = _block(x, _starts_at(access, access.first - early), _with(sizes, axis, count * step))
        rows = reshaped(span, _with(sizes, axis, count, step))
        rows = ops.slice_axis(rows, axis + 1, early, early + size)
    blocks = Batch.of(rows, _split_axes(x.rank, axis), (count, *sizes))
    return blocks.reversed() if access.backwards else blocks


def filled_with_blocks(x: Value, blocks: Batch, starts: Sequence[Operand]) -> Value | None:
    """x with each member's block written into it, if together they make one block."""
    sizes = blocks.shape[1:]
    access = _strided_access(x.shape, starts, sizes)
    if access is None or access.step != sizes[access.axis]:
        return None
    rows = (blocks.reversed() if access.backwards else blocks).arranged(
        _split_axes(x.rank, access.axis)
    )
    joined = reshaped(rows, _with(sizes, access.axis, blocks.count * access.step))
    if joined.shape == x.shape:
        return joined
    return ops.DynamicUpdateSlice(x, joined, _starts_at(access, access.first))


class BlockIndices(NamedTuple):
    """The operands of a gather or scatter that stands for one block of each member."""

    indices: Value
    dims: ops.IndexingDims
    layout: Shape
    """The batch's axes, as they lie in the result or the updates."""


def block_indices(
    shape: Shape, starts: Sequence[Operand], sizes: Shape, count: int, *, own: bool, clamp: bool
) -> BlockIndices:
    """`own` says that each member has its own tensor of this shape, stacked."""
    at_zero = [isinstance(start, ops.Splat) and start.value <= 0 for start in starts]
    indexed = [a for a in range(len(shape)) if sizes[a] < shape[a] and not at_zero[a]] or [0]
    if len({starts[axis].dtype for axis in indexed}) > 1:
        raise UnbatchableError
    columns = []
    for axis in indexed:
        start, room = as_batch(starts[axis], count), shape[axis] - sizes[axis]
        column = start.stacked
        if clamp and not (start.recurrence and start.recurrence.within(0, room, count - 1)):
            low, high = (ops.splat(n, column.type) for n in (0, min(room, column.dtype.limits[1])))
            column = ops.Clamp(low, column, high)
        columns.append(column)
    indices = columns[0]
    if len(columns) > 1:
        indices = ops.concat([reshaped(column, (count, 1)) for column in columns], 1)
    unit = [axis for axis, size in enumerate(sizes) if size == 1]
    layout = (0, *shifted(ops.other_axes(len(sizes), tuple(unit))))
    collapsed, mapped = (tuple(axis + own for axis in axes) for axes in (unit, indexed))
    batched = (0,) if own else ()
    window = tuple(range(1, len(layout)))
    dims = ops.IndexingDims(window, collapsed, mapped, 1, batched, batched)
    return BlockIndices(indices, dims, layout)


def fixed_start(first: int, step: int, count: int) -> Operand:
    """A start that is known for each member."""
    start = ops.scalar(first, I64)
    return Batch.counting(AddRec(first, step), count, start.type) if step else start
