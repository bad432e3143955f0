"""Matrix products and convolutions: tiles of operands in local memory, of results in registers.

An operand is any subexpression of the summands that is invariant in M or in N. It is computed
once as its tile is filled, be it a load through a window, a gather or the unpacking of weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.backends.gpu.access import (
    MatmulAxes,
    Point,
    dynamic_trip_count,
    matmul_axes,
    point_at,
    reduction_order,
    step_along,
)
from tensorweld.backends.gpu.accumulators import Accumulators, Combiner, Values
from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Grid, Plan, ceil_div
from tensorweld.backends.gpu.stages import write_point
from tensorweld.ir import index
from tensorweld.ir.index import Axis, Index, clip, volume, within
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Substitution, loads_in, multiply

_BANK_PADDING = 4
"""Padding for each row of an operand tile, against bank conflicts."""


def operands_of(stage: Stage, dims: MatmulAxes) -> list[list[Value]]:
    """The left operands, which vary along M, and the right ones, which vary along N."""

    def mixes(node: Node) -> bool:
        return not any(node.symbols.isdisjoint(side) for side in (dims.rows, dims.columns))

    inputs = (x for node in stage.summand_nodes if mixes(node) for x in node.inputs)
    found = [
        x
        for x in dict.fromkeys([*inputs, *Combiner(stage.reductions).summands])
        if not (mixes(x) or isinstance(x, Index) or x.symbols.isdisjoint(stage.reduce_axes))
    ]
    return [[x for x in found if not x.symbols.isdisjoint(s)] for s in (dims.rows, dims.columns)]


def tile_shape(plan: Plan) -> tuple[int, int]:
    return plan.threads // plan.lanes * plan.rows, plan.lanes * plan.tile


def local_bytes_per_k(stage: Stage, dims: MatmulAxes, plan: Plan) -> int:
    pairs = zip(operands_of(stage, dims), tile_shape(plan))
    return sum((n + _BANK_PADDING) * x.dtype.itemsize for xs, n in pairs for x in xs)


class _OperandTile:
    """A workgroup's tile of M or N in local memory. Indices past the end are clamped."""

    def __init__(
        self,
        code: KernelBuilder,
        axes: list[Axis],
        xs: Values,
        first: Index,
        length: int,
        depth: int,
    ) -> None:
        self._code, self._axes, self._first = code, axes, first
        self._length, self._depth, self._pitch = length, depth, length + _BANK_PADDING
        self._tiles = {x: code.local(x.dtype, depth * self._pitch) for x in xs}

    def exists(self, at: Index) -> Value:
        return within(self._first + at, 0, volume(self._axes) - 1)

    def point(self, at: Index) -> Point:
        return point_at(self._axes, clip(self._first + at, 0, volume(self._axes) - 1))

    def operands(self, summand: Index, at: Index) -> Point:
        return {x: self._code.read(t, summand * self._pitch + at) for x, t in self._tiles.items()}

    def fill(self, outer: Point, reduced: Sequence[Axis], first_k: Index) -> None:
        code, depth, length = self._code, self._depth, self._length
        if not self._tiles:
            return
        offsets = [load.offset for load in loads_in(self._tiles)]
        votes = sum(step_along(x, reduced[-1]) < step_along(x, self._axes[-1]) for x in offsets)
        with code.loop(depth * length, code.thread, code.threads, unroll=8) as n:
            by_terms = 2 * votes > len(offsets)
            summand, at = (n % depth, n // depth) if by_terms else (n // length, n % length)
            place = point_at(reduced, clip(first_k + summand, 0, volume(reduced) - 1))
            value, offset = Substitution(outer | place | self.point(at)), summand * self._pitch + at
            code.store([Element(tile, offset, value(x)) for x, tile in self._tiles.items()])


def _tile_start(axes: Sequence[Axis], number: Index, size: int) -> Point:
    """The least value in a tile of each axis that does not wrap around within it."""
    start = point_at(axes, number * size)
    return {x: start[x] for n, x in enumerate(axes) if not n or volume(axes[n:]) % size == 0}


def emit_matmul(code: KernelBuilder, grid: Grid) -> None:
    (stage,), (plan,) = grid.stages, grid.plans
    dims, reduced, depth = matmul_axes(stage), reduction_order(stage), plan.depth
    assert dims
    (height, width), (lefts, rights) = tile_shape(plan), operands_of(stage, dims)
    counts = ceil_div(volume(dims.rows), height), ceil_div(volume(dims.columns), width)
    group = code.workgroup(volume(dims.batch) * counts[0] * counts[1])
    batch, down, along = index.unflatten(group, (volume(dims.batch), *counts))
    rows = _OperandTile(code, dims.rows, lefts, down * height, height, depth)
    columns = _OperandTile(code, dims.columns, rights, along * width, width, depth)
    outer, combiner = point_at(dims.batch, batch), Combiner(stage.reductions)
    accs, at = Accumulators(code, combiner, plan.rows * plan.tile), Substitution(outer)

    def place(n: Index) -> tuple[Index, Index]:
        """A thread's rows are contiguous. Its columns are strided, so that stores coalesce."""
        row = code.thread // plan.lanes * plan.rows + n // plan.tile
        return row, n % plan.tile * plan.lanes + code.thread % plan.lanes

    with code.unrolled(accs.size) as n:
        row, column = place(n)
        start = Substitution(outer | rows.point(row) | columns.point(column))
        with code.when(rows.exists(row) & columns.exists(column)):
            accs.set([*map(start, combiner.inits)], n)
    summands = volume(reduced)
    steps = (dynamic_trip_count(stage, reduced) + (depth - 1)) // depth
    corner = outer | _tile_start(dims.rows, down, height) | _tile_start(dims.columns, along, width)
    for bound in stage.bounds:  # A tile past one takes no steps.
        start = Substitution({x: corner.get(x, index.ZERO) for x in stage.all_axes})(bound)
        steps = multiply(clip(start + 1, 0, 1), steps) if stage.is_monotonic(bound) else steps
    # If it were unrolled, AMD's compiler would hoist all its loads and spill them.
    with accs.reduction_loop(at, steps, at(grid.part), plan.parts, depth, 1) as (step, inner):
        rows.fill(outer, reduced, step * depth)
        columns.fill(outer, reduced, step * depth)
        code.barrier()
        left = clip(summands - step * depth, 0, depth)
        with (
            code.loop(left, unroll=depth // len(lefts or [0])) as k,
            code.unrolled(accs.size) as n,
        ):
            row, column = place(n)
            point = outer | rows.point(row) | columns.point(column)
            point |= point_at(reduced, code.below(step * depth + k, summands))
            summand = Substitution(point | rows.operands(k, row) | columns.operands(k, column))
            inner.set(combiner.add_summands(inner.get(n), [*map(summand, combiner.summands)]), n)
        code.barrier()
    with code.unrolled(accs.size) as n:
        row, column = place(n)
        with code.when(rows.exists(row) & columns.exists(column)):
            point = outer | rows.point(row) | columns.point(column)
            write_point(code, stage, point | dict(zip(combiner.variables, accs.get(n))))
