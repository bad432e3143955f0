"""Selects that choose nothing, repeat a choice, or are another op."""

from __future__ import annotations

from tensorweld.analysis.value_ranges import facts_of, range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Compare, Select, Splat
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import cost_delta
from tensorweld.rewrites.folding import try_fold
from tensorweld.rewrites.masks.comparisons import EQUAL, LESS, OUTCOMES, negation, two_valued
from tensorweld.rewrites.rule import fed_by, rule


@rule(Select, benefit=16, aliases=["select_simplify"])
def select_op_canon(op: Select) -> Value | None:
    """A select whose condition is known, or whose choices are the same, is that choice."""
    known = 1 if op.if_true is op.if_false else facts_of(op.condition).constant
    return None if known is None else op.if_true if known else op.if_false


@rule(Select, benefit=4)
def not_select_simplify(op: Select) -> Value | None:
    """Negating the condition swaps the choices."""
    negated = isinstance(op.condition, ops.Not)
    return Select(op.condition.inputs[0], op.if_false, op.if_true) if negated else None


def _implied(mask: Value, condition: Value, holds: bool) -> bool | None:
    """What the mask is wherever the condition is `holds`."""
    if mask is condition:
        return holds
    if negation(mask) is condition or mask is negation(condition):
        return not holds
    deciding, decided = (ops.And, ops.Or) if holds else (ops.Or, ops.And)
    if isinstance(condition, deciding) and mask in condition.inputs:
        return holds
    return holds if isinstance(mask, decided) and condition in mask.inputs else None


def _given(value: Value, condition: Value, holds: bool) -> Value:
    """The value as it is wherever the condition is `holds`."""
    known = _implied(value.condition, condition, holds) if isinstance(value, Select) else None
    return value if known is None else value.inputs[1 if known else 2]


@rule(Select, benefit=3, aliases=["select_select_neg_cond"])
def select_select_same_cond(op: Select) -> Value | None:
    """Within a choice, a select that the outer condition decides is its own choice."""
    mask, yes, no = op.inputs
    return Select(mask, _given(yes, mask, True), _given(no, mask, False))


@rule(Select)
def select_known_predicate_operand(op: Select, context: Context) -> Value | None:
    """Within each choice, the condition and the selects on it are known and fold."""

    def knowing(x: Value, holds: bool) -> Value:
        known = _implied(x, op.condition, holds) if x.dtype.is_bool else None
        return _given(x, op.condition, holds) if known is None else ops.splat(known, x.type)

    def informed(choice: Value, holds: bool) -> Value:
        if choice.dtype.is_bool and (new := knowing(choice, holds)) is not choice:
            return new
        if not isinstance(choice, ops.Elementwise):
            return choice
        new = choice.with_operands([knowing(x, holds) for x in choice.inputs])
        return new if new is not choice and context.used_once(choice) else choice

    return Select(op.condition, informed(op.if_true, True), informed(op.if_false, False))


@rule(Select)
def select_select_common_branch(op: Select, context: Context) -> Value | None:
    """where(p, where(q, a, b), b) is where(p and q, a, b), and so for `or`."""
    match op:
        case Select(p, Select(q, a, b) as inner, c) if b is c and context.used_once(inner):
            return Select(p & q, a, b)
        case Select(p, c, Select(q, a, b) as inner) if a is c and context.used_once(inner):
            return Select(p | q, a, b)
    return None


@rule(Select, benefit=2)
def select_to_logical(op: Select) -> Value | None:
    """A select of booleans, one of them constant, is logic. One of 1 and 0 is a conversion."""
    mask, yes, no = op.inputs
    if not op.dtype.is_bool:
        one_or_zero = (yes, no) == (ops.splat(1, op.type), ops.splat(0, op.type))
        return ops.Convert(mask, op.dtype) if one_or_zero and op.dtype.bits >= 8 else None
    match yes, no:
        case Splat(value=True), Splat(value=False):
            return mask
        case Splat(value=False), Splat(value=True):
            return ~mask
        case Splat(value=True), _:
            return mask | no
        case _, Splat(value=False):
            return mask & yes
        case Splat(value=False), _:
            return ~mask & no
        case _, Splat(value=True):
            return ~mask | yes
    return None


