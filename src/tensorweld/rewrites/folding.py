"""Constant folding, with the interpreter as the folder. Splats and iotas stay symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.analysis.intervals import MIRRORED
from tensorweld.ir import ops
from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.ops import Broadcast, Constant, Elementwise, Iota, Splat, View
from tensorweld.ir.precise import precise
from tensorweld.ir.types import Array
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Replacement, Rule, fed_by, rule

LARGEST_NEW_CONSTANT = 1024
"""In elements. A larger one is made only in place of one that is no smaller."""
_LARGEST_READ = 1 << 14  # elements; larger constants are weights, which are never copied
_MOST_STEPS = 1 << 8  # of an op that the interpreter runs in a Python loop
_LONGEST_IOTA = 1 << 20  # a view reads a larger tensor in place, but counts out all of an iota


def is_constant(value: Value) -> bool:
    """Whether the elements are known at compile time."""
    source = value.x if isinstance(value, Broadcast) else value
    return isinstance(source, Splat | Constant | Iota)


def _array(value: Value) -> Array:
    return value.evaluate(*map(_array, value.inputs))


def _run(op: Value | MultiOp, arrays: Sequence[Array]) -> Any:
    with np.errstate(all="ignore"):
        return op.evaluate(*arrays)


def _as_splat(op: Value) -> Splat | None:
    """The result as a splat, of any size, if all that op can read is one element."""
    read: Sequence[Value]
    match op:
        case Elementwise():
            splats = [x.element for x in op.inputs if isinstance(x, Splat)]
            if len(splats) < len(op.inputs):
                return None
            return Splat(np.asarray(_run(op, splats)).tobytes(), op.type)
        case View() | ops.DynamicSlice() | ops.Gather():
            read = [op.x]
        case ops.Pad() | ops.Concat():
            read = op.inputs
        case ops.DynamicUpdateSlice():
            read = [op.x, op.update]
        case _:
            return None
    first = read[0]
    if isinstance(first, Splat) and all(
        isinstance(x, Splat) and x.bits == first.bits for x in read
    ):
        return Splat(first.bits, op.type)
    return None


def _is_quick(op: Node) -> bool:
    if isinstance(op, View | ops.DynamicSlice | ops.Gather):
        return all(x.size <= _LARGEST_READ or max(x.shape) <= _LONGEST_IOTA for x in op.inputs)
    if any(x.size > _LARGEST_READ for x in op.inputs):
        return False
    if isinstance(op, ops.ReduceWindow | ops.SelectAndScatter | ops.Convolution):
        steps = math.prod(axis.size for axis in op.window)
        return steps <= _MOST_STEPS and all(
            max(axis.low, axis.high, axis.base_dilation) <= _MOST_STEPS for axis in op.window
        )
    in_one_step = not op.regions or (isinstance(op, ops.Reduce) and op.monoid is not None)
    return in_one_step or all(x.size <= _MOST_STEPS for x in op.inputs)


def try_fold(op: Value, limit: int = LARGEST_NEW_CONSTANT) -> Value | None:
    """The op's result as a constant, if it is a splat or has at most `limit` elements."""
    if op.type.bounded or not op.operands:
        return None
    if uniform := _as_splat(op):
        return uniform
    if op.size <= limit and all(map(is_constant, op.inputs)) and _is_quick(op):
        return ops.constant(np.array(_run(op, [_array(x) for x in op.inputs])))
    return None


def _rounds_a_sum(op: Node) -> bool:
    """Whether the interpreter would reassociate a float reduction, or widen its accumulator."""
    if not any(type_.dtype.is_inexact for type_ in op.types):
        return False
    if isinstance(op, ops.Reduce | ops.ReduceWindow):
        return not {ops.Add, ops.Mul}.isdisjoint(ops.monoids_of(op.body) or ())
    return isinstance(op, ops.Dot | ops.Convolution | ops.Cholesky | ops.TriangularSolve | ops.Fft)


