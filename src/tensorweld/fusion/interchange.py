"""Loop interchange: a loop over a batch of independent lanes goes inside a loop over strips of it.

A strip's state then stays in cache, its loop ends when its own lanes do, and threads take whole
strips with no barrier between trips. This runs before the rules, which would disguise the masks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.fusion.independent_lanes import Lanes, active_lanes
from tensorweld.fusion.strips import Strip
from tensorweld.ir import ops
from tensorweld.ir.costs import LONG_ROW
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, scalar_type
from tensorweld.ir.walk import transform
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.indexing.updates import one_hot_axis

_FEWEST_TRIPS = 17  # a shorter loop is unrolled
_FEWEST_ROWS = 16
_WIDE_LANE = 64
"""Elements. Such a lane fills vectors by itself, and that many hide the latency of a chain."""
_MOST_STRIPS = 256
_STRIPS_TO_SPARE = 8
"""With so many, half as many still keep the threads busy."""
_INDEXED = 16
"""Elements. A smaller tensor is rewritten whole, which two threads must not do."""
_LEAST_WORK = 1 << 17
_WORK_TO_COPY = 16
"""For each element that is copied into a strip or out of it."""
_LARGEST_STRIP = 16 << 20
_LARGEST_SHARED_MATRIX = 128 << 10
"""Bytes. Each strip reads all of it on every trip, so it must stay in L2."""
_MOST_REPEATED = 1.25
"""The work that the lanes share is done again for each strip."""


def interchange(region: Region, donated: Iterable[int] = (), is_inner: bool = False) -> Region:
    """Outer loops are tried first. One that starts from a donated parameter stays in place."""
    in_place = {region.params[at] for at in donated}

    def visit(node: Node) -> Node | None:
        is_free = isinstance(node, While) and in_place.isdisjoint(node.inits)
        if isinstance(node, While) and is_free and (results := _interchanged(node, is_inner)):
            return Forward(tuple(results))
        if not isinstance(node, While | Case):
            return None
        is_repeated = is_inner or isinstance(node, While)
        return Forward(
            node.with_regions([interchange(x, (), is_repeated) for x in node.regions]).results
        )

    has_loops = any(isinstance(node, While | Case) for node in region.nodes)
    return Region(region.params, transform(region.results, visit)) if has_loops else region


def _has_effects(loop: While) -> bool:
    nodes = (x for region in loop.regions for x in region.all_nodes())
    return not all(x.regions or isinstance(x, ops.Barrier) or is_pure(x) for x in nodes)


def _interchanged(loop: While, is_inner: bool) -> Sequence[Value] | None:
    extents = Counter(n for x in loop.inits for n in x.shape[:2] if n >= 2 * _FEWEST_ROWS)
    trips = loop_info(loop).max_trip_count if extents else 0
    if trips is None and is_inner and not active_lanes(loop):
        return None  # such as the stages of a Runge-Kutta step, which are few
    if (trips is not None and trips < _FEWEST_TRIPS) or _has_effects(loop):
        return None
    if (whole := work(loop, in_place=True)) < _LEAST_WORK:
        return None
    for extent, _ in extents.most_common(2):
        lanes = Lanes(extent)
        if set(lanes.axes_of(loop) or [None]) != {None} and (rows := _rows(loop, lanes, whole)):
            return _over_strips(loop, lanes, rows)
    return None


def _rows(loop: While, lanes: Lanes, whole: int) -> int | None:
    """How many lanes a strip should have, if strips pay. `whole` is the loop's work."""
    extent, cut = lanes.extent, [x for x, axis in lanes.operands(loop) if axis is not None]
    matrix_bytes = _shared_matrix_bytes(lanes)
    if matrix_bytes > _LARGEST_SHARED_MATRIX or whole < _WORK_TO_COPY * sum(x.size for x in cut):
        return None
    if any(map(_is_sparse_update, loop.body.results, lanes.axes_of(loop) or ())):
        return None
    most = min(extent // 2, _LARGEST_STRIP * extent // max(sum(x.type.nbytes for x in cut), 1))
    rows = _fewest_rows(loop, lanes, matrix_bytes > 0)
    while rows <= most:
        strip = _one_strip(loop, lanes, Strip(parameters([scalar_type(I32)])[0], rows), None)
        if work(strip, in_place=True) * -(-extent // rows) <= _MOST_REPEATED * whole:
            return _dividing(extent, rows)
        rows *= 2
    return None


def _is_sparse_update(x: Value, axis: int | None) -> bool:
    """Whether a mask picks one lane, or some rows of lanes. The rest will cost nothing."""
    if axis is None or not isinstance(x, ops.Select):
        return False
    if (picked := one_hot_axis(x)) and picked[0] == axis:
        return True
    if not isinstance(mask := x.condition, ops.Broadcast):
        return False
    return max(mask.varying_axes, default=axis) < axis and x.shape[axis] >= LONG_ROW


def _shared_matrix_bytes(lanes: Lanes) -> int:
    """Of the operands of products that every lane reads whole."""
    products = (
        xs for cuts in lanes.cuts.values() for (x, _), xs in cuts.items() if isinstance(x, ops.Dot)
    )
    shared = {x for operands in products for x, axis in operands if axis is None}
    return sum(x.type.nbytes for x in shared)


def _fewest_rows(loop: While, lanes: Lanes, shares_matrix: bool) -> int:
    """Enough to fill vectors, to reuse a shared matrix, and to keep the strips few."""
    extent, carries = lanes.extent, zip(loop.body.params, lanes.axes_of(loop) or ())
    widths = (_size_read(loop, x) // extent for x, axis in carries if axis is not None)
    inner = (x for x in loop.body.all_nodes() if isinstance(x, While))
    chains = (y.size // extent for x in inner for y in x.inits if extent in y.shape)
    is_wide = min([*widths, *chains]) >= _WIDE_LANE
    rows = 1 if is_wide and not shares_matrix else _FEWEST_ROWS
    while not is_wide and rows < _WIDE_LANE and extent >= _STRIPS_TO_SPARE * rows:
        rows *= 2
    while extent > _MOST_STRIPS * rows:
        rows *= 2
    return rows


def _size_read(loop: While, carry: Value) -> int:
    """Of a carry that is indexed, a trip takes only a part."""
    readers = loop_info(loop).users.get(carry, ())
    parts = (x.size for x in readers if isinstance(x, ops.DynamicSlice | ops.Gather))
    return max(parts, default=carry.size)


def _dividing(extent: int, rows: int) -> int:
    """Up to twice the rows, if that many suit vectors and make strips that do not overlap."""
    divisors = [n for n in range(rows, min(2 * rows, extent // 2 + 1)) if extent % n == 0]
    suited = (n for n in divisors if n % 4 == 0 or n > _WIDE_LANE)
    return min(suited, key=lambda n: n % 8 > 0, default=rows)


def _one_strip(loop: While, lanes: Lanes, strip: Strip, inputs: Sequence[Value] | None) -> Node:
    wholes, axes = zip(*lanes.operands(loop))
    cut = [x if axis is None else strip.cut(x, axis) for x, axis in zip(inputs or wholes, axes)]
    return lanes.strip(loop, strip, cut)


def _over_strips(loop: While, lanes: Lanes, rows: int) -> Sequence[Value]:
    """The last strip may overlap the one before it, but each has a place of its own to write to."""
    extent, axes = lanes.extent, lanes.axes_of(loop) or ()
    count = -(-extent // rows)
    shapes = [
        (max(count, _INDEXED), *x.shape)
        if axis is None
        else (*x.shape[:axis], count * rows, *x.shape[axis + 1 :])
        for x, axis in zip(loop.inits, axes)
    ]

    def body(number: Value, *rest: Value) -> Sequence[Value]:
        place = Strip(number * rows, rows)
        start = (
            ops.Min(place.start, ops.scalar(extent - rows, I32)) if extent % rows else place.start
        )
        (start,) = ops.Barrier((start,)).results  # or the rules would batch the strips again
        inner = _one_strip(loop, lanes, Strip(start, rows), rest[len(axes) :])
        assert isinstance(inner, While)
        nexts = [number + 1]
        for stacked, x, axis in zip(rest, inner.results, axes):
            at = Strip(number, 1) if axis is None else place
            block = ops.reshape(x, (1, *x.shape)) if axis is None else x
            nexts.append(ops.DynamicUpdateSlice(stacked, block, at.starts(stacked, axis or 0)))
        return nexts

    def joined(stacked: Value, axis: int | None) -> Value:
        if axis is None:
            return ops.reshape(ops.slice_axis(stacked, 0, 0, 1), stacked.shape[1:])
        last, end = extent // rows * rows, count * rows
        spans = (0, last), (end - extent % rows, end)
        return ops.concat([ops.slice_axis(stacked, axis, *x) for x in spans if x[0] < x[1]], axis)

    inits = [ops.Undefined(x.type.with_shape(shape)) for x, shape in zip(loop.inits, shapes)]
    captures = [x for x, _ in lanes.operands(loop)]
    outer = While.of([ops.scalar(0, I32), *inits], captures, lambda n, *_: n < count, body)
    return [*map(joined, outer.results[1:], axes)]
