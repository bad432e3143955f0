"""The stages that compute a fusion root: a value that is stored."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import cast

from tensorweld.dataclass import dataclass
from tensorweld.fusion import combiners, reductions
from tensorweld.fusion.elements import (
    Element,
    LoopLevel,
    Need,
    block_starts,
    concat_spans,
    each,
    element,
    indexed_place,
    view_coordinates,
)
from tensorweld.fusion.halos import HaloPad
from tensorweld.fusion.updates import beneath_views
from tensorweld.fusion.winograd import Tiles
from tensorweld.ir import accumulation, costs, index, ops
from tensorweld.ir.index import Coordinates, Index, axes_in
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.scalars import Tensor, new_variable
from tensorweld.ir.types import F32, F64, DType, Shape, row_major_strides

_PIECES_AT_ONCE = 16
_SHORT_ROW, _MANY_POINTS = 7, 1 << 12
_LONG_SCAN = 1 << 13
"""From this many summands on, costly ones repay a vector pass of their own."""
_LONG_NARROW_SCAN = 1 << 13
"""Past this many summands, the drift of an f32 accumulator can show in an f16 sum."""


@dataclass(frozen=True)
class Storage:
    """Where a node's results are: one tensor each, all with the same strides."""

    tensors: tuple[Tensor, ...]
    strides: Shape

    @staticmethod
    def row_major(tensors: Sequence[Tensor], shape: Shape) -> Storage:
        return Storage(tuple(tensors), row_major_strides(shape))

    def offset(self, at: Sequence[Index]) -> Index:
        return index.linear(zip(at, self.strides))

    def writes(self, at: Sequence[Index], values: Value | Sequence[Value]) -> tuple[Write, ...]:
        values = [values] if isinstance(values, Value) else values
        return tuple(Write(t, self.offset(at), value) for t, value in zip(self.tensors, values))


def _space(owner: object, shape: Shape, strides: Shape = ()) -> tuple[Coordinates, LoopLevel]:
    at = tuple(index.counter(("axis", position), n) for position, n in enumerate(shape))
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis] if strides else axis)
    return at, LoopLevel(owner, axes_in(at[axis] for axis in order))


def _joins_short_rows(op: ops.Concat) -> bool:
    """Whether it only moves data, and its parts would each be a pass over every cache line."""
    is_short = op.axis == op.rank - 1 and op.shape[-1] <= _SHORT_ROW and op.size >= _MANY_POINTS
    are_loaded = not any(beneath_views(part).operands for part in op.parts)
    return is_short and are_loaded and any(part.shape[-1] > 1 for part in op.parts)


