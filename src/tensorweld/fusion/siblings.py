"""Merges elementwise kernels that make a block's results, or updates, from the same elements.

Each element is then loaded once, before any result is stored, so that all of them can take their
operands' places: (x + y, x - y) needs no third buffer.
"""

from __future__ import annotations

import itertools
from collections.abc import Container

from tensorweld.fusion.jamming import jam
from tensorweld.fusion.ordering import follows
from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Kernel, Step

_MOST_WRITES = 8


def merge_siblings(block: Block) -> Block:
    steps: list[Step] = []
    results = set(block.results)
    for step in block.steps:
        if steps and (merged := _merged(steps[-1], step, results)):
            steps[-1] = merged
        else:
            steps.append(step)
    return Block(tuple(steps), block.results)


def _merged(first: Step, second: Step, results: Container[Tensor]) -> Kernel | None:
    if not isinstance(first, Kernel) or not isinstance(second, Kernel):
        return None
    stages, writes = first.stages + second.stages, first.writes + second.writes
    if all(write.tensor.base for stage in stages for write in stage.writes):
        return _updating_together(first, second)
    if len(stages) > 2 or len(writes) > _MOST_WRITES or first.shared != second.shared:
        return None
    if any(stage.reductions for stage in stages) or not set(first.writes).isdisjoint(second.uses):
        return None
    if not all(x in results and not x.base and x.size == stages[0].points for x in writes):
        return None
    if not any(
        x.tensor.size >= stages[0].points for x in set(stages[0].loads) & set(stages[1].loads)
    ):
        return None
    merged = jam(Kernel(stages, tuple(axes * 2 for axes in first.shared)), ())
    return merged if len(merged.stages) == 1 else None


def _updating_together(first: Kernel, second: Kernel) -> Kernel | None:
    """Blocks that are cut from one tensor and put into two, such as new keys and values."""
    if follows(second, first) or follows(first, second) or set(first.uses).isdisjoint(second.uses):
        return None
    if first.reduces or second.reduces or not set(first.consumes).isdisjoint(second.consumes):
        return None
    pairs = zip(first.shared, second.shared)
    alike = itertools.takewhile(lambda pair: pair[0][0].extent == pair[1][0].extent, pairs)
    shared = tuple(ours + theirs for ours, theirs in alike)
    if not shared or not allows(Way.SHARE, first, second):
        return None
    return Kernel(first.stages + second.stages, shared)
