"""Chooses how a stage's loops are ordered, unrolled and vectorized."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import field

from tensorweld import maths
from tensorweld.dataclass import dataclass
from tensorweld.ir import costs, ops
from tensorweld.ir.fingerprints import by_fingerprint
from tensorweld.ir.index import Axis, Clip, Within, volume
from tensorweld.ir.kernel import ContractionPlan, Stage
from tensorweld.ir.loops import padded
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Load
from tensorweld.schedule.collapse import collapse
from tensorweld.schedule.contractions import can_outline, plan_along
from tensorweld.schedule.estimate import (
    best_vector_axis,
    peeled_stride,
    total_cost,
    transposing_axis,
)
from tensorweld.schedule.prefetch import panel_prefetches, stream_prefetches

_SHORT_AXIS, _SHORT_SUM = 4, 16
_UNROLLED_COST = 320
_MOST_TRANSPOSED = 16
_POINTER_CHASE, _CHASING_LANES = 8, 32
_LONG_ROW, _HOT_WORK = 32, 1 << 14
LONG_CHAIN, _LONG_LOOP = 32, 1 << 12
_ONE_CYCLE = (
    ops.Compare | ops.Select | ops.Abs | ops.Neg | ops.Min | ops.Max | ops.And | ops.Or | ops.Xor
)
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
    contraction: ContractionPlan | None = None
    """Set if a microkernel does the sums, and has the loops over rows and reduction axes."""
    chains: int = 1
    """Sets of accumulators, which the innermost reduction loop's copies take in turn."""


@by_fingerprint
def stage_cycles(stage: Stage, machine: Machine) -> float:
    return best_vector_axis(collapse(stage), stage.lanes(machine))[1]


