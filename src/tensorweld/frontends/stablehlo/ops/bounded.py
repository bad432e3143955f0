"""Ops on tensors with a run-time size.

Such a tensor is computed at its capacity, and what lies past its size is masked out wherever
elements meet. An op with no rule here is refused, since it might read what lies there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.frontends.stablehlo.importer import Call, Handler, Importer, as_results
from tensorweld.frontends.stablehlo.items import Bounded, Item
from tensorweld.frontends.stablehlo.ops.contractions import dot_dims
from tensorweld.frontends.stablehlo.ops.table import ELEMENTWISE, handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, Shape

Sizes = dict[int, Value]
Outcome = tuple[Sequence[Value], Sizes]
"""The operands to give the op's usual handler, and the sizes of its results."""

_STRUCTURAL = frozenset(
    {"func.call", "stablehlo.composite", "stablehlo.tuple", "stablehlo.while"}
    | {"stablehlo.optimization_barrier", "stablehlo.set_dimension_size"}
)


@handles("set_dimension_size")
def _set_dimension_size(importer: Importer, op: Operation, item: Item, size: Value) -> Item:
    x, axis = _as_bounded(item), op["dimension"]
    padded = x.padded
    if axis in op.type.bounded:
        padded = _fit(padded, axis, op.type.shape[axis])
    sizes = {other: count for other, count in x.sizes.items() if other != axis}
    if (known := importer.known(size)) is not None:
        padded = ops.slice_axis(padded, axis, 0, min(max(int(known), 0), padded.shape[axis]))
    else:
        sizes[axis] = ops.Clamp(ops.scalar(0, I32), size, ops.scalar(padded.shape[axis], I32))
    return Bounded(padded, sizes) if sizes else padded


def translate(importer: Importer, op: Operation, handler: Handler, operands: Sequence[Item]) -> Any:
    if op.name in _STRUCTURAL:
        return handler(importer, op, *operands)
    xs = [_as_bounded(item) for item in operands]
    if op.name == "stablehlo.get_dimension_size":
        return xs[0].sizes.get(op["dimension"]) or handler(importer, op, xs[0].padded)
    rule = _elementwise if op.name in ELEMENTWISE else _RULES.get(op.name.partition(".")[2])
    if rule is None:
        raise op.unsupported("is not supported on a tensor whose size is set at run time")
    values, sizes = rule(op, *xs)
    made = handler(importer, op, *values)
    results = importer.run(made.block, made.arguments) if isinstance(made, Call) else made
    return tuple(
        Bounded(x, sizes) if sizes and isinstance(x, Value) else x for x in as_results(results)
    )


def _as_bounded(item: Item) -> Bounded:
    assert not isinstance(item, list)
    return item if isinstance(item, Bounded) else Bounded(item, {})


def _fit(x: Value, axis: int, capacity: int) -> Value:
    """An operand whose size was known early has just that many elements, and needs padding."""
    if x.shape[axis] == capacity:
        return x
    zeros = (0,) * x.rank
    high = (*zeros[:axis], capacity - x.shape[axis], *zeros[axis + 1 :])
    return ops.pad(x, zeros, high)


def _masked(x: Value, sizes: Sizes, fill: Value) -> Value:
    for axis, size in sizes.items():
        inside = ops.Iota(x.type.with_dtype(I32), axis) < ops.broadcast(size, x.shape)
        x = ops.Select(inside, x, ops.broadcast(fill, x.shape))
    return x


def _elementwise(op: Operation, *xs: Bounded) -> Outcome:
    sizes = {axis: size for x in xs for axis, size in x.sizes.items()}
    capacity = {axis: x.padded.shape[axis] for x in xs for axis in x.sizes}
    values = [
        functools.reduce(lambda value, axis: _fit(value, axis, capacity[axis]), sizes, x.padded)
        if x.padded.rank
        else x.padded
        for x in xs
    ]
    return values, sizes


def _moved(sizes: Sizes, origins: Shape) -> Sizes:
    """The sizes of a result whose axes come from these axes."""
    return {axis: sizes[origin] for axis, origin in enumerate(origins) if origin in sizes}


def _transpose(op: Operation, x: Bounded) -> Outcome:
    return [x.padded], _moved(x.sizes, op["permutation"])


def _broadcast_in_dim(op: Operation, x: Bounded) -> Outcome:
    sizes = {op["broadcast_dimensions"][axis]: size for axis, size in x.sizes.items()}
    if not set(sizes) <= set(op.type.bounded):
        raise op.unsupported("cannot broadcast an axis whose size is set at run time")
    return [x.padded], sizes


def _reduce(op: Operation, *operands: Bounded) -> Outcome:
    count = len(op.results)
    xs, sizes = _elementwise(op, *operands[:count])
    inits = [init.padded for init in operands[count:]]
    reduced = {axis: size for axis, size in sizes.items() if axis in op["dimensions"]}
    masked = [_masked(x, reduced, _neutral(op, init)) for x, init in zip(xs, inits)]
    return masked + inits, _moved(sizes, ops.other_axes(xs[0].rank, op["dimensions"]))


def _neutral(op: Operation, init: Value) -> Value:
    """What stands in for a missing element. The init should be an identity, but need not be."""
    steps = [inner.name for inner in op.regions[0].ops]
    if steps in (["stablehlo.add"], ["stablehlo.xor"]):
        return ops.scalar(0, init.dtype)
    return ops.scalar(1, init.dtype) if steps == ["stablehlo.multiply"] else init


def _dot(op: Operation, left: Bounded, right: Bounded) -> Outcome:
    lhs, rhs, dims = left.padded, right.padded, dot_dims(op, left.padded)
    left_sizes, right_sizes = dict(left.sizes), dict(right.sizes)
    for a, b in zip(dims.lhs_batch + dims.lhs_contracting, dims.rhs_batch + dims.rhs_contracting):
        if size := left.sizes.get(a) or right.sizes.get(b):
            capacity = lhs.shape[a] if a in left.sizes else rhs.shape[b]
            lhs, rhs = _fit(lhs, a, capacity), _fit(rhs, b, capacity)
            left_sizes[a] = right_sizes[b] = size
            if a in dims.lhs_contracting:
                lhs = _masked(lhs, {a: size}, ops.scalar(0, lhs.dtype))
                rhs = _masked(rhs, {b: size}, ops.scalar(0, rhs.dtype))
    lhs_kept = dims.lhs_batch + ops.other_axes(lhs.rank, dims.lhs_batch, dims.lhs_contracting)
    rhs_kept = ops.other_axes(rhs.rank, dims.rhs_batch, dims.rhs_contracting)
    after = {len(lhs_kept) + axis: size for axis, size in _moved(right_sizes, rhs_kept).items()}
    return [lhs, rhs], _moved(left_sizes, lhs_kept) | after


_RULES: dict[str, Callable[..., Outcome]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "dot": _dot,
    "dot_general": _dot,
    "reduce": _reduce,
    "transpose": _transpose,
}
