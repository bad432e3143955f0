"""Which stages share a launch.

Stages with fused axes stay together if a workgroup's scratch fits in local memory and the
workgroups fill the device. Adjacent small kernels, whatever their axes, become one workgroup.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld.backends.gpu import schedules
from tensorweld.backends.gpu.access import main_access, step_along
from tensorweld.backends.gpu.accumulators import cross_lane_bytes
from tensorweld.backends.gpu.grid import Algorithm, Grid, Plan, ceil_div, power_above, power_below
from tensorweld.backends.gpu.workgroups import row_count, row_pitch
from tensorweld.fusion.tile_and_fuse import tile_and_fuse
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.index import volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Allocate, Block, Branch, Kernel, Loop, Step, count_touches
from tensorweld.memory.arena import place_scratch
from tensorweld.runtime.gpu.abi import DeviceProperties

MACHINE = Machine(features=frozenset({"dp4a"}), thresholds=Thresholds(fused_epilogue=math.inf))
"""For the passes shared with the CPU, so that a device's code does not depend on its host."""
_MOST_PIECES = 8
_SMALL_POINTS = 2048
_SMALL_SCATTER, _SMALL_LOOP_SCATTER = 8, 64
_SMALL_LOOP_POINTS = 1 << 14
"""One workgroup does so much in about the time of a launch."""
_POINTS_FOR_ONE_THREAD = 16
_MOST_LOOP_NODES = 8000
_TRIPS_FOR_A_LAUNCH = 8
"""A thread takes so many points in turn in the time that another launch would cost."""
_NODES_IN_A_TRIP = 48
_BOUNDED_SHARE = 8
"""A guess at how far a stage with dynamic bounds, as on a cache, stays from its extents."""
_MOST_THREADS = 512
_POINTS_FOR_A_THREAD = 4
_MOST_STAGES = 24
_MOST_NODES = 2000
_MOST_POINTERS = 48
_ROWS_IN_A_LINE = 32


def _with_scratch(kernel: Kernel, scratch: Sequence[Tensor], rows: int) -> Kernel:
    sizes = {tensor: rows * row_pitch(kernel, tensor) for tensor in scratch}
    return Kernel(kernel.stages, kernel.fused_axes, (1,) * len(kernel.fused_axes), sizes)


def _work(stage: Stage) -> float:
    """Its points, which count for more once arithmetic outweighs the latency of memory."""
    points = stage.points / (_BOUNDED_SHARE if stage.dynamic_axes else 1)
    return points * max(len(stage.summand_nodes or stage.nodes) / _NODES_IN_A_TRIP, 1)