@dataclass(frozen=True)
class ElementalEmitter:
    """Generators for elements and stages, in one region."""

    numerics: Numerics
    used_once: Container[Node]
    _sources: dict[Hashable, Coordinates] = field(default_factory=dict)
    """The coordinates beneath views, which inlining asks for too, and each layer again."""

    def element(self, node: Node, at: Coordinates, level: LoopLevel) -> Element:
        if isinstance(node, reductions.ReducingOp):
            return reductions.reduced_element(node, at, level, self.numerics, self.used_once)
        if isinstance(node, ops.Broadcast | ops.Reshape | ops.Transpose):
            return self._viewed(node, at, level)
        return element(node, at, level)

    def _viewed(self, view: ops.View, at: Coordinates, level: LoopLevel) -> Element:
        key = type(view), view.x.shape, view.fields[1:], at
        if (source := self._sources.get(key)) is None:
            source = self._sources[key] = view_coordinates(view, at)
        return (yield Need(view.x, source, level))

    def stages(self, node: Node, storage: Storage, in_place: bool) -> Element:
        """Their reductions are still `InlinedReduction` variables."""
        if isinstance(node, ops.Scatter):
            return self._scatter(node, storage)
        if isinstance(node, ops.DynamicUpdateSlice) and in_place:
            return self._update(node, storage)
        if isinstance(node, HaloPad):
            return self._with_halo(node, storage)
        if isinstance(node, ops.Concat) and not _joins_short_rows(node):
            return self._pieces(node, storage)
        if isinstance(node, ops.ReduceWindow) and (along := reductions.cumulative_axis(node)):
            return self._cumulative(node, storage, *along)
        return self._every_element(node, storage)

    def _every_element(self, node: Node, storage: Storage) -> Element:
        at, level = _space(node, node.types[0].shape, storage.strides)
        return [Stage(level.axes, storage.writes(at, (yield from self.element(node, at, level))))]

    def _pieces(self, op: ops.Concat, storage: Storage) -> Element:
        """Neighbouring parts of one shape are computed together, as they often share work."""
        stages, most = [], None if isinstance(op, Tiles) else _PIECES_AT_ONCE
        parts = self._parts(op, (0,) * op.rank)
        for shape, run in itertools.groupby(parts, lambda span: span[0].shape):
            while spans := list(itertools.islice(run, most)):
                at, level = _space((op, spans[0][1]), shape, storage.strides)
                writes: list[Write] = []
                for part, origin in spans:
                    place = [i + first for i, first in zip(at, origin)]
                    writes += storage.writes(place, (yield Need(part, at, level)))
                stages.append(Stage(level.axes, tuple(writes)))
        return stages

    def _parts(self, op: ops.Concat, origin: Shape) -> Iterator[tuple[Value, Shape]]:
        """Each with its first position. A grid of blocks is written straight into the whole."""
        for part, first, _ in concat_spans(op):
            start = tuple(n + first * (axis == op.axis) for axis, n in enumerate(origin))
            is_row = type(part) is ops.Concat and part.axis > op.axis and part in self.used_once
            yield from self._parts(cast(ops.Concat, part), start) if is_row else [(part, start)]

    def _with_halo(self, op: HaloPad, storage: Storage) -> Element:
        stages = []
        for axis, (low, high, extent) in enumerate(zip(op.low, op.high, op.shape)):
            if lines := [*range(low), *range(extent - high, extent)]:
                face = *op.shape[:axis], 1, *op.shape[axis + 1 :]
                at, level = _space(op, face, storage.strides)
                fill = yield Need(op.fill, (), level)
                places = ((*at[:axis], index.const(line), *at[axis + 1 :]) for line in lines)
                writes = (write for place in places for write in storage.writes(place, fill))
                stages.append(Stage(level.axes, tuple(writes)))
        at, level = _space(op, op.x.shape, storage.strides)
        place = [i + low for i, low in zip(at, op.low)]
        return [*stages, Stage(level.axes, storage.writes(place, (yield Need(op.x, at, level))))]

    def _update(self, op: ops.DynamicUpdateSlice, storage: Storage) -> Element:
        at, level = _space(op, op.update.shape)
        firsts = yield from block_starts(op.starts, op.shape, op.update.shape, level)
        place = [i + first for i, first in zip(at, firsts)]
        return [Stage(level.axes, storage.writes(place, (yield Need(op.update, at, level))))]

    def _scatter(self, op: ops.Scatter, storage: Storage) -> Element:
        dims, shape = op.dims, op.xs[0].shape
        at, level = _space(op, op.updates[0].shape)
        lanes = [i for axis, i in enumerate(at) if axis not in dims.window]
        windows = dict(zip(dims.windowed(len(shape)), (at[axis] for axis in dims.window)))
        # Lanes first, so that a window is written whole before the next one.
        level = LoopLevel(op, axes_in([*lanes, *windows.values()]), takes_reductions=False)
        # Updates that come straight from a gather, as in a sparse matmul, are scalar anyway.
        update = op.updates[0].x if isinstance(op.updates[0], ops.Prefix) else op.updates[0]
        gathers = any(isinstance(x, ops.Gather) for x in update.operands)
        if math.prod(op.sizes) < 4 and not op.unique and not gathers:
            level = level._replace(weight=costs.IN_SCATTER)
        place, inside = yield from indexed_place(dims, op.indices, shape, op.sizes, at, level)
        updates = yield from each(op.updates, at, level)
        olds = [new_variable(x.dtype) for x in op.xs]
        writes = storage.writes(place, op.body.inline(*olds, *updates))
        writes = tuple(replace(w, guard=inside, old=old) for w, old in zip(writes, olds))
        paired = zip(dims.lane_axes(op.indices.rank), lanes)
        colliding = axes_in(i for axis, i in paired if axis not in dims.indices_batch)
        sliding = axes_in(i for axis, i in windows.items() if axis in dims.indexed)
        ordered = frozenset(colliding + sliding if colliding and not op.unique else ())
        axes, offset = level.axes, writes[0].offset
        may_reorder = op.monoid and combiners.may_reorder(op.monoid, op.xs[0].dtype, self.numerics)
        if not ordered and index.is_static(offset):
            axes = tuple(sorted(axes, key=lambda x: -abs(offset.stride(x) or 0)))
        elif may_reorder and index.is_static(offset):
            # Windows that overlap: short ones would each wait for the stores of the one before.
            axes = tuple(sorted(axes, key=lambda x: x.extent * (offset.stride(x) in (1, -1))))
        return [Stage(axes, writes, ordered=ordered)]

    def _cumulative(
        self, op: ops.ReduceWindow, storage: Storage, axis: int, backwards: bool
    ) -> Element:
        extent = op.xs[0].shape[axis]
        start, level = _space(op, op.xs[0].shape)
        at = list(start)
        at[axis] = at[axis] * -1 + (extent - 1) if backwards else at[axis]
        inside = level.inside()
        if extent == op.xs[0].size >= _LONG_SCAN:  # one chain, so it is scalar code
            inside = inside._replace(weight=costs.IN_SCATTER)
        summands = yield from each(op.xs, tuple(at), inside)
        widen: Callable[[DType], DType] = combiners.accumulator_dtype
        drifts = any(x.dtype is F32 for x in op.xs) or extent > _LONG_NARROW_SCAN
        if ops.Add in (ops.monoids_of(op.body) or ()) and drifts and self.numerics.reorders:
            widen = partial(accumulation.at_least, least=F64)  # it cannot be summed in blocks
        inits = yield from each(op.inits, (), level)
        described = reductions.describe(op, inits, self.numerics, (), widen)
        if backwards and not op.monoid:  # each element is combined to the left of the accumulator
            described = replace(described, body=accumulation.swapped(op.body))
        inlined = reductions.with_summands(described, summands, (start[axis],))
        totals = zip(inlined.reduction.accumulators, op.xs)
        writes = storage.writes(at, [ops.convert(total, x.dtype) for total, x in totals])
        return [Stage(tuple(a for a in level.axes if a not in inlined.axes), writes, is_scan=True)]
