"""Gathers and scatters. An index that is out of range fails the call."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorweld.frontends.layers.broadcasting import broadcast_along
from tensorweld.frontends.layers.scatters import scatter, scatter_along, take_along
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import is_backed, same
from tensorweld.ir.node import Value
from tensorweld.ir.types import F64, I64, U64

_REDUCTIONS = {"add": ops.Add, "mul": ops.Mul, "max": ops.Max, "min": ops.Min}


def positions(op: Op, indices: Value, extents: Sequence[int]) -> Value:
    """Negative indices count from the end. With several `extents`, the last axis runs over them."""
    op.require(indices.dtype.is_integer, f"the indices are {indices.type}, not integers")
    known = op.constant(indices) if all(map(is_backed, extents)) else None
    if known is not None:
        columns = known.reshape(-1, len(extents)).T if known.size else ()
        for column, n in zip(columns, extents):
            if wrong := [i for i in (int(column.min()), int(column.max())) if not -n <= i < n]:
                raise op.invalid(
                    f"the index {wrong[0]} is out of range for the extents {list(extents)}"
                )
        if known.min(initial=0) >= 0:
            return indices
    is_empty = any(same([n], [0]) for n in extents)
    op.require(not is_empty or not indices.size, "it indexes an empty axis")
    wide = (
        ops.convert(indices, I64) if any(n > indices.dtype.limits[1] for n in extents) else indices
    )
    ends = broadcast_along(ops.convert(ops.constant(extents), wide.dtype), -1, wide.shape)
    places = ops.where(wide < 0, wide + ends, wide)
    if known is not None:
        return places
    ranges = " or ".join(f"from {-n} to {n - 1}" for n in extents)
    problem = f"an index must be {ranges}{', by its axis' * (len(extents) > 1)}, but is"
    return op.checked(places, (places >= 0) & (places < ends), indices, problem)


def _by_tuples(x: Value, indices: Value, batch: int = 0) -> ops.IndexingDims:
    indexed, lanes = tuple(range(batch, batch + indices.shape[-1])), indices.rank - 1
    window = tuple(range(lanes, lanes + x.rank - batch - len(indexed)))
    return ops.IndexingDims(window, indexed, indexed, lanes, *[tuple(range(batch))] * 2)


@imports("Gather")
def gather(op: Op) -> Value:
    x, indices = op.inputs
    axis = op.axis(op["axis"], x.rank)
    places = positions(op, indices, [x.shape[axis]])
    if isinstance(places, ops.Splat) and places.size == 1:
        part = ops.slice_axis(x, axis, places.value, places.value + 1)
        return ops.reshape(part, (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]))
    return ops.take(x, places, axis)


@imports("GatherElements")
def gather_elements(op: Op) -> Value:
    x, indices = op.inputs
    axis = op.axis(op["axis"], x.rank)
    op.require(indices.rank == x.rank, f"{x.type} and the indices {indices.type} differ in rank")
    return take_along(x, positions(op, indices, [x.shape[axis]]), axis)


@imports("GatherND")
def gather_nd(op: Op) -> Value:
    (x, indices), batch = op.inputs, op.get("batch_dims", 0)
    end = batch + indices.shape[-1]
    op.require(end <= x.rank, f"{x.type} has too few axes for the indices {indices.type}")
    places = positions(op, indices, x.shape[batch:end])
    if not x.size or not indices.size:
        return ops.full((*indices.shape[:-1], *x.shape[end:]), 0, x.dtype)
    return ops.Gather(x, places, _by_tuples(x, indices, batch), (*[1] * end, *x.shape[end:]))


@imports("ScatterElements", "Scatter")
def scatter_elements(op: Op) -> Value:
    x, indices, updates = op.inputs
    axis = op.axis(op["axis"], x.rank)
    op.require(indices.shape == updates.shape, "the indices and the updates differ in shape")
    places = positions(op, indices, [x.shape[axis]])
    return scatter_along(x, places, updates, axis, functools.partial(_scattered, op))


@imports("ScatterND")
def scatter_nd(op: Op) -> Value:
    x, indices, updates = op.inputs
    if indices.shape[-1] == 0:  # Each tuple addresses all of x, which is index 0 of a new axis.
        whole, zeros = ops.reshape(x, (1, *x.shape)), ops.full((*indices.shape[:-1], 1), 0, I64)
        return ops.reshape(_scattered(op, whole, zeros, updates, _by_tuples(whole, zeros)), x.shape)
    wanted = *indices.shape[:-1], *x.shape[indices.shape[-1] :]
    op.require(updates.shape == wanted, f"the updates must have the shape {list(wanted)}")
    places = positions(op, indices, x.shape[: indices.shape[-1]])
    return _scattered(op, x, places, updates, _by_tuples(x, indices))


def _scattered(op: Op, x: Value, places: Value, updates: Value, dims: ops.IndexingDims) -> Value:
    reduction = op.get("reduction", "none")
    if reduction != "mean":
        op.require(reduction in ("none", *_REDUCTIONS), f"there is no reduction {reduction!r}")
        return scatter(x, places, updates, dims, _REDUCTIONS.get(reduction))

    def total(start: Value, terms: Value) -> Value:
        return scatter(start, places, terms, dims, ops.Add)

    wide = F64 if x.dtype.is_float else I64 if x.dtype.is_signed else U64
    old, new = ops.convert(x, wide), ops.convert(updates, wide)
    count = total(ops.splat(1, old.type), ops.splat(1, new.type))
    if x.dtype.is_float:
        # Where the sum overflows, that of scaled terms does not.
        plain, scale = total(old, new), 2.0**64
        scaled = total(old / scale, new / scale) / count * scale if x.dtype is F64 else plain
        return ops.convert(ops.where(ops.IsFinite(plain), plain / count, scaled), x.dtype)
    # A long division of the sum in two halves, neither of which can overflow.
    high, low = total(old >> 32, new >> 32), total(old & 2**32 - 1, new & 2**32 - 1)
    quotient = high / count
    quotient = ops.where(quotient * count > high, quotient - 1, quotient)
    rest = (high - quotient * count << 32) + low
    return ops.convert((quotient << 32) + rest / count, x.dtype)


@imports("OneHot")
def one_hot(op: Op) -> Value:
    indices, values = ops.convert(op.input(0), I64), op.input(2)
    (depth,) = op.context.sizes(ops.convert(op.input(1), I64))
    op.require(depth > 0 and values.size == 2, "it takes a positive depth and two values")
    axis = op.axis(op["axis"], indices.rank + 1)
    shape = *indices.shape[:axis], depth, *indices.shape[axis:]
    places = ops.where(indices < 0, indices + depth, indices)
    places = ops.broadcast(places, shape, ops.other_axes(len(shape), (axis,)))
    off, on = (broadcast_along(ops.slice_axis(values, 0, at, at + 1), 0, shape) for at in (0, 1))
    return ops.Select(places.eq(ops.Iota(places.type, axis)), on, off)


@imports("ReverseSequence")
def reverse_sequence(op: Op) -> Value:
    (x, lengths), time, batch = op.inputs, op["time_axis"], op["batch_axis"]
    op.require({time, batch} == {0, 1}, "the time and batch axes must be 0 and 1")
    op.require(lengths.shape == (x.shape[batch],), "it takes one length for each sequence")
    if not x.size:
        return x
    steps = ops.iota(x.shape[:2], time, lengths.dtype)
    ends = broadcast_along(op.within(lengths, 0, x.shape[time], "a length"), batch, steps.shape)
    dims = ops.IndexingDims(tuple(range(2, x.rank)), (time,), (time,), 2, (batch,), (batch,))
    return ops.Gather(
        x, ops.where(steps < ends, ends - 1 - steps, steps), dims, (1, 1, *x.shape[2:])
    )


@imports("TensorScatter")
def tensor_scatter(op: Op) -> Value:
    cache, update, mode = op.input(0), op.input(1), op["mode"]
    axis = op.axis(op["axis"], cache.rank)
    op.require(axis and mode in ("linear", "circular"), "the axis is 0, or the mode unknown")
    shape = (
        *cache.shape[:axis],
        min(update.shape[axis], cache.shape[axis]),
        *cache.shape[axis + 1 :],
    )
    op.require(update.shape == shape, f"{update.type} does not fit into {cache.type}")
    steps = ops.iota((shape[0], shape[axis]), 1, I64)
    last = I64.limits[1] - shape[axis] if mode == "circular" else cache.shape[axis] - shape[axis]
    starts = op.within(op.optional(2) or ops.scalar(0, I64), 0, last, "a write index")
    places = steps + broadcast_along(starts, 0, steps.shape)
    if mode == "circular":
        places = ops.Rem(places, ops.splat(cache.shape[axis], places.type))
    dims = ops.IndexingDims(ops.other_axes(cache.rank, (0, axis)), (axis,), (axis,), 2, (0,), (0,))
    return scatter(cache, places, update, dims, None)
