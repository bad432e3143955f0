"""The ops of Enzyme and Enzyme-JAX that Reactant writes among StableHLO's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.stablehlo.enzyme_syntax import DIFFERENTIATION, differentiation_error
from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.items import Item, leaves
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER
from tensorweld.rewrites.batching.batch import Batch, Operand, UnbatchableError, stacked


def _axis(op: Operation, x: Value) -> int:
    if not 0 <= (axis := op.get("dimension", -1)) < x.rank:
        raise ShapeError(f"{op.location}: {op.name} needs a dimension of {x.type}")
    return int(axis)


@handles("enzymexla.rotate")
def _rotate(importer: Importer, op: Operation, x: Value) -> Value:
    axis = _axis(op, x)
    extent = x.shape[axis]
    if not extent or not (amount := op.get("amount", 0) % extent):
        return x
    parts = ops.slice_axis(x, axis, amount, extent), ops.slice_axis(x, axis, 0, amount)
    return ops.concat(parts, axis)


@handles("enzymexla.wrap", "enzymexla.extend")
def _with_halo(importer: Importer, op: Operation, x: Value) -> Value:
    """A wrap's halo comes from the far end, and an extension's from the near one."""
    axis, before, after = _axis(op, x), op.get("lhs", 0), op.get("rhs", 0)
    extent = x.shape[axis]
    if op.name == "enzymexla.wrap":
        ranges = (extent - before, extent), (0, extent), (0, after)
    else:
        ranges = (0, before), (0, extent), (extent - after, extent)
    return ops.concat([ops.slice_axis(x, axis, a, b) for a, b in ranges if a != b] or [x], axis)


@handles("enzyme.batch")
def _batch(importer: Importer, op: Operation, *xs: Value) -> Sequence[Item]:
    """The function is applied at each position of the operands' leading axes."""
    block, batch = importer.body_of(op, str(op.callee)), tuple(op.get("batch_shape", ()))
    if len(xs) != len(block.params) or any(x.shape[: len(batch)] != batch for x in xs):
        wanted = f"{len(block.params)} operands whose shapes start with {list(batch)}"
        raise ShapeError(f"{op.location}: {op.name} of @{op.callee} takes {wanted}")
    *params, order = parameters([*(x.type.with_shape(x.shape[len(batch) :]) for x in xs), ORDER])
    outer, importer.order = importer.order, order
    results = leaves(importer.run(block, params))
    member = Region((*params, order), (*results, importer.order))
    importer.order, count = outer, math.prod(batch)
    rows = [ops.reshape(x, (count, *param.shape)) for x, param in zip(xs, params)]
    if not count:
        return [ops.full(batch + x.shape, 0, x.dtype) for x in results]
    try:
        stacks = _vectorized(member, rows, count)
    except UnbatchableError:
        *stacks, importer.order = _in_a_loop(member, rows, count, outer)
    return [ops.reshape(stack, batch + x.shape) for stack, x in zip(stacks, results)]


def _vectorized(member: Region, rows: Sequence[Value], count: int) -> list[Value]:
    from tensorweld.rewrites.batching.vmap import batch_node

    if member.results[-1] is not member.params[-1] or count == 1:
        raise UnbatchableError
    batched: dict[Node, Operand] = dict(zip(member.params, map(Batch.of, rows)))
    for node in Region((), member.results[:-1]).nodes:
        if node not in batched:
            batched[node] = batch_node(node, [batched[x] for x in node.operands], count)
    return [stacked(batched[x], count) for x in member.results[:-1]]


def _in_a_loop(member: Region, rows: Sequence[Value], count: int, order: Value) -> list[Value]:
    """The stacked results, and the token after the members' effects."""
    has_effects = member.results[-1] is not member.params[-1]

    def step(i: Value, carries: Sequence[Value], xs: Sequence[Value]) -> Sequence[Value]:
        before = carries[-1] if has_effects else member.params[-1]
        *made, after = member.inline(*(ops.dynamic_index(x, i) for x in xs), before)
        stacks = [ops.dynamic_update_index(stack, i, x) for stack, x in zip(carries, made)]
        return stacks + [after] * has_effects

    empty = [ops.Undefined(x.type.with_shape((count, *x.shape))) for x in member.results[:-1]]
    finals = ops.fori_loop(count, [*empty, *[order] * has_effects], rows, step)
    return [*finals, *[order] * (not has_effects)]


@handles(*DIFFERENTIATION)
def _differentiate(importer: Importer, op: Operation, *operands: Item) -> None:
    raise differentiation_error(op.location, op.name)
