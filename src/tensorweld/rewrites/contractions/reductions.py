"""Reductions absorb views and each other, and skip what cannot change them."""

from __future__ import annotations

import functools
import math

from tensorweld.analysis.index_maps import ViewStep, reshape_groups
from tensorweld.analysis.intervals import holds_integers
from tensorweld.analysis.value_ranges import range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.ops import Reduce
from tensorweld.rewrites.builders import clone_or_fold, reshape_step, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.labels import Labelled, arranged, if_profitable, peel_view
from tensorweld.rewrites.contractions.monoids import (
    IDEMPOTENT,
    adds_nothing,
    distributes,
    free_monoid,
    is_neutral,
    reduced,
    rounds,
)
from tensorweld.rewrites.rule import rule


@rule(Reduce, benefit=8, aliases=["noop_reduce_op_canon"])
def reduce_to_reshape(op: Reduce, context: Context) -> Value | None:
    """A reduction of one element is that element, combined with the initial value.

    A float sum is left alone under strict, since dropping its initial 0 keeps the sign of -0.
    """
    monoid, x = free_monoid(op, context.numerics), op.xs[0]
    if monoid is None or x.size != op.types[0].size:
        return None
    return reduced(monoid, x, op.inits[0], op.axes)


def _through_view(op: Reduce, context: Context, *then: ViewStep) -> Value | None:
    """The reduction on the source of its operand's view, followed by these views."""
    monoid, x, init = free_monoid(op, context.numerics), op.xs[0], op.inits[0]
    if monoid is None:
        return None
    if isinstance(x, ops.Reverse):
        flipped = tuple(op.kept.index(axis) for axis in x.axes if axis in op.kept)
        reverse = ViewStep(ops.Reverse, (flipped,))
        return view_of(reduced(monoid, x.x, init, op.axes), reverse, *then)
    if isinstance(x, ops.Reshape):
        axes: list[int] = []
        for old, new in reshape_groups(x.x.shape, x.shape):
            if len({axis in op.axes for axis in new}) > 1:
                return None
            axes += old if new[0] in op.axes else ()
        # Reducing the source's unit axes too may leave nothing to reshape.
        units = [axis for axis, extent in enumerate(x.x.shape) if extent == 1]
        shape = then[-1].on(op.results[0]).shape if then else op.types[0].shape
        axes += units if 1 not in shape else ()
        return view_of(reduced(monoid, x.x, init, axes), reshape_step(op.types[0].shape), *then)
    if not (source := peel_view(Labelled(x, tuple(range(x.rank))))):
        return None
    kept = tuple(label for label in source.labels if label in op.kept)
    total = reduced(
        monoid, source.value, init, ops.other_axes(len(source.labels), source.axes(kept))
    )
    repeats = math.prod(x.shape[axis] for axis in op.axes if axis not in source.labels)
    if repeats > 1 and monoid not in IDEMPOTENT:
        if monoid is not ops.Add or not is_neutral(monoid, init) or not _multiplies_by(x, repeats):
            return None
        total = clone_or_fold(product := total * repeats, product.inputs)
    return arranged(Labelled(total, kept), dict(zip(op.kept, op.types[0].shape)), *then)


def _multiplies_by(x: Value, count: int) -> bool:
    """Whether multiplying by the count is as good as adding that many copies."""
    return x.dtype.is_integer or (x.dtype.bits >= 32 and holds_integers(x.dtype, 0, count))


def _absorbing(op: Reduce, context: Context, *kinds: type[Value]) -> Value | None:
    if not isinstance(op.xs[0], kinds):
        return None
    return if_profitable(op.results[0], _through_view(op, context), context)


@rule(Reduce)
def reduce_transpose_simplify(op: Reduce, context: Context) -> Value | None:
    """A reduction reads a transposed or reversed operand in place."""
    return _absorbing(op, context, ops.Transpose, ops.Reverse)


@rule(Reduce, aliases=["full_reduce_reshape_or_transpose", "reduce_delete_dims"])
def fuse_reshape_collapse_or_expand_dims_into_reduce(op: Reduce, context: Context) -> Value | None:
    """Axes need not be merged or split before they are reduced."""
    return _absorbing(op, context, ops.Reshape)


@rule(Reduce)
def broadcast_reduce(op: Reduce, context: Context) -> Value | None:
    """Copies are reduced once: their sum is a multiple, and their extremum is one of them."""
    return _absorbing(op, context, ops.Broadcast, ops.Splat)


