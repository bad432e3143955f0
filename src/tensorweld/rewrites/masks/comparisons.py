"""Comparisons: of equal or boolean operands, through monotone ops, negated, and in pairs."""

from __future__ import annotations

import functools
import itertools
import math

from tensorweld.analysis.intervals import MIRRORED
from tensorweld.analysis.value_ranges import facts_of, range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Compare, Splat
from tensorweld.ir.types import DType
from tensorweld.rewrites.algebra.conversions import keeps_values
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.folding import try_fold
from tensorweld.rewrites.rule import fed_by, rule

# A comparison is the set of outcomes on which it holds.
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
ORDERED = LESS | EQUAL | GREATER
OUTCOMES = {
    "LT": LESS,
    "LE": LESS | EQUAL,
    "EQ": EQUAL,
    "GE": GREATER | EQUAL,
    "GT": GREATER,
    "NE": LESS | GREATER | UNORDERED,
}


def _possible(op: Compare) -> int:
    unordered = not op.total_order and (range_of(op.x).nan or range_of(op.y).nan)
    return (EQUAL if op.x is op.y else ORDERED) | UNORDERED * unordered


def _holding_on(op: Compare, outcomes: int, possible: int) -> Value | None:
    """The comparison of op's operands that holds on just these of the possible outcomes."""
    outcomes &= possible
    if outcomes in (0, possible):
        return ops.splat(bool(outcomes), op.type)
    matching = (name for name, own in OUTCOMES.items() if own & possible == outcomes)
    direction = next(matching, None)
    return op.replace(direction=direction) if direction else None


def negation(mask: Value) -> Value | None:
    """`not mask` in no more ops than the mask itself has, if there is such a form."""
    match mask:
        case ops.Not(x):
            return x
        case Compare() if not mask.x.dtype.is_complex or mask.direction in ("EQ", "NE"):
            return _holding_on(mask, ~OUTCOMES[mask.direction], _possible(mask))
    return None


@rule(Compare, benefit=13, aliases=["compare_op_canon"])
def compare_self(op: Compare) -> Value | None:
    """x equals itself, unless it is NaN."""
    new = _holding_on(op, OUTCOMES[op.direction], _possible(op)) if op.x is op.y else None
    return new if isinstance(new, Splat) and not op.x.dtype.is_complex else None


@rule(Compare, needs=Numerics.FAST, aliases=["no_nan_compare_abs"])
def no_nan_compare_simplify(op: Compare) -> Value | None:
    """With no NaN about, x equals itself, and bounds decide a comparison."""
    if op.x is op.y:
        return _holding_on(op, OUTCOMES[op.direction], EQUAL)
    if not op.x.dtype.is_float or op.total_order:
        return None
    x, y = range_of(op.x), range_of(op.y)
    possible = LESS * (x.low < y.high) | GREATER * (x.high > y.low)
    possible |= EQUAL * (x.low <= y.high and y.low <= x.high)
    new = _holding_on(op, OUTCOMES[op.direction], possible)
    return new if isinstance(new, Splat) else None


@rule(ops.Not)
def not_compare(op: ops.Not, context: Context) -> Value | None:
    """not (a < b) is a >= b, unless one of them may be NaN."""
    return negation(op.x) if isinstance(op.x, Compare) and context.used_once(op.x) else None


def two_valued(value: Value) -> tuple[Value, Splat, Splat] | None:
    """A mask, and the constants that the value is where that holds and where it does not."""
    match value:
        case ops.Select(mask, Splat() as yes, Splat() as no):
            return mask, yes, no
        case ops.Convert(mask) if mask.dtype.is_bool:
            return mask, ops.splat(1, value.type), ops.splat(0, value.type)
    return None


@rule(Compare, benefit=3, aliases=["compare_ext"])
def compare_bool_const(op: Compare) -> Value | None:
    """Comparing a mask, or what it chooses, with a constant gives the mask or its negation."""
    if not isinstance(op.y, Splat):
        return None
    found = two_valued(op.x)
    if op.x.dtype.is_bool:
        found = op.x, ops.splat(True, op.type), ops.splat(False, op.type)
    if not found:
        return None
    yes, no = (try_fold(op.replace(x=choice)) for choice in found[1:])
    assert isinstance(yes, Splat)
    return yes if yes is no else found[0] if yes.value else ~found[0]


def _before_conversion(value: Value, dtype: DType) -> Value | None:
    match value:
        case ops.Convert(x) if x.dtype is dtype and keeps_values(x, value.dtype):
            return x
        case Splat():
            narrow = try_fold(ops.Convert(value, dtype))
            assert isinstance(narrow, Splat)
            normal = range_of(narrow).low == range_of(narrow).high
            return narrow if normal and narrow.value == value.value else None
    return None


