"""Layouts inside a loop: a structure of arrays for short records, and column-major order for a
matrix that each trip takes a column of.

The layout is a function of the shape, so that carries, updates in place and inner loops all agree.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tensorweld.analysis.loops import loop_info
from tensorweld.dataclass import dataclass
from tensorweld.fusion.layout import LONG, SHORT
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.types import Shape, row_major_strides

_FEWEST_TRIPS = 4
_LARGEST_RECORD = 256
_SHORT_RUN = 16  # bytes
_COLUMN_MAJOR_BYTES = range(1 << 15, 1 << 28)
"""A smaller matrix stays in L1, and a larger one should not have a second copy."""
_WORTH_TRANSPOSING = 4
"""The trips take at least one column in this many."""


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


def _column_axis(x: Value, sizes: Shape) -> int | None:
    """The axis that a slice takes one place of, if that leaves it many short runs of memory."""
    axis = max((at for at, n in enumerate(sizes) if n == 1 < x.shape[at]), default=0)
    is_scattered = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize <= _SHORT_RUN
    return axis if is_scattered and math.prod(sizes[:axis]) >= LONG else None


def _read_by_columns(loop: ops.While, nodes: Sequence[Node]) -> dict[Shape, int]:
    """The shapes of the loop's large operands that it indexes only by columns, and their axes."""
    trips = loop_info(loop).trip_count or 0
    shapes = {x.shape for x in loop.inputs if x.type.nbytes in _COLUMN_MAJOR_BYTES}
    axes: dict[Shape, set[int | None]] = defaultdict(set)
    for node in nodes if shapes else ():
        match node:
            case ops.DynamicSlice(x, _, sizes) | ops.DynamicUpdateSlice(x, Value(shape=sizes), _):
                if math.prod(sizes) >= LONG:
                    axes[x.shape].add(_column_axis(x, sizes))
            case _:
                is_indexed = isinstance(node, ops.Gather | ops.Scatter)
                for x in node.inputs if is_indexed else _read_by_records(node):
                    axes[x.shape].add(None)
    agreed = ((shape, axes[shape].pop()) for shape in shapes if len(axes[shape]) == 1)
    return {x: axis for x, axis in agreed if axis and _WORTH_TRANSPOSING * trips >= x[axis]}


@dataclass(frozen=True)
class Layouts:
    lanes: frozenset[int] = frozenset()
    """The extents of the axes that go innermost."""
    columns: frozenset[tuple[Shape, int]] = frozenset()
    """Shapes, each with the axis that goes outermost."""

    def inside(self, op: Node) -> Layouts:
        if not isinstance(op, ops.While) or not any(x.rank > 1 for x in op.inputs):
            return self
        trips, nodes = loop_info(op).max_trip_count, [*op.body.all_nodes()]
        is_short = trips is not None and trips < _FEWEST_TRIPS
        if is_short or any(isinstance(x, ops.Prefix) for x in (*nodes, *op.inputs)):
            return self
        lanes = _extents(op.inits) - _extents(x for node in nodes for x in _read_by_records(node))
        columns = _read_by_columns(op, nodes) | dict(self.columns)
        new = Layouts(self.lanes | lanes, frozenset(columns.items()))
        return new if new != self and should_run(OptKind.LAYOUT, op) else self

    def _order(self, shape: Shape) -> list[int] | None:
        """Outermost first, unless it is row-major."""
        if self.lanes and (lane := _lane_axis(shape)) is not None and shape[lane] in self.lanes:
            return sorted(range(len(shape)), key=lambda axis: axis == lane)
        if self.columns and (column := dict(self.columns).get(shape)):
            return sorted(range(len(shape)), key=lambda axis: axis != column)
        return None

    def transposes(self, shape: Shape) -> bool:
        return self._order(shape) is not None

    def strides(self, shape: Shape) -> Shape:
        if not (order := self._order(shape)):
            return row_major_strides(shape)
        strides = row_major_strides(tuple(shape[axis] for axis in order))
        return tuple(strides[order.index(axis)] for axis in range(len(shape)))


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