@rule(ops.Transpose, ops.Reshape, ops.Broadcast, ops.Reverse, aliases=["delete_dims_reduce"])
def transpose_reduce(op: ops.View, context: Context) -> Value | None:
    """A view of a reduction cancels one of its operand, and a unit axis is reduced, not dropped."""
    if not isinstance(op.x, Result) or not isinstance(inner := op.x.op, Reduce) or not op.size:
        return None
    units = [axis for axis in inner.kept if inner.xs[0].shape[axis] == 1]
    if isinstance(op, ops.Reshape) and len(inner.xs) == 1 and op.rank == op.x.rank - len(units):
        (total,) = inner.replace(axes=tuple(sorted((*inner.axes, *units)))).results
        if total.shape == op.shape:
            return if_profitable(op, total, context)
    return if_profitable(op, _through_view(inner, context, ViewStep.of(op)), context)


@rule(Reduce)
def reduce_reduce(op: Reduce, context: Context) -> Value | None:
    """Two reductions with one combiner are one, unless the first rounds to a narrow type."""
    monoid, x, init = free_monoid(op, context.numerics), op.xs[0], op.inits[0]
    if not monoid or not isinstance(x, Result) or not isinstance(inner := x.op, Reduce):
        return None
    if inner.monoid is not monoid or not adds_nothing(monoid, inner.inits[0], init):
        return None
    if (rounds(x.dtype) and x.dtype.is_narrow and monoid not in IDEMPOTENT) or not inner.xs[0].size:
        return None
    axes = (*inner.axes, *(inner.kept[axis] for axis in op.axes))
    return if_profitable(op.results[0], reduced(monoid, inner.xs[0], init, axes), context)


@rule(Reduce)
def reduce_pad(op: Reduce, context: Context) -> Value | None:
    """Padding that cannot change a reduction is left out, or pads its result."""
    monoid, pad, init = free_monoid(op, context.numerics), op.xs[0], op.inits[0]
    if not monoid or not isinstance(pad, ops.Pad) or not adds_nothing(monoid, pad.fill, init):
        return None
    if not pad.x.size or any(min(pad.low[axis], pad.high[axis]) < 0 for axis in op.axes):
        return None
    total = reduced(monoid, pad.x, init, op.axes)
    amounts = [tuple(each[axis] for axis in op.kept) for each in (pad.low, pad.high, pad.interior)]
    new = ops.Pad(total, init, *amounts) if any(map(any, amounts)) else total
    return if_profitable(op.results[0], new, context)


@rule(Reduce)
def reduce_concat(op: Reduce, context: Context) -> Value | None:
    """Joined parts are reduced one by one, where that is shorter. Neutral parts are left out."""
    monoid, joined, init = free_monoid(op, context.numerics), op.xs[0], op.inits[0]
    if not monoid or not isinstance(joined, ops.Concat) or joined.axis not in op.axes:
        return None
    parts = [part for part in joined.parts if part.size and not is_neutral(monoid, part)]
    if parts and len(parts) < len(joined.parts):
        return reduced(monoid, ops.concat(parts, joined.axis), init, op.axes)
    rounds_each = rounds(joined.dtype) and joined.dtype.is_narrow and monoid not in IDEMPOTENT
    if not parts or rounds_each or not adds_nothing(monoid, init, init):
        return None
    totals = [reduced(monoid, part, init, op.axes) for part in parts]
    return if_profitable(op.results[0], functools.reduce(monoid, totals), context)


@rule(Reduce, aliases=["reduce_max_min_mul_positive_scalar"])
def reduce_scaled(op: Reduce, context: Context) -> Value | None:
    """A factor common to all terms multiplies their sum or, if positive, their extremum."""
    monoid, x, init = free_monoid(op, context.numerics), op.xs[0], op.inits[0]
    if not monoid or not isinstance(x, ops.Mul) or not is_neutral(monoid, init):
        return None
    # An extremum would be exact, but the product might then be contracted into a later sum.
    if not distributes(x.dtype, context.numerics):
        return None
    for terms, factor in (x.inputs, x.inputs[::-1]):
        source = peel_view(Labelled(factor, tuple(range(x.rank))))
        if not source or any(n > 1 for label, n in source.extents.items() if label in op.axes):
            continue
        keeps_order = x.dtype.is_float and range_of(factor).low > 0 and monoid in IDEMPOTENT
        if monoid is ops.Add or keeps_order:
            scale = arranged(source, dict(zip(op.kept, op.types[0].shape)))
            new = reduced(monoid, terms, init, op.axes) * scale
            return if_profitable(op.results[0], new, context)
    return None
