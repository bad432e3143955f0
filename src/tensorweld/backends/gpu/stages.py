"""What a team of threads does for one point of a stage: reduce, scan or scatter, and write."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorweld.backends.gpu.access import (
    Point,
    dynamic_trip_count,
    is_within_bound,
    point_at,
    reduction_order,
)
from tensorweld.backends.gpu.accumulators import Accumulators, Combiner, Team, reduce_across_lanes
from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Algorithm, Plan, ceil_div, power_above
from tensorweld.ir.index import ZERO, Index, volume, within
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Substitution

_UNROLLED_NODES = 256

Guards = Sequence[Value]
"""Predicates for a point in bounds. A thread that fails them still takes part in barriers."""


def write_point(code: KernelBuilder, stage: Stage, point: Point) -> None:
    at = Substitution(point)
    for guard, group in itertools.groupby(stage.writes, lambda write: write.guard):
        with code.when(at(guard)):
            writes = list(group)
            olds = {w.old: code.read(w.tensor, at(w.offset)) for w in writes if w.old}
            value = Substitution(point | olds) if olds else at
            code.store([Element(w.tensor, at(w.offset), value(w.value)) for w in writes])


def map_point(code: KernelBuilder, stage: Stage, plan: Plan, point: Point, guards: Guards) -> None:
    """Writes that may collide are made by one thread, in order, unless they are atomic."""
    ordered = [axis for axis in stage.axes if axis not in point]
    with code.when(*guards), code.loop(volume(ordered)) as turn:
        point = point | point_at(ordered, turn)
        if plan.algorithm != Algorithm.ATOMIC:
            write_point(code, stage, point)
            return
        at = Substitution(point)
        with code.when(at(stage.writes[0].guard)):
            for write in stage.writes:
                update = next(x for x in write.value.inputs if x is not write.old)
                element = Element(write.tensor, at(write.offset), at(update))
                code.update_atomically(type(write.value), element)


def reduce_point(
    code: KernelBuilder,
    stage: Stage,
    plan: Plan,
    point: Point,
    guards: Guards,
    team: Team,
    part: Index,
) -> bool:
    """Summands go round-robin to the lanes of all parts. Returns whether it used local memory."""
    combiner, at, reduced = Combiner(stage.reductions), Substitution(point), reduction_order(stage)
    accs, is_alone = Accumulators(code, combiner), team.lanes == 1
    width = 1 if stage.is_scan else plan.width
    with code.when(*guards):
        accs.set([*map(at, combiner.inits if is_alone else combiner.neutral)])
        end = (dynamic_trip_count(stage, reduced) + (width - 1)) // width
        first, step = part * team.lanes + team.lane, plan.parts * team.lanes
        unroll = _UNROLLED_NODES // (len(stage.summand_nodes) * width)
        with accs.reduction_loop(at, end, first, step, width, unroll) as (trip, inner):
            values = inner.get()
            for n in range(width):
                summand = Substitution(point | point_at(reduced, trip * width + n))
                values = combiner.add_summands(values, [*map(summand, combiner.summands)])
            inner.set(values)
            if stage.is_scan:
                if inner is not accs:  # it has only the summands of this block
                    values = combiner.join(accs.get(), values)
                written = point | point_at(reduced, trip) | dict(zip(combiner.variables, values))
                write_point(code, stage, written)
    if stage.is_scan:
        return False
    exchanges = reduce_across_lanes(accs, team)
    with code.when(within(team.lane, 0, 0), *guards):
        values = accs.get()
        values = values if is_alone else combiner.join([*map(at, combiner.inits)], values)
        write_point(code, stage, point | dict(zip(combiner.variables, values)))
    return exchanges


def scan_point(
    code: KernelBuilder, stage: Stage, plan: Plan, point: Point, guards: Guards, team: Team
) -> None:
    """Each lane scans a few elements, and then adds the exclusive prefix of the earlier lanes."""
    combiner, length, width = Combiner(stage.reductions), stage.reduction_size, plan.width
    neutral, lanes, spacing = combiner.neutral, team.lanes, team.spacing
    subgroup_size = power_above(math.sqrt(lanes))
    place, subgroup = team.lane % subgroup_size, team.lane // subgroup_size
    of_lanes = Accumulators(code, combiner, code.threads, is_local=True)
    of_subgroups = Accumulators(code, combiner, code.threads // subgroup_size, is_local=True)
    first_subgroup = team.number * (lanes // subgroup_size)
    carry = Accumulators(code, combiner)
    with code.when(*guards):
        carry.set([*map(Substitution(point), combiner.inits)])
    with code.loop(ceil_div(length, lanes * width)) as chunk:
        start = (chunk * lanes + team.lane) * width
        own, so_far = Accumulators(code, combiner, width), Accumulators(code, combiner)
        so_far.set(neutral)
        with code.unrolled(width) as n:
            with code.when(*guards, within(start + n, 0, length - 1)):
                at = point_at(stage.reduce_axes, code.below(start + n, length))
                summand = Substitution(point | at)
                so_far.set(combiner.add_summands(so_far.get(), [*map(summand, combiner.summands)]))
            own.set(so_far.get(), n)
        of_lanes.set(so_far.get(), code.thread)
        code.barrier()
        before = Accumulators(code, combiner)
        before.set(neutral)
        with code.loop(place) as n:
            before.accumulate(of_lanes.get(code.thread + (n - place) * spacing))
        with code.when(within(place, subgroup_size - 1, subgroup_size - 1)):
            of_subgroups.set(combiner.join(before.get(), so_far.get()), first_subgroup + subgroup)
        code.barrier()
        with code.when(*guards):
            with code.loop(lanes // subgroup_size) as n:
                with code.when(within(n - subgroup, 0, 0)):
                    before.set(combiner.join(carry.get(), before.get()))
                carry.accumulate(of_subgroups.get(first_subgroup + n))
            with code.unrolled(width) as n, code.when(within(start + n, 0, length - 1)):
                values = combiner.join(before.get(), own.get(n))
                written = point | point_at(stage.reduce_axes, code.below(start + n, length))
                write_point(code, stage, written | dict(zip(combiner.variables, values)))


def run_point(
    code: KernelBuilder,
    stage: Stage,
    plan: Plan,
    point: Point,
    guards: Guards,
    team: Team,
    part: Index = ZERO,
) -> bool:
    """Returns whether it used local memory, which the next point may not touch before a barrier."""
    guards = [*guards, is_within_bound(stage, point)]
    if not stage.reductions:
        map_point(code, stage, plan, point, guards)
        return False
    if stage.is_scan and team.lanes > 1:
        scan_point(code, stage, plan, point, guards, team)
        return True
    return reduce_point(code, stage, plan, point, guards, team, part)
