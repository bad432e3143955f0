"""Packing: copies an operand with much reuse into the order in which the inner loop reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tensorweld.fusion.normalize import temporary
from tensorweld.ir import costs
from tensorweld.ir.index import ZERO, Axis, axes_in, is_static, volume
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Load, Substitution, Tensor, loads_in
from tensorweld.ir.steps import Block, Kernel, Loop, Step
from tensorweld.ir.walk import topological
from tensorweld.schedule.contractions import schedule_contraction
from tensorweld.schedule.estimate import estimate, may_vectorize
from tensorweld.schedule.plan import best_vector_axis, register_tile, vector_operands
from tensorweld.schedule.quantized import in_panels

_HALF_A_PAGE = 1 << 11
_PANELS_FOR_ROWS = 4
_MOST_GROWTH = 16
_MUCH_REUSE = 32
_ROWS_FOR_A_COPY = 12

IsInvariant = Callable[[Tensor], bool]


def pack_operands(block: Block, machine: Machine, varying: set[Tensor] | None = None) -> Block:
    """`varying` is set in a loop's body. Packing that needs none of it moves out of the loop."""

    def is_invariant(tensor: Tensor) -> bool:
        return tensor.is_constant or (varying is not None and tensor not in varying)

    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Kernel):
            for shaped in schedule_contraction(step, machine, is_invariant):
                stages = tuple(_pack(shaped, machine, is_invariant))
                is_packed = len(stages) > 1 and should_run(OptKind.PACK, shaped)
                steps += [Kernel((stage,)) for stage in (stages if is_packed else [shaped])]
            continue
        if isinstance(step, Loop):
            inside = {*step.carried, *(t for inner in step.body.steps for t in inner.writes)}
            body = pack_operands(step.body, machine, inside)
            packings = (x for x in body.steps if isinstance(x, Kernel) and x.stages[0].is_packing)
            hoisted = [packing for packing in packings if inside.isdisjoint(packing.uses)]
            kept = Block(tuple(s for s in body.steps if s not in hoisted), body.results)
            steps += hoisted
            step = replace(step, test=pack_operands(step.test, machine), body=kept)
        else:
            step = step.with_blocks([pack_operands(arm, machine) for arm in step.blocks])
        steps.append(step)
    return Block(tuple(steps), block.results)


def _packing_stage(stage: Stage, operand: Value, innermost: tuple[Axis, ...]) -> Stage:
    outer = [axis for axis in stage.all_axes if axis not in innermost]
    axes = tuple(axis for axis in (*outer, *innermost) if axis in operand.symbols)
    write = Write(*temporary(axes, operand.dtype, stage), operand)
    bounds = []
    if not all(load.tensor.is_constant for load in loads_in([operand])):  # else it is prepacked
        at_start = Substitution({x: ZERO for x in stage.all_axes if x not in axes})
        bounds = [at_start(x) for x in stage.all_bounds if not x.symbols.isdisjoint(axes)]
    return Stage(axes, (write,), is_packing=True, bounds=tuple(bounds), location=stage.location)


def _cost_if_packed(stage: Stage, axis: Axis, machine: Machine, is_invariant: IsInvariant) -> float:
    wide, lanes = vector_operands(stage, axis), stage.lanes(machine)
    total = estimate(stage, axis, lanes, dense=set(topological(wide)))
    for operand in wide:
        sources = [load.tensor for load in loads_in([operand])]
        size = volume(operand.symbols)
        if size > _MOST_GROWTH * max([machine.cache_bytes(1), *(t.size for t in sources)]):
            return float("inf")
        _, cycles = best_vector_axis(_packing_stage(stage, operand, (axis,)), lanes)
        is_hoisted = all(map(is_invariant, sources))
        total += cycles / costs.PACKED_USES if is_hoisted else cycles + costs.PACKING_SETUP
    return total


def _wants_panels(stage: Stage, axis: Axis, machine: Machine, is_invariant: IsInvariant) -> bool:
    """Rows of a wide matrix lie far apart, which wastes most of the cache and the TLB."""
    most = stage.points / machine.thresholds.panel_reuse
    return any(
        isinstance(operand, Load)
        and volume(operand.symbols) * operand.dtype.itemsize > machine.cache_bytes(1)
        and (is_invariant(operand.tensor) or volume(operand.symbols) <= most)
        for operand in vector_operands(stage, axis)
    )


def _with_dense_operands(stage: Stage, lanes: int) -> Iterator[Stage]:
    """Transpose small operands that are read many times, if their loads would be strided."""
    reused = [
        load
        for load in stage.loads
        if is_static(load.offset) and lanes < volume(load.symbols) <= stage.points // _MUCH_REUSE
    ]
    axes = [axis for axis in stage.all_axes if reused and may_vectorize(stage, axis)]
    cycles = {axis: estimate(stage, axis, lanes, reused) for axis in reversed(axes)}
    best = min(cycles, key=cycles.__getitem__, default=None)
    if best and cycles[best] < costs.PACKING_GAIN * best_vector_axis(stage, lanes)[1]:
        replacements = {}
        for load in reused:
            if load.offset.stride(best) not in (0, 1):
                yield (packing := _packing_stage(stage, load, (best,)))
                replacements[load] = Load(packing.writes[0].tensor, packing.writes[0].offset)
        stage = stage.substitute(replacements)
    yield stage


