"""Constants, scalar arithmetic, calls and the `scf` ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensorweld.frontends import limits
from tensorweld.frontends.linalg import arithmetic
from tensorweld.frontends.linalg.attributes import Elements
from tensorweld.frontends.linalg.importer import Importer, Item, all_of, handles, mixed_values
from tensorweld.frontends.linalg.regions import close, counted_loop
from tensorweld.frontends.linalg.syntax import (
    LinalgBlock,
    Operation,
    SsaValue,
    shape_error,
    unsupported,
)
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import TensorType


def literal(value: Any, type_: TensorType) -> Value:
    return ops.constant(value.array) if isinstance(value, Elements) else ops.splat(value, type_)


@handles("arith.constant", "complex.constant")
def _constant(importer: Importer, op: Operation) -> Value:
    return literal(
        complex(*op["value"]) if isinstance(op["value"], tuple) else op["value"], op.type
    )


@handles(*arithmetic.OPS)
def _arithmetic(importer: Importer, op: Operation, *xs: Value) -> Value:
    return arithmetic.apply(op, *xs)


@handles("affine.apply", "affine.min", "affine.max")
def _affine(importer: Importer, op: Operation, *xs: Value) -> Value:
    pick = ops.Max if op.name == "affine.max" else ops.Min
    return functools.reduce(pick, arithmetic.apply_map(op["map"], xs))


@handles("cf.assert")
def _assert(importer: Importer, op: Operation, condition: Value) -> Sequence[Value]:
    """One on shapes is decided now. One on data is checked in each call."""
    holds = importer.sizes.decided(condition)
    if holds is None:
        message = f"{op.location}: the assertion fails: {op['msg']}; the value tested is"
        importer.checks.append(ops.Check(all_of(()), condition, _tested(condition), message))
    elif not holds:
        raise shape_error(f"the assertion fails: {op['msg']}")
    return ()


def _tested(condition: Value) -> Value:
    """The first number that the condition compares and that is no constant."""
    while condition.dtype.is_bool and isinstance(condition, ops.Elementwise):
        varying = (x for x in condition.inputs if not isinstance(x, ops.Splat))
        condition = next(varying, condition.inputs[0])
    return condition


def _with_checks(
    importer: Importer, loop: Callable[..., Sequence[Value]], inits: Sequence[Value]
) -> Sequence[Value]:
    """Runs `loop` on the carries. An extra carry keeps the body's checks live, if it has any."""
    if not importer.has_assertions:
        return loop(inits)
    *results, passed = loop([*inits, all_of(())])
    importer.checks.append(passed)
    return results


def _trip(
    importer: Importer, body: LinalgBlock, counters: Sequence[Value], carried: Sequence[Value]
) -> Sequence[Value]:
    if not importer.has_assertions:
        return importer.run(body, [*counters, *carried])
    results, checks = importer.in_region(importer.run, body, [*counters, *carried[:-1]])
    return [*results, all_of([carried[-1], *checks])]


@handles("func.call", sparse=True)
def _call(importer: Importer, op: Operation, *arguments: Item) -> Sequence[Item]:
    name = op["callee"]
    if name not in importer.functions:
        raise ValueError(f"there is no function @{name}")
    if not (body := importer.functions[name].body):
        raise unsupported(f"a call of @{name}, which has no body,")
    if name in importer.calls:
        raise unsupported(f"recursion (@{name} calls itself)")
    importer.calls.append(name)
    try:
        limits.allow_nesting(len(importer.calls) + len(importer.sizes.loops), op.location)
        return importer.run(body, arguments)
    finally:
        importer.calls.pop()


@handles("scf.execute_region", sparse=True)
def _execute(importer: Importer, op: Operation) -> Sequence[Item]:
    return importer.run(op.regions[0], ())


