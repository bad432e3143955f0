"""Folds by value range: constants, affine values, and redundant minima, maxima and clamps."""

from __future__ import annotations

from tensorweld.analysis.boxes import AffineExpr
from tensorweld.analysis.facts import Facts
from tensorweld.analysis.index_maps import Digit, IndexMap
from tensorweld.analysis.intervals import counts_to, is_discrete
from tensorweld.analysis.value_ranges import facts_of, range_of
from tensorweld.analysis.windows import shape_of, whole
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import BOOL, DType, Shape, TensorType
from tensorweld.ir.walk import topological
from tensorweld.rewrites.builders import pad_into
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY, cost_delta
from tensorweld.rewrites.folding import LARGEST_NEW_CONSTANT
from tensorweld.rewrites.rule import rule


@rule(ops.Elementwise, ops.Slice, ops.Gather, Result, benefit=12, aliases=["compare_op_canon"])
def fold_by_range(op: Value) -> Value | None:
    """An integer or a boolean that has one possible value is that constant."""
    known = facts_of(op).constant if is_discrete(op.dtype) else None
    return None if known is None else ops.splat(known, op.type)


@rule(ops.IsFinite, needs=Numerics.FAST)
def all_finite_is_finite(op: ops.IsFinite) -> Value | None:
    """With no NaN or infinity about, everything is finite."""
    return None if isinstance(op.x, ops.Splat | ops.Constant) else ops.splat(True, op.type)


def _never_below(x: Value, y: Value) -> bool:
    """Whether x is the greater of the two and y the lesser, or a tie cannot be told apart."""
    if x.dtype.is_complex:
        return False
    if x.dtype.is_float:
        a, b = range_of(x), range_of(y)
        return bool(a.low > b.high or (a.low == b.high and (a.low or a.sign_is_clear)))
    return facts_of(ops.Compare(x, y, "GE")).constant == 1


def _decided(op: ops.Min | ops.Max) -> Value | None:
    for kept, other in ((op.x, op.y), (op.y, op.x)):
        if range_of(other).nan:
            continue
        if isinstance(op, ops.Max) and _never_below(kept, other):
            return kept
        tie_of_zeros = op.dtype.is_float and range_of(kept).high == 0
        if (
            isinstance(op, ops.Min)
            and _never_below(other, kept)
            and not (tie_of_zeros and not range_of(other).sign_is_clear)
        ):
            return kept
    return None


@rule(ops.Min, ops.Max, aliases=["min_max_iota_const_simplify"])
def min_max_by_range(op: ops.Min | ops.Max) -> Value | None:
    """A minimum or maximum whose winner is known is that operand."""
    return _decided(op)


@rule(ops.Clamp, aliases=["clamp_iota_const_simplify"])
def clamp_by_range(op: ops.Clamp) -> Value | None:
    """A clamp loses each bound that its operand's range makes redundant."""
    if raised := _decided(ops.Max(op.x, op.low)):
        return ops.Min(raised, op.high)
    raised = ops.Max(op.x, op.low)
    return _decided(ops.Min(raised, op.high))


@rule(ops.Rem, ops.And)
def modulus_by_range(op: ops.Rem | ops.And) -> Value | None:
    """A remainder, or a mask of low bits, does nothing to an integer that is already smaller."""
    if not op.dtype.is_integer or not isinstance(op.y, ops.Splat):
        return None
    size = op.y.value
    if isinstance(op, ops.Rem):
        return op.x if range_of(op.x).within(1 - abs(size), abs(size) - 1) else None
    return op.x if size & size + 1 == 0 and range_of(op.x).within(0, size) else None


@rule(ops.And, ops.Or, benefit=2)
def idle_mask(op: ops.And | ops.Or) -> Value | None:
    """A mask that is true wherever the other may be adds nothing to their `and`; so for `or`."""
    if not op.dtype.is_bool:
        return None
    for kept, other in ((op.x, op.y), (op.y, op.x)):
        within, around = (kept, other) if isinstance(op, ops.And) else (other, kept)
        if not facts_of(other).is_uniform and facts_of(within <= around).constant == 1:
            return kept
    return None


def _iota_sum(dtype: DType, grid: Shape, affine: AffineExpr) -> Value | None:
    type_ = TensorType(grid, dtype)
    moving = [(axis, step) for axis, step in enumerate(affine.steps) if step and grid[axis] > 1]
    if not all(counts_to(dtype, grid[axis] - 1) for axis, _ in moving):
        return None
    total: Value | None = ops.splat(affine.offset, type_) if affine.offset else None
    for axis, step in sorted(moving, key=lambda pair: pair[1] == -1):
        iota = ops.Iota(type_, axis)
        if step == -1 and total:
            total -= iota
        else:
            term = iota if step == 1 else -iota if step == -1 else iota * step
            total = term + total if total else term
    return total or ops.splat(0, type_)


