"""Legalizes stages for a device's limits: no f64, and a bounded number of kernel arguments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from tensorweld.fusion import combiners
from tensorweld.fusion.normalize import temporary
from tensorweld.ir import ops
from tensorweld.ir.index import Axis
from tensorweld.ir.kernel import Reduction, Stage, Write
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.region import Region
from tensorweld.ir.scalars import Load, Substitution, Tensor, new_variable
from tensorweld.ir.types import F32, F64
from tensorweld.ir.walk import transform


def without_f64(stage: Stage) -> Stage:
    """A cumulative sum that does without the f64 in which it is usually carried."""
    if not stage.is_scan or any(write.tensor.dtype is F64 for write in stage.writes):
        return stage
    (reduction,) = stage.reductions
    monoids = ops.monoids_of(reduction.body)
    if not monoids or all(acc.dtype is not F64 for acc in reduction.accumulators):
        return stage

    def single(x: Value) -> Value:
        if x.dtype is not F64:
            return x
        if isinstance(x, ops.Convert) and not isinstance(x.x, ops.Splat):
            return ops.convert(x.x, F32)
        return ops.scalar(Region((), (x,)).evaluate()[0], F32)

    inits, summands = tuple(map(single, reduction.inits)), tuple(map(single, reduction.summands))
    dtypes = [init.dtype for init in inits]
    accs, neutral = tuple(map(new_variable, dtypes)), tuple(map(neutral_element, monoids, dtypes))
    narrow = Reduction(combiners.monoid_body(monoids, dtypes), inits, summands, accs, neutral)
    writes = (replace(w, value=ops.convert(x, w.tensor.dtype)) for w, x in zip(stage.writes, accs))
    return replace(stage, writes=tuple(writes), reductions=(narrow,))


def split_for_argument_limit(stage: Stage, most: int) -> Iterator[Stage]:
    """Stages that do its work, each with no more tensors than a launch has arguments for."""
    if len({tensor for tensor, _ in stage.accesses}) <= most:
        yield stage
    elif (half := len(stage.writes) // 2) and not stage.writes[0].old and not stage.reductions:
        for writes in (stage.writes[:half], stage.writes[half:]):
            yield from split_for_argument_limit(replace(stage, writes=writes), most)
    else:
        yield from _storing_parts(stage, most // 4)


def _storing_parts(stage: Stage, share: int) -> list[Stage]:
    """Any value that comes to read more than this many tensors is stored by a stage before."""
    stages: list[Stage] = []
    reads: dict[Node, set[Tensor]] = {}

    def visit(node: Node) -> Node:
        own = {node.tensor} if isinstance(node, Load) else set()
        own.update(*(reads[operand] for operand in node.operands))
        is_early = all(isinstance(symbol, Axis) for symbol in node.symbols)
        if len(own) > share and is_early and isinstance(node, ops.Elementwise):
            axes = tuple(axis for axis in stage.all_axes if axis in node.symbols)
            tensor, offset = temporary(axes, node.dtype, stage)
            stages.append(Stage(axes, (Write(tensor, offset, node),), location=stage.location))
            node, own = Load(tensor, offset), {tensor}
        reads[node] = own
        return node

    roots = [x for r in stage.reductions for x in r.summands + r.inits]
    roots += [x for write in stage.writes for x in (write.offset, write.value, write.guard)]
    found: dict[Any, Any] = dict(zip(roots, transform(roots, visit)))
    new = cast(Substitution, lambda x: found.get(x, x))
    writes = tuple(write.substitute(new) for write in stage.writes)
    reductions = tuple(reduction.substitute(new) for reduction in stage.reductions)
    return [*stages, replace(stage, writes=writes, reductions=reductions)]
