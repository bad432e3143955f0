"""Structure of arrays: inside a loop, a long array of short records has its long axis innermost.

The layout is a function of the shape, so that carries, updates in place and inner loops all agree.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from tensorweld.analysis.loops import loop_info
from tensorweld.dataclass import dataclass
from tensorweld.fusion.layout import LONG, SHORT
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.types import Shape, row_major_strides

_FEWEST_TRIPS = 4
_LARGEST_RECORD = 256


def _lane_axis(shape: Shape) -> int | None:
    """The first axis, if the rest is a short record."""
    first, *rest = [axis for axis, n in enumerate(shape) if n != 1] or [0]
    record = [shape[axis] for axis in rest]
    is_short = record and record[-1] in SHORT and 0 < math.prod(record) <= _LARGEST_RECORD
    return first if is_short and max(record) < LONG <= shape[first] else None


def _read_by_records(node: Node) -> Iterator[Value]:
    """The tensors that the op wants row-major."""
    match node:
        case ops.DynamicSlice(x, _, sizes) | ops.DynamicUpdateSlice(x, Value(shape=sizes), _):
            axis = _lane_axis(x.shape)
            yield from [x] if axis is not None and sizes[axis] < x.shape[axis] else []
        case ops.Gather() | ops.Scatter():
            x = node.inputs[0]
            yield from [x] if _lane_axis(x.shape) in node.dims.indexed else []
        case ops.Routine() | ops.ForeignCall() | ops.HostCall() | ops.SortKeys() | ops.FftColumns():
            yield from (*node.inputs, *node.results)


@dataclass(frozen=True)
class Layouts:
    lanes: frozenset[int] = frozenset()
    """The extents of the axes that go innermost."""

    def inside(self, op: Node) -> Layouts:
        if not isinstance(op, ops.While):
            return self
        if not (added := _extents(op.inits) - self.lanes):
            return self
        trips, nodes = loop_info(op).max_trip_count, [*op.body.all_nodes()]
        added -= _extents(x for node in nodes for x in _read_by_records(node))
        is_short = trips is not None and trips < _FEWEST_TRIPS
        if is_short or any(isinstance(x, ops.Prefix) for x in (*nodes, *op.inputs)):
            return self
        return Layouts(self.lanes | added) if added and should_run(OptKind.LAYOUT, op) else self

    def transposes(self, shape: Shape) -> bool:
        return (
            bool(self.lanes)
            and (axis := _lane_axis(shape)) is not None
            and shape[axis] in self.lanes
        )

    def strides(self, shape: Shape) -> Shape:
        if not self.transposes(shape) or (axis := _lane_axis(shape)) is None:
            return row_major_strides(shape)
        rest = row_major_strides((*shape[axis + 1 :], shape[axis]))
        return *[0] * axis, 1, *rest[:-1]


def _extents(values: Iterable[Value]) -> frozenset[int]:
    axes = ((x.shape, _lane_axis(x.shape)) for x in values)
    return frozenset(shape[axis] for shape, axis in axes if axis is not None)


def is_same_layout(shape: Shape, strides: Shape, reshaped: Shape, wanted: Shape) -> bool:
    """Whether a reshape of a tensor can share its buffer."""

    def steps(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
        return [(n, stride) for n, stride in zip(shape, strides) if n > 1]

    ours, theirs = steps(shape, strides), steps(reshaped, wanted)
    plain = [steps(x, row_major_strides(x)) for x in (shape, reshaped)]
    return ours == theirs or [ours, theirs] == plain
