"""Keeps long reductions, windows and scatters from stalling, for every back end.

In a chain, each term is rounded against an accumulator that holds all before it, until it changes
nothing. A tree keeps the two alike in size. Where the order is fixed, a wider accumulator does.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.fusion.combiners import as_arg_extreme
from tensorweld.ir import accumulation, ops
from tensorweld.ir.accumulation import SHORT_CHAIN, Reducing, chain_length, rounds, widened
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64, DType
from tensorweld.legalize import trees

_FEW_OUTPUTS = 8
"""So few chains fill no vector, and a tree is faster even where nothing is rounded."""
_WORTH_A_TREE = 2048
_CROWDED = 1 << 10
"""A scatter needs f64 if the mean number of updates to an element is past this,"""
_MANY_UPDATES = 1 << 17
"""or if this many might all land on one."""


def accumulate_safely(main: Region, numerics: Numerics, has_f64: bool = True) -> Region:
    if not numerics.reorders or not any(map(_may_change, main.all_nodes())):
        return main
    widest = F64 if has_f64 else F32

    def visit(op: Node) -> Node | None:
        if not _may_change(op):
            return None
        assert isinstance(op, Reducing | ops.Scatter)
        results = _scatter(op, widest) if isinstance(op, ops.Scatter) else _reduction(op, widest)
        return Forward(tuple(ops.convert(x, type_.dtype) for x, type_ in zip(results, op.types)))

    return main.transform(visit)


def _may_change(op: Node) -> bool:
    """Back ends take the reductions of known monoids in blocks themselves."""
    if not isinstance(op, ops.Combining) or chain_length(op) <= SHORT_CHAIN or not op.types[0].size:
        return False
    if isinstance(op, ops.Scatter):
        return rounds(op.body)
    return not ops.monoids_of(op.body) and not as_arg_extreme(op.body)


def _reduction(op: Reducing, widest: DType) -> Sequence[Value]:
    is_long = trees.is_long(op)
    if rounds(op.body):
        if is_long and accumulation.is_associative(op):
            return trees.as_tree(widened(op, F32))
        return widened(op, widest if is_long else F32).results
    is_serial = chain_length(op) >= _WORTH_A_TREE and op.types[0].size <= _FEW_OUTPUTS
    if is_long and is_serial and accumulation.is_associative(op):
        return trees.as_tree(op)
    return op.results


def _scatter(op: ops.Scatter, widest: DType) -> Sequence[Value]:
    """Its body need not be associative, and which updates meet is known only at run time."""
    size, updates = op.xs[0].size, op.updates[0].size
    is_long = chain_length(op) > _MANY_UPDATES or updates > _CROWDED * size
    wide = widened(op, widest if is_long else F32)
    if wide.types == op.types or size <= 2 * updates:
        return wide.results

    def copied(targets: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
        """Only the elements that the indices name. Those that collide write the same value."""
        copies: list[Value] = []
        for target, source in zip(targets, sources):
            named = ops.convert(ops.Gather(source, op.indices, op.dims, op.sizes), target.dtype)
            body = overwriting(target.dtype)
            copies += ops.Scatter(body, (target,), op.indices, (named,), op.dims).results
        return copies

    accumulators = copied([ops.Undefined(type_) for type_ in wide.types], op.xs)
    return copied(op.xs, wide.replace(xs=tuple(accumulators)).results)
