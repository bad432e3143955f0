"""Chooses how a stage's loops are ordered, unrolled and vectorized."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorweld.ir import costs
from tensorweld.ir.fingerprints import by_fingerprint
from tensorweld.ir.index import Axis, Clip, Within, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import padded, strip_mine
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load
from tensorweld.schedule.collapse import collapse
from tensorweld.schedule.estimate import (
    estimate,
    may_vectorize,
    peeled_stride,
    total_cost,
    transposing_axis,
)
from tensorweld.schedule.prefetch import panel_prefetches, stream_prefetches
from tensorweld.schedule.quantized import row_tile

_SCALAR_POINTS = 4
_SHORT_AXIS = 4
_UNROLLED_COST = 320
_LONG_CHAIN = 32
_MOST_CARRIED_BOOLEANS = 32
"""LLVM keeps a longer vector of them in a scalar register each, from trip to trip."""


@dataclass(frozen=True)
class Plan:
    order: tuple[Axis, ...]
    """The parallel axes, outermost first."""
    vector: Axis | None
    lanes: int
    """Elements in a register. A vector may span several registers."""
    steps: Mapping[Axis, int]
    """The step of each loop: the vector width, or else an unroll factor."""
    transposes: bool
    """Unrolled copies have interleaved accesses, which should be transposed in registers."""
    cycles: float
    prefetches: tuple[Load, ...] = ()
    tails: Mapping[Axis, int] = field(default_factory=dict)
    """For an axis with a dynamic bound, a shorter step with which its loop ends."""


def best_vector_axis(stage: Stage, lanes: int) -> tuple[Axis | None, float]:
    axes = (*stage.reduce_axes[::-1], *stage.axes[::-1]) if stage.points > _SCALAR_POINTS else ()
    options = [axis for axis in axes if may_vectorize(stage, axis)]
    ranked = sorted(((a, estimate(stage, a, lanes)) for a in (*options, None)), key=lambda o: o[1])
    return ranked[min(stage.knobs.vector, len(options))]


@by_fingerprint
def stage_cycles(stage: Stage, machine: Machine) -> float:
    return best_vector_axis(collapse(stage), stage.lanes(machine))[1]


def axes_outside(stage: Stage, operands: Sequence[Value]) -> list[Axis]:
    """The parallel axes along which these operands are invariant."""
    return [axis for axis in stage.axes if not any(axis in x.symbols for x in operands)]


def vector_operands(stage: Stage, axis: Axis) -> list[Value]:
    """The operands of a contraction that vary along the axis."""
    return list(dict.fromkeys(x for pair in stage.operands for x in pair if axis in x.symbols))


def conflicting_stride(operand: Value, row_axis: Axis, machine: Machine) -> int:
    """Its stride between rows, if that causes cache-set conflicts, and else 0."""
    stride = abs(operand.offset.stride(row_axis) or 0) if isinstance(operand, Load) else 0
    return 0 if stride * operand.dtype.itemsize % machine.critical_stride else stride


def _tail(step: int, least: int) -> int:
    """The shortest step from `least` up that divides this one, or that is two thirds of it.

    Steps of 6 and of 4 add up to any even count, and either keeps the multiply-add units busy.
    """
    return next((n for n in range(least, step) if step % n == 0 or 3 * n == 2 * step), step)


def _tail_rows(stage: Stage, rows: int, registers: int) -> int:
    return _tail(rows, -(-costs.IN_FLIGHT // (registers * len(stage.reductions))))


def register_tile(stage: Stage, axis: Axis, machine: Machine) -> tuple[Axis | None, int, int]:
    """For a contraction: an axis of rows, and how many rows and lanes to accumulate at once."""
    lanes, sums = stage.lanes(machine), len(stage.reductions)
    wide = vector_operands(stage, axis)
    others = {x for pair in stage.operands for x in pair}.difference(wide)
    # Each panel makes a pass over the other operand, which is costly once it is out of cache.
    sizes = (x.tensor.nbytes if isinstance(x, Load) else 0 for x in others)
    narrow = sum(costs.MEMORY_LOAD if 4 * n > machine.cache_bytes(3) else 1 for n in sizes)
    is_horizontal = axis in stage.reduce_axes
    reused = wide if not is_horizontal else [min(wide, key=lambda x: volume(x.symbols))]
    row_axes = axes_outside(stage, reused)[::-1]
    conflicting = {a for a in row_axes if any(conflicting_stride(x, a, machine) for x in others)}
    is_transposed = not is_horizontal and stage.writes[0].offset.stride(axis) != 1

    def cycles(row_axis: Axis | None, rows: int, registers: int) -> float:
        extent, total = stage.typical([row_axis] if row_axis else ()), 0.0
        row_loops: Sequence[tuple[int, float, int]] = strip_mine(0, extent, rows)
        if row_axis in stage.dynamic_axes:
            overrun = (math.gcd(rows, _tail_rows(stage, rows, registers)) - 1) / 2
            row_loops = [(0, (extent + overrun) / rows, rows)]
        columns = axis.extent
        if axis in stage.dynamic_axes:
            columns = -(-stage.typical([axis]) // (registers * lanes)) * registers * lanes
        shapes = [
            (m * n, r, math.ceil(padded(width) / lanes))
            for _, m, r in row_loops
            for _, n, width in strip_mine(0, min(columns, axis.extent), registers * lanes)
        ]
        for count, r, v in shapes:
            loads = costs.BROADCAST_LOAD * (r * narrow + costs.PANEL_LOAD * v * len(wide))
            total += count * (max(r * v * sums, costs.IN_FLIGHT, r + v) + loads)
        if row_axis and is_transposed and stage.writes[0].offset.stride(row_axis) != 1:
            total *= 1 + costs.SCALAR_STORES / stage.reduction_size
        elif is_transposed and rows not in (extent, padded(rows)):
            total *= 1 + costs.MIXED_STORES / stage.reduction_size
        if rows > machine.conflict_free_rows and row_axis in conflicting:
            total *= costs.SET_CONFLICTS
        return total / extent * (1 + costs.CODE_SIZE * len(shapes))

    most_rows = 4 if is_horizontal else 14
    options = [
        (row_axis, rows, registers)
        for row_axis in row_axes or (None,)
        for registers in (1, 2, 4, 8)
        for rows in range(1, min(row_axis.extent if row_axis else 1, most_rows) + 1)
        if (rows * sums + len(wide) * (rows > 1)) * registers <= machine.vector_registers - 2
        and not (is_horizontal and registers == 8)
    ]
    knobs = stage.knobs
    if knobs.rows or knobs.registers:
        asked = [
            (a, min(knobs.rows, a.extent if a else 1) or r, knobs.registers or v)
            for a, r, v in options
        ]
        options = [option for option in asked if option in options] or asked
    row_axis, rows, registers = min(options, key=lambda o: cycles(*o), default=(None, 1, 1))
    return row_axis, rows, min(registers * lanes, axis.extent)


def _outer_unroll(stage: Stage, elements: int, axis: Axis, machine: Machine) -> int:
    """Unroll-and-jam one more axis, where all the rows still leave half the registers unused."""
    registers = math.ceil(elements / stage.lanes(machine)) * len(stage.reductions)
    is_small = (
        stage.knobs.rows
        or stage.summand_bounds
        or axis in stage.dynamic_axes
        or stage.reduction_size < _LONG_CHAIN
    )
    return 1 if is_small else max(min((machine.vector_registers - 4) // registers, axis.extent), 1)


def _is_dense(stage: Stage, axis: Axis) -> bool:
    """Whether the inner loop has no strided access."""
    offsets = [x.offset for x in stage.summand_nodes if isinstance(x, Load)]
    offsets = offsets or [offset for _, offset in stage.accesses]
    return all(peeled_stride(offset, axis) in (None, -1, 0, 1) for offset in offsets)


def _interleave_count(stage: Stage, axis: Axis, lanes: int) -> int:
    """Several independent registers hide the latency of accumulators and of long chains."""
    cost = total_cost(stage.nodes)
    if stage.knobs.registers:
        return stage.knobs.registers
    if not _is_dense(stage, axis):
        return 1
    if stage.ordered:
        wanted = 4  # each pass over the indices is costly
    elif not stage.reductions:
        wanted = 2 if cost >= _LONG_CHAIN else 1
    else:
        sums = sum(len(reduction.summands) for reduction in stage.reductions)
        wanted = 4 if cost * sums < _LONG_CHAIN else 2 if sums <= 4 else 1
        if any(x.dtype.is_bool for reduction in stage.reductions for x in reduction.summands):
            wanted = min(wanted, max(_MOST_CARRIED_BOOLEANS // lanes, 1))
    extent = stage.typical([axis])
    while wanted > 1 and extent < wanted * lanes * (2 if axis in stage.reduce_axes else 1):
        wanted //= 2
    return wanted


def plan_stage(stage: Stage, machine: Machine) -> Plan:
    lanes = stage.lanes(machine)
    vector, cycles = best_vector_axis(stage, lanes)
    steps: dict[Axis, int] = {}
    tails: dict[Axis, int] = {}
    offsets = [x for _, x in stage.accesses if vector and x.hi - x.lo >= lanes]
    across = next(
        (a for x in offsets if vector and (a := transposing_axis(stage, x, vector))), None
    )
    inner = [vector] if vector in stage.axes else []
    if vector and stage.operands and vector_operands(stage, vector):
        row_axis, rows, steps[vector] = register_tile(stage, vector, machine)
        if row_axis:
            steps[row_axis] = rows
            tails[row_axis] = _tail_rows(stage, rows, -(-steps[vector] // lanes))
            # All rows pass over one panel of the vector operand while it is in cache.
            inner += axes_outside(stage, vector_operands(stage, vector))
            inner = [*(a for a in inner if a is not row_axis), row_axis]
            if rows == row_axis.extent and inner[-2:-1] not in ([], [vector]):
                steps[inner[-2]] = _outer_unroll(stage, rows * steps[vector], inner[-2], machine)
    elif vector and vector in stage.weight_axes:
        steps[vector] = min(vector.extent, lanes)
        row_axes, rows = row_tile(stage)
        steps |= dict.fromkeys(row_axes[-1:], rows)
        tails |= dict.fromkeys(row_axes[-1:], _tail(rows, -(-rows // 2)))
        inner += row_axes
    elif vector and across:
        steps[vector] = min(vector.extent, lanes)
        room = max(2 * _UNROLLED_COST // (total_cost(stage.nodes) + 1), 4)
        steps[across] = min(across.extent, lanes, padded(room + 1) // 2)
    elif vector:
        steps[vector] = min(vector.extent, lanes * _interleave_count(stage, vector, lanes))
    _unroll_as_asked(stage, vector, steps)
    if not stage.quantized_loads:
        _unroll_short_axes(stage, vector, steps, lanes)
    inner_axes = [axis for axis in inner if axis]
    order = *(axis for axis in stage.axes if axis not in inner_axes), *inner_axes
    prefetches = stream_prefetches(stage, vector, steps[vector], machine) if vector else ()
    if vector in stage.axes and stage.operands:
        row_steps = {axis: steps.get(axis, 1) for axis in inner_axes[1:]}
        prefetches += tuple(panel_prefetches(stage, vector, row_steps, machine))
    tails = {x: n for x, n in tails.items() if x in stage.dynamic_axes and n < steps[x]}
    return Plan(order, vector, lanes, steps, across is not None, cycles, prefetches, tails)


def _unroll_as_asked(stage: Stage, vector: Axis | None, steps: dict[Axis, int]) -> None:
    """Unrolled copies are interleaved, which writes that must keep their order do not allow."""
    has_rows = any(axis in steps and axis is not vector for axis in stage.axes)
    rows = 0 if has_rows or stage.ordered else stage.knobs.rows
    for axes, count in ((stage.axes, rows), (stage.reduce_axes, stage.knobs.unroll)):
        free = [axis for axis in axes if axis is not vector and axis not in steps]
        if free and count:
            steps[free[-1]] = min(count, free[-1].extent)


def _unroll_short_axes(
    stage: Stage, vector: Axis | None, steps: dict[Axis, int], lanes: int
) -> None:
    """A small stage gets no loops at all, so that its tensors can stay in registers."""
    cost = total_cost(stage.nodes) + 1
    axes = [axis for axis in (*stage.reduce_axes[::-1], *stage.axes[::-1]) if axis is not vector]
    whole = volume(axes) * (math.ceil(padded(vector.extent) / lanes) if vector else 1)
    is_one_vector = not vector or vector.extent <= lanes * (4 if _is_dense(stage, vector) else 1)
    if whole * cost <= _UNROLLED_COST and is_one_vector:
        steps.update({axis: axis.extent for axis in stage.all_axes})
        return
    copies = math.prod(math.ceil(n / lanes) if axis is vector else n for axis, n in steps.items())
    if vector and vector in stage.ordered and steps[vector] != vector.extent:
        return
    tested = {s for node in stage.nodes if isinstance(node, Within | Clip) for s in node.symbols}
    for axis in axes:
        is_register_tiled = axis in stage.axes and stage.reductions and copies > 2
        fits = copies * axis.extent * cost <= 2 * _UNROLLED_COST
        inside = stage.axes[stage.axes.index(axis) + 1 :] if axis in stage.axes else ()
        is_inner = all(a is vector or steps.get(a) == a.extent for a in inside)
        pays = (is_inner or axis in tested) and fits and not is_register_tiled
        if axis.extent <= _SHORT_AXIS and axis not in steps and pays:
            steps[axis] = axis.extent
            copies *= axis.extent
        if axis in stage.ordered and axis not in steps:
            return  # copies of an outer axis would be interleaved with this one's iterations
