"""Orders steps so that whatever reads a tensor comes before the step that would overwrite it."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping

from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Kernel, Step


def depends_on(later: Step, earlier: Step) -> bool:
    """Whether a data dependence, an anti-dependence or side effects order the two."""
    if not isinstance(later, Kernel) and not isinstance(earlier, Kernel):
        return True
    if not set(earlier.writes).isdisjoint(later.reads):
        return True
    return bool(later.consumes) and not set(later.consumes).isdisjoint(earlier.uses)


def readers_first(block: Block, replaced: Mapping[Tensor, Tensor] | None = None) -> Block:
    """`replaced` has tensors that should reuse the buffers of others, but not their contents."""
    replaced = replaced or {}
    steps = block.steps
    writers: dict[Tensor, list[int]] = defaultdict(list)
    readers: dict[Tensor, set[int]] = defaultdict(set)
    followers: list[list[int]] = [[] for _ in steps]
    waiting, effects = list[int](), list[int]()
    for at, step in enumerate(steps):
        before = {writer for tensor in step.reads for writer in writers[tensor]}
        if not isinstance(step, Kernel):  # any of these may have effects
            before.update(effects)
            effects = [at]
        for earlier in before:
            followers[earlier].append(at)
        waiting.append(len(before))
        for tensor in step.writes:
            writers[tensor].append(at)
        for tensor in step.uses:
            readers[tensor].add(at)

    ready = [at for at, count in enumerate(waiting) if not count]
    deferred: list[int] = []
    order = []
    while ready or deferred:
        may_wait = bool(ready)
        at = heapq.heappop(ready or deferred)
        lost = (*steps[at].consumes, *(replaced[t] for t in steps[at].writes if t in replaced))
        if may_wait and any(len(readers[t]) > (at in readers[t]) for t in lost):
            heapq.heappush(deferred, at)
            continue
        order.append(steps[at])
        for tensor in steps[at].uses:
            readers[tensor].discard(at)
        for follower in followers[at]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return Block(tuple(order), block.results)