@rule(Compare)
@fed_by(ops.Convert)
def compare_convert(op: Compare, context: Context) -> Value | None:
    """Operands compare alike before a conversion that changes no value."""
    if not isinstance(op.x, ops.Convert) or op.total_order or op.x.dtype.is_complex:
        return None
    if not keeps_values(op.x.x, op.x.dtype) or not (y := _before_conversion(op.y, op.x.x.dtype)):
        return None
    saves = not isinstance(y, Splat) or context.used_once(op.x)
    return Compare(op.x.x, y, op.direction) if saves else None


@rule(Compare)
@fed_by(ops.Abs)
def compare_abs(op: Compare) -> Value | None:
    """|x| is zero where x is, and a float's is never less."""
    match op:
        case Compare(ops.Abs(x), Splat() as zero) if zero.value == 0 and x.dtype is zero.dtype:
            direction = "EQ" if op.direction == "LE" and x.dtype.is_float else op.direction
            if direction in ("EQ", "NE") and not op.total_order:
                return Compare(x, zero, direction)
    return None


@rule(Compare)
@fed_by(ops.Neg)
def compare_negate_const_simplify(op: Compare, context: Context) -> Value | None:
    """-x < c is x > -c, and -x < -y is x > y. The least integer is its own negation."""
    if not isinstance(op.x, ops.Neg) or op.total_order or op.x.dtype.is_complex:
        return None
    negated = try_fold(-op.y) if isinstance(op.y, Splat) else None
    y = op.y.x if isinstance(op.y, ops.Neg) else negated
    if y is None or not context.used_once(op.x):
        return None
    if y.dtype.is_integer and op.direction not in ("EQ", "NE"):
        least = min(range_of(op.x.x).low, range_of(y).low)
        if least == y.dtype.limits[0] or not y.dtype.is_signed:
            return None
    return Compare(op.x.x, y, MIRRORED[op.direction])


def _as_line(value: Value) -> tuple[Value, int, int] | None:
    """x, a factor and a term, of which the value is `x * factor + term` before it wraps."""
    match value:
        case ops.Add(x, Splat(value=term)):
            return x, 1, term
        case ops.Sub(x, Splat(value=term)):
            return x, 1, -term
        case ops.Sub(Splat(value=term), x):
            return x, -1, term
        case ops.Mul(x, Splat(value=factor)) if factor:
            return x, factor, 0
    return None


@rule(Compare, aliases=["compare_subtract_const_simplify", "compare_mul"])
def compare_cleanup(op: Compare, context: Context) -> Value | None:
    """x + a < b is x < b - a, and so for a product or a difference, where no integer wraps."""
    dtype, equality = op.x.dtype, op.direction in ("EQ", "NE")
    if not dtype.is_integer or not isinstance(op.y, Splat) or not context.used_once(op.x):
        return None
    if not (line := _as_line(op.x)):
        differs = isinstance(op.x, ops.Sub | ops.Xor) and equality and op.y.value == 0
        return Compare(op.x.inputs[0], op.x.inputs[1], op.direction) if differs else None
    x, factor, term = line
    bound = op.y.value - term
    if equality and abs(factor) == 1:
        return Compare(x, ops.splat(bound * factor, x.type), op.direction)
    least, most = dtype.limits
    if not all(least <= end * factor + term <= most for end in range_of(x)[:2]):
        return None
    direction = op.direction if factor > 0 else MIRRORED[op.direction]
    quotient, inexact = bound // factor, bool(bound % factor)
    quotient += inexact and direction in ("LT", "GE")
    if (inexact and equality) or not least <= quotient <= most:
        return None
    return Compare(x, ops.splat(quotient, x.type), direction)


_LONGEST_CHAIN = 8
_LOGIC = {ops.And: int.__and__, ops.Or: int.__or__, ops.Xor: int.__xor__}


def _same_operands(op: ops.Binary, a: Compare, b: Compare) -> Value | None:
    if a.total_order != b.total_order or {a.x, a.y} != {b.x, b.y}:
        return None
    other = OUTCOMES[b.direction if b.x is a.x else MIRRORED[b.direction]]
    return _holding_on(a, _LOGIC[type(op)](OUTCOMES[a.direction], other), _possible(a))


