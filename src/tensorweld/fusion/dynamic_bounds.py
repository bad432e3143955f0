"""Turns length masks into dynamic loop bounds (`Stage.bound`).

A reduction can stop where a mask makes all its remaining summands neutral. A producer that only
such stages read can stop there too, so bounds propagate from consumers to producers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld.fusion.delinearize import common_stride, is_component
from tensorweld.fusion.ordering import depends_on
from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Index, Within
from tensorweld.ir.kernel import Reduction, Stage
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor, loads_in
from tensorweld.ir.steps import Block, Kernel, Step

Consumers = dict[Tensor, list[Stage | None]]
"""None stands for one that needs the whole tensor."""


def bound_loops(block: Block) -> Block:
    """It runs before fusion, on kernels of one stage."""
    steps = list(block.steps)
    consumers: Consumers = defaultdict(list, {tensor: [None] for tensor in block.results})
    writers = {tensor: at for at, step in enumerate(steps) for tensor in step.writes}
    needed_early: dict[Step, list[int]] = {}
    for at, step in reversed(list(enumerate(steps))):
        stage = step.stages[0] if isinstance(step, Kernel) else None
        bound = stage and (_bound_from_masks(stage) or _bound_from_consumers(stage, consumers))
        early = _sources(bound, steps, at, writers) if bound else None
        if early and any(needed_early.get(steps[n]) for n in early):
            early = (
                None  # One of them has a bound of its own, which would then be computed too late.
            )
        if stage and bound and early is not None and should_run(OptKind.DYNAMIC_BOUND, stage):
            stage = replace(stage, bound=bound)
            steps[at] = Kernel((stage,))
            needed_early[steps[at]] = early
        for tensor in step.uses:
            consumers[tensor].append(stage)
        for tensor in step.consumes:
            consumers[tensor].append(None)
    order = (x for step in steps for x in (*(steps[n] for n in needed_early.get(step, ())), step))
    return Block(tuple(dict.fromkeys(order)), block.results)


def _mask(x: Value, neutral: Value) -> Value | None:
    """The condition of a select that otherwise gives the neutral element."""
    return x.condition if isinstance(x, ops.Select) and x.if_false is neutral else None


def _masks(reduction: Reduction) -> Iterator[Value | None]:
    monoids = ops.monoids_of(reduction.body)
    if not monoids:
        yield None
        return
    for summand, monoid, init in zip(reduction.summands, monoids, reduction.inits):
        neutral, zero = neutral_element(monoid, summand.dtype), ops.scalar(0, summand.dtype)
        if monoid is not ops.Add or init is not zero:
            yield _mask(summand, neutral)
        elif isinstance(summand, ops.Mul):  # a sum from +0 is never -0, so either zero is neutral
            yield from (_mask(summand.x, zero), _mask(summand.y, zero))
        else:
            yield _mask(summand, zero) or _mask(summand, neutral)


def _bound_from_masks(stage: Stage) -> Index | None:
    masks = {mask for reduction in stage.reductions for mask in _masks(reduction)}
    mask = masks.pop() if len(masks) == 1 and not stage.is_scan else None
    if not isinstance(mask, Within) or mask.high != mask.x.hi:
        return None
    bound = mask.x - mask.low
    axes = [axis for axis in stage.reduce_axes if axis in bound.symbols]
    return bound if len(bound.symbols) == 1 and axes and bound.stride(axes[0]) == -1 else None


def _bound_from_consumers(stage: Stage, consumers: Consumers) -> Index | None:
    if len(stage.writes) > 1 or stage.is_scan or stage.ordered:
        return None
    (write,), reads, ends = stage.writes, list[tuple[Index, Axis]](), set[Index]()
    for consumer in consumers[write.tensor]:
        if not consumer or not consumer.bound:
            return None
        (axis,) = consumer.bound.symbols
        ends.add(consumer.bound + axis)
        reads += [(load.offset, axis) for load in consumer.loads if load.tensor is write.tensor]
    extents = {axis.extent for _, axis in reads}
    stride = len(ends) == len(extents) == 1 and common_stride(write.tensor, reads)
    for axis in stage.axes:
        if stride and axis.extent in extents and is_component(write.offset, axis, stride):
            return ends.pop() - axis
    return None


def _sources(
    bound: Index, steps: Sequence[Step], at: int, writers: dict[Tensor, int]
) -> list[int] | None:
    """The later steps that must come first for the bound to be known, unless they cannot."""
    found = {writers.get(load.tensor, -1) for load in loads_in([bound])}
    moved = [n for n in found if n >= at]
    for n in range(max(moved, default=-1), at - 1, -1):
        if n not in moved and any(m > n and depends_on(steps[m], steps[n]) for m in moved):
            moved.append(n)
    return None if at in moved else sorted(moved)
