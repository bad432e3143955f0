"""Value range analysis: a forward dataflow analysis, run on demand.

range_of(x)                      # .low .high .nan .is_finite .sign_is_clear .within(low, high)
facts_of(x).affine               # offset and one step for each axis, or None
facts_of(mask).exact_box(True)   # where the mask holds, on the facts' grid
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, MutableMapping, Sequence

from tensorweld.analysis import boxes, intervals
from tensorweld.analysis.boxes import AffineExpr, Digits
from tensorweld.analysis.facts import Facts, Piece, aligned
from tensorweld.analysis.intervals import Interval
from tensorweld.analysis.literals import facts_of_array
from tensorweld.analysis.pointwise import through_elementwise
from tensorweld.analysis.windows import whole, with_axis
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import Shape
from tensorweld.ir.walk import on_demand, topological


class RangeAnalysis:
    """Caches its facts. `assumed` bounds some values, such as induction variables."""

    def __init__(self, assumed: Mapping[Value, Interval] | None = None) -> None:
        self._known: MutableMapping[Value, Facts] = weakref.WeakKeyDictionary()
        for value, range_ in (assumed or {}).items():
            self._known[value] = Facts.uniform(boxes.unsplit(value.shape), range_)

    def facts(self, value: Value) -> Facts:
        known = self._known
        if found := known.get(value):
            return found
        for node, sources in on_demand(value, known, _sources):
            known[node] = _derive(node, [known[source] for source in sources])
        return known[value]


facts_of = RangeAnalysis().facts
"""What holds of a value whatever the parameters are."""


def range_of(value: Value) -> Interval:
    return facts_of(value).range


def _sources(value: Value) -> Sequence[Value]:
    """The values whose facts say something about this one."""
    if value.size == 0 or value.type.bounded:
        return ()
    sources: Sequence[Value] = ()
    match value:
        case ops.SlowPath() | ops.Lookup() | ops.Fma():
            pass
        case ops.Compare(ops.Min() | ops.Max(), ops.Splat()) if both := _each_compared(value):
            sources = (both,)
        case ops.Elementwise() | ops.View() | ops.Concat() | ops.Pad() | ops.DynamicUpdateSlice():
            sources = value.inputs
        case ops.Gather(x) | ops.DynamicSlice(x) | Result(ops.TopK(x), 0):
            sources = (x,)
        case Result(ops.Sort() as sort, index):
            sources = (sort.xs[index],)
        case Result(ops.Scatter() as op, index) if _only_picks(op.body, index):
            sources = op.xs[index], op.updates[index]
        case Result(ops.Reduce() as op, index) if _only_picks(op.body, index) or (
            op.monoid is ops.Add
        ):
            sources = op.xs[index], op.inits[index]
    return () if any(source.type.bounded for source in sources) else sources


def _each_compared(op: ops.Compare) -> Value | None:
    """max(i, j) < n as (i < n) and (j < n), which is a box where the maximum is not affine."""
    if not op.x.dtype.is_integer or op.direction in ("EQ", "NE"):
        return None
    first, second = (ops.Compare(x, op.y, op.direction) for x in op.x.inputs)
    return (
        first & second if (op.direction[0] == "L") == isinstance(op.x, ops.Max) else first | second
    )


def _only_picks(body: Region, index: int) -> bool:
    """Whether a combiner's result is always one of the two elements that it is given."""
    result = body.results[index]
    picking: tuple[type, ...] = (ops.Min, ops.Max)
    picking += (ops.And, ops.Or) if result.dtype.is_bool else ()
    conditions = {node.condition for node in body.nodes if isinstance(node, ops.Select)}
    own = body.params[index :: len(body.results)]
    return all(
        node in own or isinstance(node, (ops.Select, *picking))
        for node in topological([result], () if result.dtype.is_bool else conditions)
    )


def _derive(value: Value, sources: list[Facts]) -> Facts:
    digits = boxes.unsplit(value.shape)
    if value.size == 0 or value.type.bounded:
        return Facts.uniform(digits, intervals.full_range(value.dtype))
    match value:
        case ops.Splat():
            return Facts.uniform(digits, intervals.range_of_array(value.element, value.dtype))
        case ops.Constant():
            return facts_of_array(value.literal.array, value.dtype)
        case ops.Iota():
            return _iota(value)
        case Result(ops.TopK() as op, 1):
            return Facts.uniform(digits, Interval(0, op.inputs[0].shape[-1] - 1))
        case _ if not sources:
            return Facts.uniform(digits, intervals.full_range(value.dtype))
        case ops.Compare() if len(sources) == 1:
            return sources[0]
        case ops.Elementwise():
            return through_elementwise(value, sources)
        case ops.View() if not sources[0].is_uniform:
            return _view(value, sources[0])
        case ops.Concat():
            return _concat(value, sources)
        case ops.Pad() if value.x.size and not any(value.interior):
            x, fill = sources
            return _overlaid(Facts.uniform(digits, fill.range), x, value.low)
        case ops.DynamicUpdateSlice():
            return _update(value, *sources)
        case Result(ops.Reduce() as op) if op.monoid is ops.Add and not value.dtype.is_bool:
            return Facts.uniform(digits, _sum(op, sources[0].range, sources[1].range))
    return Facts.uniform(digits, intervals.hull(source.range for source in sources))


