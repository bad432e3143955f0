"""Broadcasts, transposes and reshapes around a gather or a scatter go into its dimensions."""

from __future__ import annotations

from collections.abc import Mapping

from tensorweld.analysis.index_maps import ViewStep
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.rewrites.builders import slice_of, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY, cost_delta
from tensorweld.rewrites.indexing.access import is_empty
from tensorweld.rewrites.indexing.dimensions import (
    on_grid,
    on_grid_axes,
    on_operand_axes,
)
from tensorweld.rewrites.rule import rule


def _from_source(op: ops.Gather, x: Value, moved: Mapping[int, int]) -> Value | None:
    """The gather from x, whose axis `moved[a]` is axis a of the present operand."""
    if (dims := on_operand_axes(op.dims, moved, op.x.rank)) is None:
        return None
    sizes = {new: op.sizes[old] for old, new in moved.items()}
    dims = dims._replace(
        collapsed=tuple(sorted(dims.collapsed + ops.other_axes(x.rank, (*sizes,))))
    )
    return ops.Gather(x, op.indices, dims, tuple(sizes.get(axis, 1) for axis in range(x.rank)))


@rule(ops.Gather, benefit=10)
def gather_of_broadcast_batching_dims(op: ops.Gather) -> Value | None:
    """A gather that batches over every axis which a broadcast added reads its source instead."""
    copies = op.x
    if not isinstance(copies, ops.Broadcast) or list(copies.dims) != sorted(copies.dims):
        return None
    if copies.x.shape != tuple(copies.shape[axis] for axis in copies.dims):
        return None
    if not set(ops.other_axes(copies.rank, copies.dims)) <= set(op.dims.operand_batch):
        return None
    return _from_source(op, copies.x, {axis: own for own, axis in enumerate(copies.dims)})


@rule(ops.Gather, benefit=3)
def gather_of_broadcast_indexed_dims(op: ops.Gather, context: Context) -> Value | None:
    """Along an axis that a broadcast repeats, every start reads the same as the first."""
    copies, dims = op.x, op.dims
    if not isinstance(copies, ops.Broadcast) or is_empty(op):
        return None
    varying = copies.varying_axes
    repeated = {axis for axis, extent in enumerate(copies.shape) if extent > 1} - varying
    if not repeated:
        return None
    first = tuple(range(1 if axis in repeated else n) for axis, n in enumerate(copies.shape))
    pairs = [pair for pair in zip(dims.operand_batch, dims.indices_batch) if pair[0] in varying]
    dims = dims._replace(
        collapsed=tuple(sorted({*dims.collapsed, *set(dims.operand_batch) - varying})),
        operand_batch=tuple(own for own, _ in pairs),
        indices_batch=tuple(lane for _, lane in pairs),
    )
    sizes = tuple(1 if axis in repeated else size for axis, size in enumerate(op.sizes))
    new = ops.broadcast(ops.Gather(slice_of(copies, first), op.indices, dims, sizes), op.shape)
    return new if copies.size >= HEAVY or cost_delta(op, new, context).ops <= 0 else None


@rule(ops.Gather, benefit=2)
def gather_of_view(op: ops.Gather) -> Value | None:
    """A gather reads through a transpose, or a reshape that only adds and drops unit axes."""
    match op.x:
        case ops.Transpose(x, perm):
            return _from_source(op, x, dict(enumerate(perm)))
        case ops.Reshape(x, shape) if x.size:
            new, old = ([a for a, n in enumerate(s) if n > 1] for s in (x.shape, shape))
            alike = [x.shape[axis] for axis in new] == [shape[axis] for axis in old]
            return _from_source(op, x, dict(zip(old, new))) if alike else None
    return None


@rule(ops.Transpose, benefit=2)
def transpose_gather(op: ops.Transpose, context: Context) -> Value | None:
    """A gather can put its window axes anywhere among its lanes."""
    if not isinstance(op.x, ops.Gather) or not context.used_once(op.x):
        return None
    dims = on_grid_axes(op.x.dims, op.inverse)
    return ops.Gather(op.x.x, op.x.indices, dims, op.x.sizes) if dims else None


@rule(ops.Reshape, benefit=2)
def reshape_gather(op: ops.Reshape, context: Context) -> Value | None:
    """A reshape of a gather's unit windows is a matter of collapsing; of its lanes, of indices."""
    if not isinstance(op.x, ops.Gather) or not (fields := on_grid(op.x, op.shape)):
        return None
    new: Value = op.x.replace(**fields)
    return new if context.used_once(op.x) and cost_delta(op, new, context).ops < 0 else None


@rule(ops.Scatter, benefit=2)
def scatter_of_viewed_updates(op: ops.Scatter, context: Context) -> list[Value] | None:
    """A scatter takes its updates before a transpose or a reshape that its dimensions can say."""
    fields: Mapping[str, object] | None = None
    match op.updates:
        case (ops.Transpose(update, perm),) if dims := on_grid_axes(op.dims, perm):
            fields = {"dims": dims}
        case (ops.Reshape(update),):
            fields = on_grid(op, update.shape)
    if not fields:
        return None
    (new,) = op.replace(updates=(update,), **fields).results
    return [new] if cost_delta(op.results[0], new, context).ops < 0 else None


@rule(ops.Transpose, benefit=2)
def transpose_scatter(op: ops.Transpose, context: Context) -> Value | None:
    """A scatter into a constant, or into the opposite transpose, writes its result transposed."""
    match op.x:
        case Result(ops.Scatter(xs=(x,)) as scatter) if op.size:
            dims = on_operand_axes(scatter.dims, dict(enumerate(op.inverse)), op.rank)
            if dims and context.used_once(op.x):
                new = Result(scatter.replace(xs=(view_of(x, ViewStep.of(op)),), dims=dims), 0)
                return new if cost_delta(op, new, context).ops < 0 else None
    return None
