"""The loops around a microkernel, in one task: over blocks of the sum, panels and rows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld.ir import index, ops
from tensorweld.ir.index import ZERO, Axis, Index, clip, const, volume
from tensorweld.ir.kernel import ALWAYS, UNTUNED, Reduction, Stage
from tensorweld.ir.loops import Call, For, If, Lane, Scope, Statement, divide, lanes
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution, Tensor, first_load, multiply
from tensorweld.ir.types import F32
from tensorweld.ir.walk import substitute
from tensorweld.schedule.collapse import collapse
from tensorweld.schedule.estimate import total_cost
from tensorweld.schedule.microkernels import (
    STEP,
    Operand,
    Signature,
    given_strides,
    microkernel,
    placeholder,
)
from tensorweld.schedule.nests import NestBuilder, Point
from tensorweld.schedule.plan import LONG_CHAIN, Plan, plan_stage
from tensorweld.schedule.prefetch import WEIGHTS_AHEAD, is_panel
from tensorweld.schedule.register_tiles import even_heights

_SHORT_LOOP = 8
_MOST_FIXED_STRIDE = 256
"""Up to this many bytes, a stride is a panel's or a row's, and the same in many contractions."""


class _Block(NamedTuple):
    """A part of the reduction."""

    number: Index
    start: dict[Axis, Index]
    trips: dict[Axis, Index]
    """Of the loops that are in the microkernel."""


class _RowTile(NamedTuple):
    number: Index
    among: Index
    start: Index
    heights: list[tuple[Value, int]]
    """Each that it may have, with the condition."""
    rows: Index
    """How many of its rows exist."""


class BlockedNestBuilder(NestBuilder):
    """The task's accumulators stay in memory between blocks, if they fit.

    Otherwise each register tile does its whole sum, and then its epilogue.
    """

    def __init__(self, stage: Stage, plan: Plan, machine: Machine) -> None:
        super().__init__(stage, plan, machine.thresholds)
        assert plan.contraction
        self._machine, self._contraction = machine, plan.contraction
        self._rows = stage.axes_outside(stage.operands_along(plan.contraction.vector))
        self._columns = [axis for axis in plan.order if axis not in self._rows]
        self._dtype, self._sums = stage.accumulators[0].dtype, len(stage.reductions)
        operands = dict.fromkeys(x for pair in stage.operands for x in pair)
        self._loads = {x: load for x in operands if (load := first_load(x))}
        self._whole: tuple[Tensor, _Block] | None = None

    def _loops(self) -> list[Statement]:
        stage = self._stage
        if not self._keeps_accumulators():
            return self._nest(self._columns, [{}], 1)
        axes, self._peel_points = [*self._rows, *self._columns], []
        tile = Tensor((self._sums, self._accumulators()), self._dtype)
        place = index.flatten(axes, tuple(axis.extent for axis in axes))

        def each_panel(block: _Block) -> list[Statement]:
            self._whole = tile, block
            return self._nest(self._columns, [{}], 1)

        loads = {
            acc: Load(tile, place + n * tile.shape[1]) for n, acc in enumerate(stage.accumulators)
        }
        epilogue = replace(stage, reduce_axes=(), reductions=(), plan=None, knobs=UNTUNED)
        epilogue = collapse(epilogue.substitute(loads))
        finish = NestBuilder(epilogue, plan_stage(epilogue, self._machine), self._thresholds)
        sums = self._each_block(self._contraction.depth, each_panel)
        return [Scope([*sums, finish.build()], (tile,))]

    def _accumulators(self) -> int:
        """Those of one reduction. The last tile of a dynamic count may overrun the rows."""
        overruns = any(axis in self._stage.dynamic_axes for axis in self._rows)
        return (volume(self._rows) + overruns * self._contraction.rows) * volume(self._columns)

    def _keeps_accumulators(self) -> bool:
        """That also lets an epilogue transpose them, or interleave its long chains."""
        stage, plan = self._stage, self._contraction
        nbytes = self._sums * self._accumulators() * self._dtype.itemsize
        is_dense = not any(axis in stage.dynamic_axes for axis in self._rows[1:])
        is_blocked = 2 * stage.reduction_size > 3 * plan.depth
        is_blocked = is_blocked and volume(stage.axes) > plan.rows * plan.width
        is_transposed = stage.writes[0].offset.stride(plan.vector) != 1
        is_slow = plan.width <= self._plan.lanes and total_cost(stage.write_nodes) >= LONG_CHAIN
        fits = nbytes <= self._machine.accumulator_bytes and is_dense
        return fits and (is_blocked or is_transposed or is_slow)

    def _each_block(self, depth: int, body: Callable[[_Block], list[Statement]]) -> list[Statement]:
        """The innermost axes are whole in a block, and the next one is divided evenly."""
        outer, trips = list(self._stage.reduce_axes), dict[Axis, Index]()
        while outer and 2 * volume([*trips, outer[-1]]) <= 3 * depth:
            trips = {outer[-1]: const(outer.pop().extent), **trips}
        size = 1
        if outer:
            parts = round(outer[-1].extent * volume(trips) / depth)
            size = -(-outer[-1].extent // parts)
            size += -size % self._contraction.unroll * (not trips)
        counts = tuple(-(-x.extent // (size if x is outer[-1] else 1)) for x in outer)
        each = index.new_axis(math.prod(counts))
        start = dict.fromkeys(trips, ZERO) | dict(zip(outer, index.unflatten(each, counts)))
        if outer and (size > 1 or not trips):
            start[outer[-1]] *= size
            trips = {outer[-1]: clip(outer[-1].extent - start[outer[-1]], 1, size), **trips}
        statements = body(_Block(each if outer else ZERO, start, trips))
        return [For(each, statements)] if outer else statements

    def _reduce(self, points: list[Point], width: int) -> list[Statement]:
        (point,) = points
        counts = [self._count(axis, point) or const(axis.extent) for axis in self._rows]
        total = functools.reduce(multiply, counts, const(1))
        each, tile = self._row_tile(total)
        stays_inside = len(self._rows) == 1 and not self._overruns(total)

        def placed(row: Index) -> Point:
            """Rows are numbered densely through all their axes."""
            if stays_inside:
                return point | dict.fromkeys(self._rows, row)
            place, row = dict(point), clip(row, 0, total.hi - 1)
            for axis, count in zip(self._rows[:0:-1], counts[:0:-1]):
                row, place[axis] = divide(row, clip(count, 1, axis.extent))
            return place | {axis: clip(row, 0, axis.hi) for axis in self._rows[:1]}

        rows = [placed(tile.start + n) for n in range(tile.heights[0][1])]
        if self._whole:
            sums, block = self._whole
            columns = (_first_lane(point[axis]) for axis in self._columns)
            shape = tuple(axis.extent for axis in self._columns)
            pitch = math.prod(shape)
            first = tile.start * pitch + index.flatten([*columns], shape)
            body = self._calls(tile, rows, width, block, (sums, first), pitch)
            return [For(each, body, (), tile.among)]
        sums = Tensor((self._sums, len(rows), width), self._dtype)
        depth = 4 * self._thresholds.sum_block * (1 if self._dtype is F32 else 256)
        body = self._each_block(
            depth, lambda block: self._calls(tile, rows, width, block, (sums, ZERO), width)
        )
        row = index.new_axis(len(rows))
        finished = placed(tile.start + row)
        for n, acc in enumerate(self._stage.accumulators):
            finished[acc] = Load(sums, index.flatten([const(n), row, lanes(width)], sums.shape))
        epilogue = For(row, self._write([finished], width), (), tile.rows)
        return [Scope([For(each, [*body, Scope([epilogue])], (), tile.among)], (sums,))]

    def _overruns(self, total: Index) -> bool:
        """Whether the tiles of some count may end past the greatest."""
        tall, short = self._contraction.rows, self._contraction.tail
        if total.is_constant or total.hi <= tall:
            return False
        for count in range(max(total.hi - tall, 1), total.hi + 1):
            tiles = -(-count // tall)
            shorts = min((tiles * tall - count) // (tall - short), tiles) if short < tall else 0
            if tiles * tall - shorts * (tall - short) > total.hi:
                return True
        return False

    def _row_tile(self, total: Index) -> tuple[Axis, _RowTile]:
        """Tall tiles, and then short ones in the place of a remainder."""
        tall, short = self._contraction.rows, self._contraction.tail
        if total.is_constant or total.hi <= tall:
            heights = [height for _, height in even_heights(total.hi, tall)]
            tall, short = heights[0], heights[-1]
        count = (total + (tall - 1)) // tall
        each = index.new_axis(count.hi)
        gap = tall - short
        shorts = (count * tall - total) // gap if gap else ZERO
        talls = clip(count - shorts, 0, count.hi)
        past = clip(each - talls, 0, count.hi)
        start = each * tall - past * gap
        is_tall = index.within(talls - each, 1, count.hi) if gap else ALWAYS
        conditions = [(is_tall, tall), (~is_tall, short)] if gap else [(is_tall, tall)]
        height = tall - clip(each - talls + 1, 0, 1) * gap
        rows = height if total.is_constant else index.minimum(height, total - start)
        return each, _RowTile(each, count, start, conditions, clip(rows, 0, tall))

    def _calls(
        self,
        tile: _RowTile,
        rows: Sequence[Point],
        width: int,
        block: _Block,
        sums: tuple[Tensor, Index],
        pitch: int,
    ) -> list[Statement]:
        *outer, inner = block.trips
        steps = block.trips[inner]
        unroll = min(self._contraction.unroll, steps.lo)
        if unroll > 1 and steps.hi == steps.lo <= _SHORT_LOOP:
            unroll = steps.lo
        loads = list(self._loads.values())
        single = (self._operand(load, inner, width, 1) for load in loads)
        if any(x.stride is None and not x.is_shared for x in single):
            unroll = 1  # or LLVM keeps a pointer for each row and copy, and spills them
        has_remainder = bool(inner.extent % unroll or steps.hi % unroll)
        trips = [*(block.trips[axis] for axis in outer), steps // unroll]
        starts = [Substitution(row | block.start) for row in rows]
        pointers = [[(x.tensor, _first_lane(at(x.offset))) for at in starts] for x in loads]
        strides = [[const(x.offset.stride(axis) or 0) for axis in block.trips] for x in loads]
        fetches, ahead = 0, []
        for load, own in zip(loads, pointers):
            if not fetches and self._is_streamed(load):
                first, share, fetches = self._next_panel(load, tile, trips, width * unroll)
                ahead = [(load.tensor, own[0][1] + first)]
                strides.append(
                    [functools.reduce(multiply, trips[n + 1 :], share) for n in range(len(trips))]
                )
        operands = tuple(self._operand(load, inner, width, unroll) for load in loads)
        signature = Signature(
            self._reductions(width), operands, 0, width, len(trips), unroll, has_remainder, fetches,
            self._machine.line_bytes,
        )  # fmt: skip
        sizes = [const(pitch), const(sums[0].size // self._sums), block.number]
        sizes += (count - 1 for count in trips)
        for own_strides, given in zip(strides, given_strides(signature)):
            sizes += itertools.compress(own_strides, given)
        sizes += [steps % unroll] * has_remainder
        work = math.prod(count.hi for count in block.trips.values()) * self._sums
        calls: list[Statement] = []
        for condition, height in tile.heights:
            used = (own[: 1 if x.is_shared else height] for own, x in zip(pointers, operands))
            arguments = sums, *(pointer for own in used for pointer in own), *ahead
            kernel = microkernel(signature._replace(rows=height))
            call = Call(kernel, arguments, tuple(sizes), work * (height + 1) * 4)
            calls.append(call if condition is ALWAYS else If(condition, [call]))
        return calls

    def _is_streamed(self, load: Load) -> bool:
        """Whether its panels come from beyond L2, as a model's weights do in every call."""
        machine, nbytes = self._machine, (load.offset.hi - load.offset.lo) * load.dtype.itemsize
        least = 2 * machine.cache_bytes(1) if load.tensor.is_constant else machine.cache_bytes(2)
        return nbytes >= least and is_panel(self._stage, load, self._contraction.vector)

    def _next_panel(
        self, load: Load, tile: _RowTile, trips: Sequence[Index], in_a_trip: int
    ) -> tuple[Index, Index, int]:
        """Each row tile prefetches its share of the block that comes next.

        Unaided, the first would wait for memory, which would be idle during all the others. This
        gives the share's distance in elements, its bytes in a trip, and the lines that cover those.
        """
        stage, size = self._stage, load.dtype.itemsize
        in_a_trip *= load.offset.stride(self._contraction.vector) or 1
        usual = -(-stage.typical(self._rows) // self._contraction.rows)
        lines = -(-in_a_trip * size // (min(usual, tile.among.hi) * self._machine.line_bytes))
        if tile.among.hi == 1:
            return const(WEIGHTS_AHEAD // size), const(in_a_trip * size), lines
        tiles = clip(tile.among, 1, tile.among.hi)
        block = functools.reduce(multiply, trips, const(in_a_trip))
        distance = stage.reduction_size * (load.offset.stride(stage.reduce_axes[-1]) or 0)
        is_alone = self._whole and len(self._columns) == 1  # The next block is of the same panel.
        first = multiply(tile.number, divide(block, tiles)[0]) + (block if is_alone else distance)
        return first, divide(tiles - 1 + in_a_trip * size, tiles)[0], lines

    def _operand(self, load: Load, inner: Axis, width: int, unroll: int) -> Operand:
        stride, size = load.offset.stride(inner) or 0, load.dtype.itemsize
        is_shared, ahead = load.symbols.isdisjoint(self._rows), range(0)
        if (distance := self._contraction.ahead // size) and is_panel(
            self._stage, load, self._contraction.vector
        ):
            ahead = range(distance, distance + unroll * stride, self._machine.line_bytes // size)
        is_fixed = stride * size <= _MOST_FIXED_STRIDE
        return Operand(load.dtype, stride if is_fixed else None, is_shared, tuple(ahead))

    def _reductions(self, width: int) -> tuple[Reduction, ...]:
        """With nothing left in them of this stage's tensors and axes."""
        generic = {}
        for n, (operand, first) in enumerate(self._loads.items()):
            start = STEP + lanes(width) * (first.offset.stride(self._contraction.vector) or 0)
            tensor = placeholder(n, first.dtype)
            parts = operand.parts if isinstance(operand, ops.Word) else [operand]
            moved = [
                substitute([part], {load: Load(tensor, start + at)})[0]
                for at, part in enumerate(parts)
                if (load := first_load(part))
            ]
            generic[operand] = ops.Word(tuple(moved)) if isinstance(operand, ops.Word) else moved[0]
        reductions = self._stage.with_operands(generic).reductions
        return tuple(replace(reduction, accumulators=()) for reduction in reductions)


def _first_lane(x: Value) -> Index:
    first: Index = Substitution({s: ZERO for s in x.symbols if isinstance(s, Lane)})(x)
    return first
