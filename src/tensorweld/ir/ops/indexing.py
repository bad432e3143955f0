"""Ops whose positions are data. Reads and block updates clamp their starts; scatters drop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.ir.dims import is_backed
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.elementwise import widen
from tensorweld.ir.ops.reductions import Combining, evaluate_each
from tensorweld.ir.ops.shape import are_axes, other_axes
from tensorweld.ir.types import Array, Shape, TensorType, dtype_of


def _as_positions(indices: Array) -> Array:
    """Indices as int64, with no large unsigned one turning negative."""
    indices = widen(indices, dtype_of(indices.dtype))
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, np.uint64(2**63 - 1))
    return indices.astype(np.int64)


def _check_block(op: Node, x: Value, starts: Sequence[Value], sizes: Shape) -> None:
    op.require(len(starts) == len(sizes) == x.rank, "it needs one start and size for each axis")
    op.require(all(s.rank == 0 and s.dtype.is_integer for s in starts), "starts must be integers")
    op.require(all(0 <= size <= n for size, n in zip(sizes, x.shape)), "{} does not fit", sizes)


def _clamped_block(shape: Shape, starts: Sequence[Array], sizes: Shape) -> tuple[slice, ...]:
    firsts = [min(max(int(s), 0), n - size) for s, n, size in zip(starts, shape, sizes)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


class DynamicSlice(Value):
    x: Value
    starts: tuple[Value, ...]
    shape: Shape

    def infer(self) -> TensorType:
        _check_block(self, self.x, self.starts, self.shape)
        return self.x.type.with_shape(self.shape)

    def evaluate(self, x: Array, *starts: Array) -> Array:
        return x[_clamped_block(x.shape, starts, self.shape)]


class DynamicUpdateSlice(Value):
    x: Value
    update: Value
    starts: tuple[Value, ...]

    def infer(self) -> TensorType:
        _check_block(self, self.x, self.starts, self.update.shape)
        self.require(self.update.dtype is self.x.dtype, "the update has another element type")
        return self.x.type

    def evaluate(self, x: Array, update: Array, *starts: Array) -> Array:
        result = x.copy()
        result[_clamped_block(x.shape, starts, update.shape)] = update
        return result


class IndexingDims(NamedTuple):
    """How a gather's result, or a scatter's updates, line up with the operand and the indices.

    That tensor has `window` axes, which run along the operand, and lane axes, which run along the
    indices. The fields are StableHLO's, which names them differently for the two ops.
    """

    window: Shape
    """`offset_dims` or `update_window_dims`."""
    collapsed: Shape
    """Operand axes with no window axis: `collapsed_slice_dims` or `inserted_window_dims`."""
    indexed: Shape
    """The operand axis that each component of an index addresses."""
    index_vector: int
    """The axis of the indices that holds the components; their rank if it is implicit."""
    operand_batch: Shape = ()
    indices_batch: Shape = ()

    def windowed(self, operand_rank: int) -> Shape:
        """The operand axis of each window axis."""
        return other_axes(operand_rank, self.collapsed, self.operand_batch)

    def lane_axes(self, indices_rank: int) -> Shape:
        """The axis of the indices for each lane axis."""
        return other_axes(indices_rank, (self.index_vector,))

    def shape(self, indices: Shape, window: Iterable[int]) -> Shape:
        """The shape of the result or the updates, given the extents of its window axes."""
        shape = [indices[axis] for axis in self.lane_axes(len(indices))]
        for axis, extent in zip(self.window, window):
            shape.insert(axis, extent)
        return tuple(shape)

    def check(self, op: Node, operand: Shape, indices: Value) -> None:
        op.require(indices.dtype.is_integer, "the indices must be integers")
        op.require(0 <= self.index_vector <= indices.rank, "index_vector_dim is out of range")
        rank = len(self.window) + len(self.lane_axes(indices.rank))
        fits = (
            (*indices.shape, 1)[self.index_vector] == len(self.indexed)
            and are_axes(self.collapsed + self.operand_batch, len(operand))
            and are_axes(self.indexed + self.operand_batch, len(operand))
            and are_axes((*self.indices_batch, self.index_vector), indices.rank + 1)
            and are_axes(self.window, rank)
            and list(self.window) == sorted(self.window)
            and len(self.window) == len(self.windowed(len(operand)))
            and [operand[a] for a in self.operand_batch]
            == [indices.shape[a] for a in self.indices_batch]
        )
        op.require(fits, "{} does not fit", self)

    def positions(self, rank: int, indices: Array, shape: Shape) -> tuple[list[Array], list[Array]]:
        """Per operand axis: each element's start, and its offset from there."""
        grid = np.indices(shape, sparse=True)
        lanes = [grid[axis] for axis in other_axes(len(shape), self.window)]
        lane_of = dict(zip(self.lane_axes(indices.ndim), lanes))
        explicit = self.index_vector < indices.ndim
        vectors = np.moveaxis(indices, self.index_vector, 0) if explicit else indices[None]
        starts: list[Array] = [np.zeros((), np.int64)] * rank
        offsets = list(starts)
        for component, axis in zip(_as_positions(vectors), self.indexed):
            starts[axis] = np.asarray(component)[tuple(lanes)]
        for axis, paired in zip(self.operand_batch, self.indices_batch):
            offsets[axis] = lane_of[paired]
        for axis, window_axis in zip(self.windowed(rank), self.window):
            offsets[axis] = grid[window_axis]
        return starts, offsets


