"""Views, padding and indexing, each with the `dynamic_` form that takes its shape as an operand."""

from __future__ import annotations

from tensorweld.errors import ShapeError
from tensorweld.frontends.declared import is_static
from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.ops.bounded import resized, with_room
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, I64, Shape


def result_shape(importer: Importer, op: Operation, shape: Value | None = None) -> Shape:
    """The shape that an operand gives, or else the declared one."""
    if shape is not None and (not is_static(op.type) or importer.is_known(shape)):
        extents = importer.integers(op, shape, "shape")
        if any(extent < 0 for extent in extents):
            raise ShapeError(f"{op.location}: {op.name} is given the negative shape {extents}")
        return extents
    if not is_static(op.type):
        raise op.unsupported("is supported only where the shape of its result is known")
    return op.type.shape


@handles("iota", "dynamic_iota")
def _iota(importer: Importer, op: Operation, shape: Value | None = None) -> Value:
    return ops.Iota(op.type.with_shape(result_shape(importer, op, shape)), op["iota_dimension"])


@handles("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast_in_dim(
    importer: Importer, op: Operation, x: Value, shape: Value | None = None
) -> Value:
    dims = op["broadcast_dimensions"]
    if shape is None and op.type.bounded:  # Bounded axes keep the sizes that they have in x.
        kept = {axis: n for axis, n in zip(dims, x.shape) if axis in op.type.bounded}
        return ops.Broadcast(x, tuple(kept.get(a, n) for a, n in enumerate(op.type.shape)), dims)
    return ops.Broadcast(x, result_shape(importer, op, shape), dims)


