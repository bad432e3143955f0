"""Operators that give a tensor another shape, or move its elements in a way that is known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.layers.scatters import scatter_last
from tensorweld.frontends.torch.op import Op, Scalar, as_value, axes_of, axis_of, flattened
from tensorweld.frontends.torch.table import imports
from tensorweld.frontends.torch.tensors import memory_order
from tensorweld.ir import dims, ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, Shape, row_major_strides

_ENDLESS = 2**62


@imports(
    "alias alias_copy detach detach_copy clone lift_fresh lift_fresh_copy lift _lazy_clone "
    "prims.view_of prims.clone prims.copy_strided"
)
def identity(op: Op, x: Value, *_: Any) -> Value:
    return x


@imports(
    "view.default view_copy.default _unsafe_view _reshape_alias _reshape_copy squeeze squeeze_copy "
    "unsqueeze unsqueeze_copy prims.reshape prims.squeeze prims.collapse prims.collapse_view "
    "prims.split_dim"
)
def view(op: Op, x: Value, *_: Any) -> Value:
    return ops.reshape(x, op.shape)


@imports("view.dtype view_copy.dtype prims.view_of_dtype")
def view_as_type(op: Op, x: Value, _: Any) -> Value:
    old, new = x.dtype, op.dtype
    if old.is_complex or new.is_complex or old.is_bool or new.is_bool:
        raise UnsupportedError(f"{old} cannot be viewed as {new}")
    if old.bits < new.bits:
        x = ops.reshape(x, (*op.shape, new.bits // old.bits))
    return (
        ops.bitcast(x, new) if old.bits == new.bits else ops.reshape(ops.Repack(x, new), op.shape)
    )


@imports("view_as_real view_as_real_copy")
def view_as_real(op: Op, x: Value) -> Value:
    return ops.concat([ops.reshape(part, (*x.shape, 1)) for part in ops.complex_parts(x)], x.rank)


@imports("view_as_complex view_as_complex_copy")
def view_as_complex(op: Op, x: Value) -> Value:
    return ops.Complex(*(ops.index_axis(x, x.rank - 1, at) for at in (0, 1)))


@imports("expand expand_copy")
def expand(op: Op, x: Value, *_: Any, implicit: bool) -> Value:
    return ops.broadcast(x, op.shape)


@imports("prims.broadcast_in_dim")
def broadcast(op: Op, x: Value, shape: Shape, axes: Shape) -> Value:
    return ops.broadcast(x, shape, axes)


@imports("permute permute_copy prims.transpose")
def permute(op: Op, x: Value, order: Sequence[int]) -> Value:
    return ops.transpose(x, (axis % x.rank for axis in order))


@imports("t t_copy transpose.int transpose_copy")
def transpose(op: Op, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return ops.transpose(x, (swapped.get(axis, axis) for axis in range(x.rank)))


@imports("flip prims.rev")
def flip(op: Op, x: Value, axes: Sequence[int]) -> Value:
    return ops.Reverse(x, axes_of(x, axes)) if axes and x.rank else x


@imports("repeat")
def repeat(op: Op, x: Value, counts: Sequence[int]) -> Value:
    x = ops.reshape(x, (*[1] * (len(counts) - x.rank), *x.shape))
    paired = [n for pair in zip(counts, x.shape) for n in pair]
    return ops.reshape(ops.broadcast(x, paired, range(1, 2 * x.rank, 2)), op.shape)


def _span(extent: int, start: int | None, end: int | None) -> tuple[int, int]:
    def place(at: int) -> int:
        if not dims.is_dynamic(at) and at >= _ENDLESS:
            return extent
        return dims.maximum(at + extent, 0) if at < 0 else dims.minimum(at, extent)

    first = 0 if start is None else place(start)
    return first, extent if end is None else dims.maximum(place(end), first)


def _sliced(x: Value, axis: int, start: int, limit: int, step: int) -> Value:
    x = ops.slice_axis(x, axis, start, limit)
    strides = tuple(step if at == axis else 1 for at in range(x.rank))
    return x if step == 1 else ops.Slice(x, (0,) * x.rank, x.shape, strides)


@imports("slice slice_copy")
def slice_(op: Op, x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return _sliced(x, dim % x.rank, *_span(x.shape[dim], start, end), int(step))


@imports("select.int select_copy")
def select(op: Op, x: Value, dim: int, at: int) -> Value:
    return ops.index_axis(x, dim % x.rank, at + x.shape[dim] if at < 0 else at)


@imports(
    "split.Tensor split_copy split_with_sizes split_with_sizes_copy unsafe_split "
    "unsafe_split_with_sizes"
)
def split(op: Op, x: Value, _: Any, dim: int) -> list[Value]:
    ends = itertools.accumulate((op.shape_of(part)[dim] for part in op.examples), initial=0)
    return [ops.slice_axis(x, dim % x.rank, *span) for span in itertools.pairwise(ends)]


@imports("unbind.int unbind_copy")
def unbind(op: Op, x: Value, dim: int) -> list[Value]:
    return [ops.index_axis(x, dim % x.rank, at) for at in range(len(op.examples))]


@imports("cat.default prims.cat")
def concatenate(op: Op, parts: Sequence[Value], dim: int) -> Value:
    """An empty vector goes with tensors of any rank."""
    kept = [ops.convert(x, op.dtype) for x in parts if x.rank == len(op.shape)]
    return ops.concat(kept, dim % len(op.shape))


@imports("stack")
def stack(op: Op, parts: Sequence[Value], dim: int) -> Value:
    shape = list(op.shape)
    shape[dim] = 1
    return concatenate(op, [ops.reshape(x, shape) for x in parts], dim)


@imports("constant_pad_nd")
def pad(op: Op, x: Value, amounts: Sequence[int], fill: Scalar) -> Value:
    ends = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    return ops.pad(x, ends[::2][::-1], ends[1::2][::-1], as_value(fill, x.dtype))


def _spread(part: Value, shape: Shape, axis: int, start: int, step: int) -> Value:
    """Zeros, with the part in a slice."""
    lows, highs, gaps = ([0] * part.rank for _ in range(3))
    lows[axis], gaps[axis] = start, step - 1
    highs[axis] = shape[axis] - start - ops.dilated(part.shape[axis], step)
    return ops.Pad(part, ops.scalar(0, part.dtype), tuple(lows), tuple(highs), tuple(gaps))


@imports("slice_scatter")
def slice_scatter(
    op: Op, x: Value, part: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    axis, (first, _) = dim % x.rank, _span(x.shape[dim], start, end)
    part = ops.convert(part, x.dtype)
    if step == 1:
        corner = tuple(ops.scalar(first * (at == axis), I64) for at in range(x.rank))
        return ops.DynamicUpdateSlice(x, part, corner)
    is_new = _spread(ops.splat(1, part.type).ne(0), x.shape, axis, first, int(step))
    return ops.where(is_new, _spread(part, x.shape, axis, first, int(step)), x)


@imports("select_scatter")
def select_scatter(op: Op, x: Value, part: Value, dim: int, at: int) -> Value:
    shape = list(x.shape)
    shape[dim] = 1
    return slice_scatter(op, x, ops.reshape(part, shape), dim, at, None, 1)


@imports("slice_backward")
def slice_backward(
    op: Op, grad: Value, shape: Shape, dim: int, start: int, end: int, step: int
) -> Value:
    return _spread(grad, shape, dim % len(shape), _span(shape[dim], start, end)[0], int(step))


@imports("select_backward")
def select_backward(op: Op, grad: Value, shape: Shape, dim: int, at: int) -> Value:
    part = [1 if axis == dim % len(shape) else n for axis, n in enumerate(shape)]
    return slice_backward(op, ops.reshape(grad, part), shape, dim, at, _ENDLESS, 1)


@imports("diagonal.default diagonal_copy")
def diagonal(op: Op, x: Value, offset: int, first: int, second: int) -> Value:
    axes = first % x.rank, second % x.rank
    x = ops.transpose(x, (*ops.other_axes(x.rank, axes), *axes))
    *batch, rows, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    places = ops.iota(op.shape[-1:], 0, I64) * (columns + 1) + start
    return ops.take(ops.reshape(x, (*batch, rows * columns)), places, len(batch))


@imports("diagonal_scatter")
def diagonal_scatter(op: Op, x: Value, part: Value, offset: int, first: int, second: int) -> Value:
    if not part.size:
        return x
    axes = first % x.rank, second % x.rank
    along = axes[offset < 0]
    part = ops.pad_axis(ops.convert(part, x.dtype), -1, 0, x.shape[along] - part.shape[-1])
    part = ops.broadcast(part, x.shape, (*ops.other_axes(x.rank, axes), along))
    is_on = (ops.iota(x.shape, axes[1]) - ops.iota(x.shape, axes[0])).eq(offset)
    return ops.where(is_on, part, x)


@imports("unfold unfold_copy")
def unfold(op: Op, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return ops.broadcast(x, op.shape)
    axis = dim % x.rank
    grid = op.shape[axis], size
    windows = ops.take(x, ops.iota(grid, 0, I64) * step + ops.iota(grid, 1, I64), axis)
    return ops.transpose(windows, (*ops.other_axes(windows.rank, (axis + 1,)), axis + 1))


# Operators that address a tensor's storage


def viewed(node: Any) -> Any | None:
    """The node that this one is a view of."""
    if node.op != "call_function" or not isinstance(
        node.meta.get("val"), torch.Tensor | list | tuple
    ):
        return None
    if getattr(node.target, "is_view", False):
        return node.args[0]
    is_part = getattr(node.target, "__name__", "") == "getitem" and viewed(node.args[0])
    return node.args[0] if is_part else None


def _offsets(shape: Sequence[int], strides: Sequence[int], start: int) -> Value:
    places: Value = ops.full(shape, start, I64)
    for axis, stride in enumerate(strides):
        places += ops.iota(tuple(shape), axis, I64) * stride
    return places


def _storage(op: Op, node: Any, shape: Shape, strides: Shape, start: int | None) -> list[Value]:
    """A tensor's memory as a vector, and the places in it of that tensor and of a view."""
    x, example, size = op.importer.items[node], node.meta["val"], op.importer.symbols.size
    own, first = [*map(size, example.stride())], size(example.storage_offset())
    start = (size(op.example(0).storage_offset()) if start is None else start) - first
    order = memory_order(example)
    in_order = ops.transpose(x, order)
    wanted = zip(in_order.shape, (own[axis] for axis in order), row_major_strides(in_order.shape))
    is_dense = all(n == 1 or a == b for n, a, b in wanted)
    last = start + sum((n - 1) * stride for n, stride in zip(shape, strides))
    is_inside = not math.prod(shape) or (start >= 0 and last < x.size)
    if not (is_dense and is_inside) or example.dtype != op.example(0).dtype:
        raise UnsupportedError("it addresses memory that is not that of one dense tensor")
    return [flattened(in_order), _offsets(x.shape, own, 0), _offsets(shape, strides, start)]


@imports("as_strided as_strided_copy prims.as_strided")
def as_strided(op: Op, x: Value, shape: Shape, strides: Shape, start: int | None) -> Value:
    node = op.node.args[0]
    while viewed(node):
        node = viewed(node)
    memory, _, places = _storage(op, node, shape, strides, start)
    return ops.take(memory, places)


@imports("as_strided_scatter prims.as_strided_scatter")
def as_strided_scatter(
    op: Op, x: Value, part: Value, shape: Shape, strides: Shape, start: int | None
) -> Value:
    memory, own, places = _storage(op, op.node.args[0], shape, strides, start)
    places, part = flattened(places), flattened(ops.convert(part, x.dtype))
    is_new = scatter_last(places, places.eq(places), x.size)
    return ops.take(ops.where(is_new, scatter_last(places, part, x.size), memory), own)
