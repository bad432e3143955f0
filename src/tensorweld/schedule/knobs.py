"""The choices about a fused kernel: its tile, its threads, and each stage's loops.

A schedule has `tile0`, `tile1`, ... for the fused axes, `threaded`, and `2.rows` and so on for the
`Knobs` of the stages. The heuristics fill in what it leaves out, and take the rest into account.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tensorweld.ir import costs
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.steps import Kernel
from tensorweld.schedule.choices import Choice, Schedule, choose
from tensorweld.schedule.collapse import collapse
from tensorweld.schedule.estimate import best_vector_axis, total_cost
from tensorweld.schedule.plan import plan_stage, stage_cycles

LOOPS = "loops"
_FEWEST_TASKS, _MOST_TASKS = 8, 1 << 12
_CYCLES_FOR_ONE_THREAD = 100_000
_MOST_UNROLLED_COST = 4000
_HOPELESS = 3
"""A vector axis that the cost model finds this much slower than its best is not tried."""
_STAGES_TUNED = 4
_FACTORS = (2, 1 / 2, 4, 1 / 4), (16, 1 / 16, 1 << 20)

Tiling = tuple[tuple[int, ...], bool]
"""A tile's extents, and whether threads share the tiles."""


def choose_loops(kernel: Kernel, machine: Machine, usual: Callable[[Kernel], Tiling]) -> Kernel:
    """The kernel with the tile, the threading and the stages' knobs that were chosen."""
    schedule = choose(Choice(LOOPS, kernel, {}, partial(_neighbours, kernel, machine, usual)))
    return _applied(kernel, schedule, usual)


def _applied(kernel: Kernel, schedule: Schedule, usual: Callable[[Kernel], Tiling]) -> Kernel:
    for name, value in schedule.items():
        position, _, knob = name.partition(".")
        if knob:
            stages, stage = list(kernel.stages), kernel.stages[int(position)]
            stages[int(position)] = replace(stage, knobs=stage.knobs._replace(**{knob: int(value)}))
            kernel = replace(kernel, stages=tuple(stages))
    tile, is_threaded = usual(kernel)
    tile = tuple(int(schedule.get(f"tile{at}", extent)) for at, extent in enumerate(tile))
    return replace(kernel, tile=tile, is_threaded=bool(schedule.get("threaded", is_threaded)))


def _neighbours(
    kernel: Kernel, machine: Machine, usual: Callable[[Kernel], Tiling], best: Schedule
) -> Iterator[Schedule]:
    """Each family of changes takes its turn, so that a short search tries some of every kind."""
    kernel = _applied(kernel, best, usual)
    cycles = [stage_cycles(stage, machine) for stage in kernel.stages]
    heaviest = sorted(range(len(cycles)), key=lambda n: -cycles[n])[:_STAGES_TUNED]
    main = [n for n in heaviest if cycles[n] * costs.MINOR >= max(cycles)]
    families = [
        _tile_changes(kernel, machine, main[0], sum(cycles)),
        *(_stage_changes(kernel.stages[n], n, machine) for n in main),
    ]
    for changes in itertools.zip_longest(*families):
        yield from ({**best, **change} for change in changes if change)


def _stage_changes(stage: Stage, position: int, machine: Machine) -> Iterator[Schedule]:
    stage, lanes = collapse(stage), stage.lanes(machine)
    plan, cost = plan_stage(stage, machine), total_cost(stage.nodes) + 1
    registers = math.ceil(plan.steps.get(plan.vector, 1) / lanes) if plan.vector else 1
    copies = math.prod(n for axis, n in plan.steps.items() if axis is not plan.vector) * registers

    def may_grow(factor: float) -> bool:
        return factor <= 1 or cost * copies * factor <= _MOST_UNROLLED_COST

    def longest(axes: tuple[Axis, ...]) -> int:
        return max((axis.extent for axis in axes if axis is not plan.vector), default=0)

    def is_promising(rank: int) -> bool:
        other = replace(stage, knobs=stage.knobs._replace(vector=rank))
        return best_vector_axis(other, lanes)[1] <= _HOPELESS * plan.cycles

    rows = max((plan.steps.get(a, 1) for a in stage.axes if a is not plan.vector), default=1)
    width = plan.vector.extent if plan.vector else 0
    knobs = {
        "registers": [
            n for n in (4, 2, 8, 1) if (n - 1) * lanes < width and may_grow(n / registers)
        ],
        "rows": [
            n
            for n in (2, 4, 8)
            if n <= longest(stage.axes) and may_grow(n / rows) and not stage.ordered
        ],
        "ahead": [2048, 8192, 1024, -1] if plan.prefetches else [],
        "unroll": [n for n in (4, 2, 8) if n <= longest(stage.reduce_axes) and may_grow(n)],
        "vector": [n for n in (1, 2) if n <= len(stage.all_axes) and is_promising(n)],
    }
    if stage.plan:  # The rest was chosen with its packing.
        knobs = {name: knobs[name] for name in ("ahead", "unroll") if not plan.contraction}
    for values in itertools.zip_longest(*knobs.values()):
        yield from ({f"{position}.{knob}": n} for knob, n in zip(knobs, values) if n)


def _tile_changes(kernel: Kernel, machine: Machine, main: int, cycles: float) -> Iterator[Schedule]:
    tile, is_threaded, extents = kernel.tile, kernel.is_threaded, kernel.extents
    # Giving up threads wins whenever the machine is busy, which a tuning record would outlast.
    needs_threads = is_threaded and cycles > _CYCLES_FOR_ONE_THREAD
    fewest = min(math.prod(kernel.tile_counts.values()), _FEWEST_TASKS) if needs_threads else 1
    steps = plan_stage(kernel.stages[main], machine).steps

    def scaled(factors: dict[int, float]) -> tuple[int, ...]:
        return tuple(
            _near(extents[at], n * factors[at], steps.get(kernel.fused_axes[at][main], 1))
            if at in factors
            else n
            for at, n in enumerate(tile)
        )

    if tile != extents and not needs_threads:
        yield {"threaded": int(not is_threaded)}
    positions = range(len(tile))
    trades = ({a: 4.0, b: 0.25} for a, b in itertools.permutations(positions, 2))
    near, far = (({at: f} for f in factors for at in positions) for factors in _FACTORS)
    for new in dict.fromkeys(map(scaled, (*near, *trades, *far))):
        if new != tile and _is_reasonable(replace(kernel, tile=new), fewest, machine):
            change = {f"tile{at}": n for at, n in enumerate(new)}
            yield change | {"threaded": 1} if tile == extents else change


def _near(extent: int, wanted: float, multiple: int) -> int:
    """A tile size that is a multiple of the loop's step, and divides the axis most evenly."""
    count = max(round(extent / max(wanted, 1)), 1)
    size = math.ceil(extent / count)
    return min(size + -size % multiple, extent)


def _is_reasonable(tiled: Kernel, fewest: int, machine: Machine) -> bool:
    """It has a fair number of tasks, and no partial result of only a few summands."""
    for position, stage in enumerate(tiled.stages):
        axes = tiled.axes_of(position)
        parts = math.prod(n for at, n in tiled.tile_counts.items() if axes[at] in stage.reduce_axes)
        if parts > 1 and parts * machine.thresholds.partial_length > stage.reduction_size:
            return False
    return fewest <= math.prod(tiled.tile_counts.values()) <= _MOST_TASKS
