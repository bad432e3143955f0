"""Bounded dimensions, whose sizes the program sets itself. Each is an unbacked symbol."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.ops.contractions import dot_dims
from tensorweld.frontends.stablehlo.ops.table import ELEMENTWISE, handles
from tensorweld.frontends.stablehlo.syntax import Declared, Operation, tensors_of
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import Undecidable
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32

Bounds = dict[tuple[int, int], int]
"""For some axes of a list of tensors, by the tensor's position and the axis."""

_OF_ONE_SHAPE = ("reduce", "reduce_window", "sort", "concatenate")


@handles("set_dimension_size")
def _set_dimension_size(importer: Importer, op: Operation, x: Value, count: Value) -> Value:
    axis, context = op["dimension"], importer.context
    bound = op.type.shape[axis] if axis in op.type.bounded else x.shape[axis]
    if context.is_of_sizes(count) and importer.is_known(count):
        return resized(x, axis, min(max(*context.sizes(count), 0), bound))
    match count:
        case ops.Convert(ops.Extent(size)) if _is_at_most(size, bound):
            return resized(x, axis, size)
    count = ops.Clamp(ops.scalar(0, I32), count, ops.scalar(bound, I32))
    return resized(x, axis, context.size_from(count, bound))


def _is_at_most(size: int, bound: int) -> bool:
    try:
        return size <= bound
    except Undecidable:
        return False


def resized(x: Value, axis: int, size: int) -> Value:
    """Cut off, or extended by zeros."""
    if dims.same([size], [x.shape[axis]]):
        return x
    return ops.pad_axis(x, axis, 0, size - x.shape[axis])


def aligned(op: Operation, operands: Sequence[Any]) -> tuple[Any, ...]:
    """With one symbol for the sizes that the op needs equal, which is the program's own promise."""
    xs = list(operands)
    for group in _equal_axes(op, xs):
        sizes = (xs[at].shape[axis] for at, axis in group)
        if (size := next((n for n in sizes if not dims.is_backed(n)), None)) is not None:
            for at, axis in group:
                xs[at] = resized(xs[at], axis, size)
    return tuple(xs)


def _equal_axes(op: Operation, xs: Sequence[Value]) -> Iterator[list[tuple[int, int]]]:
    name = op.name.removeprefix("stablehlo.")
    if name in ("dot", "dot_general"):
        axes = dot_dims(op, xs[0])
        pairs = zip(axes.lhs_batch + axes.lhs_contracting, axes.rhs_batch + axes.rhs_contracting)
        yield from ([(0, left), (1, right)] for left, right in pairs)
    elif op.name in ELEMENTWISE or name in _OF_ONE_SHAPE:
        for axis in range(max(x.rank for x in xs)):
            if name != "concatenate" or axis != op["dimension"]:
                yield [(at, axis) for at, x in enumerate(xs) if x.rank]


def with_room(x: Value, block: Iterable[int]) -> Value:
    """Known to be as large as the block, which is the program's own promise too."""
    for axis, size in zip(range(x.rank), block):
        if not dims.is_backed(x.shape[axis] - size):
            x = resized(x, axis, dims.maximum(x.shape[axis], size))
    return x


def declared_bounds(types: list[Declared], op: Operation) -> Bounds:
    tensors = enumerate(tensors_of(types, op.location))
    return {(at, axis): type_.shape[axis] for at, type_ in tensors for axis in type_.bounded}


def packed(xs: Sequence[Value], bounds: Bounds) -> list[Value]:
    """As they enter or leave a region: each at its bounds, and then the sizes."""
    values = list(xs)
    for (at, axis), bound in bounds.items():
        values.append(ops.scalar(xs[at].shape[axis], I32))
        values[at] = resized(values[at], axis, bound)
    return values


def unpacked(importer: Importer, xs: Sequence[Value], bounds: Bounds) -> list[Value]:
    values = list(xs[: len(xs) - len(bounds)])
    for ((at, axis), bound), count in zip(bounds.items(), xs[len(values) :]):
        values[at] = ops.slice_axis(values[at], axis, 0, importer.context.size_from(count, bound))
    return values