@handles("scf.for")
def _for(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    (body,), bounds, dtype = op.regions, operands[:3], operands[0].dtype
    if op.get("unsignedCmp"):
        bounds = tuple(map(arithmetic.unsigned, bounds))

    def trip(counter: Value, carried: Sequence[Value]) -> Sequence[Value]:
        return _trip(importer, body, [importer.sizes.folded(ops.convert(counter, dtype))], carried)

    def loop(inits: Sequence[Value]) -> Sequence[Value]:
        return counted_loop(importer.sizes, bounds, inits, importer.captures(body), trip)

    return _with_checks(importer, loop, operands[3:])


@handles("scf.forall")
def _forall(importer: Importer, op: Operation, *operands: Value) -> Sequence[Value]:
    """Its trips write disjoint slices, so they may as well run in order."""
    rest, names = iter(operands), ("staticLowerBound", "staticUpperBound", "staticStep")
    bounds = list(zip(*[mixed_values(op[name], rest) for name in names], strict=True))
    body = _in_sequence(op.regions[0], len(bounds))
    outer = [*importer.captures(body), *(x for three in bounds for x in three)]

    def nest(counters: Sequence[Value], shared: Sequence[Value]) -> Sequence[Value]:
        if len(counters) == len(bounds):
            return _trip(importer, body, counters, shared)
        return counted_loop(
            importer.sizes,
            bounds[len(counters)],
            shared,
            [*outer, *counters],
            lambda counter, carried: nest([*counters, counter], carried),
        )

    return _with_checks(importer, functools.partial(nest, []), list(rest))


def _in_sequence(body: LinalgBlock, counters: int) -> LinalgBlock:
    """The body of an `scf.forall`, with its parallel insertions as ordinary ones."""
    latest = {name: name for name in body.params[counters:]}
    steps = [op for op in body.ops if op.name != "scf.forall.in_parallel"]
    for op in body.ops[len(steps) :]:
        for insert in op.regions[0].ops:
            source, shared, *rest = insert.operands
            operands, latest[shared] = [source, latest[shared], *rest], SsaValue(shared.type)
            steps.append(
                replace(
                    insert, name="tensor.insert_slice", operands=operands, results=[latest[shared]]
                )
            )
    return LinalgBlock(body.params, steps, list(latest.values()))


def _is_scalar_code(block: LinalgBlock) -> bool:
    inside = list(block.walk())
    names = (*block.results, *(name for op in inside for name in op.results))
    is_long = any(op.name in ("scf.for", "scf.while", "func.call") for op in inside)
    return not is_long and all(name.type.is_scalar for name in names)


@handles("scf.if")
def _if(importer: Importer, op: Operation, condition: Value) -> Sequence[Value]:
    sizes = importer.sizes
    if (known := sizes.decided(condition)) is not None:
        return importer.run(op.regions[0 if known else 1], ())
    (yes, yes_checks), (no, no_checks) = (
        importer.in_region(importer.run, arm, ()) for arm in op.regions
    )
    if [x.shape for x in yes] != [x.shape for x in no]:
        results, checks = (yes, yes_checks) if sizes.of(condition) else (no, no_checks)
        importer.checks += checks
        return results
    if all(map(_is_scalar_code, op.regions)):  # nothing in it can trap
        for skips, checks in (~condition, yes_checks), (condition, no_checks):
            importer.checks += [x.replace(holds=x.inputs[1] | skips) for x in checks]
        return [ops.Select(condition, x, y) for x, y in zip(yes, no)]
    count = len(yes)
    if yes_checks or no_checks:
        yes, no = [*yes, all_of(yes_checks)], [*no, all_of(no_checks)]
    captures, arms = close((), importer.captures(*op.regions), no, yes)
    results = list(ops.Case(condition, captures, tuple(arms)).results)
    importer.checks += results[count:]
    return results[:count]


@handles("scf.while")
def _while(importer: Importer, op: Operation, *inits: Value) -> Sequence[Value]:
    """The loop carries the condition and the values that it passes on."""
    before, after = op.regions

    def loop(first: Sequence[Value]) -> Sequence[Value]:
        inner = parameters(x.type for x in first)
        following = _trip(importer, before, (), _trip(importer, after, (), inner[1:]))
        captures, regions = close(inner, importer.captures(before, after), inner[:1], following)
        return ops.While(tuple(first), captures, *regions).results[1:]

    return _with_checks(importer, loop, importer.run(before, inits))
