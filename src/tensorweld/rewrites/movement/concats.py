"""Concatenations of any length whose parts continue one another."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tensorweld.analysis.index_maps import IndexMap, ViewStep, canonical_steps, compose
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.ops import Concat
from tensorweld.rewrites.builders import (
    clone_or_fold,
    reshape_of,
    view_of,
    view_sources,
)
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import improves, is_no_worse
from tensorweld.rewrites.folding import is_constant, try_fold
from tensorweld.rewrites.rule import rule
from tensorweld.rewrites.views import apply_steps

_REACHES = (6, True), (6, False), (0, False)


@rule(Concat, benefit=16)
def concatenate_op_canon(op: Concat) -> Value | None:
    """Empty parts are dropped, and a concatenation of one part is that part."""
    parts = [part for part in op.parts if part.shape[op.axis]]
    return ops.concat(parts, op.axis) if parts else None


def _with_constants_merged(parts: Sequence[Value], axis: int) -> list[Value]:
    merged: list[Value] = []
    for constant, group in itertools.groupby(parts, is_constant):
        run = list(group)
        if constant and len(run) > 1:
            if whole := try_fold(Concat(tuple(run), axis)):
                run = [whole]
            else:
                equal = itertools.groupby(run, lambda x: x.bits if isinstance(x, ops.Splat) else x)
                joins = (ops.concat(list(same), axis) for _, same in equal)
                run = [try_fold(join, 0) or join for join in joins]
        merged += run
    return merged


@rule(Concat, benefit=2)
def concat_fuse(op: Concat, context: Context) -> Value | None:
    """Concatenations along one axis are one, and so are constants that lie side by side."""

    def opened(join: Concat) -> list[tuple[Value, bool]]:
        # Opening a part that is repeated could double the list at every level.
        counts = Counter(join.parts)
        alike = {x for x in counts if isinstance(x, Concat) and x.axis == op.axis}
        return [(x, x in alike and counts[x] == 1 and context.used_once(x)) for x in join.parts]

    pending = opened(op)[::-1]
    if any(nested for _, nested in pending):
        context.users(op)  # waits for the backward sweep, which meets the outermost first
    parts: list[Value] = []
    while pending:
        part, nested = pending.pop()
        if nested and isinstance(part, Concat):
            pending += reversed(opened(part))
        else:
            parts.append(part)
    flat = ops.concat(parts, op.axis)
    merged = ops.concat(_with_constants_merged(parts, op.axis), op.axis)
    return next((new for new in (merged, flat) if improves(op, new, context)), None)


def _reading(part: Value) -> tuple[Value, IndexMap]:
    """The furthest tensor that the part is a view of, and how."""
    maps = ((source, compose(source.shape, steps)) for source, steps in view_sources(part))
    return [(source, view) for source, view in maps if view and view.axes() is not None][-1]


def _with_views_merged(
    parts: Sequence[Value], axis: int
) -> Iterator[tuple[Value, Sequence[Value]]]:
    """Each longest run of parts that is one view of one source: that view, and the parts."""
    runs: list[tuple[Value, IndexMap, list[Value]]] = []
    for part in parts:
        source, view = _reading(part)
        if runs and runs[-1][0] is source and (longer := runs[-1][1].followed_by(view, axis)):
            runs[-1][2].append(part)
            runs[-1] = source, longer, runs[-1][2]
        else:
            runs.append((source, view, [part]))
    for source, view, run in runs:
        steps = canonical_steps(source.shape, view) if len(run) > 1 else None
        if steps is None:
            yield from ((part, [part]) for part in run)
        else:
            merged = view_of(source, *steps) if is_constant(source) else apply_steps(source, steps)
            yield merged, run


@rule(
    Concat,
    benefit=2,
    aliases=[
        "concat_to_broadcast",
        "concat_slices_to_reverse",
        "concat_reshape_slice",
        "concat_broadcast_slice",
        "concat_slice_stack",
        "concat_periodic",
    ],
)
def concat_slice(op: Concat, context: Context) -> Value | None:
    """Parts that step evenly through one tensor, or repeat it, are one view of it."""
    if not all(part.size for part in op.parts):
        return None
    runs = list(_with_views_merged(op.parts, op.axis))
    if len(runs) == len(op.parts):
        return None
    short = [x for view, run in runs for x in ([view] if len(_views(view)) <= len(run) else run)]
    for parts in [view for view, _ in runs], short:
        new = ops.concat(parts, op.axis)
        if new is not op and (
            is_no_worse(op, new, context) or (context.native and len(parts) == 1)
        ):
            return new
    return None


def _views(x: Value) -> Sequence[object]:
    return list(view_sources(x))[1:]


class _Reach(NamedTuple):
    """How far up a merge may go."""

    context: Context
    depth: int
    shared: bool
    """Whether to go on through parts with several users, all of which may yet be merged."""


def _joined(parts: Sequence[Value], axis: int, reach: _Reach) -> Value:
    """The concatenation, with whatever its parts all do in the end done once, after it."""
    if len(merged := list(_with_views_merged(parts, axis))) == 1:
        return merged[0][0]
    plain = Concat(tuple(parts), axis)
    if reach.depth and (reach.shared or all(map(reach.context.used_once, parts))):
        for merger in _MERGERS:
            if new := merger(plain, reach._replace(depth=reach.depth - 1)):
                return new
    return try_fold(plain) or plain


def _attributes(x: Value) -> tuple[object, ...]:
    return type(x), *(field.dtype if isinstance(field, Value) else field for field in x.fields)


def _agree_off_axis(xs: Sequence[Value], axis: int) -> bool:
    return len({(x.shape[:axis], x.shape[axis + 1 :], x.rank) for x in xs}) == 1


def _one_elementwise(op: Concat, reach: _Reach) -> Value | None:
    first = op.parts[0]
    if not isinstance(first, ops.Elementwise) or len(set(map(_attributes, op.parts))) > 1:
        return None
    columns = zip(*(part.inputs for part in op.parts))
    return clone_or_fold(first, (_joined(column, op.axis, reach) for column in columns))


def _one_reshape(op: Concat, reach: _Reach) -> Value | None:
    """A concatenation interleaves rows, so any axis with as many rows before it will do."""
    xs = [part.x for part in op.parts if isinstance(part, ops.Reshape)]
    if len(xs) < len(op.parts):
        return None
    rows = math.prod(op.shape[: op.axis])
    for axis in range(xs[0].rank):
        if _agree_off_axis(xs, axis) and math.prod(xs[0].shape[:axis]) == rows:
            return reshape_of(_joined(xs, axis, reach), op.shape)
    return None


def _one_broadcast(op: Concat, reach: _Reach) -> Value | None:
    views = [part for part in op.parts if isinstance(part, ops.Broadcast | ops.Transpose)]
    placings = {x.dims if isinstance(x, ops.Broadcast) else x.inverse for x in views}
    if len(views) < len(op.parts) or len(placings) > 1 or op.axis not in (dims := placings.pop()):
        return None
    axis = dims.index(op.axis)
    xs = [view.x for view in views]
    stretched = any(view.x.shape[axis] != view.shape[op.axis] for view in views)
    if stretched or not _agree_off_axis(xs, axis):
        return None
    inner = _joined(xs, axis, reach)
    return view_of(inner, ViewStep(ops.Broadcast, (op.shape, dims)))


def _one_reduction(op: Concat, reach: _Reach) -> Value | None:
    reductions = [x.op for x in op.parts if isinstance(x, Result) and isinstance(x.op, ops.Reduce)]
    kinds = {(each.body, each.inits, each.axes, each.xs[0].rank) for each in reductions}
    if len(reductions) < len(op.parts) or len(kinds) > 1 or len((first := reductions[0]).xs) > 1:
        return None
    xs, axis = [each.xs[0] for each in reductions], first.kept[op.axis]
    if not xs[0].size or not _agree_off_axis(xs, axis):
        return None
    return ops.Reduce(first.body, (_joined(xs, axis, reach),), first.inits, first.axes).results[0]


def _one_dot(op: Concat, reach: _Reach) -> Value | None:
    """Products that share one factor, side by side along a free axis of the other."""
    dots = [part for part in op.parts if isinstance(part, ops.Dot) and part.lhs.size]
    if len(dots) < len(op.parts) or len(set(map(_attributes, dots))) > 1:
        return None
    first = dots[0]
    free = [(0, axis) for axis in first.lhs_free] + [(1, axis) for axis in first.rhs_free]
    if (place := op.axis - len(first.dims.lhs_batch)) < 0:
        return None
    side, axis = free[place]
    if len({dot.inputs[1 - side] for dot in dots}) > 1:
        return None
    factors = list(first.inputs)
    factors[side] = _joined([dot.inputs[side] for dot in dots], axis, reach)
    joined: Value = first.with_operands(factors)
    return joined


_Merger = Callable[[Concat, _Reach], Value | None]
_MERGERS: list[_Merger] = [_one_elementwise, _one_reshape, _one_broadcast, _one_reduction, _one_dot]


def _merged(op: Concat, merger: _Merger, context: Context) -> Value | None:
    """The concatenation, with each run of like parts merged in this way."""
    runs = [tuple(run) for _, run in itertools.groupby(op.parts, _kind)]
    like = [run for run in runs if len(run) > 1 and all(part.size for part in run)]
    for limits in _REACHES:
        merged = {run: merger(Concat(run, op.axis), _Reach(context, *limits)) for run in like}
        if not any(merged.values()) or _is_an_index(op, context):
            break
        parts = [part for run in runs for part in _as_parts(run, merged.get(run))]
        if improves(op, new := ops.concat(parts, op.axis), context):
            return new
    return None


def _kind(part: Value) -> type[Value]:
    return ops.Broadcast if isinstance(part, ops.Transpose) else type(part)


def _as_parts(run: Sequence[Value], merged: Value | None) -> Sequence[Value]:
    return [merged] if merged else run


def _is_an_index(op: Concat, context: Context) -> bool:
    """The rules for gathers and scatters read each component of an index from its own part."""
    users = context.users(op) if op.dtype.is_integer else None
    return any(isinstance(user, ops.Gather | ops.Scatter) for user in users or ())


@rule(Concat)
def concat_elementwise(op: Concat, context: Context) -> Value | None:
    """concat(f(a), f(b)) = f(concat(a, b))."""
    return _merged(op, _one_elementwise, context)


@rule(Concat)
def concat_appending_reshape(op: Concat, context: Context) -> Value | None:
    """Parts that are all reshaped are joined first, and reshaped once."""
    return _merged(op, _one_reshape, context)


@rule(Concat, aliases=["concat_reshape_broadcast"])
def concatenate_broadcast_in_dim(op: Concat, context: Context) -> Value | None:
    """Parts that are all broadcast or transposed alike are joined first."""
    return _merged(op, _one_broadcast, context)


@rule(Concat)
def concat_reduce(op: Concat, context: Context) -> Value | None:
    """Like reductions side by side are one reduction of their operands side by side."""
    return _merged(op, _one_reduction, context)


@rule(Concat)
def concat_dot_general(op: Concat, context: Context) -> Value | None:
    """concat(a @ w, b @ w) = concat(a, b) @ w."""
    return _merged(op, _one_dot, context)
