"""Tiles the fused axes of each kernel: enough tiles for the threads, each within a cache.

Nothing here knows the number of threads, so results do not depend on it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tensorweld.fusion.tile_and_fuse import as_kernel, bytes_written, is_reduced
from tensorweld.ir import costs
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import loads_in
from tensorweld.ir.steps import Block, Kernel, Step
from tensorweld.schedule.knobs import Tiling, choose_loops
from tensorweld.schedule.plan import Plan, plan_stage, stage_cycles
from tensorweld.schedule.split_reduction import split_reduction

_USUAL_TASKS = 64
_FEWEST_TASKS, _FEWEST_ROWS = 8, 16
_UNBALANCED = 3, 5
"""Counts of tiles that leave two or four threads idle for much of the time."""
_LIVE_TENSORS = 4
_ASPECT = 4
_LONGEST_RUN = 4096
"""The bytes that a task reads from each row of a matrix that is not prepacked."""
_SHORTEST_RUN, _MANY_STREAMS = 1024, 128
_ROW_TILES = 5
"""Register tiles that pass over a panel, to amortize fetching it."""


def tile_kernels(block: Block, machine: Machine) -> Block:
    known: dict[str, Tiling] = {}

    def usual(kernel: Kernel) -> Tiling:
        if (key := fingerprint(kernel).key) not in known:
            known[key] = _choose_tile(kernel, machine)
        return known[key]

    steps: list[Step] = []
    for step in block.steps:
        steps += _tile(step, machine, usual) if isinstance(step, Kernel) else [step]
    return Block(tuple(steps), block.results)


def _least_reduced(stage: Stage, axis: Axis, machine: Machine) -> int:
    """A partial result must cover enough summands to be worth storing."""
    if axis in stage.reduce_axes and stage.plan and stage.plan.part:
        return -(-stage.plan.part * axis.extent // stage.reduction_size)
    others = math.sqrt(stage.reduction_size / axis.extent)
    return math.ceil(machine.thresholds.partial_length / others) if axis in stage.reduce_axes else 1


def _least_run(kernel: Kernel, stage: Stage, plan: Plan, axis: Axis, machine: Machine) -> int:
    """From more rows than the prefetchers follow, each task must read long runs."""
    if axis is not plan.vector or stage.is_contraction:
        return 1
    along = (x for x, offset in stage.accesses if offset.stride(axis) == 1)
    far = (x for x in along if x.nbytes > machine.cache_bytes(2) and x not in kernel.scratch)
    tall = (x for x in far if x.size >= _MANY_STREAMS * axis.extent)
    run = max((_SHORTEST_RUN // x.dtype.itemsize for x in tall), default=1)
    return run if axis.extent >= _FEWEST_TASKS * run else 1


def _granularity(
    stage: Stage, plan: Plan, axis: Axis, fused: Sequence[Axis], machine: Machine
) -> tuple[int, int]:
    """What a tile's extent should be a multiple of, and the least that is efficient."""
    step = plan.steps.get(axis, 1)
    if axis in stage.reduce_axes:
        return step, step * _least_reduced(stage, axis, machine)
    if stage.quantized_loads:  # all rows should pass over a panel while it is in cache
        return step, step * (1 if axis in stage.weight_axes else 8)
    strides = {abs(offset.stride(axis) or 0) for _, offset in stage.accesses} - {0}
    if not stage.operands and not stage.ordered and min(strides, default=0) > plan.lanes:
        return 1, 1  # a tile's own plan will find a better axis
    if axis is plan.vector:
        return (step, step) if stage.operands else (min(plan.lanes, step), step)
    if plan.contraction:
        rows, height = (
            stage.axes_outside(stage.operands_along(plan.contraction.vector)),
            plan.contraction.rows,
        )
        if axis not in rows:
            return 1, 1
        inside = [*rows[rows.index(axis) + 1 :]]
        if plan.contraction.depth:  # a microkernel also takes rows from the untiled axes outside
            inside += (x for x in rows[: rows.index(axis)] if x not in fused)
        inner_rows = max(math.prod(stage.count(x).lo for x in inside), 1)
        if any(x in stage.dynamic_axes for x in inside):  # they may be very few
            return 1, -(-_FEWEST_ROWS // max(inner_rows, 2))
        if axis in stage.dynamic_axes:
            return math.gcd(height, plan.contraction.tail), -(-6 * height // inner_rows)
        return 1 if inside else height, -(-4 * height // inner_rows)
    if stage.operands and plan.vector:
        rows = stage.axes_outside(stage.operands_along(plan.vector))
        inside = rows[rows.index(axis) + 1 :] if axis in rows else []
        inner_rows = max(math.prod(stage.count(x).lo for x in inside), 1)
        if any(x in stage.dynamic_axes for x in inside):  # they may be very few
            return 1, -(-_FEWEST_ROWS // max(inner_rows, 2))
        if step > 1 and inner_rows < 4 * step:  # else the axes inside this one have rows enough
            rounding = math.gcd(step, plan.tails.get(axis, step))
            return rounding, step * (6 if axis in stage.dynamic_axes else 4)
        if step > 1:
            return 1, 1
    return (step, step) if plan.transposes else (1, 1)


def _tile_extent(extent: int, wanted: float, multiple: int) -> int:
    """Near the wanted size. A divisor is preferred, since a partial tile needs its own code."""
    if wanted * 1.5 > extent:
        return extent
    near = range(math.ceil(wanted / 1.5), min(int(wanted * 1.5), 1 << 14) + 1)
    even = [n for n in near if extent % n == 0 and (n % multiple == 0 or n > 5 * multiple)]
    if even := [n for n in even if extent // n not in _UNBALANCED]:
        return min(even, key=lambda n: (n % multiple > 0, abs(n - wanted)))
    return min(math.ceil(extent / round(extent / wanted) / multiple) * multiple, extent)


def _footprint(kernel: Kernel, axes: Sequence[Axis]) -> int:
    """The bytes that several stages access, and that tiling this axis would divide."""
    touches = Counter(
        tensor
        for stage, axis in zip(kernel.stages, axes)
        for tensor in {tensor for tensor, offset in stage.accesses if axis in offset.symbols}
    )
    reused = (tensor for tensor, count in touches.items() if count > 1)
    share = math.prod(kernel.typical_extents), math.prod(kernel.extents)
    sizes = (
        bytes_written(kernel, x) if x in kernel.writer_of else x.nbytes * share[0] // share[1]
        for x in reused
    )
    return sum(sorted(sizes, reverse=True)[:_LIVE_TENSORS])


def _cache_block(
    kernel: Kernel, position: int, plan: Plan, tasks: int, machine: Machine
) -> dict[Axis, float]:
    """If both a contraction's rows and its columns can be tiled, the extents of a task's.

    It is wider than tall, since panels are prefetched and rows are not.
    """
    stage, fused = kernel.stages[position], kernel.axes_of(position)
    split = [axis for axis in stage.reduce_axes if axis in fused]
    if not plan.contraction or (split and not plan.contraction.part):
        return {}
    block: dict[Axis, float] = {axis: _least_reduced(stage, axis, machine) for axis in split}
    parts = math.prod(axis.extent / n for axis, n in block.items())
    vector, height, width = plan.contraction.vector, plan.contraction.rows, plan.contraction.width
    rows = stage.axes_outside(stage.operands_along(vector))
    columns = [x for x in plan.order if x in stage.axes_outside(stage.operands_across(vector))]
    if not rows or not columns or rows[0] not in fused or columns[0] not in fused:
        return block
    each = stage.accumulators[0].dtype.itemsize * len(stage.reductions)
    area = min(stage.typical(stage.axes) * parts / tasks, machine.accumulator_bytes / each / 2)
    tall = max(math.sqrt(area / _ASPECT), _ROW_TILES * height)
    if _rows_fit_cache(stage, machine):  # then nothing is gained by more panels
        tall = max(area / width, 2 * _ROW_TILES * height)
    if not plan.contraction.panels:
        tall = max(tall, 2 * _ROW_TILES * height)
    if not any(x.tensor.is_constant for x in stage.operand_loads):
        # The fewer rows there are to hide the wait for memory, the longer its runs must be.
        row_tiles = -(-stage.typical(rows) // height)
        run = _LONGEST_RUN // min(row_tiles**2, 16 if plan.contraction.panels else 8)
        width = max(width, min(run // each, int(stage.typical(columns) * parts / _FEWEST_TASKS)))
    tall = min(tall, stage.typical(rows))
    wide = min(max(area / tall, width), stage.typical(columns))
    for axes, size in (rows, max(tall, area / wide)), (columns, wide):
        for at, axis in enumerate(axes):
            block[axis] = max(size / stage.typical(axes[at + 1 :]), 1)
    return block


def _rows_fit_cache(stage: Stage, machine: Machine) -> bool:
    loads = loads_in(stage.operands_across(stage.plan.vector)) if stage.plan else []
    sizes = (min(stage.typical(x.symbols), x.tensor.size) * x.dtype.itemsize for x in loads)
    return sum(sizes) <= machine.max_tile_bytes


def _weights_first(kernel: Kernel, machine: Machine) -> Kernel:
    """Consecutive tasks, which one thread runs, share rows unless those are cheap to reread."""
    position, stage = max(enumerate(kernel.stages), key=lambda found: found[1].points)
    if not stage.plan or not stage.plan.depth or not stage.operand_loads or stage.plan.part:
        return kernel
    largest = max(stage.operand_loads, key=lambda x: x.tensor.nbytes)
    is_far = 2 * largest.tensor.nbytes > machine.cache_bytes(3)
    if stage.plan.vector not in largest.symbols or not (is_far or _rows_fit_cache(stage, machine)):
        return kernel
    rows = stage.axes_outside([largest])
    order = sorted(kernel.fused_axes, key=lambda axes: axes[position] in rows)
    return replace(kernel, fused_axes=tuple(order))


def _choose_tile(kernel: Kernel, machine: Machine) -> Tiling:
    """A tile suits the typical counts. Greater ones make more tasks, and lesser ones fewer."""
    stages, extents, typical = kernel.stages, kernel.extents, kernel.typical_extents
    cycles = [stage_cycles(stage, machine) for stage in stages]
    share = math.prod(typical) / math.prod(extents)
    most_tasks = max(sum(cycles) / machine.thresholds.task_cycles, 1)
    large_tasks = min(most_tasks * share / costs.LARGE_TASK, costs.MANY_TASKS)
    tasks = 2 ** math.floor(math.log2(max(min(most_tasks * share, _USUAL_TASKS), large_tasks)))
    footprints = [_footprint(kernel, axes) for axes in kernel.fused_axes]
    if most_tasks < 2 and max(footprints, default=0) <= machine.tile_bytes(2) * share:
        return extents, False
    main = [n for n, own in enumerate(cycles) if own * costs.MINOR >= max(cycles)]
    plans = {n: plan_stage(stages[n], machine) for n in main}
    is_heavy = any(stages[n].is_contraction and stages[n].reduction_size > 16 for n in main)
    heaviest = max(main, key=cycles.__getitem__)
    block = _cache_block(kernel, heaviest, plans[heaviest], tasks, machine)
    enough = tasks / 1.5 if block else max(_FEWEST_TASKS, large_tasks / 1.5)
    tile = list(extents)
    for position, axes in enumerate(kernel.fused_axes):
        extent, is_last = typical[position], position == len(extents) - 1
        made = math.prod(typical) / math.prod(map(min, tile, typical))
        room = machine.tile_bytes(2 if is_heavy or (made > 1 and is_reduced(stages, axes)) else 1)
        for_cache = max(footprints[position] / made / room, extent / extents[position])
        count = max(tasks / made if made < enough else 0, for_cache)
        if share < 1:  # the least counts should keep the threads busy too
            fewest = math.prod(max(kernel.count(at).lo / n, 1) for at, n in enumerate(tile))
            count = max(count, min(_FEWEST_TASKS / fewest, most_tasks * share / made))
        granules = (
            _granularity(stages[n], plans[n], axes[n], kernel.axes_of(n), machine) for n in main
        )
        multiples, leasts = zip(*granules)
        reduced = (_least_reduced(*pair, machine) for pair in zip(kernel.stages, axes))
        runs = (_least_run(kernel, stages[n], plans[n], axes[n], machine) for n in main)
        least = max(*leasts, *reduced, *runs)
        wanted = max(block.get(axes[heaviest], extent / count), least)
        if made == 1 and tasks > 1 and is_last:
            wanted = min(wanted, max(extent / 2, *multiples))
        elif least * 1.5 > extent and not is_last and not block:  # later axes make the tasks
            wanted = max(extent / for_cache, least)
        tile[position] = _tile_extent(extents[position], wanted, max(multiples))
    return tuple(tile), most_tasks >= 2


def _is_ragged(kernel: Kernel, position: int) -> bool:
    """If so, only a tile of one row has a single count at which its loops can stop."""
    return any(axis in x.ragged_axes for x, axis in zip(kernel.stages, kernel.fused_axes[position]))


def _tile(kernel: Kernel, machine: Machine, usual: Callable[[Kernel], Tiling]) -> Iterator[Kernel]:
    extents = kernel.extents
    if sum(stage.work for stage in kernel.stages) <= machine.thresholds.tiny_points**2:
        yield replace(kernel, tile=extents, scratch={})
        return
    given, kernel = kernel, choose_loops(_weights_first(kernel, machine), machine, usual)
    extents = kernel.extents
    tile = kernel.tile if kernel.tile == extents or should_run(OptKind.TILE, given) else extents
    tile = tuple(1 if _is_ragged(kernel, at) else n for at, n in enumerate(tile))
    stages, merges = [], []
    for position, stage in enumerate(kernel.stages):
        tiling = zip(kernel.axes_of(position), tile)
        if partial := [(x, n) for x, n in tiling if n < x.extent and x in stage.reduce_axes]:
            stage, merge = split_reduction(stage, partial)
            merges.append(merge)
        stages.append(stage)
    scratch = {t: t.size // math.prod(extents) * math.prod(tile) for t in kernel.scratch}
    is_tiled = tile != extents
    is_threaded = is_tiled and kernel.is_threaded
    yield Kernel(tuple(stages), kernel.fused_axes, tile, scratch if is_tiled else {}, is_threaded)
    for merge in merges:
        yield from _tile(as_kernel(merge, machine), machine, usual)
