"""Sibling fusion: merges independent elementwise kernels that read the same tensor.

A merged kernel holds all its inputs and outputs at once, so it must need no more memory. Updates in
place allocate nothing. Results can take their operands' buffers if one loop loads each element
before it stores any: (x + y, x - y) needs no third buffer. A call's operands, such as the two
parts of a complex tensor, are live together anyway.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from tensorweld.fusion.loop_fusion import fuse_loops
from tensorweld.fusion.ordering import depends_on
from tensorweld.fusion.tile_and_fuse import drawback
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Call, Kernel, Step

_MOST_WRITES = 8


def fuse_siblings(block: Block, machine: Machine) -> Block:
    steps: list[Step] = []
    takers: dict[Tensor, object] = dict.fromkeys(block.results, block)
    takers |= {x: step for step in block.steps if isinstance(step, Call) for x in step.consumes}
    for step in block.steps:
        if steps and (merged := _merged(steps[-1], step, takers, machine)):
            steps[-1] = merged
        else:
            steps.append(step)
    return Block(tuple(steps), block.results)


def _merged(
    first: Step, second: Step, takers: Mapping[Tensor, object], machine: Machine
) -> Kernel | None:
    if not isinstance(first, Kernel) or not isinstance(second, Kernel):
        return None
    if depends_on(second, first) or depends_on(first, second) or first.reduces or second.reduces:
        return None
    if set(first.uses).isdisjoint(second.uses) or set(first.consumes) & set(second.consumes):
        return None
    pairs = zip(first.fused_axes, second.fused_axes)
    alike = itertools.takewhile(lambda pair: pair[0][0].extent == pair[1][0].extent, pairs)
    stages, writes = first.stages + second.stages, first.writes + second.writes
    merged = Kernel(stages, tuple(ours + theirs for ours, theirs in alike))
    if all(write.tensor.base for stage in stages for write in stage.writes):
        pays = merged.fused_axes and not drawback(merged, machine)
        return merged if pays and should_run(OptKind.TILE_AND_FUSE, first, second) else None
    if len(stages) > 2 or len(writes) > _MOST_WRITES or first.fused_axes != second.fused_axes:
        return None
    size, taker = stages[0].points, takers.get(writes[0])
    if not taker or any(takers.get(x) is not taker or x.base or x.size != size for x in writes):
        return None
    common = [x.tensor for x in set(stages[0].loads).intersection(stages[1].loads)]
    if isinstance(taker, Call):  # which writes over its operands, so no load need be in place
        common = [*set(first.uses).intersection(second.uses)]
    if all(2 * x.size <= size for x in common):
        return None
    return merged if len((merged := fuse_loops(merged, (), machine)).stages) == 1 else None
