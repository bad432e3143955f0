"""Tile-and-fuse: a producer and its consumer become one kernel if they can run tile by tile.

An axis can be fused if it is the same mixed-radix component of the offset in every write and read
of the tensors between them. Only composed offsets matter, never the views that led to them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorweld.fusion.delinearize import common_stride
from tensorweld.fusion.loop_fusion import fuse_loops
from tensorweld.fusion.ordering import depends_on
from tensorweld.ir import costs
from tensorweld.ir.index import ZERO, Axis, Index, axes_in, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.remarks import remark_not_fused
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Kernel, Loop, Step, count_touches

_LOOK_BACK, _MOST_STAGES, _MOST_NODES = 48, 64, 6000  # these keep compile time linear
_ENOUGH_TILES = 8
_SHORTEST_RUN, _NARROWEST_PANEL = 16, 32
_MUCH_MORE = 16
_SHORT_ROW, _MANY_ROWS = 4, 128  # cache lines, and rows of that length
_LONG_RUN = 1024  # bytes, for the prefetchers to follow a row
_ROWS_TO_SHARE, _LONG_SUM = 1024, 288
_MOST_OUTPUTS_IN_A_TILE = 64
_TOO_MANY_STAGES = "the kernel would have too many stages"
_NO_COMMON_AXIS = "they have no outer axis in common, so each tile would need other tiles' results"
_TOO_FEW_TILES = "their common axes give too few tiles for the threads"

Outcome = Kernel | str | None
"""The fused kernel, or why there is none. None if a strategy is not for such a pair."""


def _fusible_axes(stage: Stage, machine: Machine) -> Sequence[Axis]:
    """Outermost first. Tiling a reduction axis leaves partial results, for a later stage."""
    axes = [x for x in stage.axes if x not in stage.ordered]
    if stage.quantized_loads:  # weights are streamed, so each task should have its own
        return sorted(axes, key=lambda axis: axis not in stage.weight_axes)
    length = stage.typical(stage.reduce_axes)
    least = math.prod(stage.count(axis).lo for axis in stage.reduce_axes) if axes else length
    if least < 2 * machine.thresholds.partial_length or not stage.reorders:
        return axes
    if stage.plan and stage.plan.follows_rows:
        return stage.reduce_axes
    if stage.operands:
        if stage.typical(stage.axes) * costs.FEW_OUTPUTS <= length:
            return *axes, *stage.reduce_axes
        return (*stage.reduce_axes[:1], *axes) if stage.plan and stage.plan.part else axes
    offset = max(stage.loads, key=lambda x: x.tensor.size).offset if stage.loads else ZERO
    return sorted([*axes, *stage.reduce_axes], key=lambda axis: -abs(offset.stride(axis) or 0))


def is_reduced(stages: Sequence[Stage], axes: Sequence[Axis]) -> bool:
    return any(axis in stage.reduce_axes for stage, axis in zip(stages, axes))


def as_kernel(stage: Stage, machine: Machine) -> Kernel:
    return Kernel((stage,), tuple((axis,) for axis in _fusible_axes(stage, machine)))


def reads_of(kernel: Kernel, tensor: Tensor) -> list[tuple[int, Index]]:
    return kernel.offsets_read.get(tensor, [])


def _spans(kernel: Kernel, access: tuple[int, Index]) -> Iterator[tuple[int, int, int]]:
    """The position, stride and period of each fused axis that the offset depends on."""
    stage, offset = access
    for position, axes in enumerate(kernel.fused_axes):
        stride = offset.stride(axes[stage])
        if stride and stride > 0:
            yield position, stride, stride * axes[stage].extent


def _split(kernel: Kernel, position: int, inner_extent: int) -> Kernel:
    pairs = zip(kernel.stages, kernel.fused_axes[position])
    stages, outer, inner = zip(*[stage.split(axis, inner_extent) for stage, axis in pairs])
    before, after = kernel.fused_axes[:position], kernel.fused_axes[position + 1 :]
    return Kernel(stages, (*before, axes_in(outer), axes_in(inner), *after))


def _cuts_register_tile(kernel: Kernel, position: int, inner_extent: int) -> bool:
    """That of a long sum: one in a microkernel, or one with a dynamic bound."""
    pairs = zip(kernel.stages, kernel.fused_axes[position])
    plans = ((x.plan, axis) for x, axis in pairs if x.plan and (x.plan.depth or x.summand_bounds))
    return any(x.vector is axis and inner_extent < x.width for x, axis in plans)


def _align(producer: Kernel, consumer: Kernel, tensor: Tensor) -> tuple[Kernel, Kernel]:
    """Split axes until both delinearize the tensor's offsets in the same way."""
    kernels = [producer, consumer]
    while True:
        accesses = kernels[0].offsets_written[tensor][0], reads_of(kernels[1], tensor)[0]
        spans = [list(_spans(*pair)) for pair in zip(kernels, accesses)]
        splits = (
            (side, position, edge // low)
            for side in (0, 1)
            for position, low, high in spans[side]
            if high >= 4 * low  # A shorter axis has no factors.
            for _, *edges in spans[1 - side]
            for edge in edges
            if low < edge < high
            and edge % low == 0
            and high % edge == 0
            and not _cuts_register_tile(kernels[side], position, edge // low)
        )
        if not (found := next(splits, None)):
            return kernels[0], kernels[1]
        kernels[found[0]] = _split(kernels[found[0]], *found[1:])


class _Pair(NamedTuple):
    producer: Kernel
    consumer: Kernel
    machine: Machine
    in_loop: bool

    def for_locality(self) -> Outcome:
        """Pairs that keep a tensor in cache have the first claim on each kernel's axes."""
        producer, consumer = self.producer, self.consumer
        if any(x.stages[-1].is_packing for x in (producer, consumer)) or self._overlap_little():
            return None
        if self._is_tiny(consumer) and (self.in_loop or not self._is_tiny(producer)):
            return "the consumer is too small to gain from tiles"
        return self._keeping_tiles(consumer) if self._is_cheap_operand() else self.fuse()

    def for_barriers(self) -> Outcome:
        """Cheap producers, whose fusion mostly saves a barrier, take the axes that are left."""
        producer, consumer = self.producer, self.consumer
        if consumer.stages[-1].is_packing:
            return "the consumer only packs it for a later kernel"
        if self._overlap_little():
            fused, untiled = self.fuse(), self._untiled()
            is_small = sum(x.work for x in untiled.stages if not x.all_bounds) <= costs.TILE_WORK
            return self._if_profitable(untiled) if fused is _NO_COMMON_AXIS and is_small else fused
        is_operand = self._is_cheap_operand() and not self._is_tiny(consumer)
        if producer.stages[-1].is_packing or is_operand:
            return self.fuse()
        # A packing stage that has joined its contraction can now take a producer.
        return self._keeping_tiles(producer) if consumer.stages[0].is_packing else None

    def as_one_row(self) -> Outcome:
        """Stages that all traverse one reduced row, by elements or by blocks, are a single tile."""
        stages = self._untiled().stages
        row = next((x.reduction_size for x in stages if x.reduce_axes and not x.axes), 0)
        alike = (row % x.points == 0 or row in (volume(x.axes), x.reduction_size) for x in stages)
        if not row or not all(alike) or any(x.quantized_loads for x in stages):
            return None
        if self.in_loop and self._is_tiny(self.consumer):
            return None
        fused = self._if_profitable(self._untiled())
        return "the row is long enough to divide among threads" if isinstance(fused, str) else fused

    def with_tiny_consumer(self) -> Outcome:
        """Not in a loop, where a tiny kernel's tensors can stay in registers between iterations."""
        first, tiny = self.consumer.stages[0], self.machine.thresholds.tiny_points
        if self.in_loop or self.producer.stages[-1].is_packing or first.points > tiny:
            return None
        if self._is_tiny(self.consumer) and not (self.producer.fused_axes or first.is_contraction):
            return self._untiled()
        fused = self.fuse()
        if isinstance(fused, str) or any(is_reduced(fused.stages, x) for x in fused.fused_axes):
            return None
        return fused

    def fuse(self) -> Kernel | str:
        """Along every axis that the two have in common."""
        producer, consumer = self.producer, self.consumer
        between = [*filter(set(consumer.uses).__contains__, producer.writes)]
        for tensor in between:
            producer, consumer = _align(producer, consumer, tensor)
        stages = producer.stages + consumer.stages
        pairs = itertools.product(producer.fused_axes, consumer.fused_axes)
        common = [x + y for x, y in pairs if x[0].extent == y[0].extent]
        for tensor in between:
            reads = [(len(producer.stages) + n, at) for n, at in reads_of(consumer, tensor)]
            accesses = producer.offsets_written[tensor] + reads
            (n, written), (m, read) = accesses[0], reads[0]
            common = [x for x in common if written.stride(x[n]) == read.stride(x[m])]  # quickly
            common = [x for x in common if common_stride(tensor, [(o, x[n]) for n, o in accesses])]
        # Partial sums would need a kernel of their own, or a producer's tiles would be too long.
        is_split = any(x.plan and x.plan.part for x in stages) and not stages[0].is_packing
        if is_split or any(x.quantized_loads for x in stages):
            common = [axes for axes in common if not is_reduced(stages, axes)]
        if not common:
            return _NO_COMMON_AXIS
        if reason := _hinders_streaming(fused := Kernel(stages, tuple(common)), self.machine):
            return reason
        if len(common) == 1 and any(self._shares_lines(fused, x) for x in between):
            return "threads would share the cache lines of every row"
        if len(common) == 1 and self._leaves_columns(fused):
            return "each tile would be a few columns of a much larger result"
        is_long = any(x.operands for x in producer.stages) and _has_only_long_sums(producer)
        if (is_long or producer.stages[-1].is_packing) and _starves_many_threads(fused):
            return _TOO_FEW_TILES
        passed = sum(bytes_written(producer, tensor) for tensor in between)
        for side in () if self._overlap_little() else (producer, consumer):
            if len(common) < len(side.fused_axes) and _passed(side) > costs.AXIS_VALUE * passed:
                return "it would cost an axis that keeps a much larger tensor in cache"
        return self._if_profitable(fused)

    def _shares_lines(self, fused: Kernel, tensor: Tensor) -> bool:
        """Whether only short rows are left to divide, as the channels of an image with a halo."""
        stage, offset = fused.offsets_written[tensor][0]
        (axes,) = fused.fused_axes
        row_bytes = axes[stage].extent * tensor.dtype.itemsize
        is_short = row_bytes <= _SHORT_ROW * self.machine.line_bytes <= tensor.nbytes // _MANY_ROWS
        is_free = not self.consumer.reduces and len(self.consumer.fused_axes) > 1
        is_windowed = len(reads_of(self.consumer, tensor)) > 1
        return is_short and is_free and is_windowed and offset.stride(axes[stage]) == 1

    def _leaves_columns(self, fused: Kernel) -> bool:
        """Whether a small producer, such as one value for each column, would cost its rows."""
        (axes,), last = fused.fused_axes, fused.stages[-1]
        write, small = last.writes[0], max(x.points for x in self.producer.stages)
        if self.consumer.reduces or len(self.consumer.fused_axes) < 2 or last.all_bounds:
            return False
        is_short = axes[-1].extent * write.tensor.dtype.itemsize < _ENOUGH_TILES * _LONG_RUN
        is_large = write.tensor.nbytes > self.machine.max_tile_bytes
        is_inner = write.offset.stride(axes[-1]) == 1
        return is_short and is_large and is_inner and _MUCH_MORE * small <= last.points

    def _untiled(self) -> Kernel:
        """A single tile needs no common axis."""
        return Kernel(self.producer.stages + self.consumer.stages)

    def _if_profitable(self, kernel: Kernel) -> Kernel | str:
        return drawback(kernel, self.machine, self.in_loop) or kernel

    def _keeping_tiles(self, kernel: Kernel) -> Kernel | str:
        is_coarser = isinstance(fused := self.fuse(), Kernel) and _tiles(fused) < _tiles(kernel)
        return "the larger of them would need coarser tiles" if is_coarser else fused

    def _is_tiny(self, kernel: Kernel) -> bool:
        return all(stage.points <= self.machine.thresholds.tiny_points for stage in kernel.stages)

    def _overlap_little(self) -> bool:
        """Whether an elementwise producer's writes and the consumer's reads overlap only a little.

        The reads stop at a dynamic bound, or the writes are a small update of what is read.
        """
        if self.producer.reduces or any(stage.all_bounds for stage in self.producer.stages):
            return False
        for tensor in filter(self.consumer.offsets_read.__contains__, self.producer.writes):
            written = bytes_written(self.producer, tensor)
            for position, offset in reads_of(self.consumer, tensor):
                read = min(volume(offset.symbols) * tensor.dtype.itemsize, tensor.nbytes)
                is_bounded = not offset.symbols.isdisjoint(
                    self.consumer.stages[position].dynamic_axes
                )
                if is_bounded or _MUCH_MORE * written <= read:
                    return True
        return False

    def _is_cheap_operand(self) -> bool:
        """Whether each of the consumer's tasks could recompute the producer for itself."""
        producer, consumer = self.producer, self.consumer
        if producer.reduces or not consumer.reduces:
            return False
        ours, theirs = (max(stage.points for stage in x.stages) for x in (producer, consumer))
        made, read = (sum(x.nbytes for x in xs) for xs in (producer.writes, producer.uses))
        expands = len(producer.writes) == 1 and _MUCH_MORE * read <= made  # as a mask does
        is_small = made <= self.machine.max_tile_bytes and ours < theirs
        return is_small or (expands and _MUCH_MORE * ours <= theirs)


Strategy = Callable[[_Pair], Outcome]
_STRATEGIES = _Pair.for_locality, _Pair.for_barriers, _Pair.as_one_row, _Pair.with_tiny_consumer
"""One sweep each. A fusion may lose axes that another needs, so those that gain most go first."""


def _tiles(kernel: Kernel) -> int:
    """The most tiles that leave the vectors of its largest tensor, and its panels, whole."""
    writes = [(n, write) for n, stage in enumerate(kernel.stages) for write in stage.writes]
    stage, write = max(writes, key=lambda found: found[1].tensor.size)
    operands = [(n, x) for n, each in enumerate(kernel.stages) for x in each.operand_loads]
    tiles = 1
    for axes, extent in zip(kernel.fused_axes, kernel.typical_extents):
        step = abs(write.offset.stride(axes[stage]) or _SHORTEST_RUN)
        count = extent * min(step, _SHORTEST_RUN) // _SHORTEST_RUN
        if any(
            x.offset.stride(axes[n]) == 1 and axes[n] in kernel.stages[n].axes for n, x in operands
        ):
            count = min(count, extent // _NARROWEST_PANEL)
        tiles *= max(count, 1)
    return tiles


def _has_only_long_sums(kernel: Kernel) -> bool:
    """If so, storing what passes between its contractions costs little beside computing it."""
    return all(x.typical(x.reduce_axes) >= _LONG_SUM for x in kernel.stages if x.operands)


def _starves_many_threads(kernel: Kernel) -> bool:
    """A task needs enough rows for several register tiles to pass over each panel."""
    position, stage = max(enumerate(kernel.stages), key=lambda found: found[1].points)
    if not stage.plan or not stage.operands:
        return False
    rows = stage.axes_outside(stage.operands_along(stage.plan.vector))
    whole = stage.typical(axis for axis in rows if axis not in kernel.axes_of(position))
    in_a_task = min(-(-4 * stage.plan.rows // whole), stage.typical(rows) // whole)
    wanted = sum(x.typical_work for x in kernel.stages) // costs.LARGE_TILE_WORK
    return _tiles(kernel) // in_a_task < min(wanted, costs.MANY_TASKS)


def _hinders_streaming(kernel: Kernel, machine: Machine) -> str | None:
    """A contraction with few rows is memory-bound, so all threads must stream its weights."""
    least = machine.max_tile_bytes
    for position, stage in enumerate(kernel.stages):
        if not stage.reductions or not (stage.quantized_loads or stage.largest_operand >= least):
            continue
        axes = kernel.axes_of(position)
        for x in stage.operand_loads:
            is_weight = x.tensor.is_constant  # In training they are arguments, like any other.
            is_large = x.tensor.nbytes >= (least if is_weight else 2 * machine.cache_bytes(2))
            enough = _ROWS_TO_SHARE if is_weight else _MANY_ROWS
            has_few_rows = stage.typical(stage.all_axes) < enough * stage.typical(x.symbols)
            if is_large and has_few_rows and x.symbols.isdisjoint(axes):
                return "each tile would read all the weights, for too few rows"
        large = [x for x in stage.operand_loads if x.tensor.nbytes > machine.cache_bytes(2)]
        is_reread = len(large) > 1 and any(x.symbols.isdisjoint(axes) for x in large)
        if is_reread and _has_only_long_sums(kernel):
            return "each tile would read all of an operand that outgrows the cache"
        if not stage.quantized_loads:
            continue
        own, kept = stage.weight_axes, [axis for axis in axes if axis in stage.weight_axes]
        if not all(axis in kept for axis in own[: max(len(kept), 1)]):
            return "a tile would not read a contiguous range of the weights"
        if volume(own) > volume(kept) * _MOST_OUTPUTS_IN_A_TILE:
            return "there would be too few tiles for threads to stream the weights"
    return None


def _passed(kernel: Kernel) -> int:
    """The bytes of the largest tensor that goes from one stage to another."""
    passed = set(kernel.writes).intersection(kernel.uses)
    return max([bytes_written(kernel, x) for x in passed], default=0)


def bytes_written(kernel: Kernel, tensor: Tensor) -> int:
    """Only the updated part of a buffer, and the typical part under a dynamic bound."""
    stages = [kernel.stages[n] for n, _ in kernel.offsets_written[tensor]]
    if not tensor.base and not stages[0].dynamic_axes:
        return tensor.nbytes
    if not tensor.base:
        return tensor.nbytes * stages[0].typical(stages[0].axes) // volume(stages[0].axes)
    return min(sum(x.typical(x.axes) for x in stages), tensor.size) * tensor.dtype.itemsize


def drawback(kernel: Kernel, machine: Machine, in_loop: bool = False) -> str | None:
    """It must still have enough tiles for threads, each small enough to stay in cache."""
    tiles = _tiles(kernel)
    work = sum([stage.typical_work for stage in kernel.stages])
    needed = work // costs.TILE_WORK if in_loop else (work / costs.SERIAL_WORK) ** costs.TILE_GROWTH
    is_starved = _has_only_long_sums(kernel) and _starves_many_threads(kernel)
    if tiles < min(_ENOUGH_TILES, needed) or is_starved:
        return _TOO_FEW_TILES
    fits = _passed(kernel) <= tiles * machine.max_tile_bytes
    return None if fits else "a tile along their common axes would not fit in cache"


def _obstacle(producer: Kernel, consumer: Kernel, after: Sequence[Step]) -> str | None:
    stages = producer.stages + consumer.stages
    if sum([len(stage.nodes) for stage in stages]) > _MOST_NODES:
        return _TOO_MANY_STAGES
    if any(depends_on(consumer, step) for step in after):
        return "another step must run between them"
    if not set(consumer.consumes).isdisjoint(producer.uses + producer.writes):
        return "the consumer updates in place a buffer that the producer works on"
    if not set(producer.consumes).isdisjoint(consumer.uses):
        return "the producer updates in place a buffer whose old contents the consumer needs"
    is_enabled = should_run(OptKind.TILE_AND_FUSE, producer, consumer)
    return None if is_enabled else "fusion was turned off"


def _absorb(steps: list[Step], at: int, strategy: Strategy, *context: Any) -> int | None:
    """Fuse the kernel at this position with one of its producers, and return its new position."""
    consumer = steps[at]
    assert isinstance(consumer, Kernel)
    used = set(consumer.uses)
    candidates = [
        (max(tensor.nbytes for tensor in passed), place, step)
        for place in range(max(at - _LOOK_BACK, 0), at)
        if isinstance(step := steps[place], Kernel) and (passed := used.intersection(step.writes))
    ]
    for _, place, producer in sorted(candidates, key=lambda found: found[:2], reverse=True):
        is_full = len(producer.stages) + len(consumer.stages) > _MOST_STAGES
        fused = _TOO_MANY_STAGES if is_full else strategy(_Pair(producer, consumer, *context))
        if isinstance(fused, Kernel):
            before: list[Step] = []
            after: list[Step] = []
            for step in steps[place + 1 : at]:
                is_behind = any(depends_on(step, other) for other in (producer, *after))
                (after if is_behind else before).append(step)
            fused = _obstacle(producer, consumer, after) or fused
        if isinstance(fused, Kernel):
            steps[place : at + 1] = [*before, fused, *after]
            return place + len(before)
        if fused:
            remark_not_fused(producer, consumer, fused)
    return None


def tile_and_fuse(block: Block, machine: Machine, in_loop: bool = False) -> Block:
    """Fuse kernels in this block and in those inside it."""
    steps: list[Step] = []
    for step in block.steps:
        nested = in_loop or isinstance(step, Loop)
        step = step.with_blocks([tile_and_fuse(inner, machine, nested) for inner in step.blocks])
        steps.append(as_kernel(step.stages[0], machine) if isinstance(step, Kernel) else step)
    for strategy in _STRATEGIES:
        pending, steps = steps, []
        for step in pending:
            steps.append(step)
            at = len(steps) - 1 if isinstance(step, Kernel) else None
            while at is not None:
                at = _absorb(steps, at, strategy, machine, in_loop)
    touching = count_touches(steps, block.results)
    for at, step in enumerate(steps):
        if isinstance(step, Kernel):
            private = {t for t in step.writes if touching[t] == 1 and not t.base}
            merged = fuse_loops(step, private, machine)
            scratch = {t: t.size for t in merged.writes if t in private and t in merged.uses}
            steps[at] = replace(merged, scratch=scratch)
    return Block(tuple(steps), block.results)