def _is_depthwise(stage: Stage, lanes: int) -> bool:
    """Whether both operands vary along the innermost axis, as in a depthwise convolution."""
    axis = stage.axes[-1] if stage.axes else None
    is_shared = all(axis in x.symbols for pair in stage.operands for x in pair)
    return axis is not None and axis.extent >= lanes and is_shared


def _is_read_in_place(stage: Stage, operand: Value) -> bool:
    """Whether it is the filled part of a buffer such as a cache, or few rows would reuse it."""
    if operand.symbols.isdisjoint(stage.dynamic_axes):
        return False
    reuse = volume(axis for axis in stage.axes if axis not in operand.symbols)
    return reuse < _ROWS_FOR_A_COPY or any(load.tensor.base for load in loads_in([operand]))


def _pack(stage: Stage, machine: Machine, is_invariant: IsInvariant) -> Iterable[Stage]:
    if stage.points < 2 * machine.thresholds.tiny_points or stage.knobs.panels == 1:
        return [stage]
    if stage.quantized_loads:
        is_hoisted = all(is_invariant(load.tensor) for load in stage.quantized_loads)
        return in_panels(stage, machine.vector_bytes // 4, is_hoisted)
    if stage.operands:
        return _pack_contraction(stage, machine, is_invariant)
    return _with_dense_operands(stage, stage.lanes(machine))


def _pack_contraction(stage: Stage, machine: Machine, is_invariant: IsInvariant) -> Iterator[Stage]:
    lanes = stage.lanes(machine)
    if _is_depthwise(stage, lanes):
        *packings, stage = _with_dense_operands(stage, lanes)
        yield from packings
    plain_axis, plain_cycles = best_vector_axis(stage, lanes)
    cycles = {
        axis: _cost_if_packed(stage, axis, machine, is_invariant)
        for axis in stage.axes[::-1]
        if may_vectorize(stage, axis)
        and all((axis in x.symbols) != (axis in y.symbols) for x, y in stage.operands)
        and not any(_is_read_in_place(stage, x) for x in vector_operands(stage, axis))
    }
    best = min(cycles, key=cycles.__getitem__, default=None)
    is_faster = best is not None and cycles[best] < plain_cycles
    if stage.knobs.panels and cycles:
        best = sorted(cycles, key=cycles.__getitem__)[: stage.knobs.panels - 1][-1]
        is_faster = cycles[best] < float("inf")
    axis = best if is_faster else plain_axis if plain_axis in cycles else None
    width = register_tile(stage, axis, machine)[2] if axis else 0
    is_wide = axis and width < axis.extent and _wants_panels(stage, axis, machine, is_invariant)
    if not axis or not (is_faster or is_wide):
        yield stage
        return
    for part, own in stage.peel(axis, width):
        yield from _in_wide_panels(part, own, width, machine) if isinstance(own, Axis) else [part]


def _in_wide_panels(stage: Stage, columns: Axis, width: int, machine: Machine) -> Iterator[Stage]:
    stage, _, inner = stage.split(columns, min(width, columns.extent))
    (within_panel,) = axes_in([inner])
    innermost = dict.fromkeys(vector_operands(stage, within_panel), within_panel)
    row_axis, rows, _ = register_tile(stage, within_panel, machine)
    is_reused = columns.extent >= _PANELS_FOR_ROWS * width and rows > 1
    pays = is_reused and row_axis and _skips_pages(stage, row_axis, machine)
    is_wanted = (pays, False, rows > 1)[stage.knobs.row_panels]
    if is_wanted and row_axis and row_axis not in stage.dynamic_axes and not row_axis.extent % rows:
        stage, _, row = stage.split(row_axis, rows)
        innermost = {
            operand: axis
            for axis in axes_in([within_panel, row])
            for operand in vector_operands(stage, axis)
        }
    loads = {}
    for operand, axis in innermost.items():
        packing = _packing_stage(stage, operand, (axis,))
        loads[operand] = Load(packing.writes[0].tensor, packing.writes[0].offset)
        yield packing
    products = (reduction.summands[0] for reduction in stage.reductions)
    summands = (x.with_operands(loads.get(y, y) for y in x.inputs) for x in products)
    reductions = tuple(replace(r, summands=(x,)) for r, x in zip(stage.reductions, summands))
    yield replace(stage, reductions=reductions)


def _skips_pages(stage: Stage, row_axis: Axis, machine: Machine) -> bool:
    """Whether each reduction step reads a new page of a matrix that is too large for L2."""
    return all(
        isinstance(x, Load)
        and (x.offset.stride(stage.reduce_axes[-1]) or 0) * x.dtype.itemsize >= _HALF_A_PAGE
        and machine.cache_bytes(2) < volume(x.symbols) * x.dtype.itemsize <= x.tensor.nbytes
        for x in vector_operands(stage, row_axis)
    )
