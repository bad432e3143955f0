"""Which buffers a step touches, for steps that become a function or a task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorweld.ir.steps import Block, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, Swap


def count_touches(steps: Sequence[Step], program: Bufferized) -> Counter[Buffer]:
    """By these steps and those inside them, in the order of first use."""
    every = Block(tuple(steps), ()).all_steps()
    return Counter(buffer for step in every for buffer, _ in touched_by(step, program))


def touched_by(step: Step, program: Bufferized) -> Iterator[tuple[Buffer, bool]]:
    """Those that a step uses itself, and whether it writes each."""
    if isinstance(step, Copy):
        yield from ((step.source, False), (step.destination, True))
    elif isinstance(step, Swap):
        yield from ((x, True) for x in step.sources)
    elif isinstance(step, Loop):
        yield program.buffer_of[step.test.results[0]], False
    elif step.blocks:
        yield program.buffer_of[step.uses[0]], False
    else:
        yield from ((program.buffer_of[x], False) for x in step.uses)
        yield from ((program.buffer_of[x], True) for x in step.writes)
