"""Turns length masks into dynamic loop bounds (`Stage.bounds` and `Stage.summand_bounds`).

A reduction can stop where a mask makes all its remaining summands neutral. A producer can stop
where no consumer needs any more, so bounds propagate from consumers to producers, axis by axis.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld.fusion import masks
from tensorweld.fusion.demand import Lasts, Read, lasts_needed, split_for
from tensorweld.fusion.ordering import depends_on
from tensorweld.ir.index import Axis, maximum, new_axis
from tensorweld.ir.kernel import Stage
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor, loads_in
from tensorweld.ir.steps import Block, Demand, Kernel, Step


def bound_loops(block: Block) -> Block:
    """It runs before fusion, on kernels of one stage."""
    has_masks = (masks.masks_in(x.stages[0].nodes) for x in block.steps if isinstance(x, Kernel))
    if any(isinstance(step, Demand) for step in block.steps) or any(has_masks):
        return _Bounder(block).run()
    steps = (_without_hints(x) if isinstance(x, Kernel) else x for x in block.steps)
    return Block(tuple(steps), block.results)


def _without_hints(kernel: Kernel) -> Kernel:
    stage = masks.without_hints(*kernel.stages)
    return kernel if stage is kernel.stages[0] else Kernel((stage,))


class _Bounder:
    def __init__(self, block: Block) -> None:
        self._results = block.results
        self._steps = [step for step in block.steps if not isinstance(step, Demand)]
        self._writers: dict[Tensor, list[int]] = defaultdict(list)
        for at, step in enumerate(self._steps):
            for tensor in step.writes:
                self._writers[tensor].append(at)
        self._needed_early: dict[int, list[int]] = defaultdict(list)
        self._reads: dict[object, list[Read]] = defaultdict(list)
        demands = [step for step in block.steps if isinstance(step, Demand)]
        self._in_part = {demand.tensor for demand in demands}
        for demand in demands:
            self._reads[demand.tensor].append(Read(demand.offset, demand.bounds, {}))
            self._read_whole(demand.uses)

    def run(self) -> Block:
        steps = self._steps
        self._read_whole([x for x in self._results if x not in self._in_part])
        for at, step in reversed(list(enumerate(steps))):
            if isinstance(step, Kernel):
                steps[at] = Kernel((self._bounded(step.stages[0], at),))
                # A variadic scatter combines the old elements of all its tensors.
                reads = [read for tensor in step.writes for read in self._reads[tensor]]
                for base in step.consumes:
                    self._reads[base] += reads
            else:
                self._read_whole([x for x in step.reads if x not in self._in_part])
        order = (n for at in range(len(steps)) for n in (*self._needed_early[at], at))
        return Block(tuple(steps[at] for at in dict.fromkeys(order)), self._results)

    def _read_whole(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._reads[tensor].append(Read(new_axis(max(tensor.size, 1)), (), {}))

    def _bounded(self, stage: Stage, at: int) -> Stage:
        lasts: dict[Axis, Lasts] = {}
        if should_run(OptKind.DYNAMIC_BOUND, stage):
            stage = split_for(stage, self._reads[stage.writes[0].tensor])
            needed = lasts_needed(stage, self._reads).items()
            lasts = {x: ends for x, ends in needed if self._is_known_in_time(ends, at)}
            own = masks.write_bounds(stage)
            lasts = {x: ends for x, ends in lasts.items() if not any(x in b.symbols for b in own)}
            demanded = (functools.reduce(maximum, ends) - axis for axis, ends in lasts.items())
            bounds = (*own, *demanded)
            stage = replace(stage, bounds=bounds, summand_bounds=masks.summand_bounds(stage))
        for tensor, read in _reads_of(stage, lasts):
            self._reads[tensor].append(read)
        stage = masks.without_hints(stage)
        return masks.without_redundant_masks(stage)

    def _is_known_in_time(self, lasts: Lasts, at: int) -> bool:
        """If it can be, the steps that compute it are moved ahead of this one."""
        early = _sources(lasts, self._steps, at, self._writers)
        # One that has a bound of its own would then have that computed too late.
        if early is None or any(self._needed_early[n] for n in early):
            return False
        self._needed_early[at] = sorted({*self._needed_early[at], *early})
        return True


def _reads_of(stage: Stage, lasts: dict[Axis, Lasts]) -> Iterator[tuple[Tensor, Read]]:
    guards = masks.guards(stage) if masks.masks_in(stage.nodes) else {}
    own = tuple(x for x in stage.bounds if x.symbols.isdisjoint(lasts))
    for load in stage.loads:
        bounds = *guards.get(load, ()), *own, *stage.summand_bounds
        yield load.tensor, Read(load.offset, bounds, lasts)


def _sources(
    lasts: Lasts, steps: Sequence[Step], at: int, writers: dict[Tensor, list[int]]
) -> list[int] | None:
    """The later steps that must come first for the bound to be known, unless they cannot."""
    found = {n for load in loads_in(lasts) for n in writers[load.tensor]}
    moved = [n for n in found if n >= at]
    for n in range(max(moved, default=-1), at - 1, -1):
        if n not in moved and any(m > n and depends_on(steps[m], steps[n]) for m in moved):
            moved.append(n)
    return None if at in moved else sorted(moved)
