"""Graph builders for counted loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from tensorweld.ir.node import Value
from tensorweld.ir.ops.build import dynamic_index, dynamic_update_index, index_dtype, reshape
from tensorweld.ir.ops.constants import Undefined, scalar
from tensorweld.ir.ops.control import While
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import Shape

_Body = Callable[[Value, Sequence[Value], Sequence[Value]], Iterable[Value]]


def fori_loop(
    count: int, carries: Sequence[Value], captures: Sequence[Value], step: _Body
) -> Sequence[Value]:
    """The carries after `step(i, carries, captures)` has replaced them `count` times."""
    if count == 0:
        return carries

    def body(i: Value, *values: Value) -> Iterable[Value]:
        return i + 1, *step(i, values[: len(carries)], values[len(carries) :])

    inits = scalar(0, index_dtype(count)), *carries
    return While.of(inits, captures, lambda i, *_: i < count, body).results[1:]


def map_loop(function: Callable[..., Iterable[Value]], batch: Shape, *xs: Value) -> Sequence[Value]:
    """Apply a function in a loop over the leading axes of its operands, and stack its results."""
    count = math.prod(batch)
    types = [x.type.with_shape(x.shape[len(batch) :]) for x in xs]
    single = Region.of(parameters(types), function)

    def step(i: Value, stacks: Sequence[Value], items: Sequence[Value]) -> Iterable[Value]:
        results = single.inline(*[dynamic_index(x, i) for x in items])
        return [dynamic_update_index(stack, i, result) for stack, result in zip(stacks, results)]

    results: Sequence[Value]
    if count == 1:
        results = single.inline(*[reshape(x, t.shape) for x, t in zip(xs, types)])
    else:
        stacks = [Undefined(r.type.with_shape((count, *r.shape))) for r in single.results]
        flat = [reshape(x, (count, *t.shape)) for x, t in zip(xs, types)]
        results = fori_loop(count, stacks, flat, step)
    return [reshape(r, batch + t.shape) for r, t in zip(results, single.result_types)]
