"""Loops, branches and tuples."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.frontends.stablehlo.importer import Closure, Importer
from tensorweld.frontends.stablehlo.items import Item, leaves, map_leaves, structure, with_leaves
from tensorweld.frontends.stablehlo.ops.combining import pure_body
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.mlir_syntax import CHECK
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I64, ORDER, Shape


@handles("tuple")
def _tuple(importer: Importer, op: Operation, *parts: Item) -> Sequence[Item]:
    return (list(parts),)


@handles("get_tuple_element")
def _get_tuple_element(importer: Importer, op: Operation, parts: list[Item]) -> Sequence[Item]:
    return (parts[op["index"]],)


@handles("optimization_barrier")
def _barrier(importer: Importer, op: Operation, *items: Item) -> Sequence[Item]:
    if CHECK in op.attributes:
        if len(values := leaves(list(items))) != 2:
            raise op.unsupported(f"with {CHECK} must take a condition and a value")
        importer.order = ops.Check(importer.order, values[0], values[1], str(op[CHECK]))
        return items
    return with_leaves(list(items), ops.Barrier(tuple(leaves(list(items)))).results)


@handles("while")
def _while(importer: Importer, op: Operation, *inits: Item) -> Sequence[Item]:
    test, step = op.regions
    closure, order = Closure(importer, op, object()), Parameter(object(), 0, ORDER)
    moving = [at for at, pair in enumerate(zip(step.params, step.results)) if pair[0] != pair[1]]
    starts = [inits[at] for at in moving]
    carries = dict(zip(moving, map_leaves(starts, lambda init: closure.declare(init.type))))
    arguments = [
        carries[at] if at in carries else map_leaves(init, closure.capture)
        for at, init in enumerate(inits)
    ]
    goes_on, after_test = closure.run(test, arguments, order)
    results, after_step = closure.run(step, arguments, order)
    updated = [results[at] for at in moving]
    if structure(updated) != structure(starts):
        raise op.unsupported("is supported only where the values that it carries keep their shapes")

    params, captures = tuple(closure.params), tuple(closure.captures)
    if after_test is order and after_step is order:
        regions = Region(params, tuple(leaves(goes_on))), Region(params, tuple(leaves(updated)))
        finals = ops.While(tuple(leaves(starts)), captures, *regions).results
    else:
        cond = Region((*params, order), (*leaves(goes_on), after_test))
        body = Region((*params, order), (*leaves(updated), after_step))
        *rest, importer.order = _ordered_loop(cond, body, leaves(starts), captures, importer.order)
        finals = tuple(rest)
    final_of = dict(zip(moving, with_leaves(starts, finals)))
    return tuple(final_of.get(at, init) for at, init in enumerate(inits))


def _ordered_loop(
    cond: Region, body: Region, inits: Sequence[Value], captures: Sequence[Value], order: Value
) -> Sequence[Value]:
    """A loop that carries the order token, which these regions take and return last."""
    count = len(inits)

    def call(region: Region, values: Sequence[Value]) -> tuple[Value, ...]:
        return region.inline(*values[:count], *values[count + 1 :], values[count])

    if cond.results[1] is cond.params[-1]:
        return ops.While.of(
            (*inits, order), captures, lambda *v: call(cond, v)[0], lambda *v: call(body, v)
        ).results

    # A test cannot return a token, so it runs before the loop and again at the end of each trip.
    def tested(values: Sequence[Value], fixed: Sequence[Value]) -> tuple[Value, ...]:
        goes_on, after = call(cond, (*values, *fixed))
        return goes_on, *values[:count], after

    def step(_: Value, *values: Value) -> tuple[Value, ...]:
        return tested(call(body, values), values[count + 1 :])

    first = tested((*inits, order), captures)
    return ops.While.of(first, captures, lambda goes_on, *_: goes_on, step).results[1:]


@handles("case", "if")
def _case(importer: Importer, op: Operation, index: Value) -> Sequence[Item]:
    blocks = op.regions[::-1] if op.name == "stablehlo.if" else op.regions
    closure, order = Closure(importer, op, object()), Parameter(object(), 0, ORDER)
    outcomes = [closure.run(block, (), order) for block in blocks]
    like = outcomes[0][0]
    if any(structure(results) != structure(like) for results, _ in outcomes):
        raise op.unsupported("is supported only where its branches return the same shapes")
    params, captures = tuple(closure.params), tuple(closure.captures)
    if all(after is order for _, after in outcomes):
        branches = tuple(Region(params, tuple(leaves(results))) for results, _ in outcomes)
        return with_leaves(like, ops.Case(index, captures, branches).results)
    ordered = parameters(param.type for param in (*params, order))
    branches = tuple(
        Region.of(ordered, Region((*params, order), (*leaves(results), after)).inline)
        for results, after in outcomes
    )
    *values, importer.order = ops.Case(index, (*captures, importer.order), branches).results
    return with_leaves(like, values)


@handles("chlo.scan")
def _scan(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    """The body takes a slice of each input and the carries; it returns slices and carries."""
    (block,), axis = op.regions, op["dimension"]
    count, carried = op["operandSegmentSizes"]
    xs, inits = operands[:count], operands[count:]
    length = xs[0].shape[axis] if xs else op["scan_dim_size"]
    body, captured = pure_body(importer, op, block)
    rows = body.result_types[: len(body.results) - carried]
    stacks = [ops.full((*t.shape[:axis], length, *t.shape[axis:]), 0, t.dtype) for t in rows]
    if length == 0:
        return (*stacks, *inits)

    def step(trip: Value, *values: Value) -> Sequence[Value]:
        at = length - 1 - trip if op.get("is_reverse") else trip
        stacks, carries = values[: len(rows)], values[len(rows) : len(body.results)]
        fixed = values[len(body.results) :]
        slices = [
            ops.reshape(ops.DynamicSlice(x, *_row_of(x, axis, at)), param.shape)
            for x, param in zip(fixed[:count], body.params)
        ]
        made = body.inline(*slices, *carries, *fixed[count:])
        places = [_row_of(stack, axis, at) for stack in stacks]
        written = (
            ops.DynamicUpdateSlice(stack, ops.reshape(row, sizes), starts)
            for stack, row, (starts, sizes) in zip(stacks, made, places)
        )
        return trip + 1, *written, *made[len(rows) :]

    first, captures = (ops.scalar(0, I64), *stacks, *inits), (*xs, *captured)
    return ops.While.of(first, captures, lambda trip, *_: trip < length, step).results[1:]


def _row_of(x: Value, axis: int, at: Value) -> tuple[tuple[Value, ...], Shape]:
    starts = tuple(at if other == axis else ops.scalar(0, I64) for other in range(x.rank))
    return starts, (*x.shape[:axis], 1, *x.shape[axis + 1 :])
