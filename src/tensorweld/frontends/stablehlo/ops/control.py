"""Loops, branches and tuples."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.stablehlo.importer import Closure, Importer
from tensorweld.frontends.stablehlo.items import Item, leaves, map_leaves, with_leaves
from tensorweld.frontends.stablehlo.ops import bounded
from tensorweld.frontends.stablehlo.ops.bounded import Bounds
from tensorweld.frontends.stablehlo.ops.combining import pure_body
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import HloBlock, Operation
from tensorweld.ir import dims, ops
from tensorweld.ir.mlir_syntax import CHECK
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I64, ORDER, Shape

Bind = Callable[[Sequence[Value]], tuple[Value, ...]]
"""Gives a region's results, which then keep the counts of its own symbols."""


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
    """A bounded size is carried only if it changes, since ops know more of one that does not."""
    step = op.regions[1]
    moving = [at for at, pair in enumerate(zip(step.params, step.results)) if pair[0] != pair[1]]
    bounds = bounded.declared_bounds([step.param_types[at] for at in moving], op)
    if bounds:
        state = importer.order, importer.values
        try:
            return _loop(importer, op, inits, moving, {})
        except (ShapeError, UnsupportedError):
            importer.order, importer.values = state
    return _loop(importer, op, inits, moving, bounds)


def _loop(
    importer: Importer, op: Operation, inits: Sequence[Item], moving: list[int], bounds: Bounds
) -> Sequence[Item]:
    closure, order = Closure(importer, op, object()), Parameter(object(), 0, ORDER)
    starts = [inits[at] for at in moving]
    firsts = bounded.packed(leaves(starts), bounds)
    own = [closure.declare(first.type) for first in firsts]

    def with_carries(values: Sequence[Value]) -> dict[int, Item]:
        return dict(zip(moving, with_leaves(starts, bounded.unpacked(importer, values, bounds))))

    def run(block: HloBlock) -> tuple[list[Item], Value, Bind]:
        with _scope(importer) as bind:
            carries = with_carries(own)
            arguments = [
                carries[at] if at in carries else map_leaves(init, closure.capture)
                for at, init in enumerate(inits)
            ]
            return *closure.run(block, arguments, order), bind

    (goes_on, after_test, bind_test), (results, after_step, bind) = map(run, op.regions)
    updated = bounded.packed(leaves([results[at] for at in moving]), bounds)
    if not _have_equal_types(updated, firsts):
        raise op.unsupported("is supported only where the values that it carries keep their shapes")

    params, captures = tuple(closure.params), tuple(closure.captures)
    if after_test is order and after_step is order:
        regions = Region(params, bind_test(leaves(goes_on))), Region(params, bind(updated))
        finals = ops.While(tuple(firsts), captures, *regions).results
    else:
        if after_test is not order and bounds:
            raise op.unsupported("cannot change a bounded size and have an effect in its condition")
        cond = Region((*params, order), bind_test([*leaves(goes_on), after_test]))
        body = Region((*params, order), bind([*updated, after_step]))
        *rest, importer.order = _ordered_loop(cond, body, firsts, captures, importer.order)
        finals = tuple(rest)
    final_of = with_carries(finals)
    return tuple(final_of.get(at, init) for at, init in enumerate(inits))


@contextlib.contextmanager
def _scope(importer: Importer) -> Iterator[Bind]:
    if importer.given_context is None:
        yield tuple
        return
    with importer.context.scope() as scope:
        yield lambda results: (*map(scope.bind, results[:1]), *results[1:])


def _have_equal_types(xs: Sequence[Value], others: Sequence[Value]) -> bool:
    return [x.type for x in xs] == [x.type for x in others]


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
    if importer.has_platform_index and (chosen := _constant_index(index)) is not None:
        taken = blocks[chosen if 0 <= chosen < len(blocks) else -1]
        return importer.run(taken, (), importer.values)
    closure, order = Closure(importer, op, object()), Parameter(object(), 0, ORDER)
    outcomes = []
    for block in blocks:
        with _scope(importer) as bind:
            outcomes.append((*closure.run(block, (), order), bind))
    like, arms = outcomes[0][0], [leaves(results) for results, _, _ in outcomes]
    bounds = {
        (at, axis): bound
        for (at, axis), bound in bounded.declared_bounds(op.types, op).items()
        if not _is_common(importer, [arm[at].shape[axis] for arm in arms])
    }
    arms = [bounded.packed(arm, bounds) for arm in arms]
    if not all(_have_equal_types(arm, arms[0]) for arm in arms):
        raise op.unsupported("is supported only where its branches return the same shapes")
    params, captures = tuple(closure.params), tuple(closure.captures)
    if all(after is order for _, after, _ in outcomes):
        branches = tuple(Region(params, bind(arm)) for arm, (_, _, bind) in zip(arms, outcomes))
        values = list(ops.Case(index, captures, branches).results)
    else:
        ordered = parameters(param.type for param in (*params, order))
        branches = tuple(
            Region.of(ordered, Region((*params, order), bind([*arm, after])).inline)
            for arm, (_, after, bind) in zip(arms, outcomes)
        )
        *values, importer.order = ops.Case(index, (*captures, importer.order), branches).results
    return with_leaves(like, bounded.unpacked(importer, values, bounds))


def _constant_index(index: Value) -> int | None:
    source = index.x if isinstance(index, ops.Convert) else index
    if not isinstance(source, ops.Splat):
        return None
    return int(source.value if source is index else index.evaluate(source.element))


def _is_common(importer: Importer, sizes: Sequence[int]) -> bool:
    """Whether every branch gives one size, which is also known outside them."""
    is_open = all(map(importer.context.is_open, dims.symbols_in(sizes[0])))
    return is_open and all(dims.same([size], sizes[:1]) for size in sizes)


@handles("chlo.scan")
def _scan(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    """The body takes a slice of each input and the carries; it returns slices and carries."""
    (block,), axis = op.regions, op["dimension"]
    count, carried = op["operandSegmentSizes"]
    xs, inits = operands[:count], operands[count:]
    length = xs[0].shape[axis] if xs else op["scan_dim_size"]
    sliced = (x.type.with_shape((*x.shape[:axis], *x.shape[axis + 1 :])) for x in xs)
    body, captured = pure_body(importer, op, block, [*sliced, *(x.type for x in inits)])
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
