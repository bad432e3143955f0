"""Renumbering the dimensions of a gather or a scatter when one of its tensors changes shape."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorweld.analysis.boxes import Digits, flatten
from tensorweld.analysis.windows import Window, whole
from tensorweld.ir.ops import IndexingDims, other_axes
from tensorweld.ir.types import Shape
from tensorweld.rewrites.builders import reshape_of
from tensorweld.rewrites.indexing.access import Indexing, grid_of, is_empty, lanes_of, operand_of

_HIGHEST_RANK_SEARCHED = 7


def on_operand_axes(dims: IndexingDims, moved: Mapping[int, int], rank: int) -> IndexingDims | None:
    """The same access once operand axis a is `moved[a]`, if the windows keep their order.

    An axis that is not moved goes away, so it must be neither indexed nor a window.
    """
    windowed = dims.windowed(rank)
    if any(axis not in moved for axis in windowed + dims.indexed):
        return None
    if any(moved[a] > moved[b] for a, b in itertools.pairwise(windowed)):
        return None
    pairs = zip(dims.operand_batch, dims.indices_batch)
    kept = sorted((moved[own], lane) for own, lane in pairs if own in moved)
    return dims._replace(
        collapsed=tuple(sorted(moved[axis] for axis in dims.collapsed if axis in moved)),
        indexed=tuple(moved[axis] for axis in dims.indexed),
        operand_batch=tuple(own for own, _ in kept),
        indices_batch=tuple(lane for _, lane in kept),
    )


def on_grid_axes(dims: IndexingDims, moved: Shape) -> IndexingDims | None:
    """The same access once axis a of the result or the updates is `moved[a]`."""
    groups = dims.window, other_axes(len(moved), dims.window)
    window, lanes = ([moved[axis] for axis in group] for group in groups)
    in_order = window == sorted(window) and lanes == sorted(lanes)
    return dims._replace(window=tuple(window)) if in_order else None


def with_unit_windows(op: Indexing, grid: Shape) -> IndexingDims | None:
    """The same access with this grid, by collapsing or keeping window axes of extent 1."""
    dims, rank = op.dims, operand_of(op).rank
    count = len(grid) - len(lanes_of(op))
    units = [axis for axis in other_axes(rank, dims.operand_batch) if op.sizes[axis] == 1]
    collapsing = rank - len(dims.operand_batch) - count
    if min(count, collapsing) < 0 or max(rank, len(grid)) > _HIGHEST_RANK_SEARCHED:
        return None

    def roles(shape: Shape, window: Shape) -> list[bool]:
        return [axis in window for axis, extent in enumerate(shape) if extent > 1]

    for window in itertools.combinations(range(len(grid)), count):
        if roles(grid, window) == roles(grid_of(op), dims.window):
            for collapsed in itertools.combinations(units, collapsing):
                new = dims._replace(window=window, collapsed=collapsed)
                if new.shape(op.indices.shape, (op.sizes[a] for a in new.windowed(rank))) == grid:
                    return new
    return None


class Layout(NamedTuple):
    dims: IndexingDims
    indices: Shape
    grid: Shape


def with_lanes(op: Indexing, digits: Digits) -> Layout:
    """The same access with each lane axis replaced by these. A batching axis must stay as it is."""
    dims, rank = op.dims, op.indices.rank
    indices, grid = list(digits), list(digits)
    if dims.index_vector < rank:
        indices.insert(dims.index_vector, (len(dims.indexed),))
    for axis in dims.window:
        grid.insert(axis, (grid_of(op)[axis],))

    def renumbered(axes: Iterable[int], splits: list[Shape]) -> Shape:
        return tuple(len(flatten(splits[:axis])) for axis in axes)

    new = dims._replace(
        window=renumbered(dims.window, grid),
        index_vector=renumbered([dims.index_vector], indices)[0],
        indices_batch=renumbered(dims.indices_batch, indices),
    )
    return Layout(new, flatten(indices), flatten(grid))


def _with_reshaped_lanes(op: Indexing, grid: Shape) -> Layout | None:
    """The same access with this grid, if that only reshapes lanes which lie side by side."""
    dims, old = op.dims, grid_of(op)
    lanes = other_axes(len(old), dims.window)
    if not lanes or dims.indices_batch or lanes[-1] - lanes[0] >= len(lanes):
        return None
    before, after = old[: lanes[0]], old[lanes[-1] + 1 :]
    middle = grid[len(before) : len(grid) - len(after)]
    splits_vector = 0 < dims.index_vector < len(lanes) and len(dims.indexed) > 1
    if (*before, *middle, *after) != grid or splits_vector:
        return None
    return with_lanes(op, (middle, *[()] * (len(lanes) - 1)))


def on_grid(op: Indexing, grid: Shape) -> Mapping[str, object] | None:
    """The fields that give the op a reshape of its grid."""
    if is_empty(op):
        return None
    if dims := with_unit_windows(op, grid):
        return {"dims": dims}
    if not (layout := _with_reshaped_lanes(op, grid)):
        return None
    return {"dims": layout.dims, "indices": reshape_of(op.indices, layout.indices)}


def lane_windows(dims: IndexingDims, operand: Shape, indices: Shape, lanes: Window) -> list[Window]:
    """The windows of the operand and of the indices that these lanes use."""
    spans = dict(zip(dims.lane_axes(len(indices)), lanes))
    paired = {own: spans[lane] for own, lane in zip(dims.operand_batch, dims.indices_batch)}
    return [
        tuple(cuts.get(axis, span) for axis, span in enumerate(whole(shape)))
        for shape, cuts in ((operand, paired), (indices, spans))
    ]
