"""Turns scalar code over loop counters into whole-tensor ops.

Each scalar becomes a `Field` with an axis for only those loops that it depends on. An element that
is read or written at positions linear in the counters becomes views, and any other a gather or
scatter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.frontends.linalg.walks import since
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, Array, Shape, scalar_type

_ZERO: Value = ops.scalar(0, I64)


class NotPointwise(Exception):
    """The scalar code has a loop or a tensor of its own."""


class Field(NamedTuple):
    value: Value
    axes: Shape
    """The loop that each axis of the value runs along."""


class Linear(NamedTuple):
    """A sum of counters times factors, and of an offset that depends on none."""

    factors: Mapping[int, int]
    offset: Value

    def scaled(self, factor: int) -> Linear:
        factors = {axis: c * factor for axis, c in self.factors.items() if factor}
        return Linear(factors, _fold(self.offset * factor))

    def plus(self, other: Linear) -> Linear:
        factors = Counter(self.factors)
        factors.update(other.factors)
        if _ZERO in (self.offset, other.offset):
            offset = other.offset if self.offset is _ZERO else self.offset
        else:
            offset = _fold(self.offset + other.offset)
        return Linear({axis: c for axis, c in factors.items() if c}, offset)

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


class Space:
    """The points of a loop nest."""

    def __init__(self, loops: Mapping[Value, int]) -> None:
        self.extents = tuple(loops.values())
        self.axes = tuple(range(len(loops)))
        self._sources = list(loops)
        self._fields: dict[Node, Field | None] = {}
        """None for what is the same at every point."""
        self._linear: dict[Node, Linear | None] = {}
        for axis, (counter, extent) in enumerate(loops.items()):
            self._fields[counter] = Field(ops.iota((extent,), 0, I64), (axis,))
            self._linear[counter] = Linear({axis: 1}, _ZERO)

    def bind(self, scalar: Value, field: Field) -> None:
        self._fields[scalar] = field
        self._sources.append(scalar)

    def shape(self, axes: Iterable[int]) -> Shape:
        return tuple(self.extents[axis] for axis in axes)

    def spread(self, field: Field, axes: Sequence[int]) -> Value:
        """The field with exactly these axes, in this order. Any others have only one point."""
        if len(others := [axis for axis in field.axes if axis in axes]) < len(field.axes):
            field = Field(ops.reshape(field.value, self.shape(others)), tuple(others))
        kept = [axis for axis in axes if axis in field.axes]
        ordered = ops.transpose(field.value, map(field.axes.index, kept))
        return ops.broadcast(ordered, self.shape(axes), map(axes.index, kept))

    def field(self, scalar: Value) -> Field:
        for node in since(self._sources, [scalar], self._fields):
            is_varying = any(map(self._fields.get, node.operands))
            self._fields[node] = self._vectorized(node) if is_varying else None
        return self._fields.get(scalar) or Field(scalar, ())

    def axes_of(self, scalars: Iterable[Value]) -> Shape:
        return tuple(sorted({axis for scalar in scalars for axis in self.field(scalar).axes}))

    def linear(self, scalar: Value) -> Linear | None:
        self.field(scalar)
        if not self._fields.get(scalar):
            return Linear({}, _fold(scalar) if scalar.operands else scalar)
        return self._linear.get(scalar)

    def _vectorized(self, node: Node) -> Field:
        if isinstance(node, ops.DynamicSlice) and node.size == 1 and not self._fields.get(node.x):
            return self.read(node.x, node.starts)
        if sliced := as_element(node):
            return self.field(sliced)
        if not isinstance(node, ops.Elementwise | ops.Check) or node.rank:
            raise NotPointwise
        if node.dtype is I64:
            self._linear[node] = self._combine(node)
        axes = self.axes_of(node.inputs)
        return Field(
            node.with_operands(self.spread(self.field(x), axes) for x in node.inputs), axes
        )

    def _combine(self, node: Value) -> Linear | None:
        if not isinstance(node, ops.Add | ops.Sub | ops.Mul):
            return None
        x, y = self.linear(node.x), self.linear(node.y)
        if x is None or y is None:
            return None
        if not isinstance(node, ops.Mul):
            return x.plus(y.scaled(-1) if isinstance(node, ops.Sub) else y)
        number, other = (y, x) if x.factors else (x, y)
        return None if number.factors or number.start is None else other.scaled(number.start)

    def reach(self, form: Linear) -> tuple[int, int]:
        """How far below and above its offset the form goes."""
        ends = [factor * (self.extents[axis] - 1) for axis, factor in form.factors.items()]
        return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)

    def table(self, position: Value, axes: Sequence[int]) -> Array | None:
        """The position at each point along these axes, unless it depends on data."""
        region = Region((), (self.spread(self.field(position), axes),))
        is_known = not any(isinstance(node, Parameter) for node in region.nodes)
        return region.evaluate()[0] if is_known else None

    def tells_apart(self, positions: Sequence[Value], axes: Iterable[int]) -> bool:
        """Whether points that differ along these axes always have different positions."""
        forms = [form for form in map(self.linear, positions) if form]
        told = {axis for form in forms if len(form.factors) == 1 for axis in form.factors}
        needed = {axis for axis in axes if self.extents[axis] > 1}
        if needed <= told or not needed <= set(self.axes_of(positions)):
            return needed <= told
        mixed = [x for x in positions if not told.issuperset(self.field(x).axes)]
        lanes, places = self.axes_of(mixed), np.zeros((), np.int64)
        for position in mixed:
            if (table := self.table(position, lanes)) is None:
                return False
            places = places * (table.max() + 1) + table
        return np.unique(places).size == places.size

    def _runs(self, positions: Sequence[Value], shape: Shape) -> dict[int, Linear]:
        """The positions that stay put, or step along a loop that no other uses, within bounds."""
        uses = Counter(axis for position in positions for axis in self.field(position).axes)
        runs = {}
        for at, form in enumerate(map(self.linear, positions)):
            if form is None or len(form.factors) > 1 or any(uses[a] > 1 for a in form.factors):
                continue
            below, above = self.reach(form)
            if form.start is not None:
                if 0 <= form.start + below <= form.start + above < shape[at]:
                    runs[at] = form
            elif not form.factors:
                runs[at] = form
        return runs

    def _indices(self, positions: Sequence[Value]) -> tuple[Value, Shape]:
        lanes = self.axes_of(positions)
        columns = [self.spread(self.field(position), lanes) for position in positions]
        return ops.concat([ops.reshape(x, (*x.shape, 1)) for x in columns], len(lanes)), lanes

    def read(self, x: Value, positions: Sequence[Value]) -> Field:
        runs = self._runs(positions, x.shape)
        starts, sizes, steps = [_ZERO] * x.rank, list(x.shape), [1] * x.rank
        for at, form in runs.items():
            below, above = self.reach(form)
            starts[at] = _fold(form.offset + below) if below else form.offset
            sizes[at], steps[at] = above - below + 1, next(iter(form.factors.values()), 1)
        x = strided_block(x, starts, sizes, steps)
        window = [axis for form in runs.values() for axis in form.factors]
        indexed = [at for at in range(x.rank) if at not in runs]
        if not indexed:
            return self._sorted(ops.reshape(x, self.shape(window)), window)
        indices, lanes = self._indices([positions[at] for at in indexed])
        collapsed = tuple(at for at in range(x.rank) if at not in runs or not runs[at].factors)
        offsets = tuple(range(len(lanes), len(lanes) + len(window)))
        dims = ops.IndexingDims(offsets, collapsed, tuple(indexed), len(lanes))
        taken = tuple(1 if at in collapsed else extent for at, extent in enumerate(x.shape))
        return self._sorted(ops.Gather(x, indices, dims, taken), (*lanes, *window))

    def _sorted(self, value: Value, axes: Sequence[int]) -> Field:
        return Field(self.spread(Field(value, tuple(axes)), sorted(axes)), tuple(sorted(axes)))

    def write(
        self, x: Value, positions: Sequence[Value], field: Field, combine: Region | None = None
    ) -> Value:
        """Without `combine`, no two points may have the same positions."""
        runs = self._runs(positions, x.shape)
        runs = {at: form for at, form in runs.items() if set(form.factors.values()) <= {1}}
        if len(runs) == x.rank and not combine:
            window = [axis for form in runs.values() for axis in form.factors]
            shape = [self.reach(form)[1] + 1 for form in runs.values()]
            block = ops.reshape(self.spread(field, window), shape)
            return update_block(x, block, [form.offset for form in runs.values()])
        whole = {at: [*f.factors] for at, f in runs.items() if f.factors and f.start == 0}
        window = [axis for (axis,) in whole.values()]
        indexed = tuple(at for at in range(x.rank) if at not in whole)
        indices, lanes = self._indices([positions[at] for at in indexed])
        offsets = tuple(range(len(lanes), len(lanes) + len(window)))
        dims = ops.IndexingDims(offsets, indexed, indexed, len(lanes))
        body = combine or overwriting(x.dtype)
        updates = self.spread(field, [*lanes, *window])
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
    return block if block.shape == x.shape else ops.DynamicUpdateSlice(x, block, tuple(starts))