def _constant_bounds(op: ops.Binary, a: Compare, b: Compare) -> Value | None:
    """Both compare one integer with a constant, so each changes only next to its constant."""
    if a.x is not b.x or not a.x.dtype.is_integer:
        return None
    if not isinstance(a.y, Splat) or not isinstance(b.y, Splat):
        return None
    least, most = range_of(a.x)[:2]
    bounds = a.y.value, b.y.value
    near = sorted({min(max(bound + step, least), most) for bound in bounds for step in (-1, 0, 1)})

    def table(bound: int, direction: str) -> int:
        outcomes = (LESS if x < bound else GREATER if x > bound else EQUAL for x in near)
        return sum(bool(outcome & OUTCOMES[direction]) << at for at, outcome in enumerate(outcomes))

    wanted = _LOGIC[type(op)](table(bounds[0], a.direction), table(bounds[1], b.direction))
    if wanted in (0, (1 << len(near)) - 1):
        return ops.splat(bool(wanted), op.type)
    forms = [(bounds[0], a.direction), (bounds[1], b.direction)]
    forms += [(bound, direction) for bound in (*bounds, *near) for direction in OUTCOMES]
    for bound, direction in forms:
        # A bound at the edge of `near` would also speak of the values beyond it.
        covered = {min(max(bound + step, least), most) for step in (-1, 0, 1)} <= set(near)
        if covered and table(bound, direction) == wanted:
            return Compare(a.x, ops.splat(bound, a.x.type), direction)
    return None


def _terms(op: ops.Binary, context: Context) -> list[Value]:
    """The operands of a short chain of this op whose links nothing else uses."""
    terms: list[Value] = []
    pending = [op.y, op.x]
    while pending:
        term = pending.pop()
        is_link = type(term) is type(op) and len(terms) + len(pending) < _LONGEST_CHAIN
        if is_link and context.used_once(term):
            pending += term.inputs[::-1]
        else:
            terms.append(term)
    return terms


@rule(
    ops.And,
    ops.Or,
    ops.Xor,
    benefit=2,
    aliases=["common_compare_expression_rewrite", "reshuffle_ands_compares"],
)
def merge_comparisons(op: ops.Binary, context: Context) -> Value | None:
    """Two comparisons of the same operands, or of one integer with constants, may be one."""
    terms = _terms(op, context) if op.dtype.is_bool else []
    for (first, a), (second, b) in itertools.combinations(enumerate(terms), 2):
        if not isinstance(a, Compare) or not isinstance(b, Compare) or a.x.dtype.is_complex:
            continue
        if merged := _same_operands(op, a, b) or _constant_bounds(op, a, b):
            terms[first] = merged
            del terms[second]
            return functools.reduce(type(op), terms)
    return None


@rule(ops.And, ops.Or)
def reshuffle_ands_compares(op: ops.And | ops.Or, context: Context) -> Value | None:
    """(i < a) and (i < b) is i < min(a, b), for integers."""
    a, b = op.x, op.y
    if not isinstance(a, Compare) or not isinstance(b, Compare) or not a.x.dtype.is_integer:
        return None
    if a.direction != b.direction or a.direction in ("EQ", "NE"):
        return None
    if not context.used_once(a) or not context.used_once(b):
        return None
    lower = (a.direction[0] == "L") == isinstance(op, ops.And)
    # An extremum of iotas would hide the box that each comparison bounds.
    if a.x is b.x and facts_of(a.y).is_uniform and facts_of(b.y).is_uniform:
        return Compare(a.x, (ops.Min if lower else ops.Max)(a.y, b.y), a.direction)
    if a.y is b.y and facts_of(a.x).is_uniform and facts_of(b.x).is_uniform:
        return Compare((ops.Max if lower else ops.Min)(a.x, b.x), a.y, a.direction)
    return None


@rule(ops.And, benefit=2)
def floor_divide_sign_test(op: ops.And) -> Value | None:
    """The sign test of a floor division by a positive number is `remainder < 0`."""
    for signs, remains in ((op.x, op.y), (op.y, op.x)):
        match signs, remains:
            case (
                Compare(ops.Sign(x), Splat(value=1), "NE"),
                Compare(ops.Rem(dividend) as remainder, Splat(value=0), "NE"),
            ) if x is dividend and x.dtype.is_integer:
                return remainder < 0
    return None


def _before_canonical(key: Value) -> Value | None:
    """The float whose NaNs and zeros were made positive, for a sort's order."""
    match key:
        case ops.Select(
            Compare(x, y, "NE", False),
            Splat() as nan,
            ops.Select(Compare(z, Splat(value=0), "EQ", False), Splat() as zero, w),
        ) if x is y is z is w and not any(zero.bits):
            return x if math.isnan(nan.value) and math.copysign(1, nan.value) > 0 else None
    return None


@rule(Compare, benefit=4)
@fed_by(ops.Select)
def compare_sort_keys(op: Compare) -> Value | None:
    """The order of `searchsorted`, in which NaN is greatest, needs no total-order comparison."""
    x, y = map(_before_canonical, op.inputs)
    if not (op.total_order and x and y) or op.direction in ("EQ", "NE"):
        return None
    if not op.rank and isinstance(x, Parameter) and isinstance(y, Parameter):
        return None  # a sort's comparator, which legalization must recognize
    low, high = (x, y) if op.direction in ("LT", "LE") else (y, x)
    if op.direction in ("LE", "GE"):
        return (low <= high) | high.ne(high)
    return ~(low >= high) & low.eq(low)