@handles("broadcast")
def _broadcast(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.broadcast(x, op["broadcast_sizes"] + x.shape)


@handles("reshape", "dynamic_reshape")
def _reshape(importer: Importer, op: Operation, x: Value, shape: Value | None = None) -> Value:
    if shape is None and len(op.type.bounded) == 1:
        extents = list(op.type.shape)
        extents[op.type.bounded[0]] = 1
        extents[op.type.bounded[0]] = x.size // max(op.type.with_shape(extents).size, 1)
        return ops.Reshape(x, tuple(extents))
    return ops.Reshape(x, result_shape(importer, op, shape))


@handles("transpose")
def _transpose(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.Transpose(x, op["permutation"])


@handles("reverse")
def _reverse(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.Reverse(x, tuple(sorted(op["dimensions"])))


@handles("concatenate")
def _concatenate(importer: Importer, op: Operation, *parts: Value) -> Value:
    return ops.Concat(parts, op["dimension"])


@handles("get_dimension_size")
def _get_dimension_size(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.scalar(x.shape[op["dimension"]], I32)


@handles("slice")
def _slice(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.Slice(x, op["start_indices"], op["limit_indices"], op["strides"])


def _component(vector: Value, at: int) -> Value:
    return ops.reshape(ops.slice_axis(vector, 0, at, at + 1), ())


def _take(x: Value, axis: int, positions: Value) -> Value:
    """The elements of x at these positions along one axis."""
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    dims = ops.IndexingDims(ops.other_axes(x.rank, (axis,)), (axis,), (axis,), 1)
    return ops.Gather(x, positions, dims, sizes)


def _per_position(vector: Value, at: int, extent: int) -> Value:
    return ops.broadcast(ops.convert(_component(vector, at), I64), (extent,))


@handles("real_dynamic_slice")
def _real_dynamic_slice(
    importer: Importer, op: Operation, x: Value, starts: Value, limits: Value, strides: Value
) -> Value:
    bounds = starts, limits, strides
    steps = importer.integers(op, strides, "strides") if importer.is_known(strides) else None
    spans = None
    if isinstance(limits, ops.Add) and starts in limits.inputs:
        spans = limits.y if limits.x is starts else limits.x
    is_known = all(map(importer.is_known, bounds))
    if not is_known and steps and spans and importer.is_known(spans) and all(n > 0 for n in steps):
        shape = tuple(-(-n // step) for n, step in zip(importer.integers(op, spans, "size"), steps))
    elif is_known or not is_static(op.type):
        return ops.Slice(x, *(importer.integers(op, bound, "bounds") for bound in bounds))
    else:
        shape = op.type.shape
    if steps is not None and all(step == 1 for step in steps):
        return ops.DynamicSlice(x, tuple(_component(starts, a) for a in range(x.rank)), shape)
    for axis, extent in enumerate(shape):
        start, step = (_per_position(vector, axis, extent) for vector in (starts, strides))
        x = _take(x, axis, start + step * ops.iota((extent,), 0, I64))
    return x


@handles("pad")
def _pad(importer: Importer, op: Operation, x: Value, fill: Value) -> Value:
    return ops.Pad(x, fill, op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"])


@handles("dynamic_pad")
def _dynamic_pad(
    importer: Importer, op: Operation, x: Value, fill: Value, low: Value, high: Value, gaps: Value
) -> Value:
    amounts = low, high, gaps
    if all(map(importer.is_known, amounts)) or not is_static(op.type):
        return ops.Pad(x, fill, *(importer.integers(op, amount, "padding") for amount in amounts))
    # Each position reads its element of x, or else one of fill that is put after the last.
    zeros = (0,) * x.rank
    padded: Value = ops.Pad(x, fill, zeros, (1,) * x.rank, zeros)
    for axis, extent in enumerate(result_shape(importer, op)):
        offset = ops.iota((extent,), 0, I64) - _per_position(low, axis, extent)
        step = _per_position(gaps, axis, extent) + 1
        is_element = (offset >= 0) & ops.Rem(offset, step).eq(0)
        padded = _take(padded, axis, ops.where(is_element, offset / step, x.shape[axis]))
    return padded


@handles("dynamic_slice")
def _dynamic_slice(importer: Importer, op: Operation, x: Value, *starts: Value) -> Value:
    sizes = op["slice_sizes"]
    return ops.DynamicSlice(with_room(x, sizes) if importer.given_context else x, starts, sizes)


@handles("dynamic_update_slice")
def _update(importer: Importer, op: Operation, x: Value, update: Value, *starts: Value) -> Value:
    if not importer.given_context:
        return ops.DynamicUpdateSlice(x, update, starts)
    updated: Value = ops.DynamicUpdateSlice(with_room(x, update.shape), update, starts)
    for axis, size in enumerate(x.shape):
        updated = resized(updated, axis, size)
    return updated


@handles("gather")
def _gather(importer: Importer, op: Operation, x: Value, indices: Value) -> Value:
    return ops.Gather(x, indices, op["dimension_numbers"], op["slice_sizes"])


@handles("dynamic_gather")
def _dynamic_gather(
    importer: Importer, op: Operation, x: Value, indices: Value, sizes: Value
) -> Value:
    dims: ops.IndexingDims = op["dimension_numbers"]
    if importer.is_known(sizes) or not is_static(op.type):
        return ops.Gather(x, indices, dims, importer.integers(op, sizes, "slice size"))
    shape = result_shape(importer, op)
    window = {axis: shape[at] for axis, at in zip(dims.windowed(x.rank), dims.window)}
    return ops.Gather(x, indices, dims, tuple(window.get(axis, 1) for axis in range(x.rank)))


@handles("torch_index_select")
def _torch_index_select(importer: Importer, op: Operation, x: Value, index: Value) -> Value:
    axis, batch_rank = op["dim"] % max(x.rank, 1), op["batch_dims"]
    batch = tuple(range(batch_rank + index.rank * (batch_rank < 0)))
    after = axis + index.rank - len(batch)
    window = (*range(len(batch), axis), *range(after, after + x.rank - axis - 1))
    dims = ops.IndexingDims(window, (axis,), (axis,), index.rank, batch, batch)
    sizes = tuple(min(n, 1) if a in (axis, *batch) else n for a, n in enumerate(x.shape))
    return ops.Gather(x, index, dims, sizes)
