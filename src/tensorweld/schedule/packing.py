"""Packing: copies an operand with much reuse into the order in which the inner loop reads it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

from tensorweld.ir import costs
from tensorweld.ir.index import Axis, axes_in, is_static, volume
from tensorweld.ir.kernel import ContractionPlan, Packing, Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, is_bisecting, should_run
from tensorweld.ir.scalars import Load, Tensor, loads_in
from tensorweld.ir.stage_rewrites import Rewrite, StageRewrites
from tensorweld.ir.steps import Block, Kernel, Loop, Step
from tensorweld.schedule.choices import must_see_every_choice
from tensorweld.schedule.collapse import collapse
from tensorweld.schedule.contractions import IsInvariant, plan_along, plan_contraction
from tensorweld.schedule.estimate import best_vector_axis, estimate, may_vectorize
from tensorweld.schedule.panels import Copies, pack_loads, pack_rows, pack_value

_MUCH_REUSE = 32
_MANY_ROWS, _LONG_ROW = 256, 64


def pack_operands(block: Block, machine: Machine, varying: set[Tensor] | None = None) -> Block:
    """`varying` is set in a loop's body. Packing that needs none of it moves out of the loop."""

    def is_invariant(tensor: Tensor) -> bool:
        return tensor.is_constant or (varying is not None and tensor not in varying)

    shared = _read_both_ways(block, machine)
    planned: Rewrite = partial(_planned, machine=machine, is_invariant=is_invariant, shared=shared)
    if not (is_bisecting() or must_see_every_choice()):
        planned = StageRewrites(planned, lambda x: (x.is_constant, is_invariant(x), x in shared))
    steps: list[Step] = []
    for step in block.steps:
        if isinstance(step, Kernel):
            is_tiny = step.stages[0].points < 2 * machine.thresholds.tiny_points
            steps += [step] if is_tiny else (Kernel((x,)) for x in planned(step.stages[0]))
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


def _streamed_matrix(stage: Stage) -> Load | None:
    """Of a product of a matrix and a vector."""
    if len(stage.axes) != 1 or len(stage.reduce_axes) != 1 or stage.all_bounds:
        return None
    operands = (x for pair in stage.operands for x in pair)
    return next((x for x in operands if isinstance(x, Load) and len(x.symbols) == 2), None)


def _read_both_ways(block: Block, machine: Machine) -> set[Tensor]:
    """The large matrices in `A.T @ f(A @ x)`. Unpacked, one pass over their rows can serve both."""
    by_rows: set[Tensor] = set()
    found: set[Tensor] = set()
    for stage in (step.stages[0] for step in block.steps if isinstance(step, Kernel)):
        if (x := _streamed_matrix(stage)) and x.tensor.nbytes > machine.cache_bytes(2):
            (kept,), (summed,) = stage.axes, stage.reduce_axes
            is_tall = summed.extent >= _MANY_ROWS and kept.extent >= _LONG_ROW
            if x.offset.stride(summed) == 1:
                by_rows.add(x.tensor)
            elif x.offset.stride(kept) == 1 and is_tall and x.tensor in by_rows:
                found.add(x.tensor)
    return found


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
        copies: Copies = {}
        strided = (load for load in reused if load.offset.stride(best) not in (0, 1))
        yield from (pack_value(stage, load, (best,), copies) for load in strided)
        stage = stage.substitute(copies)
    yield stage


def _is_depthwise(stage: Stage, lanes: int) -> bool:
    """Whether both operands vary along the innermost axis, as in a depthwise convolution."""
    axis = stage.axes[-1] if stage.axes else None
    is_shared = all(axis in x.symbols for pair in stage.operands for x in pair)
    return axis is not None and axis.extent >= lanes and is_shared


def _planned(
    stage: Stage, machine: Machine, is_invariant: IsInvariant, shared: Container[Tensor]
) -> list[Stage]:
    """The stages that pack its operands, and the parts of the stage that read those."""
    lanes, stages = stage.lanes(machine), [stage]
    if not stage.is_contraction or (stage.operands and _is_depthwise(stage, lanes)):
        stages = [*_with_dense_operands(stage, lanes)]
    if (matrix := _streamed_matrix(stage)) and matrix.tensor in shared:
        if matrix.offset.stride(stage.axes[0]) == 1:
            plan = plan_along(stage, stage.axes[0], machine)._replace(part=0, follows_rows=True)
            return [replace(stage, plan=plan)]
    elif stage.is_contraction:
        last = collapse(stages.pop())
        last = replace(last, plan=plan_contraction(Kernel((last,)), machine, is_invariant))
        stages += _packed(last, last.plan) if last.plan else [last]
    return stages if len(stages) == 1 or should_run(OptKind.PACK, stage) else [stage]


def _packed(stage: Stage, plan: ContractionPlan) -> Iterator[Stage]:
    if plan.packs_rows:
        copies: Copies = {}
        yield from (pack_rows(stage, x, copies) for x in stage.operands_across(plan.vector))
        stage = stage.with_operands(copies)
    if not plan.panels:
        yield stage
        return
    for part, columns in stage.peel(plan.vector, plan.width):
        yield from _in_panels(part, columns, plan) if isinstance(columns, Axis) else [part]


def _in_panels(stage: Stage, columns: Axis, plan: ContractionPlan) -> Iterator[Stage]:
    stage, _, inner = stage.split(columns, min(plan.width, columns.extent))
    (lane,) = axes_in([inner])
    copies: Copies = {}
    if plan.panels is Packing.VALUES:
        yield from (pack_value(stage, x, (lane,), copies) for x in stage.operands_along(lane))
        yield stage.with_operands(copies)
        return
    yield from pack_loads(stage, stage.quantized_loads, lane, False, copies)
    for operand in stage.operands_along(lane):
        yield from pack_loads(stage, loads_in([operand]), lane, True, copies)
    yield stage.substitute(copies)
