"""The padder's rules for ops that make or move elements."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tensorweld.frontends.dynamic.padder import Padder, pads, resize
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import is_dynamic, resolved
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.region import Region
from tensorweld.ir.types import BOOL, I64, U64, Shape, row_major_strides


def _positions(length: int) -> Value:
    return ops.iota((length,), 0, I64)


def _along(vector: Value, axis: int, like: Value) -> Value:
    return ops.broadcast(vector, like.shape, (axis,))


def _shifted(x: Value, axis: int, offset: Value, length: int) -> Value:
    """Element i of the axis is element `i + offset` of x, where there is one."""
    if x.shape[axis] == 1:
        return ops.broadcast(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return ops.take(x, _positions(length) + ops.broadcast(offset, (length,)), axis)


def _inside(like: Value, axis: int, start: Value, limit: Value) -> Value:
    at = _positions(like.shape[axis])
    return _along(
        (at >= ops.broadcast(start, at.shape)) & (at < ops.broadcast(limit, at.shape)), axis, like
    )


@pads(ops.Extent)
def _extent(op: ops.Extent, padder: Padder) -> Value:
    return padder.count(op.of)


@pads(ops.BindSymbol)
def _bind(op: ops.BindSymbol, padder: Padder) -> Value:
    return padder(op.x)


@pads(ops.Splat, ops.Iota, ops.Undefined)
def _leaf(op: Value, padder: Padder) -> Any:
    return op.replace(type=padder.static_type(op.type))


@pads(ops.Elementwise)
def _elementwise(op: Value, padder: Padder) -> Any:
    return op.with_operands(padder(x, op.shape) for x in op.inputs)


@pads(ops.Transpose, ops.Repack, ops.Prefix, ops.Barrier)
def _unchanged(op: Node, padder: Padder) -> Any:
    return op.with_operands(map(padder, op.inputs))


@pads(ops.Check)
def _check(op: ops.Check, padder: Padder) -> Value:
    holds = padder.masked(op.holds, range(op.holds.rank), True)
    return ops.Check(padder(op.x), holds, padder.bounded(op.shown, op.holds.shape), op.message)


@pads(ops.Broadcast)
def _broadcast(op: ops.Broadcast, padder: Padder) -> Value:
    shape = [1 if dims.same([n], [1]) else op.shape[axis] for n, axis in zip(op.x.shape, op.dims)]
    return ops.Broadcast(padder(op.x, shape), padder.capacities(op.shape), op.dims)


@pads(ops.Reverse)
def _reverse(op: ops.Reverse, padder: Padder) -> Value:
    dynamic = [axis for axis in op.axes if is_dynamic(op.shape[axis])]
    x = padder.bounded(op.x) if dynamic else padder(op.x)
    for axis in dynamic:
        last = padder.count(op.shape[axis] - 1, (x.shape[axis],))
        x = ops.take(x, last - _positions(x.shape[axis]), axis)
    static = tuple(axis for axis in op.axes if axis not in dynamic)
    return ops.Reverse(x, static) if static else x


@pads(ops.Slice)
def _slice(op: ops.Slice, padder: Padder) -> Value:
    starts, strides = [*map(resolved, op.starts)], tuple(map(operator.index, op.strides))
    spans = [*map(dilated, padder.capacities(op.shape), strides)]
    x = padder.bounded(op.x) if any(map(is_dynamic, starts)) else padder(op.x)
    for axis, start in enumerate(starts):
        if is_dynamic(start) and is_dynamic(op.shape[axis]):
            x, starts[axis] = _shifted(x, axis, padder.count(start), spans[axis]), 0
        elif is_dynamic(start):
            corner = tuple(padder.count(start * (at == axis)) for at in range(x.rank))
            sizes = *x.shape[:axis], spans[axis], *x.shape[axis + 1 :]
            x, starts[axis] = ops.DynamicSlice(x, corner, sizes), 0
    limits = tuple(map(operator.add, starts, spans))
    return ops.Slice(resize(x, [*map(max, x.shape, limits)]), tuple(starts), limits, strides)


@pads(ops.Pad)
def _pad(op: ops.Pad, padder: Padder) -> Value:
    gaps, fill, shape = tuple(map(operator.index, op.interior)), padder(op.fill), op.x.shape
    lows = [int(low) if gap else resolved(low) for low, gap in zip(op.low, gaps)]
    moving = [axis for axis, low in enumerate(lows) if is_dynamic(low)]
    highs = enumerate(map(resolved, op.high))
    growing = [
        axis for axis, high in highs if axis not in moving and (is_dynamic(high) or high > 0)
    ]
    x, result = padder.masked(op.x, growing, fill), padder.capacities(op.shape)
    for axis in filter(lambda axis: is_dynamic(shape[axis]), moving):
        x = ops.Prefix(x, axis, padder.count(shape[axis]), ops.Undefined(fill.type))
    for axis in moving:
        low, limit = padder.count(lows[axis]), padder.count(lows[axis] + shape[axis])
        x, lows[axis] = _shifted(x, axis, -low, result[axis]), 0
        x = ops.where(_inside(x, axis, low, limit), x, ops.broadcast(fill, x.shape))
    rest = (n - low - dilated(m, gap + 1) for n, low, m, gap in zip(result, lows, x.shape, gaps))
    return ops.Pad(x, fill, tuple(lows), tuple(rest), gaps)


@pads(ops.Concat)
def _concat(op: ops.Concat, padder: Padder) -> Value:
    axis = op.axis
    shapes = [(*op.shape[:axis], x.shape[axis], *op.shape[axis + 1 :]) for x in op.parts]
    last = next((at for at, x in enumerate(shapes) if is_dynamic(x[axis])), len(shapes) - 1)
    in_place = [padder(x, shape) for x, shape in zip(op.parts[: last + 1], shapes)]
    result = resize(ops.concat(in_place, axis), padder.capacities(op.shape))
    offsets = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    for part, shape, offset in list(zip(op.parts, shapes, offsets))[last + 1 :]:
        if axis == op.rank - 1 and is_dynamic(shape[axis]):  # A gather would have no dense vectors.
            update, most = padder.bounded(part, shape), padder.capacities([offset])[0]
            room = *result.shape[:-1], max(result.shape[-1], most + update.shape[-1])
            corner = tuple(padder.count(offset * (at == axis)) for at in range(op.rank))
            result = ops.DynamicUpdateSlice(resize(result, room), update, corner)
        elif not dims.same([shape[axis]], [0]):
            start, length = padder.count(offset), result.shape[axis]
            moved = _shifted(padder.bounded(part, shape), axis, -start, length)
            result = ops.Select(
                _along(_positions(length) < ops.broadcast(start, (length,)), axis, result),
                result,
                moved,
            )
    return resize(result, padder.capacities(op.shape))


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    old, new = (
        tuple(resolved(n) for n in shape if not dims.same([n], [1])) for shape in (old, new)
    )
    cuts = {dims.key_of(math.prod(new[:at])): at for at in range(1, len(new))}
    first = second = 0
    for at in range(1, len(old)):
        if (cut := cuts.get(dims.key_of(math.prod(old[:at])), 0)) > second:
            yield old[first:at], new[second:cut]
            first, second = at, cut
    yield old[first:], new[second:]


@pads(ops.Reshape)
def _reshape(op: ops.Reshape, padder: Padder) -> Value:
    """Padding lies between a group's elements unless only its first axis is dynamic."""
    shape, groups = padder.capacities(op.shape), list(_groups(op.x.shape, op.shape))
    if 0 in shape or 0 in padder.capacities(op.x.shape):
        return ops.Undefined(op.type.with_shape(shape))
    has_gaps = [any(map(is_dynamic, old[1:] + new[1:])) for old, new in groups]
    before, after = ([math.prod(padder.capacities(x)) for x in side] for side in zip(*groups))
    if before == after and not any(has_gaps):
        return ops.reshape(padder(op.x), shape)
    x = ops.reshape(padder.bounded(op.x) if any(has_gaps) else padder(op.x), before)
    x = resize(x, [old if gaps else new for old, new, gaps in zip(before, after, has_gaps)])
    for axis, (old, new) in reversed(list(enumerate(groups))):
        if has_gaps[axis]:  # The new axes stay apart, so that each keeps its own bound.
            x = ops.take(x, _sources(old, new, padder), axis)
    return ops.reshape(x, shape)