def affine_value(type_: TensorType, facts: Facts) -> Value | None:
    """The fewest ops on iotas that have these facts."""
    affine = facts.affine_in(whole(facts.grid))
    if affine is None:
        return None
    merged = IndexMap.of(type_.shape, map(Digit, facts.grid, affine.steps)).digits
    grids = [(tuple(d.extent for d in merged), tuple(d.stride for d in merged))]
    if own := facts.affine:
        grids.insert(0, (type_.shape, own.steps))
    sums = (_iota_sum(type_.dtype, grid, AffineExpr(affine.offset, steps)) for grid, steps in grids)
    forms = [ops.reshape(total, type_.shape) for total in sums if total]
    best = min(forms, key=lambda value: len(topological([value])), default=None)
    # Float arithmetic may round, or make -0, where integer arithmetic does not.
    return best if best and facts_of(best).affine_in(whole(facts_of(best).grid)) else None


def _box_mask(op: Value, facts: Facts) -> Value | None:
    for inside in (True, False):
        if box := facts.exact_box(inside):
            fill, block = ops.scalar(not inside, BOOL), ops.full(shape_of(box), inside, BOOL)
            return ops.reshape(pad_into(block, fill, box, facts.grid), op.shape)
    return None


def _if_shorter(op: Value, new: Value | None, context: Context) -> Value | None:
    if new is None:
        return None
    delta = cost_delta(op, new, context)
    affordable = delta.work <= 0 or (op.size < HEAVY and not context.native)
    return new if delta.ops < 0 and affordable else None


@rule(
    ops.Elementwise,
    ops.View,
    ops.Concat,
    ops.Pad,
    ops.Gather,
    aliases=["convert_iota_simplify", "broadcast_iota_simplify"],
)
def iota_arithmetic(op: Value, context: Context) -> Value | None:
    """An affine function of the position is rebuilt from iotas with the fewest ops."""
    counting = op.dtype.is_integer or (isinstance(op, ops.Convert) and op.x.dtype.is_integer)
    if not counting or facts_of(op).is_uniform:
        return None
    new = affine_value(op.type, facts_of(op))
    return new if isinstance(new, ops.Iota) else _if_shorter(op, new, context)


@rule(ops.Elementwise, ops.View, ops.Concat, ops.Pad, aliases=["broadcast_compare"])
def compare_iota_const_simplify(op: Value, context: Context) -> Value | None:
    """A mask that holds on a box, or outside one, is a padded constant, if that is shorter."""
    if not op.dtype.is_bool or facts_of(op).is_uniform:
        return None
    return _if_shorter(op, _box_mask(op, facts_of(op)), context)


@rule(ops.Constant, parameter=LARGEST_NEW_CONSTANT)
def recognize_from_constant(op: ops.Constant, context: Context) -> Value | None:
    """A constant that is too large to come from folding, and counts along an axis, is an iota."""
    if op.size <= (context.parameter or 0) or not op.dtype.is_integer:
        return None
    new = affine_value(op.type, facts_of(op))
    return new if isinstance(new, ops.Iota) else None


@rule(ops.Reduce)
def reduce_min_max_iota_like(op: ops.Reduce, context: Context) -> list[Value] | None:
    """The least or the greatest of an affine function is at one end."""
    (x, *_), (init, *_) = op.xs, op.inits
    if op.monoid not in (ops.Min, ops.Max) or not x.dtype.is_integer or not x.size:
        return None
    if (affine := facts_of(x).affine) is None:
        return None
    greatest = op.monoid is ops.Max
    ends = (affine.steps[axis] * (x.shape[axis] - 1) for axis in op.axes)
    offset = affine.offset + sum(max(end, 0) if greatest else min(end, 0) for end in ends)
    (type_,) = op.types
    steps = tuple(affine.steps[axis] for axis in op.kept)
    best = _iota_sum(x.dtype, type_.shape, AffineExpr(offset, steps))
    if best is None:
        return None
    both = (ops.Max if greatest else ops.Min)(best, ops.broadcast(init, type_.shape))
    new = _decided(both) or both
    return [new] if cost_delta(op.results[0], new, context).ops <= 0 else None
