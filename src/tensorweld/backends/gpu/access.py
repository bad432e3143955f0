"""A stage's access patterns, which decide how to map it to threads for coalescing."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from tensorweld.fusion.elements import all_of
from tensorweld.ir import index
from tensorweld.ir.index import Axis, Index, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Load, Substitution, Tensor

_BROADCAST_BYTES = 8 << 20
_BROADCAST_RATIO = 4

Point = dict[Node, Value]
"""What each axis and variable stands for."""


def point_at(axes: Sequence[Axis], position: Index) -> Point:
    return dict(zip(axes, index.unflatten(position, tuple(axis.extent for axis in axes))))


def dynamic_trip_count(stage: Stage, axes: Sequence[Axis]) -> Index:
    """How many points of these axes, in order, reach to the last within the dynamic bounds."""
    if not axes or axes[0] not in stage.dynamic_axes:
        return index.const(volume(axes))
    return stage.count(axes[0]) * volume(axes[1:])


def is_within_bound(stage: Stage, point: Point) -> Value:
    """Whether anything depends on what the stage writes at this point."""
    bounds = map(Substitution(point), (x for x in stage.bounds if x.symbols <= point.keys()))
    return all_of(index.within(bound, 0, bound.hi) for bound in bounds)


def summand_loads(stage: Stage) -> list[Load]:
    return [node for node in stage.summand_nodes if isinstance(node, Load)]


def _touched(tensor: Tensor, offset: Index) -> int:
    elements = volume(axis for axis in offset.symbols if isinstance(axis, Axis))
    return min(elements, tensor.size) * tensor.dtype.itemsize


def main_access(stage: Stage, local: Container[Tensor] = ()) -> tuple[Tensor, Index]:
    """The one that must be coalesced: a reduction's largest operand, or else the result."""
    writes = [(write.tensor, write.offset) for write in stage.writes]
    inner = summand_loads(stage) if stage.reduce_axes else stage.loads
    loads = [(x.tensor, x.offset) for x in inner]
    if stage.reduce_axes:
        return max(loads or writes, key=lambda x: (x[0] not in local, _touched(*x)))
    in_global = [x for x in writes if x[0] not in local] or [x for x in loads if x[0] not in local]
    return max(in_global or writes, key=lambda x: _touched(*x))


def step_along(offset: Index, axis: Axis) -> float:
    """The stride along the axis; infinite if invariant. Clamps and divisions are ignored."""
    steps = (abs(factor) for term, factor in offset.parts[0].items() if axis in term.symbols)
    return min(steps, default=math.inf)


def fastest_last(axes: Iterable[Axis], offset: Index) -> list[Axis]:
    return sorted(axes, key=lambda axis: -step_along(offset, axis))


def reduction_order(stage: Stage) -> list[Axis]:
    axes = stage.reduce_axes
    return fastest_last(axes, main_access(stage)[1]) if stage.reorders else list(axes)


def summand_stride(stage: Stage, local: Container[Tensor] = ()) -> int | None:
    """The byte stride along the reduction, if that is less than the stride along the outputs."""
    tensor, offset = main_access(stage, local)
    summands, outputs = (
        min((step_along(offset, axis) for axis in axes), default=math.inf)
        for axes in (stage.reduce_axes, stage.axes)
    )
    if summands > outputs:
        return None
    return tensor.dtype.itemsize * (1 if summands == math.inf else int(summands))


def broadcast_axis(stage: Stage) -> int | None:
    """The position of an axis along which most of the reduction's loads are invariant."""
    loads = {(x.tensor, x.symbols): _touched(x.tensor, x.offset) for x in summand_loads(stage)}
    best, found = 0, None
    for position, axis in enumerate(stage.axes):
        reused = sum(nbytes for (_, symbols), nbytes in loads.items() if axis not in symbols)
        is_large = reused >= _BROADCAST_BYTES or matmul_axes(stage)
        if is_large and reused >= max(_BROADCAST_RATIO * (sum(loads.values()) - reused), best, 1):
            best, found = reused, position
    return found


class MatmulAxes(NamedTuple):
    """A contraction's batch, M and N axes. One operand is invariant in N, and another in M."""

    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]


def matmul_axes(stage: Stage) -> MatmulAxes | None:
    if stage.is_scan:
        return None
    loads = sorted(summand_loads(stage), key=lambda x: -_touched(x.tensor, x.offset))
    moving = (x.symbols for x in loads if not x.symbols.isdisjoint(stage.reduce_axes))
    kinds = list(dict.fromkeys(symbols.intersection(stage.axes) for symbols in moving))
    pairs = ((x - y, y - x) for x in kinds for y in kinds if x - y and y - x)
    if not (found := next(pairs, None)):
        return None
    offset = stage.writes[0].offset
    ordered = fastest_last(stage.axes, offset)
    rows, columns = ([axis for axis in ordered if axis in side] for side in found)
    if ordered.index(rows[-1]) > ordered.index(columns[-1]):
        rows, columns = columns, rows
    return MatmulAxes([axis for axis in ordered if axis not in rows + columns], rows, columns)
