"""Matrix products and convolutions: tiles of operands in local memory, of results in registers.

An operand is any part of the terms that ignores the result's rows or its columns. It is computed
once as its tile is filled, be it a load through a window, a gather or the unpacking of weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.backends.gpu.access import (
    Point,
    Sides,
    live_count,
    point_at,
    sides_of,
    step_along,
    term_order,
)
from tensorweld.backends.gpu.code import Code
from tensorweld.backends.gpu.grid import Grid, Plan, ceil_div
from tensorweld.backends.gpu.stages import write_point
from tensorweld.backends.gpu.totals import Combiner, Totals
from tensorweld.ir import index
from tensorweld.ir.index import Axis, Index, clip, volume, within
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Substitution, loads_in

_SPARE_COLUMNS = 4
"""They keep the same element of neighbouring terms out of one bank."""


def operands_of(stage: Stage, sides: Sides) -> list[list[Value]]:
    """Those that go with the rows, and those that go with the columns."""

    def mixes(node: Node) -> bool:
        return not any(node.symbols.isdisjoint(side) for side in (sides.rows, sides.columns))

    inputs = (x for node in stage.summand_nodes if mixes(node) for x in node.inputs)
    found = [
        x
        for x in dict.fromkeys([*inputs, *Combiner(stage.reductions).terms])
        if not (mixes(x) or isinstance(x, Index) or x.symbols.isdisjoint(stage.reduce_axes))
    ]
    return [[x for x in found if not x.symbols.isdisjoint(s)] for s in (sides.rows, sides.columns)]


def tile_shape(plan: Plan) -> tuple[int, int]:
    return plan.threads // plan.lanes * plan.rows, plan.lanes * plan.tile


def bytes_for_a_term(stage: Stage, sides: Sides, plan: Plan) -> int:
    pairs = zip(operands_of(stage, sides), tile_shape(plan))
    return sum((n + _SPARE_COLUMNS) * x.dtype.itemsize for xs, n in pairs for x in xs)


class _Side:
    """A workgroup's stretch of the rows or of the columns. Past their end, the last is repeated."""

    def __init__(
        self, code: Code, axes: list[Axis], xs: list[Value], first: Index, length: int, depth: int
    ) -> None:
        self._code, self._axes, self._first = code, axes, first
        self._length, self._depth, self._pitch = length, depth, length + _SPARE_COLUMNS
        self._tiles = {x: code.local(x.dtype, depth * self._pitch) for x in xs}

    def exists(self, at: Index) -> Value:
        return within(self._first + at, 0, volume(self._axes) - 1)

    def point(self, at: Index) -> Point:
        return point_at(self._axes, clip(self._first + at, 0, volume(self._axes) - 1))

    def operands(self, term: Index, at: Index) -> Point:
        return {x: self._code.read(t, term * self._pitch + at) for x, t in self._tiles.items()}

    def fill(self, outer: Point, over: Sequence[Axis], first_term: Index) -> None:
        code, depth, length = self._code, self._depth, self._length
        if not self._tiles:
            return
        offsets = [load.offset for load in loads_in(self._tiles)]
        votes = sum(step_along(x, over[-1]) < step_along(x, self._axes[-1]) for x in offsets)
        with code.loop(depth * length, code.thread, code.threads, unroll=8) as n:
            by_terms = 2 * votes > len(offsets)
            term, at = (n % depth, n // depth) if by_terms else (n // length, n % length)
            place = point_at(over, clip(first_term + term, 0, volume(over) - 1))
            value, offset = Substitution(outer | place | self.point(at)), term * self._pitch + at
            code.store([Element(tile, offset, value(x)) for x, tile in self._tiles.items()])


def print_product(code: Code, grid: Grid) -> None:
    (stage,), (plan,) = grid.stages, grid.plans
    sides, over, depth = sides_of(stage), term_order(stage), plan.depth
    assert sides
    (height, width), (lefts, rights) = tile_shape(plan), operands_of(stage, sides)
    counts = ceil_div(volume(sides.rows), height), ceil_div(volume(sides.columns), width)
    group = code.workgroup(volume(sides.batch) * counts[0] * counts[1])
    batch, down, along = index.unflatten(group, (volume(sides.batch), *counts))
    rows = _Side(code, sides.rows, lefts, down * height, height, depth)
    columns = _Side(code, sides.columns, rights, along * width, width, depth)
    outer, combiner = point_at(sides.batch, batch), Combiner(stage.reductions)
    totals, at = Totals(code, combiner, plan.rows * plan.tile), Substitution(outer)

    def place(n: Index) -> tuple[Index, Index]:
        """A thread's rows are neighbours. Its columns are not, so that its neighbours' are."""
        row = code.thread // plan.lanes * plan.rows + n // plan.tile
        return row, n % plan.tile * plan.lanes + code.thread % plan.lanes

    with code.unrolled(totals.size) as n:
        row, column = place(n)
        start = Substitution(outer | rows.point(row) | columns.point(column))
        with code.when(rows.exists(row) & columns.exists(column)):
            totals.set([*map(start, combiner.inits)], n)
    terms = volume(over)
    steps = (live_count(stage, over) + (depth - 1)) // depth
    for side, first in ((sides.rows, down * height), (sides.columns, along * width)):
        if not (count := live_count(stage, side)).is_constant:  # a dead tile takes no step
            steps = clip(count - first, 0, 1) * ceil_div(terms, depth)
    with totals.summing(at, steps, at(grid.part), plan.parts, depth) as (step, inner):
        rows.fill(outer, over, step * depth)
        columns.fill(outer, over, step * depth)
        code.barrier()
        left = clip(terms - step * depth, 0, depth)
        with (
            code.loop(left, unroll=depth // len(lefts or [0])) as k,
            code.unrolled(totals.size) as n,
        ):
            row, column = place(n)
            point = outer | rows.point(row) | columns.point(column)
            point |= point_at(over, code.below(step * depth + k, terms))
            term = Substitution(point | rows.operands(k, row) | columns.operands(k, column))
            inner.set(combiner.add_terms(inner.get(n), [*map(term, combiner.terms)]), n)
        code.barrier()
    with code.unrolled(totals.size) as n:
        row, column = place(n)
        with code.when(rows.exists(row) & columns.exists(column)):
            point = outer | rows.point(row) | columns.point(column)
            write_point(code, stage, point | dict(zip(combiner.variables, totals.get(n))))
