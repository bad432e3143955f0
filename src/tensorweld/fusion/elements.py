"""Elemental emission: one element of each op's result, from elements of its operands.

Each op is a generator that yields the elements it needs and is sent their expressions. Deciding
what to store and building the stages both drive these, so the two cannot disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorweld.fusion.splices import Splice
from tensorweld.ir import costs, index, ops
from tensorweld.ir.index import ZERO, Axis, Coordinates, Index, clip, within
from tensorweld.ir.kernel import ALWAYS
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.scalars import from_index, multiply, simplify, to_index
from tensorweld.ir.types import I32, I64, Shape, scalar_type


class LoopLevel(NamedTuple):
    """The loops in which an element is computed."""

    stage: object
    axes: tuple[Axis, ...]
    takes_reductions: bool = True
    weight: int = 1
    """A factor on the cost of work here, where vectors are not contiguous."""

    def inside(self, axes: Iterable[Axis] = ()) -> LoopLevel:
        return LoopLevel(self.stage, (*self.axes, *axes), False, self.weight)


class Need(NamedTuple):
    node: Node
    at: Coordinates
    level: LoopLevel


Element: TypeAlias = Generator[Need, Any, Any]


def each(nodes: Iterable[Node], at: Coordinates, level: LoopLevel) -> Element:
    values = []
    for node in nodes:
        values.append((yield Need(node, at, level)))
    return tuple(values)


def all_of(conditions: Iterable[Value]) -> Value:
    result: Value = functools.reduce(lambda x, y: simplify(x & y), conditions, ALWAYS)
    return result


def view_coordinates(view: ops.View, at: Coordinates) -> Coordinates:
    match view:
        case ops.Broadcast(x, _, dims):
            return tuple(at[axis] if n > 1 else ZERO for axis, n in zip(dims, x.shape))
        case ops.Transpose(_, perm):
            return tuple(at[perm.index(axis)] for axis in range(len(perm)))
        case ops.Reverse(x, axes):
            return tuple(i * -1 + (x.shape[a] - 1) if a in axes else i for a, i in enumerate(at))
        case Splice(_, axis):
            return *at[:axis], view.source(at[axis]), *at[axis + 1 :]
        case ops.Slice(_, starts, _, strides):
            return tuple(i * stride + start for i, start, stride in zip(at, starts, strides))
    return _reshaped(at, view.shape, view.x.shape)


def _reshaped(at: Coordinates, shape: Shape, source: Shape) -> Coordinates:
    """Only axes that the reshape really mixes are flattened together."""
    result: list[Index] = []
    taken = given = 0
    while taken < len(source):
        first_taken, first_given = taken, given
        have, want, taken = 1, source[taken], taken + 1
        while have != want:
            if have < want:
                have, given = have * shape[given], given + 1
            else:
                want, taken = want * source[taken], taken + 1
        offset = index.flatten(at[first_given:given], shape[first_given:given])
        result += index.unflatten(offset, source[first_taken:taken])
    return tuple(result)


def _choose(inside: Value, chosen: Element, otherwise: Element) -> Element:
    if isinstance(inside, ops.Splat):
        return (yield from chosen if inside.value else otherwise)
    return ops.Select(inside, (yield from chosen), (yield from otherwise))


def _one(node: Node, at: Coordinates, level: LoopLevel) -> Element:
    return (yield Need(node, at, level))


def padded(
    x: Value, fill: Value, low: Shape, interior: Shape, at: Coordinates, level: LoopLevel
) -> Element:
    if not x.size:
        return (yield Need(fill, (), level))
    conditions, source = [], []
    for i, extent, start, gap in zip(at, x.shape, low, interior):
        place, last = i - start, (extent - 1) * (gap + 1)
        conditions += [within(place, 0, last), within(place % (gap + 1), 0, 0)]
        source.append(clip(place // (gap + 1), 0, extent - 1))
    inner = _one(x, tuple(source), level)
    return (yield from _choose(all_of(conditions), inner, _one(fill, (), level)))


def concat_spans(op: ops.Concat) -> list[tuple[Value, int, int]]:
    """Each part that has elements, with its first and last position."""
    spans, start = [], 0
    for part in op.parts:
        if part.size:
            spans.append((part, start, start + part.shape[op.axis] - 1))
        start += part.shape[op.axis]
    return spans


def _concatenated(op: ops.Concat, at: Coordinates, level: LoopLevel) -> Element:
    place, result = at[op.axis], None
    for part, first, last in concat_spans(op):
        if first <= place.hi and place.lo <= last:
            source = (*at[: op.axis], clip(place - first, 0, last - first), *at[op.axis + 1 :])
            value, inside = (yield Need(part, source, level)), within(place, first, last)
            result = value if result is None else ops.Select(inside, value, result)
    return result


def block_starts(starts: Sequence[Value], shape: Shape, sizes: Shape, level: LoopLevel) -> Element:
    firsts = []
    for start, extent, size in zip(starts, shape, sizes):
        if size == extent:
            firsts.append(ZERO)
        else:
            firsts.append(clip(to_index((yield Need(start, (), level.inside()))), 0, extent - size))
    return firsts


def _updated(op: ops.DynamicUpdateSlice, at: Coordinates, level: LoopLevel) -> Element:
    sizes = op.update.shape
    if not op.update.size:
        return (yield Need(op.x, at, level))
    firsts = yield from block_starts(op.starts, op.shape, sizes, level)
    places = [i - first for i, first in zip(at, firsts)]
    inside = all_of(within(place, 0, size - 1) for place, size in zip(places, sizes))
    source = tuple(clip(place, 0, size - 1) for place, size in zip(places, sizes))
    return (yield from _choose(inside, _one(op.update, source, level), _one(op.x, at, level)))


def indexed_place(
    dims: ops.IndexingDims,
    indices: Value,
    shape: Shape,
    sizes: Shape,
    at: Coordinates,
    level: LoopLevel,
) -> Element:
    """Where an element of a gather or scatter lies, clamped, and whether it needed no clamping."""
    lanes = [i for axis, i in enumerate(at) if axis not in dims.window]
    place, inside = [ZERO] * len(shape), []
    for component, axis in enumerate(dims.indexed):
        where = list(lanes)
        if dims.index_vector < indices.rank:
            where.insert(dims.index_vector, index.const(component))
        start = to_index((yield Need(indices, tuple(where), level.inside())))
        place[axis] = clip(start, 0, shape[axis] - max(sizes[axis], 1))
        inside.append(within(start, 0, shape[axis] - sizes[axis]))
    lane_of = dict(zip(dims.lane_axes(indices.rank), lanes))
    for axis, paired in zip(dims.operand_batch, dims.indices_batch):
        place[axis] = lane_of[paired]
    for axis, window_axis in zip(dims.windowed(len(shape)), dims.window):
        place[axis] += at[window_axis]
    return tuple(place), all_of(inside)


def is_size(x: Node, sizes: Container[Node] | None = None) -> bool:
    """Whether it is arithmetic on clamped integers, which is how dynamic dimensions arrive.

    A caller that asks for every node gives the `sizes` among those before it.
    """
    if isinstance(x, ops.Clamp) and all(isinstance(end, ops.Splat) for end in x.inputs[::2]):
        return x.dtype is I64
    known = is_size if sizes is None else sizes.__contains__
    return isinstance(x, ops.Splat) or (
        isinstance(x, ops.Elementwise) and all(map(known, x.inputs))
    )


def _size(x: Value, level: LoopLevel) -> Element:
    """It is never stored, so that bounds keep their ranges and can be compared with each other."""
    if isinstance(x, ops.Splat):
        return x
    match x:
        case ops.Clamp(ops.Splat() as low, inner, ops.Splat() as high) if x.dtype is I64:
            clamped = to_index((yield Need(inner, (), level)))
            return from_index(
                clip(clamped, min(int(low.value), int(high.value)), int(high.value)), I64
            )
    operands = []
    for operand in x.inputs:
        operands.append((yield from _size(operand, level)))
    if isinstance(x, ops.Mul | ops.Min | ops.Max) and x.dtype is I64:
        left, right = map(to_index, operands)
        if min(left.lo, right.lo) >= 0 and max(left.hi, right.hi) <= I32.limits[1]:
            return from_index(_ON_SIZES[type(x)](left, right), I64)
    return simplify(x.with_operands(operands))


_ON_SIZES: dict[type, Callable[[Index, Index], Index]] = {
    ops.Mul: multiply,
    ops.Min: index.minimum,
    ops.Max: index.maximum,
}


def length_bound(op: ops.Prefix, at: Coordinates, level: LoopLevel) -> Element:
    """An index that is negative past the count."""
    count = yield from (
        _size(op.count, level.inside())
        if is_size(op.count) and not op.count.rank
        else _one(op.count, at[: op.count.rank], level.inside())
    )
    return clip(to_index(count), 0, op.shape[op.axis]) - 1 - at[op.axis]


def element(node: Node, at: Coordinates, level: LoopLevel) -> Element:
    """For every op but those in `fusion.reductions`."""
    match node:
        case ops.Elementwise():
            return simplify(node.with_operands((yield from each(node.operands, at, level))))
        case ops.View():
            return (yield Need(node.x, view_coordinates(node, at), level))
        case Result(op, which):
            return (yield Need(op, at, level))[which]
        case ops.Splat(bits):
            return ops.Splat(bits, scalar_type(node.dtype))
        case ops.Iota(_, axis):
            return from_index(at[axis], node.dtype)
        case ops.Pad(x, fill, low, _, interior):
            return (yield from padded(x, fill, low, interior, at, level))
        case ops.Prefix(x, axis, _, fill):
            inside = within((yield from length_bound(node, at, level)), 0, x.shape[axis])
            if isinstance(fill, ops.Undefined):  # `bound_loops` takes the mask away again
                return simplify(ops.Select(inside, (yield Need(x, at, level)), fill))
            return (yield from _choose(inside, _one(x, at, level), _one(fill, (), level)))
        case ops.Concat():
            return (yield from _concatenated(node, at, level))
        case ops.DynamicSlice(x, starts, sizes):
            firsts = yield from block_starts(starts, x.shape, sizes, level)
            return (yield Need(x, tuple(i + first for i, first in zip(at, firsts)), level))
        case ops.DynamicUpdateSlice():
            return (yield from _updated(node, at, level))
        case ops.Gather(x, indices, dims, sizes) if x.size:
            place, _ = yield from indexed_place(dims, indices, x.shape, sizes, at, level)
            scattered = sizes[-1:] == (1,) and not index.is_static(place[-1])
            return (
                yield Need(x, place, level._replace(weight=costs.IN_GATHER) if scattered else level)
            )
    assert isinstance(node, ops.Gather | ops.Undefined), f"{node} was not legalized"
    return ops.Splat(bytes(node.dtype.itemsize), scalar_type(node.dtype))
