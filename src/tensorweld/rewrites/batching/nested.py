"""Batching whole regions, and the loops and branches that hold them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.rewrites.batching.batch import (
    Batch,
    Operand,
    UnbatchableError,
    materialized,
    reshaped,
)
from tensorweld.rewrites.batching.vmap import batch_node, batched_form
from tensorweld.rewrites.control.branches import SPECULATED_WORK, speculated

_LARGEST_INNER_STEP = 256  # elements
_LARGEST_WALKED = 1 << 15  # elements, of all members together


def vmap_region(region: Region, arguments: Sequence[Operand], count: int) -> list[Operand]:
    """The region's results for each of `count` members."""
    known: dict[Node, Any] = dict(zip(region.params, arguments))
    for node in region.nodes:
        if node not in known:
            known[node] = batch_node(node, [known[x] for x in node.operands], count)
    return [known[result] for result in region.results]


def _passed_in(
    operands: Sequence[Operand],
) -> tuple[tuple[Value, ...], tuple[Parameter, ...], list[Operand]]:
    """The operands' tensors, parameters for them, and the operands as a region sees them."""
    values = tuple(x.value if isinstance(x, Batch) else x for x in operands)
    params = parameters(value.type for value in values)
    inside: list[Operand] = [
        Batch(param, x.axes, x.shape, x.recurrence) if isinstance(x, Batch) else param
        for x, param in zip(operands, params)
    ]
    return values, params, inside


def _returned(results: Sequence[Operand], own: Sequence[bool], count: int) -> tuple[Value, ...]:
    return tuple(
        x if isinstance(x, Value) and not is_own else materialized(x, count)
        for x, is_own in zip(results, own)
    )


@batched_form.register
def _case(op: ops.Case, count: int, index: Operand, *captures: Operand) -> Sequence[Operand]:
    if isinstance(index, Batch):
        params = parameters(value.type for value in op.inputs)
        selects = speculated(op.with_operands(params), SPECULATED_WORK)
        if selects is None:
            raise UnbatchableError
        return vmap_region(Region(params, tuple(selects)), [index, *captures], count)
    values, params, inside = _passed_in(captures)
    results = [vmap_region(branch, inside, count) for branch in op.branches]
    own = [any(isinstance(x, Batch) for x in column) for column in zip(*results)]
    branches = tuple(Region(params, _returned(xs, own, count)) for xs in results)
    chosen = ops.Case(index, values, branches).results
    return [Batch.of(result) if is_own else result for result, is_own in zip(chosen, own)]


def _suits_lockstep(node: Node, count: int) -> bool:
    """A large step does better alone, in cache; so does a walk along a row of a large tensor."""
    if isinstance(node, ops.DynamicSlice | ops.DynamicUpdateSlice | ops.Gather | ops.Scatter):
        return node.inputs[0].size * count <= _LARGEST_WALKED
    computes = isinstance(node, ops.Elementwise | ops.Dot | ops.Convolution)
    return not computes or node.types[0].size <= _LARGEST_INNER_STEP


@batched_form.register
def _while(op: ops.While, count: int, *operands: Operand) -> Sequence[Operand]:
    """The members run in lockstep, which needs a uniform condition."""
    params, info = op.body.params, loop_info(op)
    varying = info.reached_from(p for p, x in zip(params, operands) if isinstance(x, Batch))
    if any(params[index] in varying for index in info.read_by_cond):
        raise UnbatchableError
    if not all(_suits_lockstep(node, count) for node in varying):
        raise UnbatchableError
    carried = len(op.inits)
    own = [param in varying for param in params[:carried]]
    inits = [Batch.of(materialized(x, count)) if is_own else x for x, is_own in zip(operands, own)]
    values, new_params, inside = _passed_in([*inits, *operands[carried:]])
    nexts = vmap_region(op.body, inside, count)
    (proceed,) = vmap_region(op.cond, inside, count)
    assert isinstance(proceed, Value)
    body = tuple(map(reshaped, _returned(nexts, own, count), (p.shape for p in new_params)))
    cond = Region(new_params, (proceed,))
    loop = ops.While(values[:carried], values[carried:], cond, Region(new_params, body))
    return [
        Batch(result, x.axes, x.shape) if isinstance(x, Batch) else result
        for x, result in zip(inits, loop.results)
    ]
