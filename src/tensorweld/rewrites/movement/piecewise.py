"""Pads, concatenations and static updates of one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld.analysis.piecewise import Piece
from tensorweld.analysis.windows import whole
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Concat, DynamicUpdateSlice, Pad
from tensorweld.rewrites.builders import pad_into
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import is_no_worse, leads_to_work
from tensorweld.rewrites.movement.piecewise_builder import (
    JOINS,
    MOST_PIECES,
    behind_view,
    fill_of,
    pieces_of,
    rebuilt_from_pieces,
)
from tensorweld.rewrites.movement.slice_producers import places_of, slice_producer
from tensorweld.rewrites.rule import Rule, rule


@rule(Pad, benefit=16)
def pad_simplify(op: Pad) -> Value | None:
    """A pad that adds nothing is its operand, and a pad of nothing is its fill."""
    if not op.x.size:
        return ops.broadcast(op.fill, op.shape)
    if min(op.low + op.high, default=0) < 0:
        return None
    return pad_into(op.x, op.fill, places_of(op), op.shape)


@rule(Pad, benefit=16)
def negative_pad_to_slice(op: Pad, context: Context) -> Value | None:
    """Negative padding is a slice, which can go on to shrink what makes the operand."""
    if not op.size or min(op.low + op.high, default=0) >= 0:
        return None
    new = slice_producer(op, whole(op.shape))
    is_profitable = new and (context.native or leads_to_work(op.x) or is_no_worse(op, new, context))
    return new if is_profitable else None


@rule(Pad, benefit=15)
def pad_pad(op: Pad) -> Value | None:
    """Two pads with one fill are one, if the inner one cuts nothing off."""
    inner = op.x
    if not isinstance(inner, Pad) or inner.fill is not op.fill or not inner.x.size:
        return None
    if min(inner.low + inner.high, default=0) < 0:
        return None
    pairs = zip(places_of(op), places_of(inner))
    places = tuple(outer[own.start : own.stop : own.step] for outer, own in pairs)
    low = tuple(span[0] for span in places)
    high = tuple(extent - 1 - span[-1] for span, extent in zip(places, op.shape))
    return Pad(inner.x, op.fill, low, high, tuple(span.step - 1 for span in places))


_Test = Callable[[Value], object]
_OPERAND_TESTS: dict[type[Value], list[_Test]] = {}


def _ends_a_long_series(op: Value) -> bool:
    """Its pieces are too many to cost at each step. `dus_dus_adjacent` shortens such a series."""
    for _ in range(MOST_PIECES - 1):
        if not isinstance(op, DynamicUpdateSlice):
            return False
        op = op.x
    return True


def _is_shortest(op: Value, pieces: Sequence[Piece]) -> bool:
    """Unrelated parts side by side, perhaps padded across the row, have no shorter form."""
    row = op.x if isinstance(op, Pad) else op
    if not isinstance(row, Concat) or any(isinstance(behind_view(x), JOINS) for x in row.parts):
        return False
    if isinstance(op, Pad):
        pieces = pieces[1:]
        if op.shape[row.axis] != row.shape[row.axis] or min(op.low + op.high) < 0:
            return False
    origins, everything = {origin for _, origin in pieces}, whole(op.shape)
    return len(origins) == len(row.parts) > 1 and not any(o.reaches(everything) for o in origins)


def _rejoined(op: Value, context: Context, always: int) -> Value | None:
    for depth in MOST_PIECES, always:
        if pieces := pieces_of(op, context, depth, always):
            stays = pieces[0][1].source is op or _is_shortest(op, pieces)
            return None if stays else rebuilt_from_pieces(op, pieces, context)
    return None


def _join_rule(name: str, kind: type[Value], fits: _Test, what: str, *aliases: str) -> Rule:
    """An op belongs to the first rule for its kind that one of its operands fits."""
    earlier = tuple(_OPERAND_TESTS.setdefault(kind, []))
    _OPERAND_TESTS[kind].append(fits)

    def rejoin(op: Value, context: Context) -> Value | None:
        operands = [behind_view(x) for x in op.inputs if x.rank]
        if not any(map(fits, operands)) or any(test(x) for test in earlier for x in operands):
            return None
        if _ends_a_long_series(op) or not op.size:
            return None
        # An update may hide so much of a join that it is shorter without it, though the join stays.
        shared = isinstance(op, DynamicUpdateSlice) and isinstance(op.x, Pad | Concat)
        shared = shared and not context.used_once(op.inputs[0])
        return _rejoined(op, context, 1) or (_rejoined(op, context, 2) if shared else None)

    rejoin.__doc__ = f"{what} is rebuilt from its pieces with fewer ops."
    return rule(kind, name=name, aliases=aliases)(rejoin)


def _is(*kinds: type[Value]) -> _Test:
    return lambda x: isinstance(x, kinds)


_join_rule("concat_pad", Concat, _is(Pad), "A concatenation of pads", "concat_multipad")
_join_rule("concat_to_pad", Concat, fill_of, "A concatenation with constant edges")
_join_rule(
    "concat_concat_axis_swap",
    Concat,
    _is(Concat, DynamicUpdateSlice),
    "A concatenation of blocks",
    "concat_concat_to_dus",
)
_join_rule("concat_to_onedim_dus", Concat, _is(ops.Slice), "A tensor with its middle replaced")
_join_rule(
    "pad_concat_to_concat_pad",
    Pad,
    _is(Pad, Concat, DynamicUpdateSlice),
    "A pad of joined parts",
    "pad_reshape_pad",
)
_join_rule(
    "dus_pad",
    DynamicUpdateSlice,
    lambda x: isinstance(x, Pad) or fill_of(x),
    "An update of a constant or a pad",
    "dus_to_dynamic_pad",
)
_join_rule("dus_concat", DynamicUpdateSlice, _is(Concat), "An update of a concatenation")
_join_rule(
    "dus_dus_concat",
    DynamicUpdateSlice,
    _is(DynamicUpdateSlice),
    "A series of updates",
    "dusdus_to_duspad",
)
_join_rule(
    "dynamic_update_to_concat",
    DynamicUpdateSlice,
    _is(Value),
    "An update",
    "dus_to_concat",
)
