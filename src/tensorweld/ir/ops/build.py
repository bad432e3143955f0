"""Graph builders for elementwise and shape ops. Most return the operand in place of a no-op."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tensorweld.ir.dims import same
from tensorweld.ir.node import Operand, Value
from tensorweld.ir.ops.constants import Iota, Splat, full, scalar, splat
from tensorweld.ir.ops.elementwise import Bitcast, Complex, Convert, Imag, Real, Select
from tensorweld.ir.ops.indexing import DynamicSlice, DynamicUpdateSlice, Gather, IndexingDims
from tensorweld.ir.ops.shape import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from tensorweld.ir.types import F32, I32, I64, DType, Shape, TensorType


def index_dtype(count: int) -> DType:
    return I32 if count < 2**31 else I64


def iota(shape: Shape, axis: int, dtype: DType = I32) -> Value:
    return Iota(TensorType(shape, dtype), axis % len(shape))


def linear_indices(shape: Shape) -> Value:
    """Each element's index in row-major order."""
    size = math.prod(shape)
    return reshape(iota((size,), 0, index_dtype(size)), shape)


def broadcast(x: Value, shape: Iterable[int], dims: Iterable[int] | None = None) -> Value:
    """Without `dims`, the axes of x become the last ones, as in NumPy."""
    shape = tuple(shape)
    dims = tuple(range(len(shape) - x.rank, len(shape)) if dims is None else dims)
    if isinstance(x, Splat):
        return Splat(x.bits, x.type.with_shape(shape))
    return x if same(shape, x.shape) and dims == tuple(range(x.rank)) else Broadcast(x, shape, dims)


def broadcast_leading(x: Value, shape: Shape) -> Value:
    """The axes of x become the first ones."""
    return broadcast(x, shape, range(x.rank))


def reshape(x: Value, shape: Iterable[int]) -> Value:
    shape = tuple(shape)
    if isinstance(x, Reshape) and x.dynamic_dims and not same(shape, x.shape):
        x = x.x  # Padding comes before any rule, and would make each of the two a gather.
    return x if same(shape, x.shape) else Reshape(x, shape)


def transpose(x: Value, perm: Iterable[int]) -> Value:
    perm = tuple(perm)
    return x if perm == tuple(range(x.rank)) else Transpose(x, perm)


def matrix_transpose(x: Value) -> Value:
    perm = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    if isinstance(x, Splat):
        return broadcast(x, (x.shape[axis] for axis in perm))
    return x.x if isinstance(x, Transpose) and x.perm == perm else Transpose(x, perm)


def diagonal(matrix: Value) -> Value:
    count, stride = min(matrix.shape), matrix.shape[1] + 1
    limit = max((count - 1) * stride + 1, 0)
    return Slice(reshape(matrix, (matrix.size,)), (0,), (limit,), (stride,))


def slice_box(x: Value, starts: Iterable[int], limits: Iterable[int]) -> Value:
    starts, limits = tuple(starts), tuple(limits)
    is_whole = same((*starts, *limits), (*[0] * x.rank, *x.shape))
    return x if is_whole else Slice(x, starts, limits, (1,) * x.rank)


def slice_axis(x: Value, axis: int, start: int, limit: int) -> Value:
    starts, limits = [0] * x.rank, list(x.shape)
    starts[axis], limits[axis] = start, limit
    return slice_box(x, starts, limits)


def index_axis(x: Value, axis: int, at: int) -> Value:
    """One slice, without that axis."""
    return reshape(slice_axis(x, axis, at, at + 1), x.shape[:axis] + x.shape[axis:][1:])


def dynamic_index(x: Value, index: Value) -> Value:
    """x[index]."""
    starts = index, *[scalar(0, index.dtype)] * (x.rank - 1)
    return reshape(DynamicSlice(x, starts, (1, *x.shape[1:])), x.shape[1:])


def dynamic_update_index(x: Value, index: Value, new: Value) -> Value:
    """x with x[index] replaced."""
    starts = index, *[scalar(0, index.dtype)] * new.rank
    return DynamicUpdateSlice(x, reshape(new, (1, *new.shape)), starts)


def pad(x: Value, low: Iterable[int], high: Iterable[int], fill: Operand = 0) -> Value:
    """Edge padding. Negative amounts cut elements off."""
    fill = fill if isinstance(fill, Value) else scalar(fill, x.dtype)
    return Pad(x, fill, tuple(low), tuple(high), (0,) * x.rank)


def pad_axis(x: Value, axis: int, low: int, high: int, fill: Operand = 0) -> Value:
    lows, highs = [0] * x.rank, [0] * x.rank
    lows[axis], highs[axis] = low, high
    return pad(x, lows, highs, fill)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else Convert(x, dtype)


def widened(x: Value) -> Value:
    """In f32, if its type is narrower."""
    return convert(x, F32) if x.dtype.bits < 32 else x


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else Bitcast(x, dtype)


def complex_parts(x: Value) -> tuple[Value, ...]:
    """The real and imaginary parts of a complex value; any other value alone."""
    if isinstance(x, Complex):
        return x.x, x.y
    return (Real(x), Imag(x)) if x.dtype.is_complex else (x,)


def conjugate(x: Value) -> Value:
    return Complex(Real(x), -Imag(x)) if x.dtype.is_complex else x


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """A select in which one choice may be a Python number."""
    like = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(like, Value)
    yes, no = (x if isinstance(x, Value) else splat(x, like.type) for x in (if_true, if_false))
    return Select(condition, yes, no)


def take(table: Value, indices: Value, axis: int = 0) -> Value:
    """As `numpy.take`, with indices clamped to the axis."""
    if not table.size or not indices.size:
        shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
        return full(shape, 0, table.dtype)
    window = (*range(axis), *range(axis + indices.rank, table.rank + indices.rank - 1))
    dims = IndexingDims(window, (axis,), (axis,), indices.rank)
    sizes = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    return Gather(table, indices, dims, sizes)
