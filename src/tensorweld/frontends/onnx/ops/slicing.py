"""Ops that cut tensors apart, join them and pad them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic, maximum, minimum, same, steps_in
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import I32, I64


def joined(op: Op, parts: Sequence[Value], axis: int) -> Value:
    """As in ONNX Runtime, an empty part need not match the others."""
    op.require(parts, "there is nothing to join")
    axis = op.axis(axis, parts[0].rank)
    return ops.concat([x for x in parts if not _is_empty(x)] or parts, axis)


def _is_empty(x: Value) -> bool:
    """Known to be so. A size that only the program computes is worth no graph break here."""
    return any(same([n], [0]) for n in x.shape)


def pieces(op: Op, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    fits = sum(sizes) == x.shape[axis] and all(n >= 0 for n in sizes)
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
    sizes = op.sizes(1, "split")
    if not sizes:
        extent, share = x.shape[axis], -(-x.shape[axis] // count)
        fits = op.opset >= 18 or extent % count == 0
        op.require(fits, f"{count} equal parts do not make {extent}")
        sizes = [share] * (count - 1) + [extent - share * (count - 1)]
    op.require(len(sizes) == op.output_count, f"it has {op.output_count} outputs for {sizes}")
    return pieces(op, x, axis, sizes)


def _span(extent: int, start: int, end: int, step: int) -> tuple[int, int]:
    """The first element and how many there are.

    Unlike Python, ONNX starts a backward slice at 0 if its start is before that.
    """
    if step < 0 and any(same([end], [dtype.limits[1]]) for dtype in (I32, I64)):
        end = -extent - 1  # To ONNX Runtime these mean "all the way", in either direction.
    last = extent - (step < 0)
    start, end = (n + extent if n < 0 else n for n in (start, end))
    start, end = minimum(maximum(start, 0), last), minimum(maximum(end, -(step < 0)), last)
    return start, steps_in(start, end, step)


def _sliced(x: Value, axis: int, start: int, count: int, step: int) -> Value:
    if not is_dynamic(count) and count <= 1:
        start, step = start * count, 1
    span, first = dilated(count, abs(step)), start + (count - 1) * min(step, 0)
    if abs(step) == 1:
        part = ops.slice_axis(x, axis, first, first + span)
    else:
        starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
        starts[axis], limits[axis], strides[axis] = first, first + span, abs(step)
        part = ops.Slice(x, tuple(starts), tuple(limits), tuple(strides))
    return ops.Reverse(part, (axis,)) if step < 0 else part


@imports("Slice")
def slice_(op: Op) -> Value:
    x, starts, ends = op.input(0), op.sizes(1, "starts") or [], op.sizes(2, "ends") or []
    given, steps = op.ints(3, "axes") or range(len(starts)), op.ints(4) or [1] * len(starts)
    axes = [op.axis(axis, x.rank) for axis in given]
    op.require(len(set(axes)) == len(axes), f"{axes} names an axis twice")
    op.require(0 not in steps, "a step is 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _sliced(x, axis, *_span(x.shape[axis], start, end, step), step)
    return x


@imports("Pad")
def pad(op: Op) -> Value:
    x, mode, amounts = op.input(0), op["mode"], op.sizes(1, "pads") or []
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
        if not before and not after:
            continue
        if is_dynamic(x.shape[axis]) and (parts := _with_ends(x, axis, before, after, mode)):
            x = ops.concat(parts, axis)
            continue
        extent, before, after = map(int, (x.shape[axis], before, after))
        kept, total = np.arange(max(-before, 0), extent - max(-after, 0)), before + extent + after
        op.require(len(kept) or total == 0, f"nothing is left of axis {axis} to pad it from")
        sources = np.pad(kept, (max(before, 0), max(after, 0)), mode) if total else kept
        x = ops.concat(list(_runs(x, axis, sources.tolist())), axis)
    return x


def _with_ends(x: Value, axis: int, before: int, after: int, mode: str) -> list[Value] | None:
    """The parts of a padded axis, unless an end is cut or would repeat the whole axis."""
    n = x.shape[axis]
    if before < 0 or after < 0 or (mode != "edge" and (before >= n or after >= n)):
        return None
    if mode == "edge":
        ends = [
            ops.broadcast(
                _sliced(x, axis, at, 1, 1), (*x.shape[:axis], count, *x.shape[axis + 1 :])
            )
            for at, count in ((0, before), (n - 1, after))
        ]
    else:
        first, second, step = (before, n - 2, -1) if mode == "reflect" else (n - before, 0, 1)
        ends = [_sliced(x, axis, first, before, step), _sliced(x, axis, second, after, step)]
    return [ends[0], x, ends[1]]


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
        part = _sliced(x, axis, start, count if step else 1, step or 1)
        yield ops.broadcast(part, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        first = end


@imports("Trilu")
def trilu(op: Op) -> Value:
    x, k = op.input(0), op.optional(1) or ops.scalar(0, I64)
    op.require(x.rank >= 2, f"{x.type} holds no matrix")
    rows, columns = (ops.iota(x.shape, axis, I64) for axis in (-2, -1))
    diagonal, edge = columns - rows, ops.broadcast(ops.reshape(k, ()), x.shape)
    return ops.where(diagonal >= edge if op["upper"] else diagonal <= edge, x, 0)
