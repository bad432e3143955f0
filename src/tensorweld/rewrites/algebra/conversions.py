"""Conversions that do nothing, or that merge."""

from __future__ import annotations

import ml_dtypes

from tensorweld.analysis.intervals import holds_integers, is_discrete
from tensorweld.analysis.value_ranges import range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Bitcast, Convert, ReducePrecision, Repack
from tensorweld.ir.types import BF16, F16, F32, F64, DType
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import improves
from tensorweld.rewrites.folding import try_fold
from tensorweld.rewrites.rule import fed_by, rule


def keeps_values(x: Value, target: DType) -> bool:
    """Whether converting x to this type changes none of its elements."""
    source = x.dtype
    if is_discrete(source):
        low, high, *_ = range_of(x)
        if is_discrete(target):
            return range_of(x).within(*target.limits)
        return holds_integers(target.real, low, high)
    if source.is_complex and not target.is_complex:
        return False
    is_wider = target.real in (F32, F64) and target.real.bits >= source.real.bits
    return is_wider or (target is BF16 and source.bits <= 8)


@rule(Convert, Bitcast, benefit=16)
def convert_op_canon(op: Convert | Bitcast) -> Value | None:
    """A conversion to the same type is its operand."""
    return op.x if op.dtype is op.x.dtype else None


@rule(Convert, benefit=8)
def convert_convert_float(op: Convert, context: Context) -> Value | None:
    """A value need not pass through a float or complex type that holds it."""
    middle = op.x
    if not isinstance(middle, Convert) or is_discrete(middle.dtype):
        return None
    x = middle.x
    if keeps_values(x, middle.dtype):
        # From a float an integer saturates, and from an integer it wraps.
        saturates = is_discrete(x.dtype) and op.dtype.is_integer and not keeps_values(x, op.dtype)
        return None if saturates else ops.convert(x, op.dtype)
    only_rounds = x.dtype.kind is middle.dtype.kind is op.dtype.kind
    return ops.convert(x, op.dtype) if only_rounds and context.numerics is Numerics.FAST else None


@rule(Convert, benefit=8)
def convert_convert_int(op: Convert) -> Value | None:
    """An integer need not pass through a type that holds it, or that keeps all the bits read."""
    middle = op.x
    if not isinstance(middle, Convert) or not (
        is_discrete(middle.dtype) and is_discrete(middle.x.dtype)
    ):
        return None
    keeps_bits = op.dtype.is_integer and middle.dtype.bits >= op.dtype.bits
    if keeps_bits or keeps_values(middle.x, middle.dtype):
        return ops.convert(middle.x, op.dtype)
    return None


@rule(Bitcast, Repack, benefit=8, aliases=["bitcast_convert_cancellation"])
def bitcast_bitcast(op: Bitcast | Repack) -> Value | None:
    """Two casts of bits that end at the first one's width are one, or none."""
    middle = op.x
    if isinstance(middle, Bitcast | Repack) and middle.x.dtype.bits == op.dtype.bits:
        return ops.bitcast(middle.x, op.dtype)
    return None


_WRAPPING = ops.Add, ops.Sub, ops.Mul, ops.Neg, ops.And, ops.Or, ops.Xor, ops.Not
_ROUNDED_ONCE = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Min, ops.Max, ops.Neg, ops.Abs


def _is_alike_in(op: Value, narrow: DType, native: bool) -> bool:
    """Whether the op, on values of a narrower type, gives what it would in that type."""
    if narrow.is_integer and op.dtype.is_integer:
        return isinstance(op, _WRAPPING) and narrow.bits <= op.dtype.bits
    if narrow not in (F16, BF16, F32) or op.dtype not in (F32, F64):
        return False
    # With over twice the digits, rounding twice is rounding once. But a product that no longer has
    # its conversion could be contracted into a sum, and so not be rounded at all.
    contracts = native and narrow is F32 and isinstance(op, ops.Mul)
    return isinstance(op, _ROUNDED_ONCE) and not contracts


def _narrowed(x: Value, dtype: DType) -> Value | None:
    if isinstance(x, Convert) and x.x.dtype is dtype:
        return x.x
    if isinstance(x, ops.Splat) and (narrow := try_fold(Convert(x, dtype))):
        return narrow if dtype.is_integer or try_fold(Convert(narrow, x.dtype)) is x else None
    return None


@rule(
    Convert,
    aliases=["convert_mul_convert", "convert_binop_convert_min", "convert_binop_convert_max"],
)
def convert_binop_convert(op: Convert, context: Context) -> Value | None:
    """An op whose operands are widened, and whose result is narrowed again, needs neither."""
    if not _is_alike_in(op.x, op.dtype, context.native):
        return None
    operands = [narrow for x in op.x.inputs if (narrow := _narrowed(x, op.dtype))]
    if len(operands) < len(op.x.inputs):
        return None
    new: Value = op.x.with_operands(operands)
    return new if improves(op, new, context) else None


@rule(Convert)
@fed_by(ops.Reduce)
def convert_reduce_convert(op: Convert, context: Context) -> Value | None:
    """A sum of widened integers that is narrowed again wraps as one in the narrow type does."""
    if not isinstance(op.x, Result) or not isinstance(total := op.x.op, ops.Reduce):
        return None
    if total.monoid is not ops.Add or not (op.dtype.is_integer and op.x.dtype.is_integer):
        return None
    x, init = (_narrowed(y, op.dtype) for y in (total.xs[0], total.inits[0]))
    if not x or not init or op.dtype.bits > op.x.dtype.bits or not context.used_once(op.x):
        return None
    return ops.reduce(ops.Add, x, total.axes, init)


@rule(ReducePrecision, benefit=8)
def noop_reduce_precision(op: ReducePrecision) -> Value | None:
    """Reducing to a format that holds the operand's does nothing."""
    if isinstance(op.x, ReducePrecision):
        present = op.x.exponent_bits, op.x.mantissa_bits
    else:
        info = ml_dtypes.finfo(op.dtype.numpy)
        present = info.nexp, info.nmant
    return op.x if op.exponent_bits >= present[0] and op.mantissa_bits >= present[1] else None
