"""Dead lanes: dropped or neutral updates, and elements sliced away."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.analysis.boxes import Box
from tensorweld.analysis.facts import Facts
from tensorweld.analysis.value_ranges import facts_of
from tensorweld.analysis.windows import Window, relative, shape_of, whole, window_of
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites.algebra.predicates import lacks_minus_zero
from tensorweld.rewrites.builders import (
    clone_or_fold,
    reshape_of,
    reshape_step,
    slice_of,
    slice_step,
    view_of,
)
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY
from tensorweld.rewrites.indexing.access import access_of, is_empty, lanes_of
from tensorweld.rewrites.indexing.dimensions import lane_windows, on_grid, with_lanes
from tensorweld.rewrites.masks.boxes import insert_slice
from tensorweld.rewrites.movement.slice_producers import slice_producer
from tensorweld.rewrites.movement.slices import demanded
from tensorweld.rewrites.rule import fed_by, rule


@rule(ops.Scatter, benefit=17)
def scatter_out_of_bounds_noop(op: ops.Scatter) -> Sequence[Value] | None:
    """A scatter none of whose updates is in bounds leaves its operand as it is."""
    return op.xs if is_empty(op) or access_of(op).inside.constant == 0 else None


def only_lanes(op: ops.Scatter, facts: Facts, box: Box) -> list[Value]:
    """The scatter on a box of the grid on which these facts about its lanes lie."""
    dims, indices, grid = with_lanes(op, facts.digits)
    written, read = lane_windows(dims, op.xs[0].shape, indices, box)
    spans = list(box)
    for axis in dims.window:
        spans.insert(axis, range(grid[axis]))
    smaller = op.replace(
        xs=tuple(slice_of(x, written) for x in op.xs),
        indices=slice_of(reshape_of(op.indices, indices), read),
        updates=tuple(slice_of(reshape_of(u, grid), tuple(spans)) for u in op.updates),
        dims=dims,
    )
    return [insert_slice(x, part, written) for x, part in zip(op.xs, smaller.results)]


def _with_plain_batches(op: ops.Scatter, facts: Facts) -> Facts:
    lanes = op.dims.lane_axes(op.indices.rank)
    return facts.unsplit(lanes.index(axis) for axis in op.dims.indices_batch)


@rule(ops.Scatter, benefit=9)
def scatter_masked_index_slice(op: ops.Scatter) -> Sequence[Value] | None:
    """A scatter keeps only the box of lanes whose indices may be in range."""
    if is_empty(op):
        return None
    facts = _with_plain_batches(op, access_of(op).inside)
    box = facts.box_around(True)
    return None if box is None or box == whole(facts.grid) else only_lanes(op, facts, box)


def _neutral(op: ops.Scatter, numerics: Numerics) -> int | None:
    """The whole number that leaves every element as it is, as an update."""
    dtype = op.xs[0].dtype
    if dtype.is_complex:
        return None
    if op.monoid is ops.Add and dtype.is_float and numerics is not Numerics.FAST:
        # Adding +0 changes -0, but no sum is -0 that did not start as -0.
        return 0 if lacks_minus_zero(op.xs[0]) else None
    return {ops.Add: 0, ops.Or: 0, ops.Xor: 0, ops.Mul: 1}.get(op.monoid or ops.Min)


@rule(ops.Scatter, benefit=9)
def scatter_neutral_update_slice(op: ops.Scatter, context: Context) -> Sequence[Value] | None:
    """A scatter that accumulates keeps only the box of lanes whose updates may change anything."""
    update = op.updates[0]
    if is_empty(op) or (neutral := _neutral(op, context.numerics)) is None:
        return None
    facts = facts_of(update.ne(neutral))
    if facts.constant == 0:
        return op.xs
    if update.size < HEAVY and not context.native:
        return None
    facts = _with_plain_batches(op, facts.any_along(op.dims.window))
    box = facts.box_around(True)
    halves = box is not None and 2 * math.prod(shape_of(box)) <= math.prod(lanes_of(op))
    return only_lanes(op, facts, box) if box and halves else None


@slice_producer.register
def _gather(op: ops.Gather, window: Window) -> Value | None:
    """Lanes come from the indices. A window is cut only where no start is clamped along it."""
    dims = op.dims
    lanes = tuple(window[axis] for axis in ops.other_axes(op.rank, dims.window))
    operand, read = map(list, lane_windows(dims, op.x.shape, op.indices.shape, lanes))
    computed, sizes = list(window), list(op.sizes)
    for at, axis in zip(dims.window, dims.windowed(op.x.rank)):
        if axis in dims.indexed or len(window[at]) == op.shape[at]:
            computed[at] = range(op.shape[at])
        elif window[at].step == 1 and window[at].start == 0:
            sizes[axis] = len(window[at])
        else:
            operand[axis], sizes[axis] = window[at], len(window[at])
    if shape_of(tuple(computed)) == op.shape or not op.x.size:
        return None
    part = ops.Gather(
        slice_of(op.x, tuple(operand)), slice_of(op.indices, tuple(read)), dims, tuple(sizes)
    )
    return slice_of(part, relative(tuple(computed), window))


@rule(ops.Slice)
@fed_by(ops.Gather)
def slice_gather(op: ops.Slice, context: Context) -> Value | None:
    """A gather is made only where its slices read it."""
    fits = isinstance(op.x, ops.Gather) and 0 < op.size < op.x.size
    return demanded(op, context) if fits else None


@rule(ops.Slice, benefit=2, aliases=["slice_reshape_elementwise"])
@fed_by(ops.Reshape)
def slice_split_lanes(op: ops.Slice, context: Context) -> Value | None:
    """What was computed on flattened lanes is computed on just the box of them that is read."""
    split, window = op.x, window_of(op)
    if not isinstance(split, ops.Reshape) or not isinstance(split.x, ops.Elementwise | ops.Gather):
        return None
    x = split.x
    if not 0 < 2 * op.size <= x.size or (x.size < HEAVY and not context.native):
        return None
    if context.users(split) != [op] or context.users(x) != [split]:
        return None
    if isinstance(x, ops.Gather):
        fields = on_grid(x, split.shape)
        return slice_producer(x.replace(**fields), window) if fields else None
    return clone_or_fold(
        x, (view_of(y, reshape_step(split.shape), slice_step(window)) for y in x.inputs)
    )
