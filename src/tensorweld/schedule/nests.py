"""Builds a stage's loop nest from its plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorweld.ir import index, loops, ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.index import Axis, Clip, Index, Within
from tensorweld.ir.kernel import Reduction, Stage
from tensorweld.ir.loops import Carry, Element, For, If, Part, Scope, Statement, Store, lanes
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution, Tensor, new_variable
from tensorweld.ir.types import F32
from tensorweld.schedule.estimate import stride_between_cuts, total_cost
from tensorweld.schedule.plan import Plan

_MOST_CUTS = 8

Point = dict[Any, Value]
"""What each axis and variable stands for in one unrolled copy of the body."""
Totals = dict[tuple[int, int, int], Sequence[Value]]
"""Running values, by vector width, point and reduction."""
Folded = tuple[list[Statement], Totals]


def seams(stage: Stage, axis: Axis) -> list[int]:
    """Where along the axis a piece of a pad, a concatenation or an update begins or ends."""
    cuts: set[int] = set()
    for node in stage.nodes:
        if isinstance(node, Within | Clip) and (stride := stride_between_cuts(node.x, axis)):
            rest = node.x - axis * stride
            low, high = node.low - rest.lo, node.high - rest.hi
            edges = (low, high + 1) if stride > 0 else (high, low - 1)
            cuts.update(-(-edge // stride) for edge in edges)
    inside = sorted(cut for cut in cuts if 0 < cut < axis.extent)
    return inside if len(inside) <= _MOST_CUTS else []


def _across(reduction: Reduction, vectors: Sequence[Value], width: int) -> Sequence[Value]:
    """Combine all the lanes, by halving."""
    odd = []
    while width > 1:
        half = width // 2
        if width % 2:
            odd.append([Part(vector, width - 1, 1) for vector in vectors])
        halves = (Part(vector, start, half) for start in (0, half) for vector in vectors)
        vectors, width = reduction.body.inline(*halves), half
    for lane in odd:
        vectors = reduction.body.inline(*vectors, *lane)
    return vectors


class NestBuilder:
    def __init__(self, stage: Stage, plan: Plan, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        stops_exactly = len(stage.live_axes) == 1 and all(
            axis is not plan.vector and plan.steps.get(axis, 1) == 1 for axis in stage.live_axes
        )
        self._stage, self._plan = stage.unguarded if stops_exactly else stage, plan
        self._seams = seams(stage, plan.vector) if plan.vector else []
        self._is_across = plan.vector in stage.over
        self._over = sorted(stage.over, key=lambda axis: axis is plan.vector)

    def build(self) -> Statement:
        return Scope(self._nest(self._plan.order, [{}], 1))

    def _stretches(self, axis: Axis) -> Iterator[tuple[int, int, int, Index | None]]:
        """Each loop's start, trip count and step, and its dynamic trip count if it has one."""
        cuts = [0, *(self._seams if axis is self._plan.vector else ()), axis.extent]
        for span in itertools.pairwise(cuts):
            for start, trips, step in loops.strip_mine(*span, self._plan.steps.get(axis, 1)):
                yield start, trips, step, self._live_trips(axis, start, trips, step)

    def _live_trips(self, axis: Axis, start: int, trips: int, step: int) -> Index | None:
        live, axes = self._stage.live, self._stage.live_axes
        if not live or axis not in axes or not all((live.stride(x) or 0) < 0 for x in axes):
            return None
        stride = -(live.stride(axis) or 0)
        last = Substitution(dict.fromkeys(axes, index.ZERO))(live) - start * stride
        return index.clip(last // (step * stride) + 1, 0, trips)

    def _places(self, axis: Axis, first: Index, step: int) -> list[Index]:
        if axis is self._plan.vector:
            return [first + lanes(step)]
        return [first + offset for offset in range(step)]

    def _nest(self, axes: Sequence[Axis], points: list[Point], width: int) -> list[Statement]:
        if not axes:
            return (self._reduce if self._stage.reductions else self._write)(points, width)
        axis, statements = axes[0], list[Statement]()
        for start, trips, step, live in self._stretches(axis):
            trip = index.new_axis(trips)
            places = self._places(axis, trip * step + start, step)
            copies = [{**point, axis: place} for point in points for place in places]
            body = self._nest(axes[1:], copies, step if axis is self._plan.vector else width)
            statements += [For(trip, body, (), live)] if trips > 1 or live else body
        return statements

    def _write(self, points: Sequence[Point], width: int) -> list[Statement]:
        statements: list[Statement] = []
        writes = self._stage.writes
        for point in points:
            olds = {w.old: new_variable(w.old.dtype, [lanes(width)]) for w in writes if w.old}
            at = Substitution({**point, **olds})
            body: list[Statement] = [
                loops.Read(olds[w.old], w.tensor, at(w.offset)) for w in writes if w.old
            ]
            body.append(Store(tuple(Element(w.tensor, at(w.offset), at(w.value)) for w in writes)))
            guard = at(writes[0].guard)
            if not isinstance(guard, ops.Splat):
                statements.append(If(guard, body))
            elif guard.value:
                statements += body
        return self._as_blocks(statements)

    def _as_blocks(self, statements: list[Statement]) -> list[Statement]:
        """Stores that are made together can be transposed together."""
        stores = [statement for statement in statements if isinstance(statement, Store)]
        if not self._plan.transposes or not stores or len(stores) < len(statements):
            return statements
        return [Store(tuple(element for store in stores for element in store.elements))]

    def _reduce(self, points: list[Point], width: int) -> list[Statement]:
        reductions, vector = self._stage.reductions, self._plan.vector
        widths = [width]
        if vector and self._is_across:
            widths = list(dict.fromkeys(step for _, _, step, _ in self._stretches(vector)))
        places = [Substitution(point) for point in points]
        totals: Totals = {
            (w, p, r): tuple(map(at, (self._is_across and reduction.neutral) or reduction.inits))
            for w in widths
            for p, at in enumerate(places)
            for r, reduction in enumerate(reductions)
        }
        statements, totals = self._fold(self._over, points, width, totals)
        if self._stage.running:
            return statements
        if self._is_across:
            for p, at in enumerate(places):
                for r, reduction in enumerate(reductions):
                    total: Sequence[Value] = tuple(map(at, reduction.inits))
                    for w in widths:
                        total = reduction.body.inline(
                            *total, *_across(reduction, totals[w, p, r], w)
                        )
                    totals[width, p, r] = total
        return statements + self._finish(self._with_totals(points, width, totals), width)

    def _with_totals(self, points: Sequence[Point], width: int, totals: Totals) -> list[Point]:
        finished = [dict(point) for point in points]
        for p, point in enumerate(finished):
            for r, reduction in enumerate(self._stage.reductions):
                point.update(zip(reduction.totals, totals[width, p, r]))
        return finished

    def _finish(self, points: list[Point], width: int) -> list[Statement]:
        """Write the results. A long epilogue loops over the tile, so that it is compiled once."""
        moving = [a for a in self._stage.axes if points[0][a] is not points[-1][a]]
        registers = math.ceil(width / self._plan.lanes)
        cost = len(points) * registers * total_cost(self._stage.write_nodes)
        if cost <= self._thresholds.epilogue_cycles or len(moving) != 1:
            return self._write(points, width)
        row, point = index.new_axis(len(points)), dict(points[0])
        point[moving[0]] += row
        spills: list[Statement] = []
        tiles = []
        for total in (total for r in self._stage.reductions for total in r.totals):
            tiles.append(tile := Tensor((len(points), width), total.dtype))
            rows = (Element(tile, lanes(width) + n * width, p[total]) for n, p in enumerate(points))
            spills.append(Store(tuple(rows)))
            point[total] = Load(tile, row * width + lanes(width))
        return [Scope([*spills, Scope([For(row, self._write([point], width))])], tuple(tiles))]

    def _fold(
        self, over: Sequence[Axis], points: list[Point], width: int, totals: Totals
    ) -> Folded:
        if not over:
            totals, ahead = dict(totals), dict[Statement, None]()
            for p, point in enumerate(points):
                at = Substitution(point)
                ahead.update(
                    {loops.Prefetch(x.tensor, at(x.offset)): None for x in self._plan.ahead}
                )
                for r, reduction in enumerate(self._stage.reductions):
                    terms = [at(term) for term in reduction.terms]
                    totals[width, p, r] = reduction.combine(totals[width, p, r], terms)
            if self._stage.running:
                return self._write(self._with_totals(points, width, totals), width), totals
            return list(ahead), totals
        axis, statements = over[0], list[Statement]()
        inner_terms = math.prod(a.extent // self._lanes_along(a) for a in over[1:])
        for start, trips, step, live in self._stretches(axis):

            def trip(number: Index, totals: Totals, start: int = start, step: int = step) -> Folded:
                body: list[Statement] = []
                for place in self._places(axis, number * step + start, step):
                    placed = [{**point, axis: place} for point in points]
                    inner_width = step if axis is self._plan.vector else width
                    more, totals = self._fold(over[1:], placed, inner_width, totals)
                    body += more
                return self._as_blocks(body), totals

            more, totals = self._blocked_loop(trips, live, inner_terms, points[0], trip, totals)
            statements += more
        return statements, totals

    def _lanes_along(self, axis: Axis) -> int:
        return self._plan.steps[axis] if axis is self._plan.vector else 1

    def _blocked_loop(
        self,
        trips: int,
        live: Index | None,
        inner_terms: int,
        point: Point,
        trip: Callable[[Index, Totals], Folded],
        totals: Totals,
    ) -> Folded:
        """A long sum is taken in blocks, so that small terms are not lost against a large total."""
        reductions = self._stage.reductions
        sums = [x.dtype for r in reductions if r.is_float_sum for x in r.totals]
        limit = self._thresholds.sum_block * (4 if self._stage.factors else 1)
        limit *= 1 if F32 in sums else 256
        if not sums or not self._stage.reorders or trips * inner_terms <= 2 * limit or trips < 4:
            return _loop(trips, live, trip, totals)
        most = max(limit // inner_terms, 1, math.isqrt(trips) * (inner_terms < limit))
        size = next((n for n in range(most, most // 2, -1) if trips % n == 0), most)
        at = Substitution(point)
        fresh: Totals = {key: tuple(map(at, reductions[key[2]].neutral or ())) for key in totals}

        def block(first: Index, count: int, totals: Totals) -> Folded:
            left = live and index.clip(live - first, 0, count)
            body, part = _loop(count, left, lambda n, inner: trip(first + n, inner), fresh)
            return body, {k: reductions[k[2]].body.inline(*totals[k], *part[k]) for k in totals}

        whole = trips // size
        begun = live and index.clip((live + size - 1) // size, 0, whole)
        statements, totals = _loop(whole, begun, lambda n, t: block(n * size, size, t), totals)
        if rest := trips % size:
            more, totals = block(index.const(trips - rest), rest, totals)
            statements += more
        return statements, totals


def _loop(
    trips: int, live: Index | None, trip: Callable[[Index, Totals], Folded], totals: Totals
) -> Folded:
    if trips == 1 and not live:
        return trip(index.ZERO, totals)

    def variables() -> dict[tuple[int, int, int], Any]:
        return {k: [new_variable(x.dtype, [lanes(k[0])]) for x in xs] for k, xs in totals.items()}

    number, inside, after = index.new_axis(trips), variables(), variables()
    body, following = trip(number, inside)
    carries = (
        Carry(*each) for k in totals for each in zip(inside[k], totals[k], following[k], after[k])
    )
    return [For(number, body, tuple(carries), live)], after