class Gather(Value):
    x: Value
    indices: Value
    dims: IndexingDims
    sizes: Shape
    """The extent of the slice along each axis of x."""

    def infer(self) -> TensorType:
        self.dims.check(self, self.x.shape, self.indices)
        fits = len(self.sizes) == self.x.rank
        for size, n in zip(self.sizes, self.x.shape):  # An axis that data empties has a capacity.
            fits = fits and ((not is_backed(n) and size == 1) or 0 <= size <= n)
        self.require(fits, "slices of {} do not fit", self.sizes)
        window = (self.sizes[axis] for axis in self.dims.windowed(self.x.rank))
        return self.x.type.with_shape(self.dims.shape(self.indices.shape, window))

    def evaluate(self, x: Array, indices: Array) -> Array:
        if x.size == 0 or self.size == 0:
            return np.zeros(self.shape, x.dtype)
        starts, offsets = self.dims.positions(x.ndim, indices, self.shape)
        spans = zip(starts, offsets, x.shape, self.sizes)
        at = tuple(np.clip(start, 0, n - max(size, 1)) + off for start, off, n, size in spans)
        return np.broadcast_to(x[at], self.shape)


class Scatter(Combining):
    """Combines each update into its place, in order. A window that is partly outside is dropped."""

    indices: Value
    updates: tuple[Value, ...]
    dims: IndexingDims
    unique: bool = False
    """The program's own promise that no two updates land on one element."""

    def infer(self) -> Iterable[TensorType]:
        self.check_combiner(self.xs, self.updates)
        self.dims.check(self, self.xs[0].shape, self.indices)
        shape = self.updates[0].shape
        rank = len(self.dims.window) + len(self.dims.lane_axes(self.indices.rank))
        self.require(len(shape) == rank, "the updates must have rank {}", rank)
        wanted = self.dims.shape(self.indices.shape, (shape[axis] for axis in self.dims.window))
        self.require(all(u.shape == wanted for u in self.updates), "updates must be {}", wanted)
        fits = all(
            self.sizes[a] <= self.xs[0].shape[a] for a in self.dims.windowed(len(self.sizes))
        )
        self.require(fits, "the window is larger than the operand")
        return (x.type for x in self.xs)

    @property
    def sizes(self) -> Shape:
        """The extent of the window along each axis of the operand."""
        rank = self.xs[0].rank
        window = dict(zip(self.dims.windowed(rank), self.dims.window))
        return tuple(self.updates[0].shape[window[a]] if a in window else 1 for a in range(rank))

    def places(self, indices: Array) -> tuple[Array, Array]:
        """The flat positions of the in-bounds updates, and of their targets, lane by lane."""
        shape, grid = self.xs[0].shape, self.updates[0].shape
        inside, places = np.ones(grid, bool), np.zeros(grid, np.int64)
        starts, offsets = self.dims.positions(len(shape), indices, grid)
        for start, offset, n, size in zip(starts, offsets, shape, self.sizes):
            inside = inside & (start >= 0) & (start <= n - size)
            places = places * n + start + offset
        lanes_first = other_axes(len(grid), self.dims.window) + self.dims.window
        order = np.arange(inside.size).reshape(grid).transpose(lanes_first).ravel()
        landing = order[inside.ravel()[order]]
        return landing, places.ravel()[landing]

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        count = len(self.xs)
        xs, indices, updates = arrays[:count], arrays[count], arrays[count + 1 :]
        if xs[0].size == 0 or updates[0].size == 0:
            return xs
        landing, places = self.places(indices)
        updates = tuple(update.ravel()[landing] for update in updates)
        results = [x.flatten() for x in xs]
        for chosen in _rounds(places):
            at = places[chosen]
            new = evaluate_each(self.body, *[r[at] for r in results], *[u[chosen] for u in updates])
            for result, values in zip(results, new):
                result[at] = values
        return [result.reshape(xs[0].shape) for result in results]


def _rounds(places: Array) -> list[Array]:
    """Split updates so that round n holds the n-th update of each place."""
    order = np.argsort(places, kind="stable")
    turn = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
