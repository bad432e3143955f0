"""The transfer functions of range analysis for elementwise ops, applied piece by piece."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.analysis import boxes, intervals
from tensorweld.analysis.boxes import AffineExpr, Box
from tensorweld.analysis.facts import Facts, Piece, aligned
from tensorweld.analysis.intervals import Interval
from tensorweld.ir import ops
from tensorweld.ir.node import Value

_MOST_CELLS = 256
_THRESHOLDS = {"LT": (0,), "GE": (0,), "LE": (1,), "GT": (1,), "EQ": (0, 1), "NE": (0, 1)}


def through_elementwise(op: ops.Elementwise, operands: Sequence[Facts]) -> Facts:
    if isinstance(op, ops.Clamp):
        raised = through_elementwise(ops.Max(op.x, op.low), operands[1::-1])
        return through_elementwise(ops.Min(op.x, op.high), (raised, operands[2]))
    if len(operands) == 2 and (divisor := _divisor(op, operands[1].constant)):
        operands = _split_for_division(operands[0], divisor), operands[1]
    operands = aligned(operands)
    cells: list[tuple[Box, tuple[Piece, ...]]] = [(p.box, (p,)) for p in operands[0].pieces]
    for facts in operands[1:]:
        cells = [
            (common, (*found, piece))
            for box, found in cells
            for piece in facts.pieces
            if (common := boxes.intersection(box, piece.box)) is not None
        ]
        if len(cells) > _MOST_CELLS:
            return Facts.uniform(facts.digits, intervals.apply(op, [x.range for x in operands]))
    pieces = [
        _apply(op, part, [piece.restricted(part) for piece in found])
        for box, found in cells
        for part in _parts(op, box, found)
    ]
    return Facts.of(operands[0].digits, pieces)


def _parts(op: ops.Elementwise, box: Box, operands: Sequence[Piece]) -> list[Box]:
    """The box, cut where a comparison or a quotient of affine operands changes."""
    parts = [box]
    if isinstance(op, ops.Compare | ops.Min | ops.Max) and (gap := _difference(*operands)):
        # In a tie the first operand wins, so an index that only touches its bound stays whole.
        wins = "GE" if isinstance(op, ops.Max) else "LE"
        for threshold in _THRESHOLDS[op.direction if isinstance(op, ops.Compare) else wins]:
            parts = [cut for part in parts for cut in gap.shifted(-threshold).cut_at_zero(part)]
    elif isinstance(op, ops.Div | ops.Rem) and (x := operands[0].affine):
        divisor = _divisor(op, _count(op, operands[1]))
        low, high = x.bounds(box)
        # The indices of a rotation cross one multiple of the divisor.
        if divisor and high // divisor == low // divisor + 1 and sum(map(bool, x.steps)) == 1:
            parts = x.shifted(-(high // divisor * divisor)).cut_at_zero(box)
    return parts


def _count(op: ops.Elementwise, piece: Piece) -> int | None:
    known = op.dtype.is_integer and piece.range.low == piece.range.high
    return int(piece.range.low) if known else None


def _difference(x: Piece, y: Piece) -> AffineExpr | None:
    return x.affine.plus(y.affine, -1) if x.affine and y.affine else None


def _apply(op: ops.Elementwise, box: Box, operands: list[Piece]) -> Piece:
    match op, operands:
        case ops.Select(), [condition, yes, no]:
            if condition.range.low or yes == no:
                return yes
            if not condition.range.high:
                return no
            return Piece.of_range(box, _narrowed_choices(op, yes.range, no.range))
        case ops.Compare(), [x, y] if gap := _difference(x, y):
            outcome = intervals.compare(op.direction, Interval(*gap.bounds(box)), Interval(0, 0))
            return Piece.of_range(box, outcome)
        case ops.Min() | ops.Max(), [x, y] if op.dtype.is_integer:
            gap = _difference(x, y)
            low, high = gap.bounds(box) if gap else (x.range.low - y.range.high, math.inf)
            above, below = low >= 0, high <= 0 or x.range.high <= y.range.low
            if above or below:
                return x if (above if isinstance(op, ops.Max) else below) else y
    if affine := _affine(op, box, *operands):
        bounds = affine.bounds(box)
        if op.dtype.is_float and intervals.holds_integers(op.dtype, *bounds):
            return Piece.of_affine(box, affine, real=True)
        shift = intervals.wrap_shift(*bounds, op.dtype) if op.dtype.is_integer else None
        if shift == 0 or (shift is not None and not op.inputs[0].dtype.is_float):
            return Piece.of_affine(box, affine.shifted(shift))
    return Piece.of_range(box, intervals.apply(op, [piece.range for piece in operands]))


def _affine(op: ops.Elementwise, box: Box, *operands: Piece) -> AffineExpr | None:
    """The result in unbounded integers."""
    first, last = operands[0], operands[-1]
    x, y = first.affine, last.affine
    if x is None or y is None:
        return None
    factors = [
        (p.affine, int(q.range.low))
        for p, q in ((first, last), (last, first))
        if p.affine and q.range.low == q.range.high
    ]
    integer = op.dtype.is_integer
    count = _count(op, last)
    match op:
        case ops.Convert():
            return x
        case ops.Add():
            return x.plus(y)
        case ops.Sub():
            return x.plus(y, -1)
        case ops.Mul() if factors and (integer or min(first.range.low, last.range.low) >= 0):
            return factors[0][0].times(factors[0][1])
        case ops.Neg() if integer:
            return x.times(-1)
        case ops.Not() if integer:
            return x.times(-1).shifted(-1)
        case ops.Abs() if first.range.low >= 0:
            return x
        case ops.Rem() if count and first.range.within(1 - count, count - 1):
            return x
        case ops.ShiftLeft() if count is not None and 0 <= count < op.dtype.bits:
            return x.times(1 << count)
    divisor = _divisor(op, count)
    if divisor is None or first.range.low < 0:
        return None
    quotient = AffineExpr(0, tuple(0 if step % divisor else step // divisor for step in x.steps))
    low, high = x.plus(quotient, -divisor).bounds(box)
    if low // divisor != high // divisor:
        return None
    quotient = quotient.shifted(low // divisor)
    return x.plus(quotient, -divisor) if isinstance(op, ops.Rem | ops.And) else quotient


def _divisor(op: ops.Elementwise, operand: int | None) -> int | None:
    """What the op divides a small natural number by, to keep the quotient or the remainder."""
    if operand is None or operand <= 0 or not op.dtype.is_integer:
        return None
    match op:
        case ops.Div() | ops.Rem():
            return operand
        case ops.And() if operand & operand + 1 == 0:
            return operand + 1
        case ops.ShiftRightLogical() if operand < op.dtype.bits:
            return 1 << operand
        case ops.ShiftRightArithmetic() if operand < op.dtype.bits and op.dtype.is_signed:
            return 1 << operand
    return None


def _split_for_division(x: Facts, divisor: int) -> Facts:
    """Split digits so that each adds either to the quotient or to the remainder."""
    affine = x.pieces[0].affine
    if affine is None:
        return x
    steps = iter(affine.steps)

    def split(extent: int) -> tuple[int, ...]:
        period = divisor // math.gcd(divisor, next(steps))
        fits = 1 < period < extent and extent % period == 0
        return (extent // period, period) if fits else (extent,)

    return x.on(tuple(boxes.flatten(map(split, digits)) for digits in x.digits))


def _offset_from(value: Value, base: Value) -> int | None:
    match value:
        case ops.Add(x, ops.Splat() as amount) | ops.Add(ops.Splat() as amount, x) if x is base:
            return int(amount.value)
    return 0 if value is base else None


def _narrowed_choices(op: ops.Select, yes: Interval, no: Interval) -> Interval:
    """The range of a select. In `where(i < 0, i + n, i)`, each choice sees only a part of i."""
    match op.condition:
        case ops.Compare(x, ops.Splat() as bound, "LT" | "LE" | "GT" | "GE" as direction) if (
            x.dtype.is_integer
        ):
            split = int(bound.value) + _THRESHOLDS[direction][0]
            choices = [(op.if_true, yes), (op.if_false, no)]
            (lower, below), (upper, above) = choices if direction[0] == "L" else choices[::-1]
            least, most = x.dtype.limits
            # The sums must not wrap on the side of the split that is chosen.
            if (shift := _offset_from(lower, x)) is not None and 0 <= shift <= most - split + 1:
                top = split - 1 + shift
                below = Interval(min(below.low, top), min(below.high, top))
            if (shift := _offset_from(upper, x)) is not None and least - split <= shift <= 0:
                above = Interval(max(above.low, split + shift), max(above.high, split + shift))
            return intervals.hull((below, above))
    return intervals.hull((yes, no))