class Fuser:
    def __init__(self, device: DeviceProperties) -> None:
        self._device = device

    def regroup(self, block: Block) -> Block:
        """Splits and merges kernels, until each with several stages suits one launch."""
        steps: list[Step] = []
        for step in block.steps:
            for piece in (
                self._fused_again([*self._pieces(step)]) if isinstance(step, Kernel) else [step]
            ):
                if joined := steps and self._joined(steps[-1], piece):
                    steps[-1] = joined
                else:
                    steps.append(piece)
        touches = count_touches(steps, block.results)
        steps = [self._promoted(x, touches) if isinstance(x, Kernel) else x for x in steps]
        return Block(tuple(steps), block.results)

    def _pieces(self, kernel: Kernel) -> Iterator[Kernel]:
        if self._is_small(kernel):
            yield Kernel(kernel.stages)
            return
        start = 0
        for end in range(1, len(kernel.stages) + 1):
            if end == len(kernel.stages) or not self._suits(_part(kernel, start, end + 1)):
                part = _part(kernel, start, end)
                yield Kernel(part.stages, part.fused_axes if end - start > 1 else ())
                start = end

    def _fused_again(self, pieces: list[Kernel]) -> list[Kernel]:
        """Some of a kernel's pieces may share more axes than all did, and so fill one launch."""
        count = len(pieces)
        if not 2 < count <= _MOST_PIECES:
            return pieces
        for length in range(count - 1, 1, -1):
            for start in range(count - length + 1):
                before, after = pieces[:start], pieces[start + length :]
                stages = [x for piece in pieces[start : start + length] for x in piece.stages]
                if any(self._stands_alone(stage) for stage in stages):
                    continue
                results = tuple(x for piece in pieces[start : start + length] for x in piece.writes)
                block = tile_and_fuse(Block(tuple(Kernel((x,)) for x in stages), results), MACHINE)
                kernel, *others = block.steps
                if others or not isinstance(kernel, Kernel):
                    continue
                kernel = Kernel(kernel.stages, _part(kernel, 0, len(kernel.stages)).fused_axes)
                if row_count(kernel) >= self._device.compute_units and self._suits(kernel):
                    return [*before, kernel, *after]
        return pieces

    def _stands_alone(self, stage: Stage) -> bool:
        is_product = stage.reduce_axes and schedules.Reductions(stage, self._device).is_product
        return bool(stage.ordered or is_product)

    def _suits(self, kernel: Kernel) -> bool:
        if any(map(self._stands_alone, kernel.stages)) or not self._has_room(kernel):
            return False
        if not self._fits(kernel, self._least_rows(kernel), 1):
            return False
        plan = self._default(kernel)
        groups = ceil_div(row_count(kernel), plan.rows)
        most = groups * plan.threads * _TRIPS_FOR_A_LAUNCH
        is_full = 2 * groups >= self._device.compute_units
        return is_full or all(_work(stage) <= most for stage in kernel.stages)

    def _has_room(self, kernel: Kernel) -> bool:
        return len({*kernel.uses, *kernel.writes}) <= min(self._device.max_pointers, _MOST_POINTERS)

    def _fits(self, kernel: Kernel, rows: int, threads: int) -> bool:
        exchanged = max(threads, schedules.default_threads(self._device))
        exchanged *= max(map(cross_lane_bytes, kernel.stages))
        scratch = place_scratch(_with_scratch(kernel, [*kernel.scratch], rows))[1]
        return scratch + exchanged <= schedules.local_budget(self._device)

    def _least_rows(self, kernel: Kernel) -> int:
        """Where rows are adjacent in memory, a workgroup needs several for coalesced reads."""
        for position, stage in enumerate(kernel.stages if kernel.fused_axes else ()):
            tensor, offset = main_access(stage, kernel.scratch)
            is_large = tensor not in kernel.scratch and tensor.size >= 8 * row_count(kernel)
            if is_large and step_along(offset, kernel.fused_axes[-1][position]) == 1:
                return min(_ROWS_IN_A_LINE // 4, kernel.fused_axes[-1][0].extent)
        return 1

    def _is_small(self, step: Step) -> bool:
        if not isinstance(step, Kernel) or not self._has_room(step):
            return False
        is_short = all(volume(stage.ordered) <= _SMALL_SCATTER for stage in step.stages)
        is_few = all(stage.points <= _SMALL_POINTS for stage in step.stages)
        return is_short and is_few and self._fits(Kernel(step.stages), 1, 1)

    def _joined(self, first: Step, second: Step) -> Kernel | None:
        if not isinstance(first, Kernel) or not isinstance(second, Kernel):
            return None
        joined = Kernel(stages := first.stages + second.stages)
        if len(stages) > _MOST_STAGES or sum(len(x.nodes) for x in stages) > _MOST_NODES:
            return None
        # What is updated in place may have to be copied first, which takes a step of its own.
        is_free = set(second.consumes).isdisjoint(first.reads + first.writes)
        is_free = is_free and set(first.consumes).isdisjoint(second.reads)
        fits = is_free and self._is_small(joined)
        return joined if fits and should_run(OptKind.TILE_AND_FUSE, first, second) else None

    def _promoted(self, kernel: Kernel, touches: Counter[Tensor]) -> Kernel:
        """Promotes the tensors that no other step touches to local memory, if they fit."""
        passed = [x for x in kernel.writes if x in kernel.uses and touches[x] == 1 and not x.base]
        kept = _with_scratch(kernel, passed, 1)
        return kept if passed and self._fits(kept, 1, 1) else _with_scratch(kernel, (), 1)

    def schedule(self, kernel: Kernel) -> Grid | None:
        """None if each stage is to have a launch of its own."""
        default = self._default(kernel)
        apart = Plan(Algorithm.STAGES, 1)

        def candidates() -> Iterator[Plan]:
            if self._is_small(kernel):
                return
            yield apart
            for threads in schedules.workgroup_sizes(self._device):
                for rows in dict.fromkeys(int(default.rows * n) for n in (1, 2, 0.5, 4, 0.25)):
                    if 1 <= rows <= row_count(kernel) and self._fits(kernel, rows, threads):
                        yield Plan(Algorithm.FUSED, threads, rows=rows)

        plan = schedules.choose_plan(
            "fused", kernel, default, candidates, lambda x: Plan(x, *default[1:])
        )
        if plan.algorithm == Algorithm.STAGES:
            return None
        return self._grid(kernel, plan)

    def threads_for_loop(self, loop: Loop) -> int:
        """Those of the one workgroup that is to run all of it; 0 if it has too much work."""
        steps = list(Block((loop,), ()).all_steps())
        if not all(isinstance(step, Kernel | Loop | Branch | Allocate) for step in steps):
            return 0
        kernels = [step for step in steps if isinstance(step, Kernel)]
        stages = [stage for kernel in kernels for stage in kernel.stages]
        widest = max((stage.points for stage in stages), default=0)
        yielded = {x for step in steps for block in step.blocks for x in block.results}
        temporaries = {x for k in kernels for x in k.writes if not x.base} - yielded
        if (
            not 0 < widest <= _SMALL_LOOP_POINTS
            or sum(map(_work, stages)) > _SMALL_LOOP_POINTS // 2 * len(stages)
            or any(x.nbytes > schedules.local_budget(self._device) for x in temporaries)
            or any(volume(stage.ordered) > _SMALL_LOOP_SCATTER for stage in stages)
            or sum(len(stage.nodes) for stage in stages) > _MOST_LOOP_NODES
            or not all(self._has_room(x) and self._fits(Kernel(x.stages), 1, 1) for x in kernels)
        ):
            return 0
        is_serial = self._device.is_cpu or widest <= _POINTS_FOR_ONE_THREAD
        return 1 if is_serial else self._threads([Kernel(x.stages) for x in kernels], widest, 1, 1)

    def in_one_workgroup(self, kernel: Kernel, threads: int) -> Grid:
        whole = Kernel(kernel.stages) if kernel.fused_axes else kernel
        return replace(self._grid(whole, Plan(Algorithm.FUSED, threads)), loop_threads=threads)

    def _grid(self, kernel: Kernel, plan: Plan) -> Grid:
        kernel = _with_scratch(kernel, [*kernel.scratch], plan.rows)

        def plan_for(stage: Stage) -> Plan:
            outputs = volume(stage.axes) // row_count(kernel) * plan.rows
            own = schedules.within_workgroup(
                stage, outputs, plan.threads, kernel.scratch, self._device
            )
            return own._replace(rows=plan.rows)

        plans = tuple(map(plan_for, kernel.stages))
        return Grid(kernel.stages, kernel.fused_axes, kernel.tile, kernel.scratch, plans=plans)

    def _default(self, kernel: Kernel) -> Plan:
        device, count = self._device, row_count(kernel)
        widest = max(
            volume(s.axes) * (s.reduction_size if s.reorders else 1) for s in kernel.stages
        )
        widest //= count
        wanted = schedules.default_threads(device) * _POINTS_FOR_A_THREAD / widest
        rows = power_below(min(wanted, count / (2 * device.compute_units)))
        if (least := self._least_rows(kernel)) > 1:
            in_a_line = min(_ROWS_IN_A_LINE, power_below(count / device.compute_units))
            rows = min(max(rows, in_a_line, power_above(least)), power_above(count))
        while rows > 1 and not self._fits(kernel, rows, 1):
            rows //= 2
        if device.is_cpu and not kernel.fused_axes:
            return Plan(Algorithm.FUSED, 1, rows=rows)
        threads = self._threads([kernel], widest * rows, rows, ceil_div(count, rows))
        return Plan(Algorithm.FUSED, threads, rows=rows)

    def _threads(self, kernels: Sequence[Kernel], points: int, rows: int, groups: int) -> int:
        """Workgroups that are too few to fill the device are made larger."""
        device = self._device
        threads = schedules.threads_for(points, device)
        most = min(
            points / _POINTS_FOR_A_THREAD, schedules.threads_to_fill(device) / groups, _MOST_THREADS
        )
        while 2 * threads <= schedules.default_threads(device, most):
            if not all(self._fits(kernel, rows, 2 * threads) for kernel in kernels):
                break
            threads *= 2
        return threads


def _part(kernel: Kernel, start: int, end: int) -> Kernel:
    """Some of a kernel's stages. An axis that one of them reduces is no longer fused."""
    stages, others = kernel.stages[start:end], kernel.stages[:start] + kernel.stages[end:]
    fused = [axes[start:end] for axes in kernel.fused_axes]
    fused = [axes for axes in fused if all(x in s.axes for x, s in zip(axes, stages))]
    outside = {tensor for stage in others for tensor, _ in stage.accesses}
    inside = {w.tensor for stage in stages for w in stage.writes}
    scratch = {x: n for x, n in kernel.scratch.items() if x in inside and x not in outside}
    offset = main_access(stages[0], scratch)[1]
    fused.sort(key=lambda axes: -step_along(offset, axes[0]))
    return replace(kernel, stages=stages, fused_axes=tuple(fused), scratch=scratch)
