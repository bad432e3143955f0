"""Joins a producer and its reader into one kernel when they can run tile by tile.

An axis can be shared if it is the same digit of the offset in every write and every read of the
tensors between them. That looks only at composed offsets, never at how views were spelled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld.fusion.delinearize import common_stride
from tensorweld.fusion.loop_fusion import fuse_loops
from tensorweld.fusion.ordering import depends_on
from tensorweld.ir import costs
from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.index import Axis, Index, axes_in, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.remarks import note_apart
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Kernel, Loop, Step, count_touches

_LOOK_BACK = 48
_MOST_STAGES = 64
_MOST_NODES = 6000
_ENOUGH_TILES = 8
_SHORTEST_RUN = 16
_NARROWEST_PANEL = 32
_MUCH_MORE = 16
_ROWS_TO_SHARE = 1024
_MOST_OUTPUTS_IN_A_TILE = 64
_NO_COMMON_AXIS = "they have no outer axis in common, so each tile would need other tiles' results"


class _Context(NamedTuple):
    machine: Machine
    in_loop: bool

    def is_tiny(self, kernel: Kernel) -> bool:
        return all(stage.points <= self.machine.thresholds.tiny_points for stage in kernel.stages)


Strategy = Callable[[Kernel, Kernel, _Context], Kernel | str | None]
"""One kernel for a producer and its reader, or why not; None if it is not for such a pair."""


def _fusible_axes(stage: Stage, machine: Machine) -> tuple[Axis, ...]:
    """Sharing an axis of a reduction leaves partial results, which a later stage combines."""
    axes = [
        axis for axis in stage.axes if axis not in stage.ordered and axis not in stage.dynamic_axes
    ]
    if stage.quantized_loads:  # weights are streamed, so each task should have its own
        return tuple(sorted(axes, key=lambda axis: axis not in stage.weight_axes))
    length = volume(stage.reduce_axes)
    if length < 2 * machine.thresholds.partial_length or not stage.reorders or stage.bound:
        return tuple(axes)
    if stage.operands:
        return (*axes, *stage.reduce_axes) if volume(stage.axes) * 16 <= length else tuple(axes)
    largest = max(stage.loads, key=lambda load: load.tensor.size, default=None)

    def step(axis: Axis) -> int:
        return abs(largest.offset.stride(axis) or 0) if largest else 0

    return tuple(sorted([*axes, *stage.reduce_axes], key=step, reverse=True))


def as_kernel(stage: Stage, machine: Machine) -> Kernel:
    return Kernel((stage,), tuple((axis,) for axis in _fusible_axes(stage, machine)))


def _written(kernel: Kernel, tensor: Tensor) -> list[tuple[int, Index]]:
    stages = enumerate(kernel.stages)
    return [(n, w.offset) for n, stage in stages for w in stage.writes if w.tensor is tensor]


def reads_of(kernel: Kernel, tensor: Tensor) -> list[tuple[int, Index]]:
    stages = enumerate(kernel.stages)
    return [(n, x.offset) for n, stage in stages for x in stage.loads if x.tensor is tensor]


def _spans(kernel: Kernel, access: tuple[int, Index]) -> Iterator[tuple[int, int, int]]:
    """Each shared axis that moves the offset, with its stride and the stride of all of it."""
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


def _align(producer: Kernel, consumer: Kernel, tensor: Tensor) -> tuple[Kernel, Kernel]:
    """Split axes until the two cut the tensor's offsets into the same digits."""
    kernels = [producer, consumer]
    while True:
        accesses = _written(kernels[0], tensor)[0], reads_of(kernels[1], tensor)[0]
        spans = [list(_spans(*pair)) for pair in zip(kernels, accesses)]
        splits = (
            (side, position, edge // low)
            for side in (0, 1)
            for position, low, high in spans[side]
            for _, *edges in spans[1 - side]
            for edge in edges
            if low < edge < high and edge % low == 0 and high % edge == 0
        )
        if not (found := next(splits, None)):
            return kernels[0], kernels[1]
        kernels[found[0]] = _split(kernels[found[0]], *found[1:])


def _for_locality(producer: Kernel, consumer: Kernel, context: _Context) -> Kernel | str | None:
    """Pairs that keep a tensor in cache, which have the first claim on each kernel's axes."""
    if any(x.stages[-1].is_packing for x in (producer, consumer)) or _overlap_little(
        producer, consumer
    ):
        return None
    if context.is_tiny(consumer) and (context.in_loop or not context.is_tiny(producer)):
        return "the reader is too small to gain from tiles"
    fused = _fuse(producer, consumer, context)
    return _keeping_tiles(consumer, fused) if _is_operand(producer, consumer, context) else fused


def _for_barriers(producer: Kernel, consumer: Kernel, context: _Context) -> Kernel | str | None:
    """Cheap producers, whose fusion saves a barrier, take the axes that are left."""
    if consumer.stages[-1].is_packing:
        return "the reader only lays it out for a later kernel"
    if _overlap_little(producer, consumer):
        fused, untiled = (
            _fuse(producer, consumer, context),
            Kernel(producer.stages + consumer.stages),
        )
        is_small = sum(x.work for x in untiled.stages if not x.bound) <= costs.TILE_WORK
        is_serial = fused is _NO_COMMON_AXIS and is_small  # one tile needs no common axis
        return drawback(untiled, *context) or untiled if is_serial else fused
    is_operand = _is_operand(producer, consumer, context) and not context.is_tiny(consumer)
    if producer.stages[-1].is_packing or is_operand:
        return _fuse(producer, consumer, context)
    if consumer.stages[0].is_packing:  # only now is there more to it than packing
        return _keeping_tiles(producer, _fuse(producer, consumer, context))
    return None


def _as_one_row(producer: Kernel, consumer: Kernel, context: _Context) -> Kernel | str | None:
    """Stages that all traverse one row, by elements or by blocks, are a single tile."""
    fused = Kernel(stages := producer.stages + consumer.stages)
    row = next(
        (volume(stage.reduce_axes) for stage in stages if stage.reduce_axes and not stage.axes), 0
    )
    if (
        not row
        or any(x.quantized_loads for x in stages)
        or (context.in_loop and context.is_tiny(consumer))
    ):
        return None
    if not all(row % x.points == 0 or row in map(volume, (x.axes, x.reduce_axes)) for x in stages):
        return None
    return "the row is long enough to share among threads" if drawback(fused, *context) else fused


def _with_tiny_consumers(
    producer: Kernel, consumer: Kernel, context: _Context
) -> Kernel | str | None:
    """Last, since they must cost no larger join its axes. In a loop they are left to registers."""
    is_tiny = consumer.stages[0].points <= context.machine.thresholds.tiny_points
    if context.in_loop or producer.stages[-1].is_packing or not is_tiny:
        return None
    if (
        not producer.fused_axes
        and context.is_tiny(consumer)
        and not consumer.stages[0].is_contraction
    ):
        return Kernel(producer.stages + consumer.stages)
    fused = _fuse(producer, consumer, context)
    if isinstance(fused, str) or any(_is_reduced(fused.stages, axes) for axes in fused.fused_axes):
        return None
    return fused


def _overlap_little(producer: Kernel, consumer: Kernel) -> bool:
    """Whether the reader needs only a prefix of elementwise results, or far more than an update."""
    if producer.reduces or any(stage.bound for stage in producer.stages):
        return False
    for stage in consumer.stages:
        for x in (load for load in stage.loads if load.tensor in producer.writes):
            read = min(volume(x.symbols) * x.dtype.itemsize, x.tensor.nbytes)
            if (
                x.symbols & {*stage.dynamic_axes}
                or _MUCH_MORE * bytes_written(producer, x.tensor) <= read
            ):
                return True
    return False


def _is_reduced(stages: Sequence[Stage], axes: Sequence[Axis]) -> bool:
    return any(axis in stage.reduce_axes for stage, axis in zip(stages, axes))


def _keeping_tiles(kernel: Kernel, fused: Kernel | str) -> Kernel | str:
    is_coarser = isinstance(fused, Kernel) and _tiles(fused) < _tiles(kernel)
    return "the larger of them would have to be cut into coarser tiles" if is_coarser else fused


def _is_operand(producer: Kernel, consumer: Kernel, context: _Context) -> bool:
    """Whether it is elementwise work that each task of the second could do for itself."""
    if producer.reduces or not consumer.reduces:
        return False
    ours, theirs = (max(stage.points for stage in kernel.stages) for kernel in (producer, consumer))
    made, read = (sum(t.nbytes for t in tensors) for tensors in (producer.writes, producer.uses))
    is_mask = (
        len(producer.writes) == 1 and _MUCH_MORE * read <= made and _MUCH_MORE * ours <= theirs
    )
    return is_mask or (made <= context.machine.max_tile_bytes and ours < theirs)


def _tiles(kernel: Kernel) -> int:
    """The most that it can be cut into, without cutting vectors of its largest tensor."""
    writes = [(n, write) for n, stage in enumerate(kernel.stages) for write in stage.writes]
    stage, write = max(writes, key=lambda found: found[1].tensor.size)
    tiles = 1
    for axes in kernel.fused_axes:
        step = abs(write.offset.stride(axes[stage]) or _SHORTEST_RUN)
        count = axes[stage].extent * min(step, _SHORTEST_RUN) // _SHORTEST_RUN
        parallel = ((x, axis) for x, axis in zip(kernel.stages, axes) if axis in x.axes)
        if any(load.offset.stride(axis) == 1 for x, axis in parallel for load in x.operand_loads):
            count = min(count, axes[stage].extent // _NARROWEST_PANEL)
        tiles *= max(count, 1)
    return tiles


def _fuse(producer: Kernel, consumer: Kernel, context: _Context) -> Kernel | str:
    between = [tensor for tensor in producer.writes if tensor in consumer.uses]
    for tensor in between:
        producer, consumer = _align(producer, consumer, tensor)
    accesses = [(t, _written(producer, t), reads_of(consumer, t)) for t in between]
    common = tuple(
        ours + theirs
        for ours in producer.fused_axes
        for theirs in consumer.fused_axes
        if ours[0].extent == theirs[0].extent
        and all(
            common_stride(t, [(o, ours[n]) for n, o in writes] + [(o, theirs[n]) for n, o in reads])
            for t, writes, reads in accesses
        )
    )
    stages = producer.stages + consumer.stages
    if any(
        stage.quantized_loads for stage in stages
    ):  # partial sums would need a kernel of their own
        common = tuple(axes for axes in common if not _is_reduced(stages, axes))
    if not common:
        return _NO_COMMON_AXIS
    fused = Kernel(stages, common)
    if reason := _hinders_streaming(fused, context.machine):
        return reason
    passed = sum(bytes_written(producer, tensor) for tensor in between)
    for side in () if _overlap_little(producer, consumer) else (producer, consumer):
        if len(common) < len(side.fused_axes) and _passed(side) > costs.AXIS_VALUE * passed:
            return "it would cost an axis that keeps a much larger tensor in cache"
    return drawback(fused, *context) or fused


def _hinders_streaming(kernel: Kernel, machine: Machine) -> str | None:
    """A product with few rows is as fast as its weights can be read, by all threads at once."""
    for position, stage in enumerate(kernel.stages):
        axes = kernel.axes_of(position)
        for x in stage.operand_loads:
            is_large = x.tensor.is_constant and x.tensor.nbytes >= machine.max_tile_bytes
            has_few_rows = stage.points < _ROWS_TO_SHARE * volume(x.symbols)
            if is_large and has_few_rows and x.symbols.isdisjoint(axes):
                return "each tile would read all the weights, for too few rows"
        if not stage.quantized_loads:
            continue
        own, kept = stage.weight_axes, [axis for axis in axes if axis in stage.weight_axes]
        if not all(axis in kept for axis in own[: max(len(kept), 1)]):
            return "a tile would not read one stretch of the weights"
        if volume(own) > volume(kept) * _MOST_OUTPUTS_IN_A_TILE:
            return "too few tiles would share the reading of the weights"
    return None


def _passed(kernel: Kernel) -> int:
    """The bytes of the largest tensor that goes from one stage to another."""
    return max((bytes_written(kernel, x) for x in kernel.writes if x in kernel.uses), default=0)


def bytes_written(kernel: Kernel, tensor: Tensor) -> int:
    """Of a buffer that is updated in place, only the new part; of one that ends early, a guess."""
    stages = [kernel.stages[n] for n, _ in _written(kernel, tensor)]
    if not tensor.base:
        is_dynamic = set(stages[0].dynamic_axes).intersection(stages[0].axes)
        return tensor.nbytes // (costs.DYNAMIC_SLACK if is_dynamic else 1)
    return min(sum(volume(stage.axes) for stage in stages), tensor.size) * tensor.dtype.itemsize


def drawback(kernel: Kernel, machine: Machine, in_loop: bool = False) -> str | None:
    """It must still have enough tiles for threads, each small enough to stay in cache."""
    tiles = _tiles(kernel)
    work = sum(x.work // (costs.DYNAMIC_SLACK if x.bound else 1) for x in kernel.stages)
    needed = work // costs.TILE_WORK if in_loop else (work / costs.SERIAL_WORK) ** costs.TILE_GROWTH
    if tiles < min(_ENOUGH_TILES, needed):
        return "their common axes give too few tiles for the threads"
    fits = _passed(kernel) <= tiles * machine.max_tile_bytes
    return None if fits else "a tile along their common axes would not fit in cache"


def _obstacle(producer: Kernel, consumer: Kernel, after: Sequence[Step]) -> str | None:
    stages = producer.stages + consumer.stages
    if len(stages) > _MOST_STAGES or sum(len(stage.nodes) for stage in stages) > _MOST_NODES:
        return "the kernel would have too many stages"
    if any(depends_on(consumer, step) for step in after):
        return "another step must run between them"
    if not set(consumer.consumes).isdisjoint(producer.uses + producer.writes):
        return "the reader updates in place a buffer that the producer works on"
    if not set(producer.consumes).isdisjoint(consumer.uses):
        return "the producer updates in place a buffer whose old contents the reader needs"
    return None if allows(Way.SHARE, producer, consumer) else "sharing was turned off"


def _absorb(steps: list[Step], at: int, strategy: Strategy, context: _Context) -> int | None:
    """Join the kernel at this place with one of its producers, and return its new place."""
    consumer = steps[at]
    assert isinstance(consumer, Kernel)
    used = set(consumer.uses)
    candidates = [
        (max(tensor.nbytes for tensor in passed), place, step)
        for place in range(max(at - _LOOK_BACK, 0), at)
        if isinstance(step := steps[place], Kernel) and (passed := used.intersection(step.writes))
    ]
    for _, place, producer in sorted(candidates, key=lambda found: found[:2], reverse=True):
        fused = strategy(producer, consumer, context)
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
            note_apart(producer, consumer, fused)
    return None


def _sweep(given: Sequence[Step], strategy: Strategy, context: _Context) -> list[Step]:
    steps: list[Step] = []
    for step in given:
        steps.append(step)
        at = len(steps) - 1 if isinstance(step, Kernel) else None
        while at is not None:
            at = _absorb(steps, at, strategy, context)
    return steps


def tile_and_fuse(block: Block, machine: Machine, in_loop: bool = False) -> Block:
    """Join kernels in this block and in those inside it."""
    steps: list[Step] = []
    for step in block.steps:
        nested = in_loop or isinstance(step, Loop)
        step = step.with_blocks([tile_and_fuse(inner, machine, nested) for inner in step.blocks])
        steps.append(as_kernel(step.stages[0], machine) if isinstance(step, Kernel) else step)
    # The later ways would cost a kernel the axes on which it can join its neighbours.
    for strategy in (_for_locality, _for_barriers, _as_one_row, _with_tiny_consumers):
        steps = _sweep(steps, strategy, _Context(machine, in_loop))
    touching = count_touches(steps, block.results)
    for at, step in enumerate(steps):
        if isinstance(step, Kernel):
            private = {t for t in step.writes if touching[t] == 1 and not t.base}
            merged = fuse_loops(step, private)
            scratch = {t: t.size for t in merged.writes if t in private and t in merged.uses}
            steps[at] = replace(merged, scratch=scratch)
    return Block(tuple(steps), block.results)
