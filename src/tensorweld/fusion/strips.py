"""A strip of a tensor: some consecutive slices along one axis, computed from strips of operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.types import Shape

Axes = tuple[int | None, ...]
"""For each operand, the axis along which it is cut, or None if it is read whole."""
Cut = tuple[Any, int | None]
"""A node's strip along an axis, or the whole node."""

_CUT = ops.Elementwise | ops.View | ops.Concat | ops.Pad | ops.Dot | ops.Reduce | ops.SortKeys


def has_strips(node: Node) -> bool:
    return isinstance(node.op if isinstance(node, Result) else node, _CUT)


def as_stack(node: Node) -> Value | None:
    """A concatenation that is then split again, along an axis of its own, which hides no other."""
    if not isinstance(node, ops.Reshape) or not isinstance(node.x, ops.Concat) or not node.size:
        return None
    outer = math.prod(node.x.shape[: node.x.axis])
    for axis, extent in enumerate(node.shape):
        before, after, layer = node.shape[:axis], node.shape[axis + 1 :], node.size // extent
        if math.prod(before) == outer and not any(x.size % layer for x in node.x.parts):
            parts = (ops.reshape(x, (*before, x.size // layer, *after)) for x in node.x.parts)
            return ops.Concat(tuple(parts), axis)
    return None


def operand_axes(node: Node, axis: int) -> Axes | None:
    """What a strip of the result needs, or None if it has no strips along this axis."""
    match node:
        case ops.Elementwise() | ops.Iota() | ops.Splat() | Result():
            return (axis,) * len(node.operands)
        case ops.Broadcast():
            inner = node.dims.index(axis) if axis in node.dims else None
            return (None if inner is None or node.x.shape[inner] == 1 else inner,)
        case ops.Transpose():
            return (node.perm[axis],)
        case ops.Reshape():
            place = math.prod(node.shape[:axis]), node.shape[axis]
            places = [(math.prod(node.x.shape[:at]), n) for at, n in enumerate(node.x.shape)]
            return (places.index(place),) if place in places else None
        case ops.Slice() if node.shape[axis] == node.x.shape[axis]:
            return (axis,)
        case ops.Reverse() if axis not in node.axes:
            return (axis,)
        case ops.Pad() if not (node.low[axis] or node.high[axis] or node.interior[axis]):
            return axis, None
        case ops.Concat() if axis != node.axis:
            return (axis,) * len(node.parts)
        case ops.SortKeys() if axis < node.keys[0].rank - 1:
            return (axis,) * len(node.keys)
        case ops.Reduce():
            return _of_summands(node, node.kept[axis])
        case ops.Dot():
            batch = zip(node.dims.lhs_batch, node.dims.rhs_batch)
            return [
                *batch,
                *((x, None) for x in node.lhs_free),
                *((None, x) for x in node.rhs_free),
            ][axis]
        case ops.DynamicSlice() if node.shape[axis] == node.x.shape[axis]:
            return axis, *[None] * node.rank
        case ops.DynamicUpdateSlice() if node.shape[axis] == node.update.shape[axis]:
            return axis, axis, *[None] * node.rank
        case ops.Gather():
            return _of_gather(node, axis)
        case ops.Scatter():
            return _of_scatter(node, axis)
        case ops.Sort() if axis != node.axis:
            return (axis,) * len(node.xs)
        case ops.TopK() if axis < node.x.rank - 1:
            return (axis,)
        case ops.Fft() if axis < node.rank - len(node.lengths):
            return (axis,)
        case ops.Repack() if axis < min(node.rank, node.x.rank):
            return (axis,)
        case ops.ReduceWindow() if node.window[axis] == ops.WindowAxis(1):
            return (axis,) * len(node.xs) + (None,) * len(node.inits)
    return None


def _of_gather(op: ops.Gather, axis: int) -> Axes | None:
    dims = op.dims
    if axis in dims.window:
        along = dims.windowed(op.x.rank)[dims.window.index(axis)]
        return (along, None) if op.sizes[along] == op.x.shape[along] else None
    lane = dims.lane_axes(op.indices.rank)[axis - sum(x < axis for x in dims.window)]
    return dict(zip(dims.indices_batch, dims.operand_batch)).get(lane), lane


def _of_scatter(op: ops.Scatter, axis: int) -> Axes | None:
    dims, count = op.dims, len(op.xs)
    if axis in dims.operand_batch:
        lane = dims.indices_batch[dims.operand_batch.index(axis)]
        lanes = [x for x in range(op.updates[0].rank) if x not in dims.window]
        return *[axis] * count, lane, *[lanes[dims.lane_axes(op.indices.rank).index(lane)]] * count
    windows = dict(zip(dims.windowed(op.xs[0].rank), dims.window))
    if axis in windows and axis not in dims.indexed and op.sizes[axis] == op.xs[0].shape[axis]:
        return *[axis] * count, None, *[windows[axis]] * count
    return None


def _of_summands(op: ops.Reduce, axis: int) -> Axes:
    return (axis,) * len(op.xs) + (None,) * len(op.inits)


def reduction_axes(node: Node) -> list[Axes]:
    """The ways to cut an op so that each strip gives a partial result."""
    if isinstance(node, ops.Dot):
        return list(zip(node.dims.lhs_contracting, node.dims.rhs_contracting))
    if isinstance(node, ops.Reduce) and node.monoid:
        return [_of_summands(node, axis) for axis in node.axes]
    return []


@dataclass(frozen=True)
class Strip:
    start: Value
    rows: int

    def shape(self, shape: Shape, axis: int) -> Shape:
        return *shape[:axis], self.rows, *shape[axis + 1 :]

    def starts(self, x: Value, axis: int) -> tuple[Value, ...]:
        zero = ops.scalar(0, self.start.dtype)
        return tuple(self.start if at == axis else zero for at in range(x.rank))

    def cut(self, x: Value, axis: int) -> Value:
        return ops.DynamicSlice(x, self.starts(x, axis), self.shape(x.shape, axis))

    def positions(self, shape: Shape, axis: int) -> Value:
        """Each element's index in the whole, along the axis."""
        within = ops.Iota(self.start.type.with_shape(shape), axis)
        return within + ops.broadcast(self.start, shape)

    def of(self, node: Node, axis: int, operands: Sequence[Any]) -> Any:
        """The node's strip, from the operands that `operand_axes` asks for."""
        shape = self.shape(node.types[0].shape, axis)
        match node:
            case ops.Iota() if node.axis == axis:
                return ops.convert(self.positions(shape, axis), node.dtype)
            case ops.Iota() | ops.Splat():
                return node.replace(type=node.type.with_shape(shape))
            case ops.Broadcast() | ops.Reshape():
                return node.replace(x=operands[0], shape=shape)
            case ops.Slice():
                return node.replace(x=operands[0], limits=self.shape(node.limits, axis))
            case ops.DynamicSlice():
                return ops.DynamicSlice(operands[0], tuple(operands[1:]), shape)
            case ops.Gather():
                sizes = tuple(map(min, node.sizes, operands[0].shape))
                return ops.Gather(operands[0], operands[1], node.dims, sizes)
        return node.with_operands(operands)
