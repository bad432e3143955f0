"""Scatters whose lanes meet in a pattern that is known at compile time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorweld.analysis.index_maps import Digit
from tensorweld.analysis.value_ranges import facts_of
from tensorweld.analysis.windows import whole, with_axis
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import neutral_element, overwriting
from tensorweld.rewrites.builders import reshape_of, slice_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.indexing.access import (
    access_of,
    is_empty,
    is_injective,
    lanes_of,
    overwrites,
)
from tensorweld.rewrites.indexing.algebra import same_places, single_scatter
from tensorweld.rewrites.indexing.live_lanes import only_lanes
from tensorweld.rewrites.indexing.updates import SPARSITY, beneath_reshapes
from tensorweld.rewrites.rule import rule

_FEWEST_LANES = 64
_MOST_PIECES = 9


def _may_reorder(op: ops.Scatter, context: Context) -> bool:
    is_exact = not op.xs[0].dtype.is_inexact or op.monoid in (ops.Max, ops.Min)
    return op.monoid is not None and (is_exact or context.numerics.reorders)


@rule(ops.Scatter, benefit=7)
def scatter_affine_pieces(op: ops.Scatter, context: Context) -> Sequence[Value] | None:
    """Where indices wrap or stop at an edge, each affine piece of them is scattered by itself."""
    if not context.native or is_empty(op) or math.prod(lanes := lanes_of(op)) < _FEWEST_LANES:
        return None
    access = access_of(op)
    if access.address or access.inside.constant != 1:
        return None
    starts = [start.unsplit() for start in access.starts]
    pieces = [piece for start in starts for piece in start.pieces]
    cuts = [sorted({0, *(piece.box[lane].stop for piece in pieces)}) for lane in range(len(lanes))]
    if not all(x.affine for x in pieces) or math.prod(len(x) - 1 for x in cuts) > _MOST_PIECES:
        return None
    lane = next((lane for lane, own in enumerate(cuts) if len(own) > 2), None)
    if lane is None or not (math.prod(lanes[:lane]) == 1 or _may_reorder(op, context)):
        return None
    xs: Sequence[Value] = op.xs
    for span in itertools.starmap(range, itertools.pairwise(cuts[lane])):
        xs = only_lanes(op.replace(xs=tuple(xs)), starts[0], with_axis(whole(lanes), lane, span))
    return xs


def _repeated_lanes(op: ops.Scatter) -> list[int]:
    """The axes of the indices along which they stay the same."""
    indices, axes = op.indices, op.dims.lane_axes(op.indices.rank)
    if isinstance(indices, ops.Broadcast):
        varying = indices.varying_axes
    else:
        forms = (start.affine for start in access_of(op).starts)
        steps = (zip(axes, form.steps if form else [1] * len(axes)) for form in forms)
        varying = {axis for pairs in steps for axis, step in pairs if step}
    varying.update(op.dims.indices_batch)
    return [axis for axis in axes if indices.shape[axis] > 1 and axis not in varying]


@rule(ops.Scatter, benefit=7)
def scatter_repeated_indices(op: ops.Scatter, context: Context) -> Sequence[Value] | None:
    """Updates that share an index are reduced first, and scattered once."""
    if not context.native or not op.monoid or is_empty(op) or not _may_reorder(op, context):
        return None
    if math.prod(lanes_of(op)) < _FEWEST_LANES or not (repeated := _repeated_lanes(op)):
        return None
    (update,), indices = op.updates, op.indices
    grid_axes = zip(op.dims.lane_axes(indices.rank), ops.other_axes(update.rank, op.dims.window))
    axes = tuple(at for axis, at in grid_axes if axis in repeated)
    (total,) = ops.Reduce(
        op.body, (update,), (neutral_element(op.monoid, update.dtype),), axes
    ).results
    first = tuple(range(1 if axis in repeated else n) for axis, n in enumerate(indices.shape))
    total = reshape_of(total, (1 if at in axes else n for at, n in enumerate(update.shape)))
    new: ops.Scatter = op.replace(indices=slice_of(indices, first), updates=(total,))
    return new.results


def _marks_of(mask: Value) -> tuple[Value, bool] | None:
    """If the mask tells the marks that were written into a constant: they, and its value there."""
    if isinstance(mask, ops.Compare) and isinstance(mask.y, ops.Splat):
        marked, tested = beneath_reshapes(mask.x), mask
    else:
        marked, tested = beneath_reshapes(mask), None
    if (scatter := single_scatter(marked)) and overwrites(scatter):
        blank, marks = scatter.xs[0], scatter.updates[0]
    elif isinstance(marked, ops.Pad) and marked.rank == 1 and min(marked.low + marked.high) >= 0:
        blank, marks = marked.fill, marked.x
    else:
        return None
    if not isinstance(blank, ops.Splat) or not marks.size:
        return None
    if tested:
        blank, marks = (
            tested.replace(x=x, y=ops.broadcast(tested.y, x.shape)) for x in (blank, marks)
        )
    outcomes = facts_of(blank).constant, facts_of(marks).constant
    return (marked, outcomes == (0, 1)) if outcomes in ((0, 1), (1, 0)) else None


@rule(ops.Select, benefit=6)
def select_of_marks(op: ops.Select, context: Context) -> Value | None:
    """A select by a mask that was scattered to a few places overwrites just those."""
    if (
        not context.native
        or op.size < SPARSITY * _FEWEST_LANES
        or not (found := _marks_of(op.condition))
    ):
        return None
    marked, holds = found
    inner, outer = (reshape_of(x, marked.shape) for x in op.inputs[1:][:: 1 if holds else -1])
    if scatter := single_scatter(marked):
        indices, dims, sizes = scatter.indices, scatter.dims, scatter.sizes
    else:
        assert isinstance(marked, ops.Pad)
        each = ops.iota(marked.x.shape, 0, ops.index_dtype(op.size))
        indices = each * (marked.interior[0] + 1) + marked.low[0]
        dims, sizes = ops.IndexingDims((), (0,), (0,), 1), (1,)
        if not marked.interior[0]:
            return None  # a box, for which there are other rules
    chosen = ops.Gather(inner, indices, dims, sizes)
    if SPARSITY**2 * chosen.size > op.size:
        return None
    (new,) = ops.Scatter(overwriting(op.dtype), (outer,), indices, (chosen,), dims).results
    return reshape_of(new, op.shape)


def _winners(mask: Value, op: ops.Scatter) -> ops.Scatter | None:
    """The scatter of a number for each lane, if the mask is whether a lane reads its own back."""
    if not isinstance(mask, ops.Compare) or mask.direction != "EQ":
        return None
    for numbers, read in mask.inputs, mask.inputs[::-1]:
        if not isinstance(read, ops.Gather) or not (written := single_scatter(read.x)):
            continue
        is_read_back = overwrites(written) and written.updates[0] is numbers
        is_alike = (
            read.x.shape == op.xs[0].shape and same_places(read, op) and same_places(written, op)
        )
        if is_read_back and is_alike and (form := facts_of(numbers).affine):
            lanes = ops.other_axes(numbers.rank, op.dims.window)
            if is_injective([Digit(numbers.shape[at], form.steps[at]) for at in lanes]):
                return written
    return None


def _before_clearing(base: Value, written: ops.Scatter) -> Value | None:
    """If the base is +0 at these places, a tensor that equals it at all others."""
    if (cleared := single_scatter(base)) and overwrites(cleared) and same_places(cleared, written):
        return cleared.xs[0] if ops.is_plus_zero(cleared.updates[0]) else None
    if isinstance(base, ops.Select) and ops.is_plus_zero(base.if_false):
        is_cleared = _marks_of(base.condition) == (written.results[0], False)
        return base.if_true if is_cleared else None
    return base if ops.is_plus_zero(base) else None


@rule(ops.Scatter, benefit=7)
def scatter_add_of_winners(op: ops.Scatter, context: Context) -> Sequence[Value] | None:
    """Adding each place's last update to zero overwrites. JAX differentiates `at[i].set` so."""
    update = op.updates[0]
    if not context.native or op.monoid is not ops.Add or not isinstance(update, ops.Select):
        return None
    if is_empty(op) or not ops.is_plus_zero(update.if_false):
        return None
    written = _winners(update.condition, op)
    if not written or not (base := _before_clearing(op.xs[0], written)):
        return None
    values = update.if_true + update.if_false  # which turns -0 into +0, as the sum did
    new: ops.Scatter = op.replace(xs=(base,), updates=(values,), body=overwriting(base.dtype))
    return new.results
