"""Graph idioms that several lowerings share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, I64, U64, DType, Shape, TensorType


def index_dtype(count: int) -> DType:
    return I32 if count < 2**31 else I64


def iota(shape: Shape, axis: int, dtype: DType = I32) -> Value:
    return ops.Iota(TensorType(shape, dtype), axis % len(shape))


def flat_positions(shape: Shape) -> Value:
    """Each element's place in row-major order."""
    size = math.prod(shape)
    return ops.reshape(iota((size,), 0, index_dtype(size)), shape)


def stretch(x: Value, shape: Shape) -> Value:
    """Broadcast x, whose axes are the first ones of the shape."""
    return ops.broadcast(x, shape, range(x.rank))


def shift(x: Value, axis: int, low: int, high: int, fill: int = 0) -> Value:
    """Pad one axis. Negative amounts cut elements off."""
    lows, highs = [0] * x.rank, [0] * x.rank
    lows[axis], highs[axis] = low, high
    return ops.Pad(x, ops.scalar(fill, x.dtype), tuple(lows), tuple(highs), (0,) * x.rank)


def transposed(matrices: Value) -> Value:
    perm = (*range(matrices.rank - 2), matrices.rank - 1, matrices.rank - 2)
    match matrices:
        case ops.Splat():
            return ops.broadcast(matrices, (matrices.shape[axis] for axis in perm))
        case ops.Transpose(original, inner) if inner == perm:
            return original
    return ops.Transpose(matrices, perm)


def diagonal_of(matrix: Value) -> Value:
    count, stride = min(matrix.shape), matrix.shape[1] + 1
    limit = max((count - 1) * stride + 1, 0)
    return ops.Slice(ops.reshape(matrix, (matrix.size,)), (0,), (limit,), (stride,))


def conjugate(x: Value) -> Value:
    return ops.Complex(ops.Real(x), -ops.Imag(x)) if x.dtype.is_complex else x


def parts_of(x: Value) -> tuple[Value, ...]:
    """The real and imaginary parts of a complex value; any other value alone."""
    if isinstance(x, ops.Complex):
        return x.x, x.y
    return (ops.Real(x), ops.Imag(x)) if x.dtype.is_complex else (x,)


def reduce(op: type[ops.Binary], x: Value, init: float, axes: Iterable[int]) -> Value:
    body = ops.combiner(op, x.dtype)
    return ops.Reduce(body, (x,), (ops.scalar(init, x.dtype),), tuple(axes)).results[0]


def lands(op: ops.Scatter) -> Value:
    """For each element of the updates, whether its window is inside the operand."""
    dims, shape, starts = op.dims, op.xs[0].shape, ops.convert(op.indices, I64)
    if dims.index_vector == starts.rank:
        starts = ops.reshape(starts, (*starts.shape, 1))
    last = ops.constant(np.array([shape[axis] - op.sizes[axis] for axis in dims.indexed], "u8"))
    fits = ops.bitcast(starts, U64) <= ops.broadcast(last, starts.shape, [dims.index_vector])
    inside, updates = reduce(ops.And, fits, True, [dims.index_vector]), op.updates[0]
    return ops.broadcast(inside, updates.shape, ops.other_axes(updates.rank, dims.window))


def _starts(x: Value, index: Value) -> tuple[Value, ...]:
    return index, *[ops.scalar(0, index.dtype)] * (x.rank - 1)


def item(x: Value, index: Value) -> Value:
    """x[index]."""
    return ops.reshape(ops.DynamicSlice(x, _starts(x, index), (1, *x.shape[1:])), x.shape[1:])


def with_item(x: Value, index: Value, new: Value) -> Value:
    """x with x[index] replaced."""
    return ops.DynamicUpdateSlice(x, ops.reshape(new, (1, *new.shape)), _starts(x, index))


Step = Callable[[Value, Sequence[Value], Sequence[Value]], Iterable[Value]]


def repeat(
    count: int, carries: Sequence[Value], captures: Sequence[Value], step: Step
) -> Sequence[Value]:
    """The carries after `step(counter, carries, captures)` has replaced them `count` times."""
    if count == 0:
        return carries

    def body(counter: Value, *values: Value) -> Iterable[Value]:
        return counter + 1, *step(counter, values[: len(carries)], values[len(carries) :])

    inits = ops.scalar(0, index_dtype(count)), *carries
    return ops.While.of(inits, captures, lambda counter, *_: counter < count, body).results[1:]


def one_at_a_time(
    function: Callable[..., Iterable[Value]], batch: Shape, *xs: Value
) -> Sequence[Value]:
    """Apply a function in a loop over the leading axes of its operands, and stack its results."""
    count = math.prod(batch)
    types = [x.type.with_shape(x.shape[len(batch) :]) for x in xs]
    single = Region.of(parameters(types), function)

    def step(at: Value, stacks: Sequence[Value], items: Sequence[Value]) -> Iterable[Value]:
        results = single.inline(*[item(x, at) for x in items])
        return [with_item(stack, at, result) for stack, result in zip(stacks, results)]

    results: Sequence[Value]
    if count == 1:
        results = single.inline(*[ops.reshape(x, t.shape) for x, t in zip(xs, types)])
    else:
        stacks = [ops.Undefined(r.type.with_shape((count, *r.shape))) for r in single.results]
        flat = [ops.reshape(x, (count, *t.shape)) for x, t in zip(xs, types)]
        results = repeat(count, stacks, flat, step)
    return [ops.reshape(r, batch + t.shape) for r, t in zip(results, single.result_types)]
