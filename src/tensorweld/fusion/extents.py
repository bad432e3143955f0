"""Finds loops that can stop at a count known only at run time, and sets their stages' `live`.

A reduction can stop where its terms turn neutral for good. What only such stages read need not be
computed past that place either, so the count passes backwards from readers to their producers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld.fusion.digits import common_stride, is_digit
from tensorweld.fusion.ordering import follows
from tensorweld.ir import ops
from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.index import Axis, Index, Within
from tensorweld.ir.kernel import Reduction, Stage
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.scalars import Tensor, loads_in
from tensorweld.ir.steps import Block, Kernel, Step


def stop_early(block: Block) -> Block:
    """Each kernel still has one stage."""
    steps = list(block.steps)
    readers: dict[Tensor, list[Stage | None]] = defaultdict(list)
    for tensor in block.results:
        readers[tensor].append(None)
    writers = {tensor: at for at, step in enumerate(steps) for tensor in step.writes}
    needed_early: dict[Step, list[int]] = {}
    for at, step in reversed(list(enumerate(steps))):
        stage = step.stages[0] if isinstance(step, Kernel) else None
        live = stage and (_where_terms_end(stage) or _where_reads_end(stage, readers))
        early = _sources(live, steps, at, writers) if live else None
        if early and any(needed_early.get(steps[n]) for n in early):
            early = None  # One of them has a count of its own that would then come too late.
        if stage and live and early is not None and allows(Way.STOP_EARLY, stage):
            stage = replace(stage, live=live)
            steps[at] = Kernel((stage,))
            needed_early[steps[at]] = early
        for tensor in step.uses:
            readers[tensor].append(stage)
        for tensor in step.consumes:
            readers[tensor].append(None)
    order = (x for step in steps for x in (*(steps[n] for n in needed_early.get(step, ())), step))
    return Block(tuple(dict.fromkeys(order)), block.results)


def _guard(term: Value, neutral: Value) -> Value | None:
    """The condition without which the term is the neutral value."""
    return term.condition if isinstance(term, ops.Select) and term.if_false is neutral else None


def _guards(reduction: Reduction) -> Iterator[Value | None]:
    monoids = ops.monoids_of(reduction.body)
    if not monoids:
        yield None
        return
    for term, monoid, init in zip(reduction.terms, monoids, reduction.inits):
        neutral, zero = neutral_element(monoid, term.dtype), ops.scalar(0, term.dtype)
        if monoid is not ops.Add or init is not zero:
            yield _guard(term, neutral)
        elif isinstance(term, ops.Mul):  # a sum from +0 is never -0, so either zero is neutral
            yield from (_guard(term.x, zero), _guard(term.y, zero))
        else:
            yield _guard(term, zero) or _guard(term, neutral)


def _where_terms_end(stage: Stage) -> Index | None:
    guards = {guard for reduction in stage.reductions for guard in _guards(reduction)}
    guard = guards.pop() if len(guards) == 1 and not stage.running else None
    if not isinstance(guard, Within) or guard.high != guard.x.hi:
        return None
    live = guard.x - guard.low
    axes = [axis for axis in stage.over if axis in live.symbols]
    return live if len(live.symbols) == 1 and axes and live.stride(axes[0]) == -1 else None


def _where_reads_end(stage: Stage, readers: dict[Tensor, list[Stage | None]]) -> Index | None:
    if len(stage.writes) > 1 or stage.running or stage.ordered:
        return None
    (write,), reads, ends = stage.writes, list[tuple[Index, Axis]](), set[Index]()
    for reader in readers[write.tensor]:
        if not reader or not reader.live:
            return None
        (axis,) = reader.live.symbols
        ends.add(reader.live + axis)
        reads += [(load.offset, axis) for load in reader.loads if load.tensor is write.tensor]
    extents = {axis.extent for _, axis in reads}
    stride = len(ends) == len(extents) == 1 and common_stride(write.tensor, reads)
    for axis in stage.axes:
        if stride and axis.extent in extents and is_digit(write.offset, axis, stride):
            return ends.pop() - axis
    return None


def _sources(
    live: Index, steps: Sequence[Step], at: int, writers: dict[Tensor, int]
) -> list[int] | None:
    """The later steps that must come first for the count to be known, unless they cannot."""
    found = {writers.get(load.tensor, -1) for load in loads_in([live])}
    moved = [n for n in found if n >= at]
    for n in range(max(moved, default=-1), at - 1, -1):
        if n not in moved and any(m > n and follows(steps[m], steps[n]) for m in moved):
            moved.append(n)
    return None if at in moved else sorted(moved)