def _sources(old: Shape, new: Shape, padder: Padder) -> Value:
    """For each element of the new padded axes, where it lies in the old ones."""
    shape = padder.capacities(new)
    index: Value = ops.full(shape, 0, I64)
    for axis, extent in enumerate(new):
        index = index * padder.count(extent, shape) + ops.iota(shape, axis, I64)
    source: Value = ops.full(shape, 0, I64)
    for extent, stride in list(zip(old, row_major_strides(padder.capacities(old))))[:0:-1]:
        rest = index / (count := padder.count(extent, shape))
        source, index = source + (index - rest * count) * stride, rest
    return source + index * math.prod(padder.capacities(old[1:]))


def _clamped(start: Value, last: Value) -> Value:
    start = ops.Min(start, ops.convert(last, U64)) if start.dtype is U64 else start
    return ops.Clamp(ops.splat(0, last.type), ops.convert(start, I64), last)


def _starts(op: Any, sizes: Shape, padder: Padder) -> list[Value]:
    """Clamped as the op would on the tensor with no padding."""
    return [
        _clamped(padder(start), padder.count(n - size))
        if is_dynamic(n) or is_dynamic(size)
        else padder(start)
        for start, n, size in zip(op.starts, op.x.shape, sizes)
    ]


def _with_room(x: Value, extents: Shape, sizes: Shape, padder: Padder) -> Value:
    """Long enough that no start which suits the real sizes is clamped for the padded ones."""
    lasts = padder.capacities(n - size for n, size in zip(extents, sizes))
    needed = map(operator.add, lasts, padder.capacities(sizes))
    return resize(
        x,
        [max(n, most) if is_dynamic(size) else n for n, most, size in zip(x.shape, needed, sizes)],
    )


