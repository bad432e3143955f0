"""Vectorizes scalar code over loop counters into whole-tensor ops.

Each scalar gets an axis for only those loops that it depends on. An access that is affine in the
counters becomes views, and any other a gather or scatter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.frontends.linalg.walks import nodes_since
from tensorweld.ir import ops
from tensorweld.ir.dims import Dim, is_dynamic, same
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, Array, Shape, scalar_type

_ZERO: Value = ops.scalar(0, I64)


class NotVectorizable(Exception):
    """The scalar code has a loop or a tensor of its own."""


class Vectorized(NamedTuple):
    value: Value
    axes: Shape
    """The loop that each axis of the value runs along."""


class AffineForm(NamedTuple):
    """A sum of counters times coefficients, plus a loop-invariant offset."""

    coeffs: Mapping[int, int]
    offset: Value

    def scaled(self, factor: int) -> AffineForm:
        coeffs = {axis: c * factor for axis, c in self.coeffs.items() if factor}
        return AffineForm(coeffs, _fold(self.offset * factor))

    def plus(self, other: AffineForm) -> AffineForm:
        coeffs = Counter(self.coeffs)
        coeffs.update(other.coeffs)
        if _ZERO in (self.offset, other.offset):
            offset = other.offset if self.offset is _ZERO else self.offset
        else:
            offset = _fold(self.offset + other.offset)
        return AffineForm({axis: c for axis, c in coeffs.items() if c}, offset)

    @property
    def start(self) -> int | None:
        return self.offset.value if isinstance(self.offset, ops.Splat) else None


def _fold(x: Value) -> Value:
    known = [operand.element for operand in x.operands if isinstance(operand, ops.Splat)]
    with np.errstate(all="ignore"):
        return ops.constant(x.evaluate(*known)) if len(known) == len(x.operands) else x


def element(x: Value, positions: Sequence[Value]) -> Value:
    """Positions outside the tensor are clamped."""
    if not x.rank and not positions:
        return x
    return ops.Reshape(ops.DynamicSlice(x, tuple(positions), (1,) * x.rank), ())


def as_element(node: Node) -> ops.DynamicSlice | None:
    if isinstance(node, ops.Reshape) and isinstance(node.x, ops.DynamicSlice) and not node.rank:
        return node.x
    return None


def new_loops(shape: Iterable[int]) -> dict[Value, int]:
    """A counter for each extent."""
    scope = object()
    return {Parameter(scope, at, scalar_type(I64)): extent for at, extent in enumerate(shape)}


class IterationSpace:
    """The points of a loop nest."""

    def __init__(self, loops: Mapping[Value, int]) -> None:
        self.extents = tuple(loops.values())
        self.axes = tuple(range(len(loops)))
        self._sources = list(loops)
        self._vectors: dict[Node, Vectorized | None] = {}
        """None for loop-invariant values."""
        self._linear: dict[Node, AffineForm | None] = {}
        for axis, (counter, extent) in enumerate(loops.items()):
            self._vectors[counter] = Vectorized(ops.iota((extent,), 0, I64), (axis,))
            self._linear[counter] = AffineForm({axis: 1}, _ZERO)

    def bind(self, scalar: Value, vector: Vectorized) -> None:
        self._vectors[scalar] = vector
        self._sources.append(scalar)

    def shape(self, axes: Iterable[int]) -> Shape:
        return tuple(self.extents[axis] for axis in axes)

    def broadcast(self, vector: Vectorized, axes: Sequence[int]) -> Value:
        """The vector with exactly these axes, in this order. Any others have only one point."""
        if len(others := [axis for axis in vector.axes if axis in axes]) < len(vector.axes):
            vector = Vectorized(ops.reshape(vector.value, self.shape(others)), tuple(others))
        kept = [axis for axis in axes if axis in vector.axes]
        ordered = ops.transpose(vector.value, map(vector.axes.index, kept))
        return ops.broadcast(ordered, self.shape(axes), map(axes.index, kept))

    def vectorize(self, scalar: Value) -> Vectorized:
        for node in nodes_since(self._sources, [scalar], self._vectors):
            is_varying = any(map(self._vectors.get, node.operands))
            self._vectors[node] = self._vectorize_node(node) if is_varying else None
        return self._vectors.get(scalar) or Vectorized(scalar, ())

    def axes_of(self, scalars: Iterable[Value]) -> Shape:
        return tuple(sorted({axis for scalar in scalars for axis in self.vectorize(scalar).axes}))

    def linear(self, scalar: Value) -> AffineForm | None:
        self.vectorize(scalar)
        if not self._vectors.get(scalar):
            return AffineForm({}, _fold(scalar) if scalar.operands else scalar)
        return self._linear.get(scalar)

    def _vectorize_node(self, node: Node) -> Vectorized:
        if isinstance(node, ops.DynamicSlice) and node.size == 1 and not self._vectors.get(node.x):
            return self.read(node.x, node.starts)
        if sliced := as_element(node):
            return self.vectorize(sliced)
        if not isinstance(node, ops.Elementwise | ops.Check) or node.rank:
            raise NotVectorizable
        if node.dtype is I64:
            self._linear[node] = self._combine(node)
        axes = self.axes_of(node.inputs)
        return Vectorized(
            node.with_operands(self.broadcast(self.vectorize(x), axes) for x in node.inputs), axes
        )

    def _combine(self, node: Value) -> AffineForm | None:
        if not isinstance(node, ops.Add | ops.Sub | ops.Mul):
            return None
        x, y = self.linear(node.x), self.linear(node.y)
        if x is None or y is None:
            return None
        if not isinstance(node, ops.Mul):
            return x.plus(y.scaled(-1) if isinstance(node, ops.Sub) else y)
        number, other = (y, x) if x.coeffs else (x, y)
        return None if number.coeffs or number.start is None else other.scaled(number.start)

    def reach(self, form: AffineForm) -> tuple[int, int]:
        """How far below and above its offset the form goes."""
        ends = [(c < 0, c * (self.extents[axis] - 1)) for axis, c in form.coeffs.items()]
        below = sum(end for is_below, end in ends if is_below)
        return below, sum(end for _, end in ends) - below

    def table(self, position: Value, axes: Sequence[int]) -> Array | None:
        """The position at each point along these axes, unless it depends on data or sizes."""
        region = Region((), (self.broadcast(self.vectorize(position), axes),))
        if any(isinstance(node, Parameter | ops.Extent) for node in region.nodes):
            return None
        if Dim not in map(type, self.shape(axes)):
            return region.evaluate()[0]
        loops = enumerate(zip(self._sources, self.extents))
        exact = IterationSpace({x: int(n) if axis in axes else 1 for axis, (x, n) in loops})
        return exact.table(position, axes)

    def is_injective(self, positions: Sequence[Value], axes: Iterable[int]) -> bool:
        """Whether points that differ along these axes always have different positions."""
        forms = [form for form in map(self.linear, positions) if form]
        separated = {axis for form in forms if len(form.coeffs) == 1 for axis in form.coeffs}
        needed = {axis for axis in axes if is_dynamic(n := self.extents[axis]) or n > 1}
        if needed <= separated or not needed <= set(self.axes_of(positions)):
            return needed <= separated
        coupled = [x for x in positions if not separated.issuperset(self.vectorize(x).axes)]
        lanes, places = self.axes_of(coupled), np.zeros((), np.int64)
        for position in coupled:
            if (table := self.table(position, lanes)) is None:
                return False
            places = places * (table.max() + 1) + table
        return np.unique(places).size == places.size

    def _runs(self, positions: Sequence[Value], shape: Shape) -> dict[int, AffineForm]:
        """The indices that a slice can serve: invariant, or affine in a loop of their own."""
        uses = Counter(axis for position in positions for axis in self.vectorize(position).axes)
        runs = {}
        for at, form in enumerate(map(self.linear, positions)):
            if form is None or len(form.coeffs) > 1 or any(uses[a] > 1 for a in form.coeffs):
                continue
            below, above = self.reach(form)
            if form.start is not None:
                if 0 <= form.start + below <= form.start + above < shape[at]:
                    runs[at] = form
            elif not form.coeffs:
                runs[at] = form
        return runs

    def _indices(self, positions: Sequence[Value]) -> tuple[Value, Shape]:
        lanes = self.axes_of(positions)
        columns = [self.broadcast(self.vectorize(position), lanes) for position in positions]
        return ops.concat([ops.reshape(x, (*x.shape, 1)) for x in columns], len(lanes)), lanes

    def read(self, x: Value, positions: Sequence[Value]) -> Vectorized:
        runs = self._runs(positions, x.shape)
        starts, sizes, steps = [_ZERO] * x.rank, list(x.shape), [1] * x.rank
        for at, form in runs.items():
            below, above = self.reach(form)
            starts[at] = _fold(form.offset + below) if below else form.offset
            sizes[at], steps[at] = above - below + 1, next(iter(form.coeffs.values()), 1)
        x = strided_block(x, starts, sizes, steps)
        window = [axis for form in runs.values() for axis in form.coeffs]
        indexed = [at for at in range(x.rank) if at not in runs]
        if not indexed:
            return self._sorted(ops.reshape(x, self.shape(window)), window)
        indices, lanes = self._indices([positions[at] for at in indexed])
        collapsed = tuple(at for at in range(x.rank) if at not in runs or not runs[at].coeffs)
        offsets = tuple(range(len(lanes), len(lanes) + len(window)))
        dims = ops.IndexingDims(offsets, collapsed, tuple(indexed), len(lanes))
        taken = tuple(1 if at in collapsed else extent for at, extent in enumerate(x.shape))
        return self._sorted(ops.Gather(x, indices, dims, taken), (*lanes, *window))

    def _sorted(self, value: Value, axes: Sequence[int]) -> Vectorized:
        return Vectorized(
            self.broadcast(Vectorized(value, tuple(axes)), sorted(axes)), tuple(sorted(axes))
        )

    def write(
        self,
        x: Value,
        positions: Sequence[Value],
        vector: Vectorized,
        combine: Region | None = None,
    ) -> Value:
        """Without `combine`, no two points may have the same positions."""
        runs = self._runs(positions, x.shape)
        runs = {at: form for at, form in runs.items() if set(form.coeffs.values()) <= {1}}
        if len(runs) == x.rank and not combine:
            window = [axis for form in runs.values() for axis in form.coeffs]
            shape = [self.reach(form)[1] + 1 for form in runs.values()]
            block = ops.reshape(self.broadcast(vector, window), shape)
            return update_block(x, block, [form.offset for form in runs.values()])
        whole = {at: [*f.coeffs] for at, f in runs.items() if f.coeffs and f.start == 0}
        window = [axis for (axis,) in whole.values()]
        indexed = tuple(at for at in range(x.rank) if at not in whole)
        indices, lanes = self._indices([positions[at] for at in indexed])
        offsets = tuple(range(len(lanes), len(lanes) + len(window)))
        dims = ops.IndexingDims(offsets, indexed, indexed, len(lanes))
        body = combine or overwriting(x.dtype)
        updates = self.broadcast(vector, [*lanes, *window])
        return ops.Scatter(body, (x,), indices, (updates,), dims, not combine).results[0]


def strided_block(
    x: Value, starts: Sequence[Value], sizes: Sequence[int], steps: Sequence[int]
) -> Value:
    """Every so many elements of a block. A negative step runs from the block's far end."""
    known = [start.value for start in starts if isinstance(start, ops.Splat)]
    if len(known) == x.rank:
        x = ops.slice_box(x, known, (first + size for first, size in zip(known, sizes)))
    else:
        x = ops.DynamicSlice(x, tuple(starts), tuple(sizes))
    if any(abs(step) > 1 for step in steps):
        x = ops.Slice(x, (0,) * x.rank, x.shape, tuple(map(abs, steps)))
    backwards = tuple(axis for axis, step in enumerate(steps) if step < 0)
    return ops.Reverse(x, backwards) if backwards else x


def update_block(x: Value, block: Value, starts: Sequence[Value]) -> Value:
    return block if same(block.shape, x.shape) else ops.DynamicUpdateSlice(x, block, tuple(starts))
