"""Prepacking: kernels that read only constants become initializers, which run once at load."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tensorweld.fusion.masks import without_hints
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.kernel import Stage
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Kernel, Program

_WORTH_HOISTING = 1 << 16
_WORTH_PACKING = 1 << 10
_MOST_GROWTH = 8


def hoist_constants(block: Block) -> Block:
    """It runs before fusion. The tensors that are hoisted get `initializers`."""
    writers = Counter(tensor for step in block.steps for tensor in step.writes)
    found: dict[Tensor, list[Stage]] = defaultdict(list)
    weights = _weights(block)
    for step in block.steps:
        # A tensor in pieces is hoisted only with all its writers, so they must write no other.
        is_whole = len(step.writes) == 1 or all(writers[tensor] == 1 for tensor in step.writes)
        if (
            isinstance(step, Kernel)
            and is_whole
            and _is_hoistable(step, weights)
            and should_run(OptKind.PREPACK, step)
        ):
            for tensor in step.writes:
                writes = tuple(w for w in step.stages[0].writes if w.tensor is tensor)
                found[tensor].append(without_hints(replace(step.stages[0], writes=writes)))
                if len(found[tensor]) == writers[tensor]:
                    tensor.initializers = tuple(found[tensor])
    kept = (step for step in block.steps if not any(tensor.initializers for tensor in step.writes))
    steps = (step.with_blocks([*map(hoist_constants, step.blocks)]) for step in kept)
    return Block(tuple(steps), block.results)


def _weights(block: Block) -> set[Tensor]:
    """What large or quantized contractions read, and its sources: hoisted however small."""
    found: set[Tensor] = set()
    for step in reversed(block.steps):
        if not found.isdisjoint(step.writes):
            found.update(step.uses)
        if isinstance(step, Kernel):
            stage = step.stages[0]
            found.update(load.tensor for load in stage.quantized_loads)
            if stage.operands and stage.points >= _WORTH_HOISTING:
                found.update(step.uses)
    return found


def _is_hoistable(kernel: Kernel, weights: set[Tensor]) -> bool:
    """Small constants are left to the rules, and nothing may outgrow its sources by much."""
    if kernel.consumes or not all(tensor.is_constant for tensor in kernel.uses):
        return False
    read, written = (sum(x.nbytes for x in tensors) for tensors in (kernel.uses, kernel.writes))
    least = _WORTH_PACKING if kernel.stages[0].is_packing else _WORTH_HOISTING
    is_large = read >= least or any(x.name or x.is_outlined or x.initializers for x in kernel.uses)
    is_large = is_large or not weights.isdisjoint(kernel.writes)
    return is_large and written <= _MOST_GROWTH * read


class ConstantTensors:
    """Some constant tensors and all that they are computed from, in topological order."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.positions: dict[Tensor, int] = {}
        self.initializers: list[Program] = []
        """Tensors whose stages have one fingerprint share one."""
        self.calls: dict[Tensor, tuple[int, tuple[int, ...]]] = {}
        """For each hoisted tensor, the positions of its initializer and of that one's arguments."""
        numbers: dict[str, int] = {}
        pending = list(tensors)[::-1]
        while pending:
            if (tensor := pending.pop()).initializers and tensor not in self.positions:
                key, touched, _ = fingerprint(Kernel(tensor.initializers))
                sources = tuple(x for x in touched if x is not tensor)
                if waiting := [x for x in sources if x not in self.positions]:
                    pending += [tensor, *waiting]
                    continue
                if numbers.setdefault(key, len(numbers)) == len(self.initializers):
                    kernels = tuple(Kernel((stage,)) for stage in tensor.initializers)
                    self.initializers.append(Program(sources, Block(kernels, (tensor,))))
                self.calls[tensor] = numbers[key], tuple(self.positions[x] for x in sources)
            self.positions.setdefault(tensor, len(self.positions))
