"""Turns a tiled kernel into the code for one task."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorweld.ir import index
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.index import Axis, Index, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.loops import Call, If, Microkernel, Scope, Statement, Tasks, divide
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Load, Substitution, Tensor, multiply
from tensorweld.ir.steps import Kernel
from tensorweld.schedule.collapse import coalesce_rows, collapse
from tensorweld.schedule.nests import NestBuilder, peel_points
from tensorweld.schedule.plan import Plan, plan_stage
from tensorweld.schedule.short_rows import across_rows, has_short_rows

_WORTH_A_CALL, _LONGEST_CALL = 1 << 11, 1 << 28
"""In scalar operations."""
_SHORT_ROW = 8
"""With fewer points inside it, an axis is likely to be the one that is vectorized and peeled."""

Tile = Mapping[int, tuple[Index, int]]
"""For each tiled axis, the tile's number and its extent."""


def tile_counts(kernel: Kernel) -> dict[int, Index]:
    """For each tiled axis, how many tiles have work. The first runs even if none has."""
    tiles = {at: (kernel.count(at) - 1) // kernel.tile[at] + 1 for at in kernel.tile_counts}
    return {at: index.clip(count, 1, kernel.tile_counts[at]) for at, count in tiles.items()}


def task_count(kernel: Kernel) -> Index:
    return functools.reduce(multiply, tile_counts(kernel).values(), index.const(1))


def _tile_numbers(task: Index, counts: Sequence[Index]) -> list[Index]:
    numbers: list[Index] = []
    for count in reversed(counts[1:]):
        task, number = divide(task, count)
        numbers.insert(0, number)
    return [index.clip(task, 0, counts[0].hi - 1), *numbers] if counts else []


class SharedStages:
    """Makes a function of each stage that occurs in several kernels, or twice in one.

    Equal layers are seldom cut into equal kernels, but they have the same stages.
    """

    def __init__(self, emitted: Iterable[Kernel]) -> None:
        """A kernel is listed once for each time that its code is emitted."""
        stages = (x for kernel in emitted for x in kernel.stages if x.work >= _WORTH_A_CALL)
        self._counts = Counter(fingerprint(stage).key for stage in stages)
        self._functions: dict[str, Microkernel] = {}

    def call(self, kernel: Kernel, position: int, tile: Tile, machine: Machine) -> Call | None:
        """None unless it repeats, and a tile is worth a call but too short to need a safepoint."""
        stage = kernel.stages[position]
        work = stage.work // math.prod(kernel.tile_counts[at] for at in tile)
        if not _WORTH_A_CALL <= work <= _LONGEST_CALL or self._counts[fingerprint(stage).key] < 2:
            return None
        own = {at: index.counter(("tile", at), x.hi - x.lo + 1) for at, (x, _) in tile.items()}
        arguments = {own[at]: number - number.lo for at, (number, _) in tile.items()}
        part = _on_tile(kernel, position, {at: (own[at] + x.lo, n) for at, (x, n) in tile.items()})
        key, tensors, axes = fingerprint(part)
        sizes = tuple(axis for axis in axes if axis in arguments)
        if key not in self._functions:
            body = [_loop_nest(collapse(part), stage, machine)]
            self._functions[key] = Microkernel(tensors, sizes, body)
        pointers = tuple((tensor, index.ZERO) for tensor in tensors)
        return Call(self._functions[key], pointers, tuple(arguments[x] for x in sizes), work)


def to_tasks(kernel: Kernel, machine: Machine, shared: SharedStages | None = None) -> Tasks:
    counts = tile_counts(kernel)
    most = math.prod(count.hi for count in counts.values())
    task, first = (index.counter(name, most) for name in ("task", "first"))
    numbers = dict(zip(counts, _tile_numbers(task, [*counts.values()])))
    body: list[Statement] = []
    for tiled, group in itertools.groupby(range(len(kernel.stages)), kernel.tiled_axes_of):
        positions = list(group)
        own = {at: numbers[at] for at in tiled}
        statements = [*_each_shape(kernel, positions, own, machine, shared)]
        inner = (count for at, count in counts.items() if at > max(tiled, default=-1))
        if (unchanged := functools.reduce(multiply, inner, index.const(1))).hi > 1:
            is_new = index.within(divide(task, unchanged)[1], 0, 0)
            if kernel.stages[positions[0]].writes[0].tensor in kernel.scratch:
                is_new |= index.within(task - first, 0, 0)
            statements = [If(is_new, statements)]
        body += statements
    return Tasks(task, body, first)


def _alike_tiles(
    kernel: Kernel, positions: Sequence[int], at: int
) -> Iterator[tuple[int, int, int]]:
    """Runs of tiles that can share their code: the first, the last, and each one's extent.

    The last tile may be shorter, and one that holds a peel point has its loops peeled there.
    """
    extent, size, count = kernel.extents[at], kernel.tile[at], kernel.tile_counts[at]
    special = {count - 1} if extent % size else set()
    for position in positions:
        stage, axis = kernel.stages[position], kernel.fused_axes[at][position]
        inner = stage.axes[stage.axes.index(axis) + 1 :] if axis in stage.axes else None
        if axis in stage.reduce_axes[-1:] or (inner is not None and volume(inner) < _SHORT_ROW):
            special.update((x + side) // size for x in peel_points(stage, axis) for side in (-1, 0))
    edges = sorted({0, count, *special, *(number + 1 for number in special)})
    for first, end in itertools.pairwise(edges):
        yield first, end - 1, min(size, extent - first * size)


def _each_shape(
    kernel: Kernel,
    positions: Sequence[int],
    numbers: Mapping[int, Index],
    machine: Machine,
    shared: SharedStages | None,
) -> Iterator[Statement]:
    kinds = [
        [(number, *run) for run in _alike_tiles(kernel, positions, at) if run[0] <= number.hi]
        for at, number in numbers.items()
    ]
    for choice in itertools.product(*kinds):
        tile = {at: (index.clip(x, lo, hi), n) for at, (x, lo, hi, n) in zip(numbers, choice)}
        statements: list[Statement] = []
        for position in positions:
            if call := shared and shared.call(kernel, position, tile, machine):
                statements.append(Scope([call]))
                continue
            part = collapse(_on_tile(kernel, position, tile))
            statements.append(_loop_nest(part, kernel.stages[position], machine))
        for number, low, high, _ in choice:
            if (low, high) != (number.lo, number.hi):
                statements = [If(index.within(number, low, high), statements)]
        yield from statements


def _loop_nest(part: Stage, whole: Stage, machine: Machine) -> Statement:
    if part.knobs.scalar:
        return NestBuilder(part, Plan(part.axes, None, 1, {}, False, 0), machine.thresholds).build()
    plan = plan_stage(part, machine)
    if plan.steps and not should_run(OptKind.VECTORIZE, whole):
        plan = Plan(part.axes, None, plan.lanes, {}, False, plan.cycles)
    elif plan.contraction:
        from tensorweld.schedule.blocked_nests import BlockedNestBuilder

        return BlockedNestBuilder(part, plan, machine).build()
    elif has_short_rows(part, plan):
        return Scope([NestBuilder(*x, machine.thresholds).build() for x in across_rows(part, plan)])
    elif (dense := coalesce_rows(part)) is not part:
        part, plan = dense, plan_stage(dense, machine)
    return NestBuilder(part, plan, machine.thresholds).build()


def on_first_tile(kernel: Kernel, position: int) -> tuple[Stage, dict[Axis, Axis]]:
    """A stage as the first task runs it, and the axis of the whole stage behind each of its own."""
    tile = {at: (index.ZERO, kernel.tile[at]) for at in kernel.tiled_axes_of(position)}
    stage, part = kernel.stages[position], _on_tile(kernel, position, tile)
    gone = [kernel.fused_axes[at][position] for at in tile if kernel.tile[at] == 1]
    kept = [axis for axis in stage.all_axes if axis not in gone]
    return part, dict(zip(part.all_axes, kept))


def _on_tile(kernel: Kernel, position: int, tile: Tile) -> Stage:
    stage = kernel.stages[position]
    if not tile:
        return stage
    axes = {at: kernel.fused_axes[at][position] for at in tile}
    local = {axes[at]: index.counter(index.fresh_name(), n) for at, (_, n) in tile.items()}
    replacements: dict[Any, Any] = {
        axes[at]: number * kernel.tile[at] + local[axes[at]] for at, (number, _) in tile.items()
    }

    def in_scratch(tensor: Tensor, offset: Index) -> Index:
        """The offset in scratch, where each axis that the writer tiles is one tile long."""
        tiled = {axes[at]: kernel.tile[at] for at in kernel.tiled_axes_of(kernel.writer_of[tensor])}
        components = [(offset.stride(axis) or 0, axis.extent, n) for axis, n in tiled.items()]
        place: Index = Substitution(replacements | {axis: local[axis] for axis in tiled})(offset)
        for stride, extent, n in sorted(components, reverse=True):
            place = place // (stride * extent) * (stride * n) + place % (stride * extent)
        return place

    for load in stage.loads:
        if load.tensor in kernel.scratch:
            replacements[load] = Load(load.tensor, in_scratch(load.tensor, load.offset))
    placed = stage.reindex(replacements, {axis: [new] for axis, new in local.items()})
    writes = tuple(
        replace(new, offset=in_scratch(old.tensor, old.offset))
        if old.tensor in kernel.scratch
        else new
        for old, new in zip(stage.writes, placed.writes)
    )
    return replace(placed, writes=writes)