def _outer_unroll(stage: Stage, elements: int, axis: Axis, machine: Machine) -> int:
    """Unroll-and-jam one more axis, where all the rows still leave half the registers unused."""
    registers = math.ceil(elements / stage.lanes(machine)) * len(stage.reductions)
    is_small = (
        stage.summand_bounds or axis in stage.dynamic_axes or stage.reduction_size < LONG_CHAIN
    )
    return 1 if is_small else max(min((machine.vector_registers - 4) // registers, axis.extent), 1)


def _is_dense(stage: Stage, axis: Axis) -> bool:
    """Whether the inner loop has no strided access."""
    offsets = [x.offset for x in stage.summand_nodes if isinstance(x, Load)]
    offsets = offsets or [offset for _, offset in stage.accesses]
    return all(peeled_stride(offset, axis) in (None, -1, 0, 1) for offset in offsets)


def _critical_path(stage: Stage, length_of: Callable[[Node], float]) -> float:
    """The longest chain of nodes of which each waits for the one before."""
    depths: dict[Node, float] = {}
    for node in stage.nodes:
        depths[node] = max((depths.get(x, 0) for x in node.operands), default=0) + length_of(node)
    return max(depths.values(), default=0)


def _latency(node: Node) -> float:
    """In float additions. Tests, selects and operations on bits take a single cycle."""
    is_quick = isinstance(node, _ONE_CYCLE) or (
        isinstance(node, ops.Add | ops.Sub) and node.dtype.is_integer
    )
    return maths.cost(node) / (costs.LATENCY if is_quick else 1)


def _scalarized(stage: Stage, vector: Axis, across: Axis) -> int:
    """The instructions for each lane, of the accesses that transposing does not make vectors."""
    strides = ((peeled_stride(x, vector), x.stride(across)) for _, x in stage.accesses)
    return sum(4 if x is None else abs(x) > _SHORT_AXIS and y not in (1, -1) for x, y in strides)


def _transposed_rows(stage: Stage, vector: Axis, across: Axis, machine: Machine) -> int:
    """A whole cache line's worth, if the line would be evicted before the loops return to it."""
    lanes = stage.lanes(machine)
    for tensor, offset in stage.accesses:
        size, stride = tensor.dtype.itemsize, abs(offset.stride(vector) or 0)
        conflicts = stride * size % machine.critical_stride == 0
        kept = (
            machine.conflict_free_rows if conflicts else machine.tile_bytes(1) // machine.line_bytes
        )
        if vector.extent > kept and stride > lanes and offset.stride(across) in (1, -1):
            return max(lanes, machine.line_bytes // size)
    return lanes


def _interleave_count(stage: Stage, axis: Axis, machine: Machine) -> int:
    """Several independent registers hide the latency of accumulators and of long chains."""
    cost, lanes = total_cost(stage.nodes), stage.lanes(machine)
    if stage.knobs.registers:
        return stage.knobs.registers
    extent = stage.typical([axis])
    # Twice the code must repay its compile, and still fit the cache of decoded instructions.
    is_long_row = extent >= _LONG_ROW * lanes or extent % (4 * lanes) == 0
    is_hot = is_long_row and stage.points * cost >= _HOT_WORK
    is_latency_bound = (
        is_hot and cost <= _UNROLLED_COST and _critical_path(stage, _latency) >= LONG_CHAIN // 2
    )
    if not stage.ordered and _critical_path(stage, lambda x: isinstance(x, Load)) >= _POINTER_CHASE:
        wanted = max(_CHASING_LANES // lanes, 2)  # each gather waits for the one before
    elif not _is_dense(stage, axis):
        return 1
    elif stage.ordered:
        wanted = 4  # each pass over the indices is costly
    elif not stage.reductions:
        is_narrow = machine.vector_bytes < machine.line_bytes and stage.points >= _LONG_LOOP
        wanted = 4 if is_latency_bound else 2 if cost >= LONG_CHAIN or is_narrow else 1
    else:
        sums = sum(len(reduction.summands) for reduction in stage.reductions)
        waits = cost * sums < LONG_CHAIN or (is_latency_bound and sums == 1)
        wanted = 4 if waits else 2 if sums <= 4 else 1
        if any(x.dtype.is_bool for reduction in stage.reductions for x in reduction.summands):
            wanted = min(wanted, max(_MOST_CARRIED_BOOLEANS // lanes, 1))
    trips = 2 if axis in stage.reduce_axes and not is_latency_bound else 1
    while wanted > 1 and extent < wanted * lanes * trips:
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
    contraction = stage.plan
    if vector and not contraction and (stage.operands_along(vector) or vector in stage.weight_axes):
        contraction = plan_along(stage, vector, machine)
    if vector and contraction:
        steps[vector], row_axis, rows = contraction.width, contraction.row_axis, contraction.rows
        # All rows pass over one panel of the vector operand while it is in cache.
        row_axes = stage.axes_outside(stage.operands_along(vector) or stage.quantized_loads)
        if contraction.depth and can_outline(stage, vector):
            order = *(axis for axis in stage.axes if axis not in (vector, *row_axes)), vector
            return Plan(
                (*order, *row_axes), vector, lanes, steps, False, cycles, contraction=contraction
            )
        if row_axis:
            steps[row_axis], tails[row_axis] = min(rows, row_axis.extent), contraction.tail
            inner += (*(axis for axis in row_axes if axis is not row_axis), row_axis)
            is_short = rows == row_axis.extent and inner[-2:-1] not in ([], [vector])
            if is_short and stage.operands:
                steps[inner[-2]] = _outer_unroll(stage, rows * steps[vector], inner[-2], machine)
    elif vector and across:
        steps[vector] = min(vector.extent, lanes)
        size = total_cost(stage.nodes) + steps[vector] * _scalarized(stage, vector, across) + 1
        room = max(2 * _UNROLLED_COST // size, 4)
        most = _transposed_rows(stage, vector, across, machine)
        steps[across] = min(across.extent, most, padded(room + 1) // 2, _MOST_TRANSPOSED)
    elif vector:
        steps[vector] = min(vector.extent, lanes * _interleave_count(stage, vector, machine))
    _unroll_as_asked(stage, vector, steps)
    if not stage.quantized_loads:
        _unroll_short_axes(stage, vector, steps, lanes)
    inner_axes = [axis for axis in inner if axis]
    order = *(axis for axis in stage.axes if axis not in inner_axes), *inner_axes
    prefetches = stream_prefetches(stage, vector, steps[vector], machine) if vector else ()
    if contraction:
        prefetches += tuple(panel_prefetches(stage, contraction, machine))
    tails = {x: n for x, n in tails.items() if x in stage.dynamic_axes and n < steps[x]}
    if (chains := _chains(stage, vector, steps, lanes)) > 1:
        steps[stage.reduce_axes[-1]] = chains
    transposes = across is not None
    return Plan(order, vector, lanes, steps, transposes, cycles, prefetches, tails, chains=chains)


def _chains(stage: Stage, vector: Axis | None, steps: Mapping[Axis, int], lanes: int) -> int:
    """A long float sum with few results is bound by the latency of its accumulators."""
    if not vector or vector not in stage.axes or not stage.reduce_axes or stage.all_bounds:
        return 1
    if not stage.reorders or not all(r.is_float_sum for r in stage.reductions):
        return 1
    inner = stage.reduce_axes[-1]
    if inner in steps or inner.extent < LONG_CHAIN or stage.quantized_loads:
        return 1
    registers = math.prod(-(-n // lanes) if x is vector else n for x, n in steps.items())
    busy = registers * max(len(stage.accumulators), total_cost(stage.summand_nodes) // 4)
    return max(costs.IN_FLIGHT // busy, 1)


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
        # Each copy would test its own guard inside the vector loop, and not once before it.
        pays = pays and (is_one_vector or axis not in stage.writes[0].guard.symbols)
        # A loop would cost as much as the one or two multiply-adds in it.
        is_sparse = stage.operands and axis in stage.reduce_axes and copies <= 2
        longest = _SHORT_SUM if is_sparse and not stage.all_bounds else _SHORT_AXIS
        if axis.extent <= longest and axis not in steps and pays:
            steps[axis] = axis.extent
            copies *= axis.extent
        if axis in stage.ordered and axis not in steps:
            return  # copies of an outer axis would be interleaved with this one's iterations
