"""Decomposes pads, concatenations and static updates into pieces, and rebuilds from pieces."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from tensorweld.analysis.boxes import Box
from tensorweld.analysis.dynamic_windows import dynamic_window, static_window
from tensorweld.analysis.index_maps import ViewStep
from tensorweld.analysis.piecewise import (
    Origin,
    Piece,
    bounds,
    clipped,
    translated,
    uncovered,
    visible,
)
from tensorweld.analysis.windows import relative, shape_of, whole, window_of, with_axis
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, DType, scalar_type
from tensorweld.rewrites.builders import pad_into, slice_of, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import cost_delta, improves
from tensorweld.rewrites.movement.propagation import commuted
from tensorweld.rewrites.movement.slice_producers import places_of

MOST_PIECES = 10
JOINS = ops.Pad, ops.Concat, ops.DynamicUpdateSlice


def fill_of(x: Value) -> Value | None:
    """The scalar that every element of x is."""
    if isinstance(x, ops.Splat):
        return ops.Splat(x.bits, scalar_type(x.dtype))
    return x.x if isinstance(x, ops.Broadcast) and not x.x.rank else None


def behind_view(x: Value) -> Value:
    return x.x if isinstance(x, ops.Reshape | ops.Transpose) else x


def _parts(x: Value) -> list[tuple[Box, Value]] | None:
    """Where each operand lands, later ones on top. A scalar fills its box."""
    match x:
        case ops.Pad(source, fill, _, _, interior) if not any(interior):
            return [(whole(x.shape), fill), (places_of(x), source)]
        case ops.Concat(parts, axis) if len(parts) <= MOST_PIECES:
            ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
            spans = itertools.starmap(range, itertools.pairwise(ends))
            return [(with_axis(whole(x.shape), axis, s), part) for s, part in zip(spans, parts)]
        case ops.DynamicUpdateSlice(base, update) if box := static_window(dynamic_window(x)):
            return [(whole(x.shape), base), (box, update)]
        case ops.Reshape(join) | ops.Transpose(join) if isinstance(join, JOINS):
            inner = commuted(join, ViewStep.of(x))
            return inner and _parts(inner.build([view_of(*operand) for operand in inner.operands]))
    return None


def _origin(x: Value, box: Box) -> Origin:
    if fill := x if not x.rank else fill_of(x):
        return Origin(fill, None)
    starts = (0,) * x.rank
    if isinstance(x, ops.Slice) and all(len(s) == 1 or s.step == 1 for s in window_of(x)):
        starts, x = x.starts, x.x
    return Origin(x, tuple(start - span.start for start, span in zip(starts, box)))


def dies_with_its_user(x: Value, context: Context) -> bool:
    join = behind_view(x)
    return isinstance(join, JOINS) and context.used_once(x) and context.used_once(join)


def pieces_of(x: Value, context: Context, depth: int, always: int = 0) -> list[Piece] | None:
    """x as at most `MOST_PIECES` pieces, opening `depth` levels of the joins that only it uses.

    The first `always` levels are opened whoever else uses them.
    """
    everything = whole(x.shape)
    pieces: list[Piece] = []
    pending = [(everything, everything, x, depth)]
    while pending and len(pieces) + len(pending) <= MOST_PIECES:
        box, region, value, levels = pending.pop()
        opens = levels and (depth - levels < always or dies_with_its_user(value, context))
        if not (parts := _parts(value) if opens and value.rank else None):
            pieces.append((region, _origin(value, box)))
            continue
        for place, part in reversed(parts):
            place = translated(place, (span.start for span in box))
            pending += [
                (place, left, part, levels - 1) for left, _ in clipped([(place, 0)], region)
            ]
    return None if pending else pieces


def value_of(origin: Origin, box: Box) -> Value:
    if origin.shift is None:
        return ops.broadcast(origin.source, shape_of(box))
    return slice_of(origin.source, origin.window(box))


class _Builder:
    def __init__(self, index_type: DType) -> None:
        self._index_type = index_type
        self._firsts: dict[tuple[Box, tuple[Piece, ...]], Value | None] = {}

    def first(self, region: Box, pieces: Sequence[Piece]) -> Value | None:
        if (key := (region, tuple(pieces))) not in self._firsts:
            self._firsts[key] = next(self.candidates(region, pieces), None)
        return self._firsts[key]

    def candidates(self, region: Box, pieces: Sequence[Piece]) -> Iterator[Value]:
        """Values of the region, which the pieces cover, the likeliest to be shortest first."""
        pieces = clipped(pieces, region)
        shown = visible(pieces[-1:] if pieces and pieces[-1][0] == region else pieces)
        pieces = [piece for piece in pieces if piece[1] in shown]
        if len(shown) == 1:
            yield value_of(pieces[0][1], region)
            return
        reach = {origin: bounds(boxes) for origin, boxes in shown.items()}
        backgrounds = {
            origin: inner
            for origin in shown
            if origin.reaches(region)
            and (inner := bounds(box for o, box in reach.items() if o != origin)) != region
        }
        for origin, inner in backgrounds.items():
            if origin.shift is None and (x := self.first(inner, pieces)):
                yield pad_into(x, origin.source, relative(region, inner), shape_of(region))
        yield from self._concatenations(region, pieces, list(reach.values()))
        for origin, inner in backgrounds.items():
            if origin.shift is not None:
                yield from self._updates(region, [(region, origin)], inner, pieces)
        if len(in_one := [boxes[0] for boxes in shown.values() if len(boxes) == 1]) < len(shown):
            yield from self._concatenations(region, pieces, in_one)
        *rest, top = pieces
        if not uncovered(region, (box for box, _ in rest)):
            yield from self._updates(region, rest, top[0], [top])

    def _concatenations(
        self, region: Box, pieces: Sequence[Piece], unbroken: Sequence[Box]
    ) -> Iterator[Value]:
        """Cut along each axis in turn, at every edge that crosses none of the unbroken boxes."""
        for axis, span in enumerate(region):
            spans = [box[axis] for box in unbroken]
            edges = {edge for own in (span, *spans) for edge in (own.start, own.stop)}
            cuts = sorted(at for at in edges if not any(s.start < at < s.stop for s in spans))
            if len(cuts) > 2:
                boxes = (with_axis(region, axis, range(*ends)) for ends in itertools.pairwise(cuts))
                parts = tuple(part for box in boxes if (part := self.first(box, pieces)))
                if len(parts) == len(cuts) - 1:
                    yield ops.Concat(parts, axis)

    def _updates(
        self, region: Box, below: Sequence[Piece], box: Box, above: Sequence[Piece]
    ) -> Iterator[Value]:
        if (base := self.first(region, below)) and (update := self.first(box, above)):
            dtype = self._index_type if max(base.shape) <= self._index_type.limits[1] else I64
            starts = tuple(ops.scalar(span.start, dtype) for span in relative(region, box))
            yield ops.DynamicUpdateSlice(base, update, starts)


def rebuilt_from_pieces(
    op: Value,
    pieces: Sequence[Piece],
    context: Context,
    finish: Callable[[Value], Value] = lambda joined: joined,
) -> Value | None:
    """The cheapest value made of these pieces and then finished, if it is better than op."""
    updates = (x for x in (op, *op.inputs) if isinstance(x, ops.DynamicUpdateSlice))
    builder = _Builder(next((start.dtype for update in updates for start in update.starts), I64))
    candidates = map(finish, dict.fromkeys(builder.candidates(whole(op.shape), pieces)))
    better = [new for new in candidates if improves(op, new, context)]
    return min(better, key=lambda new: cost_delta(op, new, context), default=None)
