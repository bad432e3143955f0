"""Turns scatter-adds into segmented sums, which threads can share and registers can accumulate.

That needs the entries of each row together, which is so in one of three ways. A CSR matrix comes
with its row starts. Indices that a loop never changes are sorted once, before it, by an inspector.
Others are tested in each call, and keep their scatter unless they prove to be in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.accumulation import SHORT_CHAIN
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.location import located
from tensorweld.ir.node import Forward, Node, Parameter, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BF16, F16, F32, F64, I32, I64, Shape
from tensorweld.ir.walk import rebuild, topological
from tensorweld.rewrites.control.editors import editor_of
from tensorweld.rewrites.costs import is_speculable

_REPAYS_A_PLAN = 6
"""The executions for which indices must stay the same. A loop of unknown length has so many."""
_UNPLANNED = 16
"""How many times as many entries it takes to repay a test for order, and the code for both ways."""
_WIDE_ROW = 8
_LONG_ROW, _BEYOND_L2 = 256, 1 << 17
_SHORT_SEGMENT = 32
"""With fewer elements, finding a segment's ends costs more than scattering its terms."""
_ROWS_IN_AN_ENTRY = 2
"""A segmented sum visits every row, which a scatter of few entries must not."""


def with_segmented_sums(main: Region, numerics: Numerics, thresholds: Thresholds | None) -> Region:
    """Without `thresholds`, the target has none, and this only decomposes `SegmentIds`."""
    if thresholds and numerics.reorders:
        rewriter = _Rewriter(thresholds.segment_entries)
        main = rewriter.region(main, dict.fromkeys(main.params, 1), 1)
    if any(isinstance(node, ops.SegmentIds) for node in main.all_nodes()):
        return main.transform(lambda x: x.decompose() if isinstance(x, ops.SegmentIds) else None)
    return main


class _Terms(NamedTuple):
    """A scatter's updates as the operands of a `SegmentSum`."""

    weights: tuple[Value, ...]
    columns: tuple[Value, ...]
    table: Value
    fills: bool = False


def _bare(x: Value) -> Value:
    """Beneath the hints and reshapes. It still has one row for each entry, in the same order."""
    while isinstance(x, ops.Reshape) or ops.is_hint(x):
        x = x.x
    return x


def _per_entry(x: Value, entries: int) -> Value | None:
    """As a list, if it is the same along each row."""
    if (x := _bare(x)).size != entries and isinstance(x, ops.Broadcast):
        kept = {axis: n for axis, n in zip(x.dims, x.x.shape) if n > 1}
        for rank in range(max(kept, default=-1) + 1, x.rank):
            if math.prod(lanes := x.shape[:rank]) == entries:
                x = ops.broadcast(ops.reshape(x.x, kept.values()), lanes, kept)
                break
    return ops.reshape(x, (entries,)) if x.size == entries else None


def _rows_first(x: Value, dims: ops.IndexingDims, sizes: Sequence[int]) -> Value | None:
    """With the indexed axis first, if each index picks all that there is along the others."""
    if len(dims.indexed) != 1 or dims.operand_batch:
        return None
    order = _indexed_first(dims, x.rank)
    is_whole = [sizes[axis] for axis in order] == [1, *(x.shape[axis] for axis in order[1:])]
    return ops.transpose(x, order) if is_whole else None


def _indexed_first(dims: ops.IndexingDims, rank: int) -> Shape:
    return *dims.indexed, *ops.other_axes(rank, dims.indexed)


def _lanes_first(dims: ops.IndexingDims, rank: int) -> Shape:
    return *ops.other_axes(rank, dims.window), *dims.window


def _transposed(x: Value, perm: Shape, depth: int = 2) -> Value:
    """Pushed up to the gather of a sparse product, whose batch `vmap` puts first."""
    shape = tuple(x.shape[axis] for axis in perm)
    if perm == tuple(range(x.rank)):
        return x
    if isinstance(x, ops.Splat):
        return ops.broadcast(x, shape)
    if isinstance(x, ops.Broadcast):
        return ops.broadcast(x.x, shape, map(perm.index, x.dims))
    if isinstance(x, ops.Gather) and perm == _lanes_first(x.dims, x.rank):
        window = tuple(range(x.rank - len(x.dims.window), x.rank))
        return ops.Gather(x.x, x.indices, x.dims._replace(window=window), x.sizes)
    if isinstance(x, ops.Mul | ops.Select) and depth and all(y.rank for y in x.inputs):
        moved: Value = x.with_operands([_transposed(y, perm, depth - 1) for y in x.inputs])
        return moved
    return ops.transpose(x, perm)


