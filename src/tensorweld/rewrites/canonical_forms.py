"""Forms that Enzyme-JAX prefers, and that save native code nothing. They run only if selected."""

from __future__ import annotations

import itertools
import re

from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import combiner, overwriting
from tensorweld.rewrites.builders import clone_or_fold
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Replacement, rule

_FEATURE_INDEX = re.compile(r"\bfeature_index = (\d+)")
_LIKE_THE_INPUT = {"inference": (0,), "training": (0,), "grad": (0, 4)}
"""The operands of each batch normalization that have the shape of its first result."""


@rule(ops.Sub, default=False)
def subtract_multiply_const_to_add_mul_const(op: ops.Sub, context: Context) -> Value | None:
    """x - y * c is x + y * -c."""
    match op.y:
        case ops.Mul(y, ops.Splat() | ops.Constant() as c) if context.used_once(op.y):
            if not op.dtype.is_complex:
                return op.x + y * clone_or_fold(-c, [c])
    return None


@rule(ops.Neg, default=False)
def negate_reduce_window_sub(op: ops.Neg, context: Context) -> Value | None:
    """The negation of a window's terms subtracted from a start is their sum with its negation."""
    match op.x:
        case Result(ops.ReduceWindow(body, (_,), (ops.Splat() as init,)) as window):
            is_exact = op.dtype.is_integer or context.numerics is Numerics.FAST
            subtracts = body.results == (ops.Sub(*body.params),)
            if is_exact and subtracts and not init.value and context.used_once(op.x):
                return Result(window.replace(body=combiner(ops.Add, op.dtype)), 0)
    return None


@rule(ops.Concat, default=False, aliases=["concatenate_add_to_add_pad"])
def concatenate_subtract_to_subtract_pad(op: ops.Concat, context: Context) -> Value | None:
    """concat(x[:k], x[k:] - y) is x - pad(y), and so for a sum or for the other end."""
    for at, part in enumerate(op.parts):
        if not isinstance(part, ops.Add | ops.Sub) or not context.used_once(part):
            continue
        for own, other in (part.inputs, part.inputs[::-1])[: 1 + part.commutative]:
            pieces = *op.parts[:at], own, *op.parts[at + 1 :]
            if not isinstance(own, ops.Slice) or own.x.type != op.type or op.dtype.is_complex:
                continue
            edges = [sum(x.shape[op.axis] for x in pieces[:n]) for n in range(len(pieces) + 1)]
            cuts = (ops.slice_axis(own.x, op.axis, *ends) for ends in itertools.pairwise(edges))
            if pieces == tuple(cuts):
                fill = -0.0 if isinstance(part, ops.Add) else 0.0  # which keeps the sign of a zero
                after = edges[-1] - edges[at + 1]
                return type(part)(own.x, ops.pad_axis(other, op.axis, edges[at], after, fill))
    return None


@rule(ops.Gather, default=False)
def split_complex_gather(op: ops.Gather) -> Value | None:
    """A gather of complex numbers is one of each part."""
    if not op.dtype.is_complex:
        return None
    return ops.Complex(*(op.replace(x=part) for part in ops.complex_parts(op.x)))


@rule(ops.Scatter, default=False)
def split_complex_scatter(op: ops.Scatter) -> Replacement:
    """A scatter that stores or adds complex numbers is one of each part."""
    x, adds = op.xs[0], op.monoid is ops.Add
    if not x.dtype.is_complex or not (adds or op.body == overwriting(x.dtype)):
        return None
    parts = []
    for base, updates in zip(ops.complex_parts(x), ops.complex_parts(op.updates[0])):
        body = combiner(ops.Add, base.dtype) if adds else overwriting(base.dtype)
        parts += op.replace(body=body, xs=(base,), updates=(updates,)).results
    return [ops.Complex(*parts)]


@rule(
    ops.Opaque,
    default=False,
    aliases=["transpose_batch_norm_training", "transpose_batch_norm_grad"],
)
def transpose_batch_norm_inference(op: ops.Opaque, context: Context) -> Replacement:
    """A batch normalization between a transpose and its inverse takes another feature axis."""
    places = _LIKE_THE_INPUT.get(op.name.removeprefix("stablehlo.batch_norm_"), ())
    views = [x for at in places if isinstance(x := op.xs[at], ops.Transpose)]
    if not places or len(views) < len(places) or "sharding" in op.attributes:
        return None
    perm, users = views[0].perm, context.users(op.results[0])
    inverse = tuple(map(perm.index, range(len(perm))))
    if any(x.perm != perm for x in views) or users != [ops.Transpose(op.results[0], inverse)]:
        return None
    sources = dict(zip(places, (x.x for x in views)))
    first, *rest = op.replace(
        xs=tuple(sources.get(at, x) for at, x in enumerate(op.xs)),
        result_types=(sources[0].type, *op.result_types[1:]),
        attributes=_FEATURE_INDEX.sub(
            lambda found: f"feature_index = {perm[int(found[1])]}", op.attributes
        ),
    ).results
    return [ops.Transpose(first, perm), *rest]
