"""Algebraic simplification of contractions: zeros, scalar factors, padding and distributivity."""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from tensorweld.analysis.value_ranges import range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Dot
from tensorweld.ir.types import DType
from tensorweld.rewrites.algebra.conversions import keeps_values
from tensorweld.rewrites.builders import clone_or_fold, pad_into, slice_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.contraction import Contraction, has_elements
from tensorweld.rewrites.contractions.labels import (
    Extents,
    Labelled,
    arranged,
    cheapest,
    if_profitable,
    peel_view,
)
from tensorweld.rewrites.contractions.monoids import distributes, is_neutral, rounds
from tensorweld.rewrites.costs import SMALL, cost_delta
from tensorweld.rewrites.rule import fed_by, rule

_FULL_PRECISION = (
    "precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
)
_SHORTEST_TILE = 8


def vanishes_by_zero(x: Value, dtype: DType, numerics: Numerics) -> bool:
    """Whether 0 * x is 0. A sum of such terms has no sign of its own."""
    return (
        not rounds(dtype)
        or numerics is Numerics.FAST
        or (numerics.reorders and range_of(x).is_finite)
    )


@rule(Dot, ops.Convolution, benefit=8)
def dot_general_simplify(op: Dot | ops.Convolution, context: Context) -> Value | None:
    """A contraction with zero is zero, if the other operand is finite."""
    for x, y in (op.inputs, op.inputs[::-1]):
        if is_neutral(ops.Add, x) and vanishes_by_zero(y, op.dtype, context.numerics):
            return ops.splat(0, op.type)
    return None


@rule(Dot, needs=Numerics.DEFAULT, aliases=["dot_general_no_contraction_to_mul"])
def dot_general_to_multiply(op: Dot, context: Context) -> Value | None:
    """A contraction of one term is a product."""
    contraction = Contraction.of(op)
    if any(n != 1 for n in contraction.summed.values()) or not op.size:
        return None
    if {x.dtype for x in op.inputs} != {op.dtype}:
        return None
    product = arranged(contraction.lhs, contraction.out) * arranged(
        contraction.rhs, contraction.out
    )
    return product if context.native or cost_delta(op, product, context).ops <= 0 else None


@rule(Dot)
def dot_general_convert(op: Dot, context: Context) -> Value | None:
    """A contraction widens its operands itself."""
    match op:
        case Dot(ops.Convert(x), ops.Convert(y)) if x.dtype is y.dtype and not op.precision:
            same_kind = x.dtype.kind is op.dtype.kind and 8 <= x.dtype.bits < op.dtype.bits
            if same_kind and op.lhs.dtype is op.rhs.dtype is op.dtype and not context.native:
                return op.replace(lhs=x, rhs=y) if keeps_values(x, op.dtype) else None
    return None


def _scale_of(x: Value) -> tuple[Value, Value | None]:
    """x without a scalar factor, and that factor."""
    if isinstance(x, ops.Mul):
        for rest, factor in (x.inputs, x.inputs[::-1]):
            source = peel_view(Labelled(factor, tuple(range(x.rank))))
            if source and source.value.rank == 0:
                return rest, source.value
    return x, None


@rule(Dot)
def factor_scalars_in_dot_general(op: Dot, context: Context) -> Value | None:
    """(s * a) @ b = s * (a @ b), where that scales fewer elements. Two negations cancel."""
    if {x.dtype for x in op.inputs} != {op.dtype}:
        return None
    if isinstance(op.lhs, ops.Neg) and isinstance(op.rhs, ops.Neg) and not op.dtype.is_complex:
        return clone_or_fold(op, (op.lhs.x, op.rhs.x))
    (lhs, left), (rhs, right) = map(_scale_of, op.inputs)
    scale = clone_or_fold(left * right, (left, right)) if left and right else left or right
    if scale is None or not distributes(op.dtype, context.numerics):
        return None
    return if_profitable(op, op.replace(lhs=lhs, rhs=rhs) * ops.broadcast(scale, op.shape), context)


@rule(ops.Add, ops.Sub, aliases=["dot_general_subtract_distributive_simplify"])
@fed_by(Dot)
def dot_general_add_distributive_simplify(op: ops.Add | ops.Sub, context: Context) -> Value | None:
    """a @ b + a @ c = a @ (b + c), and so for a difference, or a shared right operand."""
    x, y = op.inputs
    if not isinstance(x, Dot) or not isinstance(y, Dot) or x.fields[2:] != y.fields[2:]:
        return None
    if not distributes(op.dtype, context.numerics) or {v.dtype for v in x.inputs + y.inputs} != {
        op.dtype
    }:
        return None
    if x.lhs is y.lhs and x.rhs.shape == y.rhs.shape:
        return if_profitable(op, x.replace(rhs=clone_or_fold(op, (x.rhs, y.rhs))), context)
    if x.rhs is y.rhs and x.lhs.shape == y.lhs.shape:
        return if_profitable(op, x.replace(lhs=clone_or_fold(op, (x.lhs, y.lhs))), context)
    return None


