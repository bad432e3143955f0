"""Elementwise ops on pads, concatenations and static updates, taken piece by piece."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorweld.analysis.boxes import Box, intersection
from tensorweld.analysis.piecewise import Origin, Piece, bounds, visible
from tensorweld.analysis.windows import shape_of, whole, with_axis
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Concat, DynamicUpdateSlice, Elementwise, Pad
from tensorweld.rewrites.builders import clone_or_fold, pad_into
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import cost_delta, improves
from tensorweld.rewrites.folding import is_constant
from tensorweld.rewrites.movement.piecewise_builder import (
    MOST_PIECES,
    behind_view,
    dies_with_its_user,
    fill_of,
    pieces_of,
    rebuilt_from_pieces,
    value_of,
)
from tensorweld.rewrites.movement.slice_producers import places_of
from tensorweld.rewrites.rule import fed_by, rule

_MOST_TERMS = 1024


def _deciding_operand(op: Elementwise, fills: Sequence[Value | None], loose: bool) -> int | None:
    """The operand that op returns as it is, given these scalars. `loose` ignores NaN and -0."""
    if op.dtype.is_complex:
        return None
    exact_zero = loose or not op.dtype.is_float
    for at, fill in enumerate(fills):
        if not isinstance(fill, ops.Splat):
            continue
        zero, one = fill.value == 0, fill.value == 1
        negative_zero = zero and any(fill.bits)
        match op:
            case ops.Select() if at == 0:
                return 1 if one else 2
            case ops.And() | ops.Or() if zero or op.dtype.is_bool:
                return at if zero == isinstance(op, ops.And) else 1 - at
            case ops.Mul() if one or (zero and exact_zero):
                return at if zero else 1 - at
            case ops.Add() | ops.Xor() if zero and (exact_zero or negative_zero):
                return 1 - at
            case ops.Sub() if at == 1 and zero and (exact_zero or not negative_zero):
                return 0
            case ops.Div() if one if at else zero and loose and op.dtype.is_float:
                return 0
    return None


def _cells(op: Elementwise, context: Context) -> list[tuple[Box, tuple[Origin, ...]]] | None:
    """The boxes in which each operand has one origin, later ones on top."""
    cells: list[tuple[Box, tuple[Origin, ...]]] = [(whole(op.shape), ())]
    for x in op.inputs:
        pieces = pieces_of(x, context, 2) or ()
        pairs = itertools.product(cells, pieces)
        cells = [
            (box, (*origins, origin))
            for (first, origins), (second, origin) in pairs
            if (box := intersection(first, second)) is not None
        ]
        if not 0 < len(cells) <= MOST_PIECES:
            return None
    return cells


def _distributed(op: Elementwise, context: Context, loose: bool = False) -> Value | None:
    """The op piece by piece, if on some piece it has nothing to compute."""
    if op.size <= 1 or not any(dies_with_its_user(x, context) for x in op.inputs):
        return None
    if (cells := _cells(op, context)) is None:
        return None
    shown = visible(cells)
    found: dict[tuple[Origin, ...], Origin] = {}
    for origins in shown:
        fills = [origin.source if origin.shift is None else None for origin in origins]
        if all(fills):
            found[origins] = Origin(clone_or_fold(op, filter(None, fills)), None)
        elif (at := _deciding_operand(op, fills, loose)) is not None:
            found[origins] = origins[at]
    if not found and not any(all(is_constant(o.source) for o in origins) for origins in shown):
        return None
    pieces: list[Piece] = []
    for box, origins in cells:
        if origins in found:
            pieces.append((box, found[origins]))
        elif origins in shown:
            place = bounds(shown[origins])
            part = clone_or_fold(op, (value_of(origin, place) for origin in origins))
            if inside := intersection(box, place):
                pieces.append((inside, Origin(part, tuple(-span.start for span in place))))
    return rebuilt_from_pieces(op, pieces, context)


def _inside_padding(op: Elementwise, context: Context) -> Value | None:
    """f(pad(a, p), pad(b, q)) = pad(f(a, b), f(p, q)), when both pad alike, gaps included."""
    pads = [x for x in op.inputs if isinstance(x, Pad)]
    if not pads or not all(isinstance(x, Pad) or fill_of(x) for x in op.inputs):
        return None
    first = pads[0]
    if any(places_of(x) != places_of(first) for x in pads) or not 0 < first.x.size < op.size:
        return None
    fills = [x.fill if isinstance(x, Pad) else fill_of(x) or x for x in op.inputs]
    pairs = zip(op.inputs, fills)
    inner = clone_or_fold(
        op, (x.x if isinstance(x, Pad) else ops.broadcast(c, first.x.shape) for x, c in pairs)
    )
    new: Value = first.replace(x=inner, fill=clone_or_fold(op, fills))
    return new if improves(op, new, context) else None


def _interleaved(op: Elementwise, context: Context) -> Value | None:
    """f(pad(a, c), pad(b, c)) = f(a and b in one tensor, c), if f commutes and they lie apart."""
    fills = {x.fill if isinstance(x, Pad) else None for x in op.inputs}
    if not op.commutative or len(fills) > 1 or not (fill := fills.pop()) or not op.size:
        return None
    cells, constant = _cells(op, context) or [], Origin(fill, None)
    shown = visible(cells)
    if not shown or not all(constant in origins for origins in shown) or op.dtype.is_complex:
        return None
    pieces = [(box, pair[pair[0] == constant]) for box, pair in cells if pair in shown]
    return rebuilt_from_pieces(
        op, pieces, context, lambda x: op.with_operands([x, ops.broadcast(fill, op.shape)])
    )


def _has(op: Elementwise, *kinds: type[Value]) -> bool:
    return any(isinstance(behind_view(x), kinds) for x in op.inputs)


_ZERO_PADDING_RULES = (
    "binop_pad_to_concat_add",
    "div_zero_pad",
    "no_nan_mul_zero_pad",
    "zero_product_reshape_pad",
)


@rule(
    Elementwise,
    aliases=[
        *(f"binop_pad_pad_{op}" for op in ("add", "subtract", "mul", "div", "min", "max")),
        *(f"binop_const_pad_{op}" for op in ("add", "subtract", "mul", "div")),
        *(f"unary_pad_push_{op}" for op in ("convert", "tanh", "exp", "exp2")),
        *("binop_const_reshape_pad", "binop_pad_to_concat_mul", "and_pad_pad", "mul_zero_pad"),
        *("binop_binop_pad_pad_add", "binop_binop_pad_pad_mul", "select_pad"),
        *_ZERO_PADDING_RULES,
    ],
)
@fed_by(Pad, ops.Reshape, ops.Transpose)
def elementwise_pad(op: Elementwise, context: Context) -> Value | None:
    """An elementwise op on padding is computed once, on the fill."""
    if not _has(op, Pad):
        return None
    strategies = _inside_padding, _interleaved, _distributed
    found = [new for strategy in strategies if (new := strategy(op, context))]
    return min(found, key=lambda new: cost_delta(op, new, context), default=None)


@rule(Elementwise, aliases=["concat_push_binop_add", "concat_push_binop_mul", "convert_concat"])
@fed_by(Concat, DynamicUpdateSlice, ops.Reshape, ops.Transpose)
def elementwise_concat(op: Elementwise, context: Context) -> Value | None:
    """An elementwise op goes into a concatenation or update, where some parts are constant."""
    fits = _has(op, Concat, DynamicUpdateSlice) and not _has(op, Pad)
    return _distributed(op, context) if fits else None


@rule(
    ops.Add,
    ops.Sub,
    ops.Mul,
    ops.Div,
    needs=Numerics.FAST,
    aliases=[*_ZERO_PADDING_RULES, "add_pad_pad_to_concat"],
)
@fed_by(Pad, Concat, ops.Reshape, ops.Transpose)
def mul_zero_pad(op: Elementwise, context: Context) -> Value | None:
    """Zero padding adds nothing and multiplies to zero, though x * 0 may be NaN or -0."""
    fits = op.dtype.is_float and _has(op, Pad, Concat)
    return _distributed(op, context, loose=True) if fits else None


def _padded_terms(op: ops.Add, context: Context) -> list[Pad] | None:
    """The terms of a sum, if all are padded with one zero and without gaps."""
    terms: list[Pad] = []
    pending = list(op.inputs)
    while pending and len(terms) + len(pending) <= _MOST_TERMS:
        x = pending.pop()
        if isinstance(x, ops.Add) and context.used_once(x):
            pending += x.inputs
        elif isinstance(x, Pad) and x.x.size and min(x.low + x.high) >= 0 and not any(x.interior):
            if terms and (
                x.fill is not terms[0].fill or intersection(*map(places_of, (x, terms[-1])))
            ):
                return None
            terms.append(x)
        else:
            return None
    is_zero = not pending and isinstance(fill := terms[0].fill, ops.Splat) and fill.value == 0
    return terms if is_zero else None


@rule(ops.Add)
@fed_by(Pad)
def add_pad_pad_to_concat(op: ops.Add, context: Context) -> Value | None:
    """A sum of parts that were padded to lie apart, as gradients of slices are, is their join."""
    if op.size <= 1 or not any(isinstance(x, Pad) for x in op.inputs):
        return None
    context.users(op)  # waits for the backward sweep, which meets the whole sum first
    if (terms := _padded_terms(op, context)) is None:
        return None
    terms.sort(key=lambda term: term.low)
    boxes, fill = [places_of(term) for term in terms], terms[0].fill
    around = bounds(boxes)
    axes = [axis for axis, span in enumerate(around) if any(box[axis] != span for box in boxes)]
    if len(axes) != 1:
        return None
    (axis,) = axes
    parts, end = [], around[axis].start
    for term, box in zip(terms, boxes):
        if (gap := box[axis].start - end) < 0:
            return None
        parts += [ops.broadcast(fill, shape_of(with_axis(box, axis, range(gap))))] * (gap > 0) + [
            term.x
        ]
        end = box[axis].stop
    joined: Value = Concat(tuple(parts), axis)
    if not op.dtype.is_integer:
        joined += ops.broadcast(fill, joined.shape)  # which turns -0 into 0
    new = pad_into(joined, fill, around, op.shape)
    delta = cost_delta(op, new, context)
    return (
        new if max(delta.work, delta.copied) <= 0 and (context.native or delta.ops <= 0) else None
    )
