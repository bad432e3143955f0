"""Non-maximum suppression, for all images and classes at once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.frontends.onnx.broadcasting import broadcast_along
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.scatters import nonzero
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, I64


def _edges(op: Op, boxes: Value) -> list[Value]:
    """The low and the high edge along one axis, and then along the other."""
    numbers = [ops.reshape(ops.slice_axis(boxes, 2, n, n + 1), boxes.shape[:2]) for n in range(4)]
    edges: list[Value] = []
    for a, b in zip(numbers, numbers[2:]):
        is_centred = op["center_point_box"]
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


def _take_best(count: Value, picks: Value, is_left: Value, *captures: Value) -> Sequence[Value]:
    """Each class takes its best box, or -1 if it has none left, and drops those too near it."""
    scores, limit, *edges = captures
    shape = scores.shape
    top = ops.reduce(ops.Max, ops.where(is_left, scores, -math.inf), [2])
    is_top = is_left & scores.eq(ops.broadcast_leading(top, shape))
    best = ops.reduce(ops.Min, ops.where(is_top, ops.iota(shape, 2), shape[2]), [2])
    is_best = ops.iota(shape, 2).eq(ops.broadcast_leading(best, shape))
    every = [ops.broadcast(edge, shape, (0, 2)) for edge in edges]
    own = [
        ops.broadcast_leading(ops.reduce(ops.Add, ops.where(is_best, edge, 0), [2]), shape)
        for edge in every
    ]
    is_left &= ~(is_best | (_overlap(own, every) > broadcast_along(limit, 0, shape)))
    return (
        count + 1,
        ops.dynamic_update_index(picks, count, ops.where(best < shape[2], best, -1)),
        is_left,
    )


@imports("NonMaxSuppression")
def non_maximum_suppression(op: Op) -> Value:
    boxes, scores = op.input(0), op.input(1)
    images, classes, count = scores.shape
    op.require(boxes.shape == (images, count, 4), f"{boxes.type} are no boxes for {scores.type}")
    most = min((op.ints(2) or [0])[0], count)
    if most <= 0 or not scores.size:
        return ops.full((0, 3), 0, I64)
    limit, least = op.optional(3) or ops.scalar(0, boxes.dtype), op.optional(4)
    is_left = (
        scores.eq(scores) if least is None else scores > broadcast_along(least, 0, scores.shape)
    )
    loop = ops.While.of(
        (ops.scalar(0, I32), ops.full((most, images, classes), -1, I32), is_left),
        (scores, limit, *_edges(op, boxes)),
        lambda count, _, is_left, *rest: (count < most) & ops.reduce(ops.Or, is_left, range(3)),
        _take_best,
    )
    picks = ops.transpose(loop.results[1], (1, 2, 0))
    columns = ops.iota(picks.shape, 0), ops.iota(picks.shape, 1), picks
    table = ops.concat([ops.reshape(column, (picks.size, 1)) for column in columns], 1)
    rows, total = nonzero(ops.reshape(picks, [picks.size]) >= 0)
    return op.truncated(ops.convert(ops.take(table, rows), I64), total)
