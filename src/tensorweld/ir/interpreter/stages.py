"""Runs one stage on a box of its iteration space, in chunks that fit the cache."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.index import Axis
from tensorweld.ir.interpreter.expressions import Box, Memory, Points
from tensorweld.ir.interpreter.reductions import Arrays, contract, reduce, scan, ufunc_of
from tensorweld.ir.kernel import ALWAYS, Reduction, Stage
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological

CHUNK_POINTS = 1 << 16


def run_stage(stage: Stage, tile: Box, memory: Memory) -> None:
    """`tile` has the ranges of the axes that are tiled."""
    whole = {axis: tile.get(axis, range(axis.extent)) for axis in (*stage.reduce_axes, *stage.axes)}
    box, stage = _within_bound(stage, whole, memory), stage.masked
    if box is None or not all(box[axis] for axis in (box if stage.is_scan else stage.axes)):
        return
    for chunk in _chunks(box, stage.axes, [stage.axes], in_order=bool(stage.ordered)):
        points = Points.of({axis: chunk[axis] for axis in stage.axes}, memory)
        if stage.is_scan:
            _scan(stage, chunk, points)
            continue
        for reduction in stage.reductions:
            points.values.update(
                zip(reduction.accumulators, _reduce(stage, reduction, chunk, points))
            )
        # The offset of a partial result has the number of its tile along a reduction axis.
        points.values.update({axis: np.asarray(whole[axis].start) for axis in stage.reduce_axes})
        _write(stage, points, _shape(chunk, stage.axes))


def _shape(box: Box, axes: Collection[Axis]) -> tuple[int, ...]:
    return tuple(len(box[axis]) for axis in axes)


def _within_bound(stage: Stage, box: Box, memory: Memory) -> Box | None:
    """Skips the points past a dynamic loop bound, so that it shows if they were needed."""
    box = dict(box)
    for bound in stage.all_bounds:
        axes = [axis for axis in box if axis in bound.symbols]
        (slack,) = Points.of({axis: box[axis] for axis in axes}, memory)([bound])
        if not axes and slack < 0 and bound in stage.bounds:
            return None
        for axis, inside in zip(axes, np.nonzero(np.atleast_1d(slack) >= 0)):
            if bound in stage.bounds or axis in stage.reduce_axes:
                box[axis] = box[axis][: inside.max(initial=-1) + 1]
    return box


def _chunks(
    box: Box, axes: Sequence[Axis], footprints: Sequence[Collection[Axis]], in_order: bool = True
) -> Iterator[Box]:
    """Halves these axes until no array over the axes of one of the footprints is too large."""
    divisible = [axis for axis in axes if len(box[axis]) > 1]
    if not divisible or all(math.prod(_shape(box, own)) <= CHUNK_POINTS for own in footprints):
        yield box
        return
    axis = divisible[0] if in_order else max(divisible, key=lambda axis: len(box[axis]))
    middle = len(box[axis]) // 2
    for half in box[axis][:middle], box[axis][middle:]:
        yield from _chunks(box | {axis: half}, axes, footprints, in_order)


def _rows(stage: Stage, reduction: Reduction, points: Points, box: Box) -> Arrays:
    """The reduction's terms, with its axes flattened into the first dimension."""
    terms = (np.broadcast_to(x, _shape(box, box)) for x in points(reduction.summands))
    return [x.reshape(-1, *_shape(box, stage.axes)) for x in terms]


def _reduce(stage: Stage, reduction: Reduction, box: Box, outer: Points) -> Arrays:
    accumulators: Arrays = outer(reduction.inits)
    if not all(box.values()):
        return accumulators
    term = reduction.summands[0]
    operands = term.inputs if reduction.contracts and isinstance(term, ops.Mul) else ()
    footprints = [x.symbols.intersection(box) for x in operands] or [frozenset(box)]
    for chunk in _chunks(box, stage.reduce_axes, footprints):
        points = Points.of(chunk, outer.memory)
        if operands:
            x, y = points(operands)
            part = contract(x, y, _shape(chunk, chunk), len(stage.reduce_axes))
            accumulators = evaluate_each(reduction.body, *accumulators, part)
        else:
            accumulators = reduce(reduction, accumulators, _rows(stage, reduction, points, chunk))
    return accumulators


def _scan(stage: Stage, box: Box, outer: Points) -> None:
    carried = [outer(reduction.inits) for reduction in stage.reductions]
    for chunk in _chunks(box, stage.reduce_axes, [box]):
        points, shape = Points.of(chunk, outer.memory), _shape(chunk, chunk)
        for at, reduction in enumerate(stage.reductions):
            prefixes = scan(reduction, carried[at], _rows(stage, reduction, points, chunk))
            points.values.update(zip(reduction.accumulators, (x.reshape(shape) for x in prefixes)))
            carried[at] = [x[-1, ...] for x in prefixes]
        _write(stage, points, shape)


def _write(stage: Stage, points: Points, shape: tuple[int, ...]) -> None:
    if any(write.old for write in stage.writes):
        _scatter(stage, points, shape)
        return
    for write in stage.writes:
        offsets, values, guard = points([write.offset, write.value, write.guard])
        if write.guard is not ALWAYS or offsets.shape != shape:
            offsets, values = (_where(guard, x, shape) for x in (offsets, values))
        points.memory(write.tensor).store(offsets, values)


def _where(guard: Array, x: Array, shape: tuple[int, ...]) -> Array:
    return np.asarray(np.broadcast_to(x, shape)[np.broadcast_to(guard, shape)])


def _scatter(stage: Stage, points: Points, shape: tuple[int, ...]) -> None:
    """Read-modify-write. All the stage's writes have one offset and one guard."""
    first, buffers = stage.writes[0], [points.memory(write.tensor) for write in stage.writes]
    olds, values = [write.old for write in stage.writes], [write.value for write in stage.writes]
    modifying = {node for node in topological(values) if not node.symbols.isdisjoint(olds)}
    used: list[Node] = [*values, *(x for node in modifying for x in node.operands)]
    updates: list[Value] = [x for x in used if isinstance(x, Value) and x not in modifying]
    guard, *arrays = points([first.guard, first.offset, *updates])
    offsets, *arrays = (_where(guard, x, shape) for x in arrays)
    known = dict(zip(updates, arrays))
    ufunc = ufunc_of(first.value) if stage.ordered and modifying == {first.old, *values} else None
    if ufunc and len(values) == len(known) == 1:
        touched, positions = np.unique(offsets, return_inverse=True)
        ufunc.at(elements := buffers[0].load(touched), positions, arrays[0])
        buffers[0].store(touched, elements)
        return
    for wave in _conflict_free(offsets) if stage.ordered else [slice(None)]:
        given: dict[Any, Array] = {node: x[wave] for node, x in known.items()}
        given.update((old, buffer.load(offsets[wave])) for old, buffer in zip(olds, buffers))
        for buffer, new in zip(buffers, Points(points.memory, given)(values)):
            buffer.store(offsets[wave], new)


def _conflict_free(offsets: Array) -> Sequence[Any]:
    """The positions of each element's first update, then of its second, and so on."""
    order = np.argsort(offsets, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])
