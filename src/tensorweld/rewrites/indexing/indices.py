"""Simpler indices: no redundant clamp, conversion, reshape or component."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorweld.analysis.value_ranges import range_of
from tensorweld.analysis.windows import whole, with_axis
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.rewrites.algebra.conversions import keeps_values
from tensorweld.rewrites.builders import reshape_of, slice_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.indexing.access import (
    Indexing,
    access_of,
    is_empty,
    lanes_of,
    last_starts,
    operand_of,
)
from tensorweld.rewrites.indexing.dimensions import with_lanes
from tensorweld.rewrites.rule import Replacement, rule


def changed(op: Indexing, **changes: Any) -> Replacement:
    """The op with some fields changed, as a replacement for it."""
    new: Indexing = op.replace(**changes)
    return new if isinstance(new, ops.Gather) else new.results


def _unclamped(start: Value, last: int) -> Value:
    """The start without bounds that clamping it to [0, last] enforces anyway."""
    match start:
        case ops.Clamp(low, x, high) if range_of(low).high <= 0 and range_of(high).low >= last:
            return x
        case ops.Max(x, low) if range_of(low).high <= 0:
            return x
        case ops.Min(x, high) if range_of(high).low >= last:
            return x
    return start


def _without_clamps(indices: Value, lasts: Sequence[int], axis: int, context: Context) -> Value:
    match indices:
        case ops.Concat(parts) if indices.axis == axis and len(parts) == len(lasts):
            new = [_without_clamps(part, [last], -1, context) for part, last in zip(parts, lasts)]
        case ops.View(x):
            new = [_unclamped(x, max(lasts))]
        case _:
            return _unclamped(indices, max(lasts))
    rebuilt: Value = indices.with_operands(new)
    return rebuilt if rebuilt is not indices and context.used_once(indices) else indices


@rule(ops.Gather, ops.DynamicSlice, ops.DynamicUpdateSlice, benefit=2)
def idle_index_clamp(op: Value, context: Context) -> Value | None:
    """These ops clamp their starts themselves."""
    new: Value | None = None
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        sizes = op.shape if isinstance(op, ops.DynamicSlice) else op.update.shape
        lasts = (extent - size for extent, size in zip(op.x.shape, sizes))
        new = op.replace(starts=tuple(map(_unclamped, op.starts, lasts)))
    elif isinstance(op, ops.Gather) and op.dims.indexed and not is_empty(op):
        indices = _without_clamps(op.indices, last_starts(op), op.dims.index_vector, context)
        new = op.replace(indices=indices)
    return new


@rule(ops.Gather, ops.Scatter, benefit=2)
def idle_index_convert(op: Indexing) -> Replacement:
    """Indices of any usual width will do, so a conversion that changes none of them goes."""
    match op.indices:
        case ops.Convert(x) if x.dtype.is_signed and x.dtype.bits >= 32:
            fits = max(operand_of(op).shape, default=0) <= x.dtype.limits[1]
            return changed(op, indices=x) if fits and keeps_values(x, op.indices.dtype) else None
    return None


@rule(ops.Gather, ops.Scatter, benefit=2)
def implicit_index_vector(op: Indexing) -> Replacement:
    """Indices need no reshape to give their one component an axis."""
    dims, lanes = op.dims, lanes_of(op)
    if not isinstance(op.indices, ops.Reshape) or len(dims.indexed) != 1:
        return None
    if op.indices.x.shape != lanes:
        return None
    batch = tuple(axis - (axis > dims.index_vector) for axis in dims.indices_batch)
    dims = dims._replace(index_vector=len(lanes), indices_batch=batch)
    return changed(op, indices=op.indices.x, dims=dims)


@rule(ops.Gather, ops.Scatter)
def idle_index_component(op: Indexing) -> Replacement:
    """A component that is always 0 goes; one that counts along its lane becomes a batching axis."""
    dims, indices = op.dims, op.indices
    count = len(dims.indexed)
    if not isinstance(indices, ops.Concat | ops.Pad) or count < 2 or is_empty(op):
        return None
    for at, kept in ((0, range(1, count)), (count - 1, range(count - 1))):
        axis, affine = dims.indexed[at], access_of(op).starts[at].affine
        if affine is None or affine.offset:
            continue
        new = dims._replace(indexed=dims.indexed[kept.start : kept.stop])
        moving = [pair for pair in zip(dims.lane_axes(indices.rank), affine.steps) if pair[1]]
        if moving:
            (lane, step), *others = moving
            counts = step == 1 and indices.shape[lane] == operand_of(op).shape[axis]
            if others or not counts or axis not in dims.collapsed or lane in dims.indices_batch:
                continue
            pairs = sorted([*zip(dims.operand_batch, dims.indices_batch), (axis, lane)])
            new = new._replace(
                collapsed=tuple(other for other in dims.collapsed if other != axis),
                operand_batch=tuple(own for own, _ in pairs),
                indices_batch=tuple(paired for _, paired in pairs),
            )
        rest = slice_of(indices, with_axis(whole(indices.shape), dims.index_vector, kept))
        return changed(op, indices=rest, dims=new)
    return None


@rule(ops.Gather)
def gather_broadcast_indices(op: ops.Gather, context: Context) -> Value | None:
    """Lanes that repeat one index repeat one read."""
    dims, indices = op.dims, op.indices
    if not isinstance(indices, ops.Broadcast) or is_empty(op) or not indices.size:
        return None
    varying = indices.varying_axes
    lanes = dims.lane_axes(indices.rank)
    repeated = {a for a in lanes if indices.shape[a] > 1} - varying - set(dims.indices_batch)
    if not repeated or not context.used_once(indices):
        return None
    first = tuple(range(1 if a in repeated else n) for a, n in enumerate(indices.shape))
    layout = with_lanes(op, tuple(() if a in repeated else (indices.shape[a],) for a in lanes))
    fewer = reshape_of(slice_of(indices, first), layout.indices)
    dropped = [at for at, a in zip(ops.other_axes(op.rank, dims.window), lanes) if a in repeated]
    part = ops.Gather(op.x, fewer, layout.dims, op.sizes)
    return ops.Broadcast(part, op.shape, ops.other_axes(op.rank, tuple(dropped)))
