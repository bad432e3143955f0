"""Distributes a kernel's iteration space over workgroups, and within each to teams of threads.

A *row* is a point of the fused axes, or of all axes if there is one stage. A workgroup takes
some consecutive rows and runs each stage on them, with barriers between.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tensorweld.backends.gpu.access import (
    Point,
    dynamic_trip_count,
    fastest_last,
    main_access,
    point_at,
    step_along,
)
from tensorweld.backends.gpu.accumulators import Team
from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Algorithm, Grid, Plan, ceil_div
from tensorweld.backends.gpu.stages import Guards, run_point
from tensorweld.fusion.elements import all_of
from tensorweld.ir import index
from tensorweld.ir.index import Axis, Index, axes_in, clip, volume, within
from tensorweld.ir.kernel import Stage
from tensorweld.ir.location import located
from tensorweld.ir.scalars import Load, Substitution, Tensor, Variable, new_variable
from tensorweld.ir.steps import Kernel
from tensorweld.memory.arena import place_scratch

_MOST_THREADS = 1 << 30
"""In one launch. Past that, each takes several points."""


@contextmanager
def each_row(
    code: KernelBuilder, axes: Sequence[Axis], team: Team
) -> Iterator[tuple[Point, Guards]]:
    """For a single stage, whose every point is a row."""
    rows, teams, device = volume(axes), code.threads // team.lanes, code.source.device
    most = min(min(_MOST_THREADS, device.max_threads) // code.threads, device.max_groups[0])
    trips = ceil_div(rows, teams * most)
    group = code.workgroup(ceil_div(rows, teams * trips))
    with code.loop(trips) as trip:
        row = (group * trips + trip) * teams + team.number
        yield point_at(axes, code.below(row, rows)), [within(row, 0, rows - 1)]
        if trips > 1 and team.lanes > 1:
            code.barrier()


def parallel_axes(stage: Stage, plan: Plan) -> list[Axis]:
    is_free = plan.algorithm == Algorithm.ATOMIC
    return [axis for axis in stage.axes if is_free or axis not in stage.ordered]


def emit_single_stage(code: KernelBuilder, grid: Grid) -> None:
    (stage,), (plan,) = grid.stages, grid.plans
    axes = fastest_last(parallel_axes(stage, plan), main_access(stage)[1])
    if plan.tile > 1:
        stage, outer = _coarsened(stage, axis := stage.axes[plan.axis], plan.tile)
        axes = list(axes_in(outer if other is axis else other for other in axes))
    team = Team.of(code, plan.lanes, plan.across)
    with each_row(code, axes, team) as (point, guards):
        run_point(code, stage, plan, point, guards, team, Substitution(point)(grid.part))


def _coarsened(stage: Stage, axis: Axis, count: int) -> tuple[Stage, Index]:
    """Thread coarsening: the stage unrolled `count` times along the axis, and its new axis.

    The copies share their common subexpressions. Those past the end write nothing.
    """
    outer = index.counter(index.fresh_name(), ceil_div(axis.extent, count))
    writes, reductions = [], []
    for n in range(min(count, axis.extent)):
        place = outer * count + n
        own = {x: new_variable(x.dtype) for x in stage.nodes if isinstance(x, Variable)}
        own |= {x: new_variable(x.dtype) for r in stage.reductions for x in r.accumulators}
        copy = stage.substitute({axis: clip(place, 0, axis.extent - 1), **own})
        exists = within(place, 0, axis.extent - 1)
        for write in copy.writes:
            old = write.old and own.get(write.old)
            writes.append(replace(write, guard=all_of([exists, write.guard]), old=old))
        reductions += [
            replace(r, accumulators=tuple(own[x] for x in r.accumulators)) for r in copy.reductions
        ]
    axes = axes_in(outer if other is axis else other for other in stage.axes)
    first = stage.substitute({axis: outer * count})
    coarse = replace(stage, axes=axes, writes=tuple(writes), reductions=tuple(reductions))
    return replace(coarse, bounds=first.bounds, summand_bounds=first.summand_bounds), outer


def row_count(kernel: Kernel) -> int:
    return volume(axes[0] for axes in kernel.fused_axes)


def row_pitch(kernel: Kernel, tensor: Tensor) -> int:
    """It is odd, to avoid bank conflicts between rows."""
    return tensor.size // row_count(kernel) | bool(kernel.fused_axes)


def emit_fused(code: KernelBuilder, grid: Grid) -> None:
    rows, taken = row_count(grid), grid.plans[0].rows
    group = code.workgroup(ceil_div(rows, taken))
    base = code.local_used
    for tensor, position in place_scratch(grid)[0].items():
        code.place_local(tensor, base + position, grid.scratch[tensor])
    local_row, floor = index.counter(index.fresh_name(), taken), code.local_used
    for position, (given, plan) in enumerate(zip(grid.stages, grid.plans)):
        fused = [axes[position] for axes in grid.fused_axes]
        stage = _in_scratch(grid, given, fused, local_row)
        axes = _own_axes(grid, position, local_row)
        team = Team.of(code, plan.lanes, plan.across)
        points, teams = volume(axes), code.threads // plan.lanes
        if position:
            code.barrier()
        # Threads that meet at barriers must all make the same trips.
        end = dynamic_trip_count(stage, axes)
        end = end if plan.lanes == 1 else (end + (teams - 1)) // teams * teams
        with located(stage.location), code.scope(), code.loop(end, team.number, teams) as place:
            point = point_at(axes, code.below(place, points))
            row = group * taken + Substitution(point)(local_row)
            point |= point_at(fused, code.below(row, rows))
            guards = [all_of([within(place, 0, points - 1), within(row, 0, rows - 1)])]
            if run_point(code, stage, plan, point, guards, team) and points > teams:
                code.barrier()
        code.local_used = floor


def _own_axes(grid: Grid, position: int, local_row: Index) -> list[Axis]:
    """A stage's axes within one workgroup, with `local_row` in place of the fused ones."""
    stage, fused = grid.stages[position], [axes[position] for axes in grid.fused_axes]
    tensor, offset = main_access(stage, grid.scratch)
    own = [axis for axis in parallel_axes(stage, grid.plans[position]) if axis not in fused]
    own = fastest_last(own, offset)
    if isinstance(local_row, Axis):
        step = step_along(offset, fused[-1])
        slower = 0 if tensor in grid.scratch else sum(step_along(offset, x) > step for x in own)
        own.insert(slower, local_row)
    return own


def _in_scratch(grid: Grid, stage: Stage, fused: Sequence[Axis], local_row: Index) -> Stage:
    """Rewrites offsets in scratch, so that `local_row` replaces the fused axes' components."""
    if not fused:
        return stage

    def moved(tensor: Tensor, offset: Index) -> Index:
        components = [(offset.parts[0][axis], axis.extent) for axis in fused]
        rest = index.linear([(offset, 1), *((axis, -offset.parts[0][axis]) for axis in fused)])
        for stride, extent in sorted(components, reverse=True):
            rest = rest // (stride * extent) * stride + rest % stride
        return local_row * row_pitch(grid, tensor) + rest

    loads = (load for load in stage.loads if load.tensor in grid.scratch)
    stage = stage.substitute({x: Load(x.tensor, moved(x.tensor, x.offset)) for x in loads})
    writes = (
        replace(w, offset=moved(w.tensor, w.offset)) if w.tensor in grid.scratch else w
        for w in stage.writes
    )
    return replace(stage, writes=tuple(writes))
