"""Outlined functions in the kernel IR: each is scheduled once, and then inlined at every call.

Bufferization sees one flat program, so updates in place and donation know no boundary.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from tensorweld.ir.records import replace
from tensorweld.ir.renaming import renamed_stage, renamed_step
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Demand, Invocation, Program, Step, Tensors


def in_each_function(program: Program, change: Callable[[Block], Block]) -> Program:
    """Apply a pass to the main block, and once to each function that it calls."""
    changed = functools.cache(lambda function: in_each_function(function, change))

    def with_callees(block: Block) -> Block:
        steps = (
            replace(x, function=changed(x.function)) if isinstance(x, Invocation) else x
            for x in block.steps
        )
        return Block(tuple(steps), block.results)

    main = program.main.transform(with_callees) if _has_calls(program) else program.main
    return Program(program.params, change(main))


def inline_functions(program: Program) -> Program:
    if not _has_calls(program):
        return program
    return Program(program.params, program.main.transform(_inlined, set[Program]()))


def _has_calls(program: Program) -> bool:
    return any(isinstance(step, Invocation) for step in program.main.all_steps())


def _inlined(block: Block, called: set[Program]) -> Block:
    outer, steps, names = _Renaming({}, ()), list[Step](), Counter[Tensor]()
    for step in block.steps:
        if isinstance(step, Invocation):
            function, arguments = step.function, map(outer, step.arguments)
            # The first call keeps the function's own tensors, which remarks refer to.
            own = _written(function.main) if function in called else ()
            inner = _Renaming(dict(zip(function.params, map(_unfolded, arguments))), own)
            called.add(function)
            steps += (renamed_step(x, inner) for x in function.main.steps)
            results = [*map(inner, function.main.results)]
            outer.known.update(zip(step.outputs, results))
            names.update([*results, *set(results).intersection(map(inner, function.params))])
        elif all(outer(x) is x for x in step.reads) and not isinstance(step, Demand):
            steps.append(step)
        else:
            steps.append(renamed_step(step, outer))
    # A demand holds for one name of a tensor. Under another, all of it may be needed.
    kept = (x for x in steps if not isinstance(x, Demand) or names[x.tensor] < 2)
    return Block(tuple(kept), tuple(map(outer, block.results)))


def _written(block: Block) -> Tensors:
    return tuple(
        tensor
        for step in block.all_steps()
        for tensor in (*step.writes, *getattr(step, "scratch", ()), *getattr(step, "carried", ()))
    )


def _unfolded(tensor: Tensor) -> Tensor:
    """One call's constant must not become part of the code that all share."""
    return tensor if tensor.folded is None else replace(tensor, is_outlined=True)


class _Renaming:
    """Copies the `own` tensors, and those that start from or are computed from a renamed one."""

    def __init__(self, known: dict[Tensor, Tensor], own: Tensors) -> None:
        self.known, self._own = known, set(own)

    def __call__(self, tensor: Tensor) -> Tensor:
        if (new := self.known.get(tensor)) is None:
            new = self.known[tensor] = self._renamed(tensor)
        return new

    def _renamed(self, tensor: Tensor) -> Tensor:
        loaded = [load.tensor for stage in tensor.initializers for load in stage.loads]
        sources: list[Any] = [tensor.base] if tensor.base else loaded
        if tensor not in self._own and all(x is tensor or self(x) is x for x in sources):
            return tensor
        new = self.known[tensor] = replace(tensor, base=tensor.base and self(tensor.base))
        new.initializers = tuple(renamed_stage(stage, self) for stage in tensor.initializers)
        return new