def _extremum(op: Select, exact: bool) -> Value | None:
    """The select as one of its choices, or as their minimum or maximum."""
    test, yes, no = op.inputs
    if not isinstance(test, Compare) or {test.x, test.y} != {yes, no} or op.dtype.is_complex:
        return None
    outcomes = OUTCOMES[test.direction]
    greater = bool(outcomes & LESS) != (yes is test.x)
    if exact and op.dtype.is_float:
        a, b = range_of(yes), range_of(no)
        on_tie = a if outcomes & EQUAL else b
        zeros_may_tie = a.has_zero and b.has_zero and not (a.sign_is_clear and b.sign_is_clear)
        ordering = test.direction not in ("EQ", "NE")
        if zeros_may_tie and not (ordering and greater and on_tie.sign_is_clear):
            return None
        # NaN wins an extremum, and only the second choice of a select.
        if test.total_order or (ordering and a.nan):
            return None
    if test.direction in ("EQ", "NE"):
        return no if test.direction == "EQ" else yes
    return (ops.Max if greater else ops.Min)(test.x, test.y)


@rule(Select, benefit=2)
def compare_select_simplify(op: Select) -> Value | None:
    """where(a < b, a, b) is min(a, b), if neither NaN nor a zero's sign can tell them apart."""
    return _extremum(op, exact=True) or _magnitude(op, exact=True)


@rule(Select, needs=Numerics.FAST)
def no_nan_compare_select_simplify(op: Select) -> Value | None:
    """With no NaN or signed zero about, where(a < b, a, b) is min(a, b)."""
    return _extremum(op, exact=False) or _magnitude(op, exact=False)


def _magnitude(op: Select, exact: bool) -> Value | None:
    match op.condition:
        case Compare(x, Splat(value=0), "LT" | "LE" | "GT" | "GE" as direction):
            below, above = op.inputs[1:] if direction[0] == "L" else op.inputs[:0:-1]
            signed = x.dtype.is_signed or (x.dtype.is_float and not exact)
            if signed and above is x and isinstance(below, ops.Neg) and below.x is x:
                return ops.Abs(x)
    return None


@rule(ops.Binary)
@fed_by(Select)
def add_selects(op: ops.Binary, context: Context) -> Value | None:
    """f(where(p, a, b), where(p, b, a)) is f(a, b) if f commutes; of constants it is a select."""
    x, y = op.x, op.y
    if not isinstance(x, Select) or not isinstance(y, Select) or x.condition is not y.condition:
        return None
    if x.inputs[1:] == y.inputs[:0:-1] and op.commutative and not op.dtype.is_complex:
        return type(op)(x.if_true, x.if_false)
    yes, no = (op.with_operands(pair) for pair in zip(x.inputs[1:], y.inputs[1:]))
    new = Select(x.condition, try_fold(yes, 0) or yes, try_fold(no, 0) or no)
    return new if cost_delta(op, new, context).ops < 0 else None


@rule(ops.Elementwise)
@fed_by(Select, ops.Convert)
def elementwise_select_const(op: ops.Elementwise, context: Context) -> Value | None:
    """An op on constants and on a choice between constants is a choice between its results."""
    varying = {x for x in op.inputs if not isinstance(x, Splat)}
    if len(varying) != 1 or not (found := two_valued(x := varying.pop())):
        return None
    mask, *choices = found
    yes, no = (try_fold(op.with_operands(c if v is x else v for v in op.inputs)) for c in choices)
    assert yes and no
    new = Select(mask, yes, no)
    growth = cost_delta(op, new, context).ops
    return new if growth < 0 or (growth == 0 and isinstance(x, Select)) else None


@rule(Select)
def select_common_op(op: Select, context: Context) -> Value | None:
    """where(p, f(a, x), f(b, x)) is f(where(p, a, b), x)."""
    mask, yes, no = op.inputs
    if not isinstance(yes, ops.Elementwise) or type(yes) is not type(no) or isinstance(yes, Select):
        return None
    pairs = list(zip(yes.inputs, no.inputs))
    if sum(a is not b for a, b in pairs) != 1 or any(a.type != b.type for a, b in pairs):
        return None
    if yes.with_operands(no.inputs) is not no or not all(map(context.used_once, (yes, no))):
        return None
    new: Value = yes.with_operands(a if a is b else Select(mask, a, b) for a, b in pairs)
    return new