def _index_list(indices: Value) -> Value | None:
    if indices.dtype.limits[1] > I64.limits[1]:
        return None
    dtype = I32 if indices.dtype.limits[1] <= I32.limits[1] else I64
    return ops.convert(ops.reshape(indices, (indices.size,)), dtype)


def _gathered(x: Value, entries: int) -> _Terms | None:
    """`table[columns]`, perhaps under a mask."""
    if isinstance(x := _bare(x), ops.Select) and ops.is_plus_zero(x.if_false):
        mask, inner = _per_entry(x.condition, entries), _gathered(x.if_true, entries)
        if not mask or not inner or inner.fills or inner.table.shape[0] > I32.limits[1]:
            return None
        (columns,), last = inner.columns, inner.table.shape[0] - 1
        inside = ops.Clamp(ops.splat(0, columns.type), columns, ops.splat(last, columns.type))
        return inner._replace(columns=(ops.where(mask, inside, -1),), fills=True)
    if not isinstance(x, ops.Gather) or _lanes_first(x.dims, x.rank) != tuple(range(x.rank)):
        return None
    table, listed = _rows_first(x.x, x.dims, x.sizes), _index_list(x.indices)
    if not table or not listed or listed.size != entries:
        return None
    if table.shape[0] > _ROWS_IN_AN_ENTRY * entries and not _is_stored(table):
        return None  # The gather computes only the rows that it reads.
    return _Terms((), (listed,), ops.reshape(table, (table.shape[0], x.size // entries)))


def _sparse_product(updates: Value, entries: int) -> _Terms | None:
    if isinstance(product := _bare(updates), ops.Mul):
        for factor, other in product.inputs, product.inputs[::-1]:
            if (found := _gathered(other, entries)) and (weights := _per_entry(factor, entries)):
                return found._replace(weights=(weights,))
    return _gathered(updates, entries)


def _starts_of(ids: Value) -> Value | None:
    """The padder's mask drops only entries that are in no segment anyway."""
    match ids:
        case ops.SegmentIds(starts):
            return starts
        case ops.Reshape(inner) | ops.Convert(inner) if ids.dtype in (inner.dtype, I64):
            return _starts_of(inner)
        case ops.Prefix(inner, _, _, fill) if ops.is_hint(ids) or fill is ops.scalar(-1, ids.dtype):
            return _starts_of(inner)
    return None


def _is_stored(x: Value) -> bool:
    """Whether a branch can capture it without losing any fusion."""
    return isinstance(_bare(x), Parameter | Result | ops.Constant | ops.Weight | ops.Dot)


def _may_hoist(node: Node) -> bool:
    return isinstance(node, ops.SegmentPlan) or is_speculable(node)


def _sum(x: Value, starts: Value, targets: tuple[Value, ...], terms: _Terms) -> Value:
    initial = () if ops.is_plus_zero(x) else (ops.reshape(x, (x.shape[0], terms.table.shape[1])),)
    return ops.reshape(ops.SegmentSum(initial, starts, targets, *terms).results[0], x.shape)


class _Rewriter:
    def __init__(self, least_entries: int) -> None:
        self._least_entries = least_entries
        self._once: set[Node] = set()
        """What is to be hoisted as far as it will go."""

    def region(self, region: Region, repeats: Mapping[Node, float], runs: float) -> Region:
        """Of the region's `runs` in a call, `repeats` in a row see one value of each parameter."""
        new: dict[Node, Any] = {}
        known = dict(repeats)

        def repeats_of(root: Node) -> float:
            for node in topological([root], known):
                least = min((known[x] for x in node.operands), default=runs)
                known[node] = least if least > 1 and _may_hoist(node) else 1
            return known[root]

        for old in region.nodes:
            with located(old.location):
                node = rebuild(old, [new[x] for x in old.operands])
                if isinstance(node, ops.While | ops.Case):
                    node = self._nested(node, [*map(repeats_of, node.inputs)], runs)
                elif isinstance(node, ops.Scatter) and (found := self._scatter(node, repeats_of)):
                    summed = Forward((found,))
                    node = summed if should_run(OptKind.CANONICALIZE, node, summed) else node
            new[old] = node
        return Region(region.params, tuple(new[x] for x in region.results))

    def _nested(self, op: ops.While | ops.Case, repeats: Sequence[float], runs: float) -> Node:
        if not any(isinstance(x, ops.Scatter) for each in op.regions for x in each.all_nodes()):
            return op
        if isinstance(op, ops.While):
            most = loop_info(op).max_trip_count
            trips = _REPAYS_A_PLAN if most is None else max(most, 1)
            inside = [1.0] * len(op.inits) + [trips * n for n in repeats[len(op.inits) :]]
            runs *= trips
        else:
            inside = list(repeats[1:])
        regions = [self.region(x, dict(zip(x.params, inside)), runs) for x in op.regions]
        summed: ops.While | ops.Case = op.with_regions(regions)
        if self._once.isdisjoint(node for region in regions for node in region.nodes):
            return summed
        editor = editor_of(summed)
        fixed = {x for x, n in zip(editor.bindings, inside) if n > 1}
        values = []
        for node in topological(editor.roots):
            is_ready = not isinstance(node, Parameter) and fixed.issuperset(node.operands)
            if is_ready and _may_hoist(node):
                fixed.add(node)
                values += [node] if node in self._once and isinstance(node, Value) else []
        self._once.update(hoisted := editor.hoist(values))
        editor.replace(dict(zip(values, map(editor.capture, hoisted))))
        return Forward(tuple(editor.results()))

    def _scatter(self, op: ops.Scatter, repeats_of: Callable[[Node], float]) -> Value | None:
        updates = op.updates[0]
        if op.monoid is not ops.Add or op.unique or updates.dtype not in (F16, BF16, F32, F64):
            return None
        if not updates.size or not (x := _rows_first(op.xs[0], op.dims, op.sizes)):
            return None
        rows = _transposed(updates, _lanes_first(op.dims, updates.rank))
        is_moved = rows is not updates or x is not op.xs[0]
        if is_moved and not _sparse_product(rows, op.indices.size):
            return None
        if updates.dtype.is_narrow:
            found = _row_by_row(x, op.indices, rows)
        else:
            found = self._segmented(x, op.indices, rows, repeats_of)
        return found and ops.transpose(
            found, map(_indexed_first(op.dims, x.rank).index, range(x.rank))
        )

    def _segmented(
        self, x: Value, indices: Value, updates: Value, repeats_of: Callable[[Node], float]
    ) -> Value | None:
        entries = indices.size
        starts, ids, count = _starts_of(indices), _index_list(indices), x.shape[0]
        starts = starts if starts and starts.size == count + 1 else None
        is_large = updates.size >= self._least_entries and count <= _ROWS_IN_AN_ENTRY * entries
        if not ids or not (starts or is_large) or not 1 < entries < I32.limits[1] // 2:
            return None
        product, width = _sparse_product(updates, entries), updates.size // entries
        whole = _Terms((), (), ops.reshape(updates, (entries, width)))
        if not product and width >= _WIDE_ROW and not _is_stored(updates):
            return None  # The scatter computes each row of updates in vectors, and stores none.
        terms = product or whole
        are_fixed = all(repeats_of(y) >= _REPAYS_A_PLAN for y in (*terms.weights, *terms.columns))
        if is_large and repeats_of(ids) >= _REPAYS_A_PLAN and (are_fixed or not starts):
            return self._planned(x, ids, terms if are_fixed or width >= _WIDE_ROW else whole)
        if starts:
            return _sum(x, starts, (), terms)
        is_at_hand = all(map(_is_stored, terms.weights if product else [terms.table]))
        is_short = (not product or width == 1) and updates.size < _SHORT_SEGMENT * count
        if is_at_hand and not is_short and updates.size >= _UNPLANNED * self._least_entries:
            return _if_sorted(x, ids, terms)
        return None

    def _planned(self, x: Value, ids: Value, terms: _Terms) -> Value:
        order, starts, targets, *_ = ops.SegmentPlan(ids, x.shape[0]).results
        weights = tuple(ops.take(each, order) for each in terms.weights)
        columns = tuple(ops.take(each, order) for each in terms.columns) or (order,)
        self._once.update((starts, targets, order, *weights, *columns))
        return _sum(x, starts, (targets,), terms._replace(weights=weights, columns=columns))


def _row_by_row(x: Value, indices: Value, updates: Value) -> Value | None:
    """For 16-bit floats: a loop whose f32 accumulator is one long row, and not all of x."""
    count, entries, ids = x.shape[0], indices.size, _index_list(indices)
    is_dense = ops.is_plus_zero(x) or count <= _ROWS_IN_AN_ENTRY * entries
    if not ids or not is_dense or not SHORT_CHAIN < entries <= _WIDE_ROW * count:
        return None
    if x.size < max(_LONG_ROW * count, _BEYOND_L2) or max(count, entries) >= I32.limits[1]:
        return None
    order, starts, targets, *_ = ops.SegmentPlan(ids, count).results
    segments = ops.add_to_rows(ops.full((count,), 0, I32), targets, ops.iota((count,), 0))

    def add(entry: Value, total: Value, end: Value, order: Value, rows: Value) -> Sequence[Value]:
        return entry + 1, total + ops.widened(
            ops.dynamic_index(rows, ops.dynamic_index(order, entry))
        )

    def sum_row(at: Value, sums: Sequence[Value], read: Sequence[Value]) -> Sequence[Value]:
        segments, starts, order, rows, *initial = read
        segment = ops.dynamic_index(segments, at)
        first, end = (ops.dynamic_index(starts, segment + n) for n in (0, 1))
        total = (
            ops.widened(ops.dynamic_index(initial[0], at))
            if initial
            else ops.full(x.shape[1:], 0, F32)
        )
        loop = ops.While.of((first, total), (end, order, rows), lambda n, _, end, *__: n < end, add)
        return [ops.dynamic_update_index(sums[0], at, ops.convert(loop.results[1], x.dtype))]

    rows = ops.reshape(updates, (entries, *x.shape[1:]))
    read = segments, starts, order, rows, *([] if ops.is_plus_zero(x) else [x])
    return ops.fori_loop(count, [ops.Undefined(x.type)], read, sum_row)[0]


def _first_entries(ids: Value, count: int) -> Value:
    """The starts of sorted ids' segments: by a binary search for each, unless they are short."""
    if ids.size < _SHORT_SEGMENT * count:
        # Each entry says that the next segment starts after it. Empty ones start where others end.
        first, last = ops.splat(-1, ids.type), ops.splat(count, ids.type)
        following, after = ops.Clamp(first, ids, last) + 1, ops.iota(ids.shape, 0, I32) + 1
        blank, dims = ops.full((count + 1,), 0, I32), ops.IndexingDims((), (0,), (0,), 1)
        (ends,) = ops.Scatter(overwriting(I32), (blank,), following, (after,), dims).results
        return ops.cumulative(ops.Max, ends, 0)
    wanted, left = ops.iota((count + 1,), 0, ids.dtype), ids.size
    starts: Value = ops.full(wanted.shape, 0, I32)
    while left:
        step = -(-left // 2)
        starts = ops.where(ops.take(ids, starts + (step - 1)) < wanted, starts + step, starts)
        left -= step
    return starts


def _if_sorted(x: Value, ids: Value, terms: _Terms) -> Value:
    entries = ids.size
    pairs = ops.slice_axis(ids, 0, 0, entries - 1) <= ops.slice_axis(ids, 0, 1, entries)
    read = ids, *terms.weights, *terms.columns, terms.table, *([] if ops.is_plus_zero(x) else [x])
    captures = tuple(dict.fromkeys(read))
    params = parameters(each.type for each in captures)
    own = dict[Value, Value](zip(captures, params))
    weights, columns = (tuple(own[each] for each in field) for field in terms[:2])
    x, ids, table = own.get(x, x), own[ids], own[terms.table]
    updates = ops.take(table, columns[0]) if columns else table
    if terms.fills:
        updates = ops.where(ops.broadcast_leading(columns[0] >= 0, updates.shape), updates, 0)
    for each in weights:
        updates = ops.broadcast_leading(each, updates.shape) * updates
    scattered = ops.add_to_rows(x, ids, ops.reshape(updates, (entries, *x.shape[1:])))
    summed = _sum(
        x, _first_entries(ids, x.shape[0]), (), _Terms(weights, columns, table, terms.fills)
    )
    branches = tuple(Region(params, (result,)) for result in (scattered, summed))
    return ops.Case(ops.reduce(ops.And, pairs, (0,)), captures, branches).results[0]
