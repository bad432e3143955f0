"""The cost model that picks a contraction's register tile: so many rows of so many vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.ir import costs, ops
from tensorweld.ir.index import Axis, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import padded, strip_mine
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import first_load
from tensorweld.ir.types import I16

_MOST_ROWS, _MOST_HORIZONTAL_ROWS = 14, 4
_ROW_POINTERS = 8
"""A microkernel keeps each in a general register."""


class RegisterTile(NamedTuple):
    row_axis: Axis | None
    rows: int
    registers: int


def conflicting_stride(operand: Value, row_axis: Axis, machine: Machine) -> int:
    """Its stride between rows, if that causes cache-set conflicts, and else 0."""
    if not (load := first_load(operand)):
        return 0
    stride = abs(load.offset.stride(row_axis) or 0)
    return 0 if stride * load.dtype.itemsize % machine.critical_stride else stride


def is_one_instruction(stage: Stage, machine: Machine) -> bool:
    """Whether a product and its addition are."""
    product = stage.reductions[0].summands[0]
    if isinstance(product, ops.WordDot):
        return product.elements[0] is not I16
    return product.dtype.is_float and machine.has_fma


def tail_rows(rows: int, least: int) -> int:
    """The height of the tiles that end a dynamic count: it divides `rows`, or is 2/3 of it.

    Tiles of 6 and of 4 add up to any even count, and either keeps the multiply-add units busy.
    """
    return next((n for n in range(least, rows) if rows % n == 0 or 3 * n == 2 * rows), rows)


def rows_in_flight(stage: Stage, registers: int) -> int:
    """The fewest that hide the latency of their accumulators."""
    return -(-costs.IN_FLIGHT // (registers * len(stage.reductions)))


def even_heights(count: int, rows: int) -> list[tuple[int, int]]:
    """The fewest tiles that make up a count of rows: how many there are of each height."""
    tiles = -(-count // rows)
    height, taller = divmod(count, tiles)
    return [pair for pair in ((taller, height + 1), (tiles - taller, height)) if pair[0]]


def register_tiles(
    stage: Stage, axis: Axis, machine: Machine, is_outlined: bool
) -> list[RegisterTile]:
    """All that fit, the best first. A microkernel takes its rows from all the row axes at once."""
    lanes, sums = stage.accumulator_lanes(machine), len(stage.reductions)
    wide = stage.operands_along(axis)
    others = {x for pair in stage.operands for x in pair}.difference(wide)
    # Each panel makes a pass over the other operand, which is costly once it is out of cache.
    sizes = (load.tensor.nbytes if (load := first_load(x)) else 0 for x in others)
    narrow = sum(costs.MEMORY_LOAD if 4 * n > machine.cache_bytes(3) else 1 for n in sizes)
    is_horizontal = axis in stage.reduce_axes
    reused = wide if not is_horizontal else [min(wide, key=lambda x: volume(x.symbols))]
    row_axes = stage.axes_outside(reused)[::-1]
    conflicting = {a for a in row_axes if any(conflicting_stride(x, a, machine) for x in others)}
    is_transposed = not is_horizontal and stage.writes[0].offset.stride(axis) != 1
    # The processor overlaps successive tiles of a short sum.
    latency = costs.IN_FLIGHT * min(stage.reduction_size / costs.OVERLAPPED_STEPS, 1)

    def cycles(tile: RegisterTile) -> float:
        row_axis, rows, registers = tile
        axes = row_axes if is_outlined else [row_axis] if row_axis else []
        extent, total = stage.typical(axes), 0.0
        heights: Sequence[tuple[float, int]] = [x[1:] for x in strip_mine(0, extent, rows)]
        if any(x in stage.dynamic_axes for x in axes):
            overrun = (math.gcd(rows, tail_rows(rows, rows_in_flight(stage, registers))) - 1) / 2
            heights = [((extent + overrun) / rows, rows)]
        elif is_outlined:
            heights = even_heights(extent, rows)
        columns = axis.extent
        if axis in stage.dynamic_axes:
            columns = -(-stage.typical([axis]) // (registers * lanes)) * registers * lanes
        widths = strip_mine(0, min(columns, axis.extent), registers * lanes)
        for m, r in heights:
            for _, n, width in widths:
                v = math.ceil(padded(width) / lanes)
                loads = costs.BROADCAST_LOAD * (r * narrow + costs.PANEL_LOAD * v * len(wide))
                ports = costs.LOAD_PORT * (r * len(others) + v * len(wide))
                total += m * n * (max(r * v * sums, latency, ports) + loads)
        if rows > machine.conflict_free_rows and row_axis in conflicting:
            total *= costs.SET_CONFLICTS
        if len(widths) > 1 and not row_axes:
            total *= costs.PEELED_VECTOR
        if is_outlined:
            return total / extent
        if row_axis and is_transposed and stage.writes[0].offset.stride(row_axis) != 1:
            total *= 1 + costs.SCALAR_STORES / stage.reduction_size
        elif is_transposed and rows not in (extent, padded(rows)):
            total *= 1 + costs.MIXED_STORES / stage.reduction_size
        return total / extent * (1 + costs.CODE_SIZE * len(heights) * len(widths))

    def most_rows(row_axis: Axis | None) -> int:
        if is_outlined:
            return min(volume(row_axes), max(_ROW_POINTERS // max(len(others), 1), 1))
        most = _MOST_HORIZONTAL_ROWS if is_horizontal else _MOST_ROWS
        return min(row_axis.extent if row_axis else 1, most)

    # One register holds a row's scalar, and one a product that is not added as it is made.
    room = machine.vector_registers - (1 if is_one_instruction(stage, machine) else 2)
    tiles = [
        RegisterTile(row_axis, rows, registers)
        for row_axis in (row_axes[:1] if is_outlined else row_axes) or (None,)
        for registers in (1, 2, 4, 8)
        for rows in range(1, most_rows(row_axis) + 1)
        if (rows * sums + len(wide) * (rows > 1)) * registers <= room
        and not (is_horizontal and registers == 8)
    ]
    return sorted(tiles, key=cycles) or [RegisterTile(None, 1, 1)]
