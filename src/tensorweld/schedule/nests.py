"""Builds a stage's loop nest from its plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorweld.ir import index, loops, ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.index import Axis, Clip, Index, Within
from tensorweld.ir.kernel import ALWAYS, Reduction, Stage
from tensorweld.ir.loops import Carry, Element, For, If, Scope, Statement, Store, Subvector, lanes
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution, Tensor, new_variable
from tensorweld.ir.types import F32
from tensorweld.schedule.estimate import interior_stride, total_cost
from tensorweld.schedule.plan import Plan

_MOST_PEEL_POINTS = 8

Point = dict[Any, Value]
"""What each axis and variable stands for in one unrolled copy of the body."""
Accumulators = dict[tuple[int, int, int], Sequence[Value]]
"""By vector width, point and reduction. Each further chain has as many points again."""
Reduced = tuple[list[Statement], Accumulators]
Iteration = Callable[[Index, Accumulators], Reduced]


def peel_points(stage: Stage, axis: Axis) -> list[int]:
    """Where along the axis a piece of a pad, a concatenation or an update begins or ends."""
    points: set[int] = set()
    for node in stage.nodes:
        if isinstance(node, Within | Clip) and (stride := interior_stride(node.x, axis)):
            rest = node.x - axis * stride
            low, high = node.low - rest.lo, node.high - rest.hi
            edges = (low, high + 1) if stride > 0 else (high, low - 1)
            points.update(-(-edge // stride) for edge in edges)
    inside = sorted(point for point in points if 0 < point < axis.extent)
    return inside if len(inside) <= _MOST_PEEL_POINTS else []


def _horizontal(reduction: Reduction, vectors: Sequence[Value], width: int) -> Sequence[Value]:
    """A horizontal reduction: combine all the lanes, by halving."""
    odd = []
    while width > 1:
        half = width // 2
        if width % 2:
            odd.append([Subvector(vector, width - 1, 1) for vector in vectors])
        halves = (Subvector(vector, start, half) for start in (0, half) for vector in vectors)
        vectors, width = reduction.body.inline(*halves), half
    for lane in odd:
        vectors = reduction.body.inline(*vectors, *lane)
    return vectors


def _stops_exactly(stage: Stage, plan: Plan) -> bool:
    """Whether loops that take one summand at a time enforce each of `summand_bounds`."""
    return all(
        stage.is_monotonic(bound)
        and not bound.symbols.isdisjoint(stage.reduce_axes)
        and all(axis is not plan.vector and plan.steps.get(axis, 1) == 1 for axis in bound.symbols)
        for bound in stage.summand_bounds
    )


class NestBuilder:
    def __init__(self, stage: Stage, plan: Plan, thresholds: Thresholds) -> None:
        self._thresholds = thresholds
        self._stage, self._plan = stage if _stops_exactly(stage, plan) else stage.masked, plan
        self._peel_points = peel_points(stage, plan.vector) if plan.vector else []
        rows = (x for x, step in plan.steps.items() if step > 1 and x is not plan.vector)
        self._is_prefetched_once = stage.operands and not set(rows).isdisjoint(stage.dynamic_axes)
        """A tile's rows share a panel. Under a bound, their prefetches do not simplify to one."""
        self._is_horizontal = plan.vector in stage.reduce_axes
        is_free = not stage.all_bounds and not any(x.in_order for x in stage.reductions)
        self._jams = self._is_horizontal and plan.transposes and is_free
        """Unroll-and-jam puts the loads that are transposed together in one loop body."""
        self._reduced = sorted(stage.reduce_axes, key=lambda axis: axis is plan.vector)

    def build(self) -> Statement:
        body = self._loops()
        for bound in self._stage.bounds:
            if bound.symbols.isdisjoint(self._stage.all_axes):
                body = [If(index.within(bound, 0, bound.hi), [Scope(body)])]
        return Scope(body)

    def _loops(self) -> list[Statement]:
        return self._unswitched(self._nest(self._plan.order, [{}], 1), self._plan.order, [{}])

    def _unswitched(
        self, body: list[Statement], axes: Sequence[Axis], points: Sequence[Point]
    ) -> list[Statement]:
        """A guard is tested outside the loops along which it does not change."""
        guard = self._stage.writes[0].guard
        if guard is ALWAYS or not axes or points[1:] or not guard.symbols.isdisjoint(axes):
            return body
        return body if self._stage.reductions else [If(Substitution(points[0])(guard), body)]

    def _count(self, axis: Axis, point: Point) -> Index | None:
        if axis not in self._stage.dynamic_axes:
            return None
        count = self._stage.count(axis, point)
        first_lane = {x: index.ZERO for x in count.symbols if isinstance(x, loops.Lane)}
        return Substitution(first_lane)(count) if first_lane else count

    def _ranges(
        self, axis: Axis, point: Point, first: int = 0
    ) -> Iterator[tuple[int, int, int, Index | None]]:
        """Each loop's start, trip count and step, and its dynamic trip count if it has one."""
        count = self._count(axis, point)
        points = [first, *(self._peel_points if axis is self._plan.vector else ()), axis.extent]
        for span in itertools.pairwise(points):
            for start, trips, step in loops.strip_mine(*span, self._plan.steps.get(axis, 1)):
                bound = count and index.clip((count + (step - 1 - start)) // step, 0, trips)
                yield start, trips, step, None if bound and bound.lo == trips else bound

    def _parallel_loops(
        self, axis: Axis, point: Point
    ) -> Iterator[tuple[Axis, Index, int, Index | None]]:
        """Each loop's induction variable, place, step and dynamic trip count."""
        done, step = 0, self._plan.steps.get(axis, 1)
        count, tail = self._count(axis, point), self._plan.tails.get(axis)
        if count and tail and axis.extent >= step + tail:
            # The count is rounded up to units, and then made of whole steps and the fewest tails.
            unit = math.gcd(step, tail)
            long, short, most = step // unit, tail // unit, axis.extent // unit
            units = index.clip((count + (unit - 1)) // unit, short, most)
            tails = units * (1 if short == 1 else long - 1) % long
            whole = index.clip((units - tails * short) // long, 0, most // long)
            each, last = index.new_axis(most // long), index.new_axis(long - 1)
            yield each, each * step, step, whole
            place = index.clip(whole * long + last * short, 0, most - short) * unit
            yield last, place, tail, tails
            done = most * unit
        for start, trips, by, bound in self._ranges(axis, point, done):
            each = index.new_axis(trips)
            yield each, each * by + start, by, bound

    def _places(self, axis: Axis, first: Index, step: int) -> list[Index]:
        if axis is self._plan.vector:
            return [first + lanes(step)]
        return [first + offset for offset in range(step)]

    def _nest(self, axes: Sequence[Axis], points: list[Point], width: int) -> list[Statement]:
        if not axes:
            return (self._reduce if self._stage.reductions else self._write)(points, width)
        axis, statements = axes[0], list[Statement]()
        for iteration, first, step, bound in self._parallel_loops(axis, points[0]):
            places = self._places(axis, first, step)
            copies = [{**point, axis: place} for point in points for place in places]
            body = self._nest(axes[1:], copies, step if axis is self._plan.vector else width)
            if axis in self._stage.writes[0].guard.symbols:
                body = self._unswitched(body, axes[1:], copies)
            statements += [For(iteration, body, (), bound)] if iteration.hi or bound else body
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
        return self._grouped(statements)

    def _grouped(self, statements: list[Statement]) -> list[Statement]:
        """One statement for all the stores, so that the back end can interleave them."""
        stores = [statement for statement in statements if isinstance(statement, Store)]
        if not self._plan.transposes or not stores or len(stores) < len(statements):
            return statements
        return [Store(tuple(element for store in stores for element in store.elements))]

    def _reduce(self, points: list[Point], width: int) -> list[Statement]:
        reductions, vector = self._stage.reductions, self._plan.vector
        widths = [width]
        if vector and self._is_horizontal:
            widths = list(dict.fromkeys(step for _, _, step, _ in self._ranges(vector, {})))
        places = [Substitution(point) for point in points]
        starts = [(self._is_horizontal and x.neutral) or x.inits for x in reductions]
        accs: Accumulators = {
            (w, p, r): tuple(map(at, start))
            for w in widths
            for p, at in enumerate(places)
            for r, start in enumerate(starts)
        }
        further = [
            (p, r)
            for p in range(len(points), len(points) * self._plan.chains)
            for r in range(len(reductions))
        ]
        for p, r in further:
            accs[width, p, r] = tuple(map(places[p % len(points)], reductions[r].neutral or ()))
        statements, accs = self._accumulate(self._reduced, points, width, accs)
        for p, r in further:
            first = width, p % len(points), r
            accs[first] = reductions[r].body.inline(*accs[first], *accs[width, p, r])
        if self._stage.is_scan:
            return statements
        if self._is_horizontal:
            for p, at in enumerate(places):
                for r, reduction in enumerate(reductions):
                    acc: Sequence[Value] = tuple(map(at, reduction.inits))
                    for w in widths:
                        acc = reduction.body.inline(*acc, *_horizontal(reduction, accs[w, p, r], w))
                    accs[width, p, r] = acc
        return statements + self._finish(self._with_accs(points, width, accs), width)

    def _with_accs(self, points: Sequence[Point], width: int, accs: Accumulators) -> list[Point]:
        finished = [dict(point) for point in points]
        for p, point in enumerate(finished):
            for r, reduction in enumerate(self._stage.reductions):
                point.update(zip(reduction.accumulators, accs[width, p, r]))
        return finished

    def _finish(self, points: list[Point], width: int) -> list[Statement]:
        """Write the results. A long epilogue loops over the tile, so that it is compiled once."""
        moving = [a for a in self._stage.axes if points[0][a] is not points[-1][a]]
        registers = math.ceil(width / self._plan.lanes)
        cost = len(points) * registers * total_cost(self._stage.write_nodes)
        is_short = (
            cost <= self._thresholds.epilogue_cycles and self._stage.writes[0].guard is ALWAYS
        )
        if is_short or len(moving) != 1:
            return self._write(points, width)
        row, point = index.new_axis(len(points)), dict(points[0])
        point[moving[0]] += row
        spills: list[Statement] = []
        tiles = []
        for acc in self._stage.accumulators:
            tiles.append(tile := Tensor((len(points), width), acc.dtype))
            rows = (Element(tile, lanes(width) + n * width, p[acc]) for n, p in enumerate(points))
            spills.append(Store(tuple(rows)))
            point[acc] = Load(tile, row * width + lanes(width))
        return [Scope([*spills, Scope([For(row, self._write([point], width))])], tuple(tiles))]

    def _accumulate(
        self,
        axes: Sequence[Axis],
        points: list[Point],
        width: int,
        accs: Accumulators,
        chain: int = 0,
        jammed: Sequence[Point] = ({},),
    ) -> Reduced:
        """`jammed` has the unrolled copies of an outer reduction loop, which share this one."""
        if not axes:
            accs, ahead = dict(accs), list[Statement]()
            for copy, (p, point) in itertools.product(
                jammed, enumerate(points, chain * len(points))
            ):
                at = Substitution(point | copy)
                if self._plan.prefetches and not (p and self._is_prefetched_once):
                    ahead += [loops.Prefetch(x.tensor, at(x.offset)) for x in self._plan.prefetches]
                for r, reduction in enumerate(self._stage.reductions):
                    summands = [at(summand) for summand in reduction.summands]
                    accs[width, p, r] = reduction.combine(accs[width, p, r], summands)
            if self._stage.is_scan:
                return self._write(self._with_accs(points, width, accs), width), accs
            return list(dict.fromkeys(ahead)), accs
        axis, statements = axes[0], list[Statement]()
        lanes_of = {x: n for x, n in self._plan.steps.items() if x is self._plan.vector}
        inner_length = len(jammed) * math.prod(x.extent // lanes_of.get(x, 1) for x in axes[1:])
        for start, trips, step, bound in self._ranges(axis, points[0]):

            def iteration(n: Index, accs: Accumulators, at: int = start, by: int = step) -> Reduced:
                body, places = list[Statement](), self._places(axis, n * by + at, by)
                if self._jams and axis is not self._plan.vector and by > 1:
                    copies = [outer | {axis: place} for outer in jammed for place in places]
                    return self._accumulate(axes[1:], points, width, accs, chain, copies)
                for copy, place in enumerate(places):
                    placed = [{**point, axis: place} for point in points]
                    inner_width = by if axis is self._plan.vector else width
                    more, accs = self._accumulate(
                        axes[1:], placed, inner_width, accs, copy % self._plan.chains, jammed
                    )
                    body += more
                return self._grouped(body), accs

            more, accs = self._blocked_loop(trips, bound, inner_length, points[0], iteration, accs)
            statements += more
        return statements, accs

    def _blocked_loop(
        self,
        trips: int,
        bound: Index | None,
        inner_length: int,
        point: Point,
        iteration: Iteration,
        accs: Accumulators,
    ) -> Reduced:
        """A long sum is taken in blocks, or a large accumulator would absorb small summands."""
        reductions = self._stage.reductions
        sums = [x.dtype for r in reductions if r.is_float_sum for x in r.accumulators]
        limit = self._thresholds.sum_block * (4 if self._stage.operands else 1)
        limit *= 1 if F32 in sums else 256
        if not sums or not self._stage.reorders or trips * inner_length <= 2 * limit or trips < 4:
            return _loop(trips, bound, iteration, accs)
        most = max(limit // inner_length, 1, math.isqrt(trips) * (inner_length < limit))
        size = next((n for n in range(most, most // 2, -1) if trips % n == 0), most)
        at = Substitution(point)
        fresh: Accumulators = {k: tuple(map(at, reductions[k[2]].neutral or ())) for k in accs}

        def block(first: Index, count: int, accs: Accumulators) -> Reduced:
            left = bound and index.clip(bound - first, 0, count)
            body, part = _loop(count, left, lambda n, inner: iteration(first + n, inner), fresh)
            return body, {k: reductions[k[2]].body.inline(*accs[k], *part[k]) for k in accs}

        whole = trips // size
        begun = bound and index.clip((bound + size - 1) // size, 0, whole)
        statements, accs = _loop(whole, begun, lambda n, t: block(n * size, size, t), accs)
        if rest := trips % size:
            more, accs = block(index.const(trips - rest), rest, accs)
            statements += more
        return statements, accs


def _loop(trips: int, bound: Index | None, iteration: Iteration, accs: Accumulators) -> Reduced:
    if trips == 1 and not bound:
        return iteration(index.ZERO, accs)

    def variables() -> dict[tuple[int, int, int], Any]:
        return {k: [new_variable(x.dtype, [lanes(k[0])]) for x in xs] for k, xs in accs.items()}

    number, inside, after = index.new_axis(trips), variables(), variables()
    body, following = iteration(number, inside)
    carries = (
        Carry(*each) for k in accs for each in zip(inside[k], accs[k], following[k], after[k])
    )
    return [For(number, body, tuple(carries), bound)], after