def _fold(op: Value | MultiOp, context: Context) -> Replacement:
    if not is_constant(op.inputs[0]) or (not context.numerics.reorders and _rounds_a_sum(op)):
        return None
    limit = context.parameter or 0
    for x in op.inputs:
        if isinstance(x, Constant) and x.size <= _LARGEST_READ and context.used_once(x):
            limit = max(limit, x.type.nbytes // op.types[0].dtype.itemsize)
    if isinstance(op, Broadcast) and context.native:
        limit = min(limit, op.x.size)  # the back end reads through a broadcast for free
    if isinstance(op, Value):
        return try_fold(op, limit)
    inner = (node for region in op.regions for node in region.all_nodes())
    runs_alone = all(isinstance(node, Elementwise | View | Splat | Parameter) for node in inner)
    small = all(type_.size <= limit for type_ in op.types)
    if runs_alone and small and all(map(is_constant, op.inputs)) and _is_quick(op):
        op = precise(op) if context.numerics.reorders else op
        return [ops.constant(np.array(x)) for x in _run(op, [_array(x) for x in op.inputs])]
    return None


def _folding_rule(name: str, *kinds: type[Node], aliases: Sequence[str] = ()) -> Rule:
    @fed_by(Splat, Constant, Iota, Broadcast)
    def fold(op: Value | MultiOp, context: Context) -> Replacement:
        return _fold(op, context)

    fold.__doc__ = f"{' or '.join(kind.__name__ for kind in kinds)} of constants is a constant."
    return rule(*kinds, name=name, aliases=aliases, benefit=16, parameter=LARGEST_NEW_CONSTANT)(
        fold
    )


_NAMED_AFTER_THEIR_CLASS = (
    ops.Abs, ops.Add, ops.And, ops.Atan2, ops.Cbrt, ops.Ceil, ops.Clamp, ops.Compare, ops.Complex,
    ops.Cos, ops.Div, ops.Exp, ops.Exp2, ops.Expm1, ops.Floor, ops.Fma, ops.Gather, ops.Imag,
    ops.Log, ops.Log2, ops.Logistic, ops.Max, ops.Min, ops.Mul, ops.Neg, ops.Not, ops.Or, ops.Pow,
    ops.Real, ops.Reduce, ops.Rem, ops.Reverse, ops.Rsqrt, ops.Select, ops.Sign, ops.Sin, ops.Sqrt,
    ops.Sub, ops.Tan, ops.Tanh, ops.Xor,
)  # fmt: skip
_OLDER_NAMES: dict[type[Node], list[str]] = {ops.Neg: ["negate_simplify"]} | {
    kind: [f"{kind.__name__.lower()}_simplify"]
    for kind in (ops.Cos, ops.Exp, ops.Gather, ops.Sin, ops.Sqrt, ops.Tanh)
}
for _kind in _NAMED_AFTER_THEIR_CLASS:
    _folding_rule(
        f"{_kind.__name__.lower()}_const_prop", _kind, aliases=_OLDER_NAMES.get(_kind, ())
    )
_folding_rule("is_finite_const_prop", ops.IsFinite)
_folding_rule("log_plus_one_const_prop", ops.Log1p)
_folding_rule("round_const_prop", ops.RoundAway)
_folding_rule("round_nearest_even_const_prop", ops.RoundEven)
_folding_rule("lgamma_const_prop", ops.Lgamma, aliases=["gamma_const_prop"])
_folding_rule("shift_const_prop", ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic)
_folding_rule("convert_simplify", ops.Convert, ops.Bitcast, ops.Repack, ops.ReducePrecision)
_folding_rule("broadcast_in_dim_simplify", Broadcast)
_folding_rule("transpose_simplify", ops.Transpose)
_folding_rule("reshape_const_prop", ops.Reshape, aliases=["reshape_op_canon"])
_folding_rule("slice_simplify", ops.Slice)
_folding_rule("dynamic_slice_simplify", ops.DynamicSlice)
_folding_rule("dynamic_update_slice_const_prop", ops.DynamicUpdateSlice)
_folding_rule("concat_const_prop", ops.Concat, aliases=["concatenate_op_canon"])
_folding_rule("pad_const_prop", ops.Pad, aliases=["pad_simplify"])
_folding_rule("scatter_const_fold", ops.Scatter)
_folding_rule("contraction_const_prop", ops.Dot, ops.Convolution)
_folding_rule("window_const_prop", ops.ReduceWindow, ops.SelectAndScatter)
_folding_rule("sort_const_prop", ops.Sort, ops.TopK)
_folding_rule("linear_algebra_const_prop", ops.Cholesky, ops.TriangularSolve, ops.Fft)
_folding_rule("bit_count_const_prop", ops.Popcount, ops.CountLeadingZeros)
_CHLO_NAMES = (
    "acos acosh asin asinh atan atanh bessel_i1e chlo_inf conj cosh digamma erf erf_inv erfc "
    "is_inf is_neg_inf is_pos_inf sinh square"
)
_folding_rule(
    "special_function_const_prop",
    ops.Erf,
    ops.Digamma,
    ops.Composite,
    aliases=[f"{name}_const_prop" for name in _CHLO_NAMES.split()],
)


@rule(Iota, parameter=LARGEST_NEW_CONSTANT, default=False)
def iota_simplify(op: Iota, context: Context) -> Value | None:
    """A small iota is a constant."""
    return ops.constant(op.evaluate()) if op.size <= (context.parameter or 0) else None


@rule(Iota, benefit=16, aliases=["iota_simplify"])
def unit_iota(op: Iota) -> Value | None:
    """An iota along an axis of extent 1 is zero."""
    return ops.splat(0, op.type) if op.shape[op.axis] == 1 else None


@rule(Value, benefit=32)
def zero_extent_tensor_canon(op: Value) -> Value | None:
    """A tensor with no elements is a constant."""
    if (
        0 not in op.shape
        or op.type.is_token
        or op.type.bounded
        or isinstance(op, Splat | Parameter)
    ):
        return None
    return Splat(bytes(op.dtype.itemsize), op.type)


@rule(ops.Reduce, benefit=32)
def empty_reduce_op_canon(op: ops.Reduce) -> Replacement:
    """A reduction of no elements is its initial value."""
    if op.xs[0].size:
        return None
    return [ops.broadcast(init, type_.shape) for init, type_ in zip(op.inits, op.types)]


@rule(ops.Dot, ops.Convolution, benefit=32)
def empty_contraction(op: ops.Dot | ops.Convolution) -> Value | None:
    """A sum of no products is zero."""
    no_terms = op.rhs.size == 0 and op.size > 0
    return ops.splat(0, op.type) if no_terms else None


def _swapped(op: ops.Binary) -> Value | None:
    if isinstance(op, ops.Compare):
        return ops.Compare(op.y, op.x, MIRRORED[op.direction], op.total_order)
    # Of two complex numbers that tie or hold a NaN, the extremum is the first.
    picks_first = op.dtype.is_complex and isinstance(op, ops.Max | ops.Min)
    return type(op)(op.y, op.x) if op.commutative and not picks_first else None


def _constancy(value: Value) -> int:
    source = value.x if isinstance(value, Broadcast) else value
    return 2 if isinstance(source, Splat) else int(isinstance(source, Constant))


@rule(ops.Binary, benefit=15)
def order_operands(op: ops.Binary, context: Context) -> Value | None:
    """Where operands may swap, a constant goes on the right, and b + a joins an earlier a + b."""
    if not op.commutative and not isinstance(op, ops.Compare):
        return None
    left, right = _constancy(op.x), _constancy(op.y)
    if left != right:
        return _swapped(op) if left > right else None
    if context.used_once(op.x) or context.used_once(op.y):
        return None
    twin = _swapped(op)
    return twin if twin and twin.serial < op.serial else None
