"""Ops that cut tensors apart, join them and pad them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, I64


def joined(op: Op, parts: Sequence[Value], axis: int) -> Value:
    """As in ONNX Runtime, an empty part need not match the others."""
    op.require(parts, "there is nothing to join")
    axis = op.axis(axis, parts[0].rank)
    return ops.concat([part for part in parts if part.size] or parts, axis)


def pieces(op: Op, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and min(sizes, default=0) >= 0
    op.require(fits, f"axis {axis} of {x.type} cannot be split into {list(sizes)}")
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [ops.slice_axis(x, axis, start, limit) for start, limit in spans]


@imports("Concat")
def concat(op: Op) -> Value:
    return joined(op, op.inputs, op["axis"])


@imports("Split")
def split(op: Op) -> list[Value]:
    x = op.input(0)
    axis, count = op.axis(op["axis"], x.rank), op.get("num_outputs", op.output_count)
    sizes = op.ints(1, "split")
    if not sizes:
        extent, share = x.shape[axis], -(-x.shape[axis] // count)
        is_even = extent % count == 0
        op.require(is_even or op.opset >= 18, f"{count} equal parts do not make {extent}")
        sizes = [share] * (count - 1) + [extent - share * (count - 1)]
    op.require(len(sizes) == op.output_count, f"it has {op.output_count} outputs for {sizes}")
    return pieces(op, x, axis, sizes)


def _taken(extent: int, start: int, end: int, step: int) -> range:
    """Unlike Python, ONNX starts a backward slice at 0 if its start is before that."""
    if step < 0 and start < -extent:
        start = 0
    if step < 0 and end in (I32.limits[1], I64.limits[1]):
        end = -extent - 1  # To ONNX Runtime these mean "all the way", in either direction.
    return range(extent)[start:end:step]


def _sliced(x: Value, axis: int, taken: range) -> Value:
    starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
    forward = taken[::-1] if taken.step < 0 else taken
    if len(forward) <= 1 or forward.step == 1:
        first = forward[0] if forward else 0
        part = ops.slice_axis(x, axis, first, first + len(forward))
    else:
        starts[axis], limits[axis], strides[axis] = forward[0], forward[-1] + 1, forward.step
        part = ops.Slice(x, tuple(starts), tuple(limits), tuple(strides))
    return ops.Reverse(part, (axis,)) if taken.step < 0 and len(taken) > 1 else part


@imports("Slice")
def slice_(op: Op) -> Value:
    if (moving := _moving_slice(op)) is not None:
        return moving
    x, starts, ends = op.input(0), op.ints(1, "starts") or [], op.ints(2, "ends") or []
    for axis, start, end, step in zip(*_axes_and_steps(op, starts, ends), strict=True):
        x = _sliced(x, axis, _taken(x.shape[axis], start, end, step))
    return x


def _axes_and_steps(op: Op, starts: list[int], ends: list[int]) -> tuple[list[int], ...]:
    given = op.ints(3, "axes") or range(len(starts))
    axes = [op.axis(axis, op.input(0).rank) for axis in given]
    steps = op.ints(4) or [1] * len(starts)
    op.require(len(set(axes)) == len(axes), f"{axes} names an axis twice")
    op.require(0 not in steps, "a step is 0")
    return axes, starts, ends, steps


def _moving_slice(op: Op) -> Value | None:
    """A slice that follows a loop's counter and keeps its size needs no unrolling."""
    if op.opset < 10 or not (
        trips := op.scope.importer.folder.per_iteration(op.input(1), op.input(2))
    ):
        return None
    x, places = op.input(0), ops.convert(op.input(1), I64)
    axes, _, _, steps = _axes_and_steps(op, trips[0][0].tolist(), [])
    sizes = list(x.shape)
    starts: list[Value] = [ops.scalar(0, I64)] * x.rank
    for at, axis in enumerate(axes):
        spans = [(int(first[at]), int(end[at])) for first, end in trips]
        taken = [_taken(x.shape[axis], *span, 1) for span in spans]
        if steps[at] != 1 or any(len(part) != len(taken[0]) for part in taken):
            return None
        start = ops.reshape(ops.slice_axis(places, 0, at, at + 1), ())
        sizes[axis] = len(taken[0])
        starts[axis] = ops.where(start < 0, start + x.shape[axis], start)
    return ops.DynamicSlice(x, tuple(starts), tuple(sizes))


@imports("Pad")
def pad(op: Op) -> Value:
    x, mode, amounts = op.input(0), op["mode"], op.ints(1, "pads") or []
    given = op.ints(3)
    axes = range(x.rank) if given is None else [op.axis(axis, x.rank) for axis in given]
    op.require(len(amounts) == 2 * len(axes), f"{amounts} are not two amounts for each axis")
    op.require(mode in ("constant", "reflect", "edge", "wrap"), f"there is no mode {mode!r}")
    low, high = [0] * x.rank, [0] * x.rank
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :]):
        low[axis], high[axis] = before, after
    if mode == "constant":
        fill = op.optional(2)
        fill = (
            ops.reshape(fill, ()) if fill and fill.size else ops.scalar(op.get("value", 0), x.dtype)
        )
        return ops.pad(x, low, high, fill)
    for axis, (before, after) in enumerate(zip(low, high)):
        kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
        total = before + x.shape[axis] + after
        op.require(len(kept) or total == 0, f"nothing is left of axis {axis} to pad it from")
        sources = np.pad(kept, (max(before, 0), max(after, 0)), mode) if total else kept
        x = ops.concat(list(_runs(x, axis, sources.tolist())), axis)
    return x


def _runs(x: Value, axis: int, sources: list[int]) -> Iterator[Value]:
    """Views that are these elements of an axis in turn: runs forward, backward or of one."""
    if not sources:
        yield ops.slice_axis(x, axis, 0, 0)
    first = 0
    while first < len(sources):
        step = sources[first + 1] - sources[first] if first + 1 < len(sources) else 1
        end = first + 1
        while end < len(sources) and abs(step) <= 1 and sources[end] - sources[end - 1] == step:
            end += 1
        # The whole axis stays one piece, so that the interior of a kernel reads it as it is.
        if end < len(sources) and sources[end - 1 : end + 1] == [0, 1] and step != 1:
            end -= end - first > 1
        start, count = sources[first], end - first
        part = _sliced(x, axis, range(start, start + (step * count or 1), step or 1))
        yield ops.broadcast(part, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        first = end


@imports("Trilu")
def trilu(op: Op) -> Value:
    x, k = op.input(0), op.optional(1) or ops.scalar(0, I64)
    op.require(x.rank >= 2, f"{x.type} holds no matrix")
    rows, columns = (ops.iota(x.shape, axis, I64) for axis in (-2, -1))
    diagonal, edge = columns - rows, ops.broadcast(ops.reshape(k, ()), x.shape)
    return ops.where(diagonal >= edge if op["upper"] else diagonal <= edge, x, 0)