def _iota(iota: ops.Iota) -> Facts:
    digits, dtype, last = boxes.unsplit(iota.shape), iota.dtype, iota.shape[iota.axis] - 1
    if not intervals.counts_to(dtype, last):
        return Facts.uniform(digits, intervals.full_range(dtype))
    affine = AffineExpr(0, tuple(int(axis == iota.axis and last > 0) for axis in range(iota.rank)))
    return Facts(digits, (Piece.of_affine(whole(iota.shape), affine, dtype.is_float),))


def _sum(op: ops.Reduce, term: Interval, init: Interval) -> Interval:
    dtype = op.xs[0].dtype
    if dtype.is_integer and init == (0, 0, False, False):
        count = math.prod(op.xs[0].shape[axis] for axis in op.axes)
        total = Interval(term.low * count, term.high * count)
        if total.within(*dtype.limits):
            return total
    elif dtype.is_float and term.low >= 0 and init.sign_is_clear:
        return Interval(0.0, math.inf, term.nan or init.nan or dtype.bits < 16, term.minus_zero)
    return intervals.full_range(dtype)


def _view(view: ops.View, x: Facts) -> Facts:
    match view:
        case ops.Reshape():
            return x.reshaped(view.shape)
        case ops.Transpose():
            return _rearranged(x, view.shape, view.perm)
        case ops.Broadcast():
            source = {to: axis for axis, to in enumerate(view.dims) if view.x.shape[axis] > 1}
            return _rearranged(x, view.shape, [source.get(axis) for axis in range(view.rank)])
        case ops.Reverse():
            for axis in view.axes:
                x = _reindexed(x, axis, view.shape[axis], view.shape[axis] - 1, -1)
        case ops.Slice():
            for axis, extent in enumerate(view.shape):
                if extent < view.x.shape[axis]:
                    x = _reindexed(x, axis, extent, view.starts[axis], view.strides[axis])
    return Facts.of(x.digits, x.pieces)


def _rearranged(x: Facts, shape: Shape, sources: Sequence[int | None]) -> Facts:
    """Axis i of the result is axis `sources[i]` of x, or a new one."""
    digits = tuple((n,) if axis is None else x.digits[axis] for n, axis in zip(shape, sources))
    origins: list[int | None] = []
    for axis in sources:
        first = len(boxes.flatten(x.digits[:axis]))
        origins += [None] if axis is None else range(first, first + len(x.digits[axis]))
    everything = whole(boxes.flatten(digits))
    pieces = []
    for box, range_, affine in x.pieces:
        moved = tuple(span if at is None else box[at] for span, at in zip(everything, origins))
        if affine:
            steps = tuple(0 if at is None else affine.steps[at] for at in origins)
            affine = AffineExpr(affine.offset, steps)
        pieces.append(Piece(moved, range_, affine))
    return Facts(digits, tuple(pieces))


def _reindexed(x: Facts, axis: int, extent: int, start: int, stride: int = 1) -> Facts:
    """Position i along the axis is position `start + stride * i` of x. What x lacks is left out."""
    x = x.unsplit([axis])
    at = len(boxes.flatten(x.digits[:axis]))
    pieces = []
    for piece in x.pieces:
        first, last = piece.box[at][0] - start, piece.box[at][-1] - start
        first, last = (first, last) if stride > 0 else (last, first)
        span = range(max(-(-first // stride), 0), min(last // stride + 1, extent))
        affine = piece.affine
        if affine:
            steps = (*affine.steps[:at], affine.steps[at] * stride, *affine.steps[at + 1 :])
            affine = AffineExpr(affine.offset + affine.steps[at] * start, steps)
        if span:
            pieces.append(piece.moved(with_axis(piece.box, at, span), affine))
    digits: Digits = (*x.digits[:axis], (extent,), *x.digits[axis + 1 :])
    return Facts(digits, tuple(pieces))


def _concat(op: ops.Concat, parts: list[Facts]) -> Facts:
    parts = aligned([part for part in parts if part.shape[op.axis]], skip=[op.axis])
    pieces: list[Piece] = []
    start = 0
    for part in parts:
        placed = _reindexed(part, op.axis, op.shape[op.axis], -start)
        pieces += placed.pieces
        start += part.shape[op.axis]
    return Facts.of(placed.digits, pieces)


def _update(op: ops.DynamicUpdateSlice, x: Facts, block: Facts, *starts: Facts) -> Facts:
    lasts = (extent - size for extent, size in zip(op.shape, op.update.shape))
    corners = [[min(max(end, 0), last) for end in at.range[:2]] for at, last in zip(starts, lasts)]
    if op.update.size and all(low == high for low, high in corners):
        return _overlaid(x, block, [low for low, _ in corners])
    return Facts.uniform(boxes.unsplit(op.shape), intervals.hull((x.range, block.range)))


def _overlaid(base: Facts, block: Facts, corner: Sequence[int]) -> Facts:
    """The base with a block over it, which may overhang."""
    moved = [a for a, at in enumerate(corner) if at or block.shape[a] != base.shape[a]]
    base, block = aligned([base.unsplit(moved), block.unsplit(moved)], skip=moved)
    for axis in moved:
        block = _reindexed(block, axis, base.shape[axis], -corner[axis])
        if not block.pieces:
            return base
    covered = boxes.bounding_box([piece.box for piece in block.pieces])
    assert covered is not None
    rest = (p for box in boxes.subtract(whole(base.grid), covered) for p in base.within(box))
    return Facts.of(base.digits, [*block.pieces, *rest])