def _zero_padding(x: Labelled) -> dict[Hashable, range]:
    """For each label along which x is padded with zeros, the positions that hold its source."""
    pad = x.value
    if not isinstance(pad, ops.Pad) or not is_neutral(ops.Add, pad.fill) or not pad.x.size:
        return {}
    spans = zip(x.labels, pad.low, pad.high, pad.interior, pad.shape)
    return {
        label: range(low, extent - high, gap + 1)
        for label, low, high, gap, extent in spans
        if min(low, high) >= 0 and len(range(low, extent - high, gap + 1)) < extent
    }


def _unpadded(x: Labelled, live: dict[Hashable, range]) -> Value:
    """The part of x at these positions."""
    own, value = _zero_padding(x), x.value
    done = [label in live and own.get(label) == live[label] for label in x.labels]
    if isinstance(value, ops.Pad) and any(done):
        amounts = [tuple(0 if gone else n for n, gone in zip(a, done)) for a in value.fields[2:]]
        value = ops.Pad(value.x, value.fill, *amounts) if any(map(any, amounts)) else value.x
    spans = zip(x.labels, done, value.shape)
    return slice_of(
        value, tuple(range(n) if gone else live.get(at, range(n)) for at, gone, n in spans)
    )


@rule(Dot, needs=Numerics.DEFAULT, aliases=["dot_reshape_pad"])
def pad_dot_general(op: Dot, context: Context) -> Value | None:
    """Zero padding is not multiplied, if what it would meet is finite or is padding too."""
    if not any(isinstance(x, ops.Pad) for x in op.inputs) or not has_elements(op):
        return None
    whole = Contraction.of(op)
    for x, y in ((whole.lhs, whole.rhs), (whole.rhs, whole.lhs)):
        live, others = _zero_padding(x), _zero_padding(y)
        if not vanishes_by_zero(y.value, op.dtype, context.numerics):
            live = {label: span for label, span in live.items() if others.get(label) == span}
        if live:
            small = clone_or_fold(op, (_unpadded(whole.lhs, live), _unpadded(whole.rhs, live)))
            places = tuple(live.get(label, range(n)) for label, n in whole.out.items())
            padded = pad_into(small, ops.scalar(0, op.dtype), places, op.shape)
            if new := if_profitable(op, padded, context):
                return new
    return None


def _as_contractions(op: ops.Reduce, product: Value, context: Context) -> list[Value]:
    """The ways to build the sum of this product, along the op's axes, as a contraction."""
    dtype = product.dtype
    if op.monoid is not ops.Add or not is_neutral(ops.Add, op.inits[0]) or not product.size:
        return []
    if not isinstance(product, ops.Mul) or dtype.is_narrow or dtype.is_bool:
        return []
    out: Extents = {axis: product.shape[axis] for axis in op.kept}
    summed: Extents = {axis: product.shape[axis] for axis in op.axes}
    lhs, rhs = (Labelled(x, tuple(range(product.rank))) for x in product.inputs)
    # Other devices round a contraction's operands unless they are told not to.
    whole = Contraction(lhs, rhs, out, summed, dtype, _FULL_PRECISION if rounds(dtype) else "")
    variants = [whole, *whole.variants(ops.View, ops.Splat)]
    if context.native or product.size > SMALL:
        variants = list(filter(_is_matrix_product, variants))
    return [new for each in variants for new in each.built(context.numerics)]


def _is_matrix_product(contraction: Contraction) -> bool:
    """Whether it reuses both operands. Any other sum fuses better as a reduction, on XLA too."""
    kept = [label for label, extent in contraction.out.items() if extent >= _SHORTEST_TILE]
    pairs = (contraction.lhs, contraction.rhs), (contraction.rhs, contraction.lhs)
    return all(any(at in x.labels and at not in y.labels for at in kept) for x, y in pairs)


@rule(ops.Reduce, needs=Numerics.DEFAULT, benefit=0)
def reduce_mul_to_dot_general(op: ops.Reduce, context: Context) -> Value | None:
    """A sum of products is a contraction, unless each product is rounded to a narrow type."""
    return cheapest(op.results[0], _as_contractions(op, op.xs[0], context), context)


@rule(ops.Reduce, benefit=0)
def split_reduce_add_mul_to_add_dot_general(op: ops.Reduce, context: Context) -> Value | None:
    """The sum of a * b + c * d is the sum of two contractions."""
    x = op.xs[0]
    if not isinstance(x, ops.Add | ops.Sub) or not distributes(x.dtype, context.numerics):
        return None
    pairs = itertools.product(*(_as_contractions(op, term, context) for term in x.inputs))
    return cheapest(op.results[0], [type(x)(*pair) for pair in pairs], context)
