"""The same stages and steps on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tensorweld.ir.fingerprints import inherit_fingerprint
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.node import Node
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Load, Tensor, rebuilt
from tensorweld.ir.steps import Allocate, Block, Branch, Call, Demand, Kernel, Loop, Step, Tensors
from tensorweld.ir.walk import topological

Renaming = Callable[[Tensor], Tensor]


def _renamed_values(nodes: Iterable[Node], rename: Renaming) -> Callable[[Any], Any]:
    new: dict[Node, Any] = {}
    for node in nodes:
        if type(node) is Load:
            new[node] = Load(rename(node.tensor), new.get(node.offset, node.offset))
        elif not new.keys().isdisjoint(node.operands):
            new[node] = rebuilt(node, [new.get(x, x) for x in node.operands])
    return lambda value: new.get(value, value)


def renamed_stage(stage: Stage, rename: Renaming, **changes: Any) -> Stage:
    others = [*stage.all_bounds, *(write.old for write in stage.writes if write.old)]
    for reduction in stage.reductions:
        others += *(reduction.neutral or ()), *reduction.accumulators, *reduction.quantized_loads
    renamed = _renamed_values(stage.nodes + topological(others), rename)
    writes = [
        Write(rename(x.tensor), *map(renamed, (x.offset, x.value, x.guard, x.old)))
        for x in stage.writes
    ]
    reductions = [
        replace(x.substitute(renamed), accumulators=tuple(map(renamed, x.accumulators)))
        for x in stage.reductions
    ]
    return replace(
        stage,
        writes=tuple(writes),
        reductions=tuple(reductions),
        bounds=tuple(map(renamed, stage.bounds)),
        summand_bounds=tuple(map(renamed, stage.summand_bounds)),
        **changes,
    )


def renamed_step(step: Step, rename: Renaming) -> Step:
    def each(tensors: Tensors) -> Tensors:
        return tuple(map(rename, tensors))

    inner = [
        Block(tuple(renamed_step(x, rename) for x in block.steps), each(block.results))
        for block in step.blocks
    ]
    match step.with_blocks(inner):
        case Kernel() as kernel:
            stages = tuple([renamed_stage(stage, rename) for stage in kernel.stages])
            scratch = {rename(tensor): size for tensor, size in kernel.scratch.items()}
            new = replace(kernel, stages=stages, scratch=scratch)
            inherit_fingerprint(new, kernel, rename)
            return new
        case Loop(inits, carried, outputs) as loop:
            return replace(loop, inits=each(inits), carried=each(carried), outputs=each(outputs))
        case Branch(index, arms, outputs):
            return Branch(rename(index), arms, each(outputs))
        case Call(op, arguments, outputs):
            return Call(op, each(arguments), each(outputs))
        case Demand(tensor, offset, bounds):
            renamed = _renamed_values(topological(bounds), rename)
            return Demand(rename(tensor), offset, tuple(map(renamed, bounds)))
    assert isinstance(step, Allocate), step
    return Allocate(each(step.outputs))
