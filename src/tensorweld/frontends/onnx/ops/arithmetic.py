"""Elementwise arithmetic, logic and comparison."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from ml_dtypes import finfo

from tensorweld.frontends.layers.broadcasting import broadcast_all, broadcast_to
from tensorweld.frontends.layers.functions import floored_remainder, with_sign_of
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, F64, I64, Array, DType

_SAME: dict[str, Callable[..., Value]] = {
    "Abs": ops.Abs, "Add": ops.Add, "And": ops.And, "BitwiseAnd": ops.And, "BitwiseNot": ops.Not,
    "BitwiseOr": ops.Or, "BitwiseXor": ops.Xor, "Cos": ops.Cos, "Exp": ops.Exp,
    "Expm1": ops.Expm1, "Log1p": ops.Log1p, "Mul": ops.Mul, "Neg": ops.Neg,
    "Not": ops.Not, "Or": ops.Or, "Sigmoid": ops.Logistic, "Sign": ops.Sign, "Sin": ops.Sin,
    "Sqrt": ops.Sqrt, "Sub": ops.Sub, "Tan": ops.Tan, "Tanh": ops.Tanh, "Where": ops.Select,
    "Xor": ops.Xor,
}  # fmt: skip
_ROUNDING = {"Ceil": ops.Ceil, "Floor": ops.Floor, "Round": ops.RoundEven}
_EXTREMES = {"Max": ops.Max, "Min": ops.Min}
_DIRECTIONS = {
    "Equal": "EQ", "Greater": "GT", "GreaterOrEqual": "GE", "Less": "LT", "LessOrEqual": "LE",
}  # fmt: skip


@imports(*_SAME)
def same_op(op: Op) -> Value:
    return _SAME[op.type](*broadcast_all(*op.inputs))


@imports(*_ROUNDING)
def rounding(op: Op) -> Value:
    x = op.input(0)
    return x if x.dtype.is_integer else _ROUNDING[op.type](x)


@imports(*_EXTREMES)
def extreme(op: Op) -> Value:
    return functools.reduce(_EXTREMES[op.type], broadcast_all(*op.inputs))


@imports("Sum", "Mean")
def sum_or_mean(op: Op) -> Value:
    xs = broadcast_all(*op.inputs)
    total = functools.reduce(ops.Add, (ops.widened(x) if x.dtype.is_float else x for x in xs))
    return ops.convert(total / len(xs) if op.type == "Mean" else total, xs[0].dtype)


@imports(*_DIRECTIONS)
def compare(op: Op) -> Value:
    x, y = broadcast_all(*op.inputs)
    return ops.Compare(x, y, _DIRECTIONS[op.type])


@imports("Reciprocal")
def reciprocal(op: Op) -> Value:
    return 1 / op.input(0)


@imports("Pow")
def power(op: Op) -> Value:
    x, y = broadcast_all(*op.inputs)
    common, known = x.dtype, op.constant(op.input(1))
    if x.dtype is not y.dtype and x.dtype.is_narrow:
        common = ops.widened(x).dtype
    is_exact = x.dtype is y.dtype or (known is not None and _holds(common, known))
    if y.dtype.is_float and (x.dtype.is_integer or (y.dtype is F64 and not is_exact)):
        common = F64
    elif x.dtype.is_integer and not is_exact:
        common = I64
    base, exponent = ops.convert(x, common), ops.convert(y, common)
    if is_exact or y.dtype.is_float or x.dtype.is_integer:
        return ops.convert(ops.Pow(base, exponent), x.dtype)
    size = ops.Pow(ops.Abs(base), exponent)  # Rounding a large exponent would make it even.
    return ops.convert(ops.where((y & 1).ne(0), with_sign_of(base, size), size), x.dtype)


def _holds(dtype: DType, numbers: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool(numbers.astype(dtype.numpy).tolist() == numbers.tolist())


def _division(op: Op) -> Sequence[Value]:
    x, y = op.inputs
    if y.dtype.is_integer and x.size:
        y = op.checked(y, y.ne(0), y, "it divides an integer by")
    return broadcast_all(x, y)


@imports("Div")
def divide(op: Op) -> Value:
    return ops.Div(*_division(op))


@imports("Mod")
def modulo(op: Op) -> Value:
    x, y = _division(op)
    if op["fmod"] or not (x.dtype.is_signed or x.dtype.is_float):
        return ops.Rem(x, y)
    rest = floored_remainder(x, y)
    return with_sign_of(y, ops.Abs(rest)) if x.dtype.is_float else rest


@imports("BitShift")
def bit_shift(op: Op) -> Value:
    x, count = broadcast_all(*op.inputs)
    op.require(op["direction"] in ("LEFT", "RIGHT"), "the direction must be LEFT or RIGHT")
    return x << count if op["direction"] == "LEFT" else x >> count


@imports("Clip")
def clip(op: Op) -> Value:
    x = op.input(0)
    for at, name, bound_by in ((1, "min", ops.Max), (2, "max", ops.Min)):
        if (bound := op.optional(at)) is not None:
            x = bound_by(x, broadcast_to(bound, x.shape))
        elif x.dtype.is_float:  # A bound that is not given is the last finite number.
            last = float(getattr(finfo(x.dtype.numpy), name))
            x = bound_by(x, ops.splat(op.get(name, last), x.type))
        elif name in op.attributes:
            x = bound_by(x, ops.splat(op[name], x.type))
    return x


@imports("IsNaN")
def is_nan(op: Op) -> Value:
    return op.input(0).ne(op.input(0))


@imports("IsInf")
def is_infinite(op: Op) -> Value:
    x = ops.widened(op.input(0))
    found: Value = ops.full(x.shape, False, BOOL)
    for name, infinity in (("detect_negative", -math.inf), ("detect_positive", math.inf)):
        found = found | x.eq(infinity) if op[name] else found
    return found