@pads(ops.DynamicSlice)
def _dynamic_slice(op: ops.DynamicSlice, padder: Padder) -> Value:
    x = _with_room(padder.bounded(op.x), op.x.shape, op.shape, padder)
    return ops.DynamicSlice(x, tuple(_starts(op, op.shape, padder)), padder.capacities(op.shape))


@pads(ops.DynamicUpdateSlice)
def _dynamic_update_slice(op: ops.DynamicUpdateSlice, padder: Padder) -> Value:
    x, sizes = padder(op.x), op.update.shape
    starts, update = _starts(op, sizes, padder), padder.bounded(op.update)
    if not any(is_dynamic(size) and not dims.same([size], [n]) for size, n in zip(sizes, op.shape)):
        return ops.DynamicUpdateSlice(x, update, tuple(starts))
    if not update.size:
        return x
    # A window of the update's capacity is read and written back, which can be done in place.
    window = tuple(map(min, x.shape, update.shape))
    inside: Value = ops.full(window, True, BOOL)
    for axis, (start, size, n) in enumerate(zip(starts, sizes, op.shape)):
        starts[axis] = start = ops.convert(start, I64)
        if is_dynamic(size) and not dims.same([size], [n]):
            starts[axis] = ops.Min(start, ops.scalar(x.shape[axis] - window[axis], I64))
            shift = start - starts[axis]
            update = _shifted(update, axis, -shift, window[axis])
            inside &= _inside(inside, axis, shift, shift + padder.count(size))
    merged = ops.Select(inside, update, ops.DynamicSlice(x, tuple(starts), window))
    return ops.DynamicUpdateSlice(x, merged, tuple(starts))


def _index_shape(op: ops.Gather | ops.Scatter, operand: Shape) -> Shape:
    """With the very extents of the operand on the batch axes."""
    paired = dict(zip(op.dims.indices_batch, op.dims.operand_batch))
    shape = [operand[paired[at]] if at in paired else n for at, n in enumerate(op.indices.shape)]
    return tuple(int(n) if at == op.dims.index_vector else n for at, n in enumerate(shape))


@pads(ops.Gather)
def _gather(op: ops.Gather, padder: Padder) -> Value:
    indexed, extents = op.dims.indexed, op.x.shape
    reach = tuple(op.sizes[axis] if axis in indexed else n for axis, n in enumerate(extents))
    x = _with_room(padder.bounded(op.x), extents, reach, padder)
    indices = padder(op.indices, _index_shape(op, extents))
    if any(is_dynamic(extents[axis]) or is_dynamic(op.sizes[axis]) for axis in indexed):
        lasts = [ops.reshape(padder.count(extents[a] - op.sizes[a]), (1,)) for a in indexed]
        last = ops.concat(lasts, 0)
        vector = op.dims.index_vector
        last = (
            _along(last, vector, indices)
            if vector < indices.rank
            else ops.broadcast(ops.reshape(last, ()), indices.shape)
        )
        indices = _clamped(indices, last)
    sizes = padder.capacities(op.sizes)
    return ops.Gather(resize(x, [*map(max, x.shape, sizes)]), indices, op.dims, sizes)


