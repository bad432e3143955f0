"""Layout assignment: orders a temporary's axes to suit its consumers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tensorweld.fusion.elements import LoopLevel
from tensorweld.fusion.winograd import Tiles
from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Clip, Coordinates, FloorDiv, Index, IndexCast, Mod
from tensorweld.ir.node import Node, Result
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.types import Shape, row_major_strides
from tensorweld.ir.walk import topological

SHORT = frozenset(range(12)) - {8}
"""Extents that fill a vector badly."""
LONG = 16
_KEEPS_AXES = (
    ops.Elementwise | ops.Pad | ops.Slice | ops.Concat | ops.ReduceWindow | ops.Prefix | Result
)


def channel_axes(nodes: Iterable[Node]) -> dict[Node, int]:
    """For images that come from a convolution, the axis along which it makes whole vectors."""
    found: dict[Node, int] = {}
    for node in nodes:
        if isinstance(node, ops.Convolution):
            if node.shape[node.dims.out[1]] >= LONG:
                found[node] = node.dims.out[1]
        elif isinstance(node, Tiles):
            found[node] = node.rank - 1
        else:
            for x in filter(found.__contains__, node.operands):
                if (axis := _followed(node, x, found[x])) is not None:
                    found[node] = axis
    return found


def _followed(node: Node, x: Node, axis: int) -> int | None:
    """What becomes of an operand's axis, or of the inner part of one that is split."""
    match node:
        case ops.Transpose(_, perm):
            return perm.index(axis)
        case ops.Broadcast(_, _, dims):
            return dims[axis]
        case ops.Reshape(source, shape):
            wanted, strides = row_major_strides(source.shape)[axis], row_major_strides(shape)
            kept = (a for a, n in enumerate(shape) if n and source.shape[axis] % n == 0 and n > 1)
            return next((a for a in kept if strides[a] == wanted), None)
        case ops.Gather(source, _, dims) if x is source:
            return dict(zip(dims.windowed(source.rank), dims.window)).get(axis)
        case ops.Reduce():
            return node.kept.index(axis) if axis in node.kept else None
    return axis if isinstance(node, _KEEPS_AXES) else None


def has_short_rows(shape: Sequence[int]) -> bool:
    extents = [n for n in shape if n > 1]
    return len(extents) > 1 and extents[-1] in SHORT and extents[-2] >= LONG


def choose_strides(
    node: Node,
    consumers: Collection[tuple[Coordinates, LoopLevel]],
    channels: int | None,
    innermost: int | None,
) -> Shape:
    """With no consumers given, the layout is fixed: row-major."""
    shape = node.types[0].shape
    order = [axis for axis, extent in enumerate(shape) if extent > 1]
    # A contraction costs the same in any order of its axes, and one transpose less than several.
    is_shared = isinstance(node, ops.Elementwise) and len(consumers) > 1
    if len(order) > 1 and consumers and (isinstance(node, ops.Dot) or is_shared):
        wanted = {_reading_order(order, at, level) for at, level in consumers}
        order = list(wanted.pop() or order) if len(wanted) == 1 else order
    if consumers and channels is not None and shape[channels] >= LONG:
        order.sort(key=lambda axis: axis == channels)
    if consumers and has_short_rows([shape[axis] for axis in order]):
        # A very short last axis goes outside the one before it, so that vectors are dense.
        terms = (term for at, _ in consumers for axis in order[-2:] for term in at[axis].parts[0])
        if not any(isinstance(x, FloorDiv | Mod | IndexCast) for x in topological(terms)):
            order[-2:] = order[-1], order[-2]
    if consumers and innermost is not None:
        order.sort(key=lambda axis: axis == innermost)
    if order != sorted(order) and not should_run(OptKind.LAYOUT, node):
        order.sort()
    strides = dict(zip(order, row_major_strides(tuple(shape[axis] for axis in order))))
    return tuple(strides.get(axis, 0) for axis in range(len(shape)))


def _reading_order(axes: Sequence[int], at: Coordinates, level: LoopLevel) -> Shape | None:
    loops = {
        axis: [n for n, x in enumerate(level.axes) if _steps_with(at[axis], x)] for axis in axes
    }
    if not level.takes_reductions or any(len(found) != 1 for found in loops.values()):
        return None
    return tuple(sorted(axes, key=loops.__getitem__))


def _steps_with(place: Index, loop: Axis) -> bool:
    """Whether it is the loop's own axis, perhaps shifted by a slice or a pad."""
    while isinstance(place, Clip):
        place = place.x
    return place.symbols == {loop} and place.stride(loop) == 1
