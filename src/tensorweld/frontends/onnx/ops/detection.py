"""Non-maximum suppression. Past one pass over the scores, it costs only the boxes that it visits.

Each class takes its best box in turn, from a tournament of two levels, and keeps it unless it is
too near one that it has kept.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorweld.frontends.layers.broadcasting import broadcast_along
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import minimum
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I32, I64, TensorType

_BLOCK = 64
"""How many scores share an entry in the tournament's upper level."""


def _edges(box: Value, is_centred: bool) -> list[Value]:
    """The low and the high edge along one axis, and then along the other."""
    numbers = [ops.index_axis(box, 0, n) for n in range(4)]
    edges: list[Value] = []
    for a, b in zip(numbers, numbers[2:]):
        edges += (a - b * 0.5, a + b * 0.5) if is_centred else (ops.Min(a, b), ops.Max(a, b))
    return edges


def _overlap(first: Sequence[Value], second: Sequence[Value]) -> Value:
    """The intersection over the union."""
    height, width = (
        ops.Min(first[n + 1], second[n + 1]) - ops.Max(first[n], second[n]) for n in (0, 2)
    )
    areas = [(x[1] - x[0]) * (x[3] - x[2]) for x in (first, second)]
    shared = height * width
    return ops.where((height > 0) & (width > 0), shared / (areas[0] + areas[1] - shared), 0)


def _keys(scores: Value, least: Value | None) -> Value:
    """In blocks, integers in the order of the scores. The least integer is for one that fails."""
    dtype, blocks = scores.dtype.signed, -(-scores.size // _BLOCK)
    (none, most), bits = dtype.limits, ops.bitcast(scores, dtype)
    passes = scores.eq(scores) if least is None else scores > broadcast_along(least, 0, bits.shape)
    keys = ops.where(passes, ops.where(bits < 0, -(bits & most), bits), none)
    return ops.reshape(
        ops.pad_axis(keys, 0, 0, blocks * _BLOCK - keys.size, none), (blocks, _BLOCK)
    )


def _first(keys: Value, wanted: Value) -> Value:
    is_wanted = keys.eq(ops.broadcast(wanted, keys.shape))
    return ops.reduce(ops.Min, ops.where(is_wanted, ops.iota(keys.shape, 0), I32.limits[1]), [0])


def _visit(is_centred: bool, *state: Value) -> Sequence[Value]:
    """A box is always written after those that are kept, and counts only if it is kept too."""
    top, count, table, keys, maxima, *kept, boxes, limit, image, label, first = state
    block = _first(maxima, top)
    row = ops.dynamic_index(keys, block)
    at = _first(row, top)
    row = ops.where(
        ops.iota(row.shape, 0).eq(ops.broadcast(at, row.shape)), top.dtype.limits[0], row
    )
    maxima = ops.dynamic_update_index(maxima, block, ops.reduce(ops.Max, row, [0]))
    index = ops.convert(block * _BLOCK + at, I64)
    box = ops.DynamicSlice(boxes, (image, index, ops.scalar(0, I64)), (1, 1, 4))
    edges, shape = _edges(ops.reshape(box, (4,)), is_centred), kept[0].shape
    is_near = _overlap([ops.broadcast(x, shape) for x in edges], kept) > broadcast_along(
        limit, 0, shape
    )
    is_dropped = ops.reduce(ops.Or, ops.Prefix(is_near, 0, count, ops.scalar(False, BOOL)), [0])
    entry = ops.concat([ops.reshape(x, (1,)) for x in (image, label, index)], 0)
    return (
        ops.reduce(ops.Max, maxima, [0]),
        count + ops.convert(~is_dropped, I64),
        ops.dynamic_update_index(table, first + count, entry),
        ops.dynamic_update_index(keys, block, row),
        maxima,
        *(ops.dynamic_update_index(x, count, edge) for x, edge in zip(kept, edges)),
    )


@imports("NonMaxSuppression")
def non_maximum_suppression(op: Op) -> Value:
    boxes, scores = op.input(0), op.input(1)
    images, classes, count = scores.shape
    op.require(boxes.shape == (images, count, 4), f"{boxes.type} are no boxes for {scores.type}")
    most = minimum((op.sizes(2) or [0])[0], count)
    if not scores.size or most <= 0:
        return ops.full((0, 3), 0, I64)

    def one_class(at: Value, carries: Sequence[Value], given: Sequence[Value]) -> Sequence[Value]:
        (total, table), (scores, boxes, limit, *least) = carries, given
        image = ops.convert(at, I64) / classes
        label = ops.convert(at, I64) - image * classes
        row = ops.DynamicSlice(scores, (image, label, ops.scalar(0, I64)), (1, 1, count))
        keys = _keys(ops.reshape(row, (count,)), least[0] if least else None)
        maxima, kept = (
            ops.reduce(ops.Max, keys, [1]),
            ops.Undefined(TensorType((most,), boxes.dtype)),
        )
        _, added, table, *_ = ops.While.of(
            (
                ops.reduce(ops.Max, maxima, [0]),
                ops.scalar(0, I64),
                table,
                keys,
                maxima,
                *[kept] * 4,
            ),
            (boxes, limit, image, label, total),
            lambda top, taken, *_: (top > top.dtype.limits[0]) & (taken < most),
            functools.partial(_visit, bool(op["center_point_box"])),
        ).results
        return total + added, table

    inits = ops.scalar(0, I64), ops.Undefined(TensorType((images * classes * most, 3), I64))
    limit, least = op.optional(3) or ops.scalar(0, boxes.dtype), op.optional(4)
    given = scores, boxes, limit, *([least] if least else [])
    total, table = ops.fori_loop(images * classes, inits, given, one_class)
    return op.truncated(table, total)