@pads(ops.Scatter)
def _scatter(op: ops.Scatter, padder: Padder) -> Sequence[Value] | None:
    """A lane of padding gets an index that is dropped. An update may land in the padding."""
    shape, indexing = op.xs[0].shape, op.dims
    partial = []
    for axis, (size, extent) in enumerate(zip(op.sizes, shape)):
        is_whole = dims.same([size], [extent])
        may_overhang = axis in indexing.indexed and is_dynamic(extent) and not is_whole
        if (is_dynamic(size) and not is_whole) or (may_overhang and not dims.same([size], [1])):
            partial.append(axis)
    if partial:
        return [padder(x) for x in _with_lanes_for(op, partial).results]
    places, lanes = _index_shape(op, shape), indexing.lane_axes(op.indices.rank)
    has_padding = any(is_dynamic(places[axis]) for axis in lanes)
    if has_padding and not indexing.indexed:
        return None
    signed = ops.convert(op.indices, I64) if has_padding else op.indices
    indices = padder.masked(signed, lanes, -1, places)
    sizes = indexing.shape(places, (op.sizes[axis] for axis in indexing.windowed(len(shape))))
    xs = (padder.to_update(x, shape) for x in op.xs)
    updates = (padder.bounded(x, sizes) for x in op.updates)
    return ops.Scatter(op.body, tuple(xs), indices, tuple(updates), indexing, op.unique).results


def _with_lanes_for(op: ops.Scatter, axes: list[int]) -> ops.Scatter:
    """The same scatter, with an index for each place of its window along these axes."""
    old, extents, vector = op.dims, op.xs[0].shape, op.dims.index_vector
    lanes = old.lane_axes(op.indices.rank)
    shape = *(op.indices.shape[at] for at in lanes), *(op.sizes[axis] for axis in axes)
    starts = dict.fromkeys(axes, ops.broadcast(ops.scalar(0, I64), shape))
    for at, axis in enumerate(old.indexed):
        given = ops.index_axis(op.indices, vector, at) if vector < op.indices.rank else op.indices
        starts[axis] = ops.broadcast_leading(ops.convert(given, I64), shape)
    for at, axis in enumerate(axes, len(lanes)):
        fits = (starts[axis] >= 0) & (starts[axis] <= extents[axis] - op.sizes[axis])
        starts[axis] = ops.where(fits, starts[axis] + ops.iota(shape, at, I64), -1)
    indices = ops.concat([ops.reshape(x, (*shape, 1)) for x in starts.values()], len(shape))
    window = dict(zip(old.windowed(len(extents)), old.window))
    order = *ops.other_axes(op.updates[0].rank, old.window), *map(window.pop, axes)
    updates = tuple(ops.transpose(x, (*order, *window.values())) for x in op.updates)
    new = ops.IndexingDims(
        tuple(range(len(shape), len(shape) + len(window))),
        tuple(sorted((*old.collapsed, *axes))),
        tuple(starts),
        len(shape),
        old.operand_batch,
        tuple(map(lanes.index, old.indices_batch)),
    )
    return ops.Scatter(op.body, op.xs, indices, updates, new, op.unique)


@pads(ops.While)
def _while(op: ops.While, padder: Padder) -> Node:
    operands, (cond, body) = padder.regions(op.inputs, op.regions)
    count = len(op.inits)
    results = (resize(x, init.shape) for x, init in zip(body.results, operands))
    return ops.While(operands[:count], operands[count:], cond, Region(body.params, tuple(results)))


@pads(ops.Case)
def _case(op: ops.Case, padder: Padder) -> Node:
    captures, branches = padder.regions(op.captures, op.branches)
    shapes = [padder.capacities(type_.shape) for type_ in op.types]
    fitted = (Region(x.params, tuple(map(resize, x.results, shapes))) for x in branches)
    return ops.Case(padder(op.index), captures, tuple(fitted))
