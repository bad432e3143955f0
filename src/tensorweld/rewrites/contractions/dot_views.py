"""Contractions absorb the views around them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from tensorweld.analysis.index_maps import ViewStep, reshape_groups
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Dot
from tensorweld.rewrites.builders import reshape_step
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.contraction import Contraction, has_elements
from tensorweld.rewrites.contractions.labels import (
    Labelled,
    Labels,
    cheapest,
    peel_view,
)
from tensorweld.rewrites.costs import is_no_worse
from tensorweld.rewrites.rule import fed_by, rule


def _absorbing(op: Dot, context: Context, *kinds: type[Value]) -> Value | None:
    if not has_elements(op) or not any(isinstance(x, kinds) for x in op.inputs):
        return None
    variants = Contraction.of(op).variants(*kinds)
    return cheapest(op, [new for each in variants for new in each.built(context.numerics)], context)


@rule(Dot, aliases=["einsum_transpose"])
@fed_by(ops.Transpose)
def dot_transpose(op: Dot, context: Context) -> Value | None:
    """A contraction reads a transposed operand in place."""
    return _absorbing(op, context, ops.Transpose) or _past_shared_transpose(op, context)


def _past_shared_transpose(op: Dot, context: Context) -> Value | None:
    """This saves nothing yet, but in text it leaves the other users free to cancel the view."""
    if context.native or not has_elements(op):
        return None
    variants = Contraction.of(op).variants(ops.Transpose)
    built = (new for variant in variants for new in variant.built(Numerics.STRICT))
    return next((new for new in built if isinstance(new, Dot)), None)


@rule(
    Dot, aliases=["dot_general_broadcast_in_dim_sort_dims", "dot_general_remove_batch_dimensions"]
)
def dot_general_broadcast_in_dim(op: Dot, context: Context) -> Value | None:
    """An axis along which an operand repeats is multiplied once, and the result is broadcast."""
    return _absorbing(op, context, ops.Broadcast, ops.Splat)


@rule(Dot, aliases=["dot_general_insert_dim_contraction_simplification"])
@fed_by(ops.Reshape)
def dot_general_reshape(op: Dot, context: Context) -> Value | None:
    """A contraction needs no reshape that only adds or drops axes of extent 1."""
    return _absorbing(op, context, ops.Reshape) or _reshaped_after(op, context)


def _reshaped_after(op: Dot, context: Context) -> Value | None:
    """In text such a reshape sinks for free, to where the result's users cancel it."""
    if context.native or not has_elements(op) or context.used_once(op):
        return None
    for variant in Contraction.of(op).variants(ops.Reshape):
        for new in variant.built(Numerics.STRICT):
            match new:
                case ops.Reshape(Dot(lhs, rhs)) if lhs.rank + rhs.rank < op.lhs.rank + op.rhs.rank:
                    if is_no_worse(op, new, context):
                        return new
    return None


@rule(ops.Transpose, ops.Broadcast, ops.Reshape, aliases=["transpose_einsum"])
def transpose_dot_reorder(op: ops.View, context: Context) -> Value | None:
    """A view of a contraction comes from the order of its operands, or cancels views of them."""
    if not isinstance(op.x, Dot) or not has_elements(op.x) or not op.size:
        return None
    contraction = Contraction.of(op.x)
    if source := peel_view(Labelled(op, tuple(("out", axis) for axis in range(op.rank)))):
        inner = dict(zip(source.labels, contraction.out))
        out = {inner.get(("out", axis), ("out", axis)): n for axis, n in enumerate(op.shape)}
        contraction = contraction._replace(out=out)
        variants = contraction, *contraction.variants(ops.View)
        return cheapest(op, [new for v in variants for new in v.built(context.numerics)], context)
    return None


def _ungrouped(x: Labelled) -> tuple[Labelled, dict[Labels, dict[Hashable, int]]]:
    """The source of a reshape, and the labels that stand for each run of axes that it regroups."""
    view = x.value
    assert isinstance(view, ops.Reshape)
    labels: list[Hashable] = [object() for _ in view.x.shape]
    regrouped = {}
    for old, new in reshape_groups(view.x.shape, view.shape):
        run, extents = tuple(x.labels[a] for a in new), tuple(view.x.shape[a] for a in old)
        parts = run if len(old + new) == 2 else tuple((run, extents, at) for at in range(len(old)))
        for axis, label in zip(old, parts):
            labels[axis] = label
        if parts != run:
            regrouped[run] = dict(zip(parts, extents))
    return Labelled(view.x, tuple(labels)), regrouped


def _through_reshapes(op: Dot, sides: tuple[bool, bool], *then: ViewStep) -> Iterator[Value]:
    whole = Contraction.of(op)
    (lhs, left), (rhs, right) = (
        _ungrouped(x) if peel else (x, {}) for x, peel in zip((whole.lhs, whole.rhs), sides)
    )
    out, summed = dict(whole.out), dict(whole.summed)
    for run, parts in (left | right).items():
        holders = [
            mine for x, mine in ((whole.lhs, left), (whole.rhs, right)) if set(run) & set(x.labels)
        ]
        order = [at for at, n in out.items() if n > 1]
        start = order.index(run[0]) if run[0] in order else 0
        if any(mine.get(run) != parts for mine in holders):
            return
        if all(at in summed for at in run):
            summed = {at: n for at, n in summed.items() if at not in run} | parts
        elif tuple(order[start : start + len(run)]) == run:
            before, after = order[:start], order[start + len(run) :]
            out = {at: out[at] for at in before} | parts | {at: out[at] for at in after}
        else:
            return
    if left or right:
        regrouped = whole._replace(lhs=lhs, rhs=rhs, out=out, summed=summed)
        yield from regrouped.built(Numerics.STRICT, reshape_step(op.shape), *then)


@rule(Dot, ops.Reshape)
def dot_reshape_dot(op: Dot | ops.Reshape, context: Context) -> Value | None:
    """Axes need not be merged or split for a contraction, which takes any number of them."""
    dot, then = (op, ()) if isinstance(op, Dot) else (op.x, (ViewStep.of(op),))
    # The back end tiles one long axis better than several short ones.
    if not isinstance(dot, Dot) or not has_elements(dot) or context.native:
        return None
    choices = ([False, True] if isinstance(x, ops.Reshape) else [False] for x in dot.inputs)
    pairs = itertools.product(*choices)
    return cheapest(
        op, [new for a, b in pairs for new in _through_reshapes(dot, (a, b), *then)], context
    )
