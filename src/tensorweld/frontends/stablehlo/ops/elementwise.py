"""Constants, and ops on each element alone."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.constants import Literal

_NODES: dict[str, Callable[..., Value]] = {
    "abs": ops.Abs,
    "add": ops.Add,
    "and": ops.And,
    "atan2": ops.Atan2,
    "cbrt": ops.Cbrt,
    "ceil": ops.Ceil,
    "complex": ops.Complex,
    "cosine": ops.Cos,
    "count_leading_zeros": ops.CountLeadingZeros,
    "divide": ops.Div,
    "exp2": ops.Exp2,
    "exponential": ops.Exp,
    "exponential_minus_one": ops.Expm1,
    "floor": ops.Floor,
    "fma": ops.Fma,
    "imag": ops.Imag,
    "is_finite": ops.IsFinite,
    "log": ops.Log,
    "log2": ops.Log2,
    "log_plus_one": ops.Log1p,
    "logistic": ops.Logistic,
    "maximum": ops.Max,
    "minimum": ops.Min,
    "multiply": ops.Mul,
    "negate": ops.Neg,
    "not": ops.Not,
    "or": ops.Or,
    "popcnt": ops.Popcount,
    "power": ops.Pow,
    "real": ops.Real,
    "remainder": ops.Rem,
    "round_nearest_afz": ops.RoundAway,
    "round_nearest_even": ops.RoundEven,
    "rsqrt": ops.Rsqrt,
    "shift_left": ops.ShiftLeft,
    "shift_right_arithmetic": ops.ShiftRightArithmetic,
    "shift_right_logical": ops.ShiftRightLogical,
    "sign": ops.Sign,
    "sine": ops.Sin,
    "sqrt": ops.Sqrt,
    "subtract": ops.Sub,
    "tan": ops.Tan,
    "tanh": ops.Tanh,
    "xor": ops.Xor,
    "chlo.digamma": ops.Digamma,
    "chlo.erf": ops.Erf,
    "chlo.lgamma": ops.Lgamma,
    "chlo.tan": ops.Tan,
    "@mhlo.erf": ops.Erf,
    "@mhlo.tan": ops.Tan,
}


def _register(name: str, make: Callable[..., Value]) -> None:
    handles(name, elementwise=True)(lambda importer, op, *operands: make(*operands))


for _name, _make in _NODES.items():
    _register(_name, _make)


@handles("constant", "chlo.constant", "arith.constant", "sdy.constant")
def _constant(importer: Importer, op: Operation) -> Value:
    dtype, data = op.type.dtype, op["value"]
    if not isinstance(data, np.ndarray):
        raise op.unsupported(f"has no dense data in the program: {op.attributes['value'].text:.80}")
    if name := op.get("tensorweld.weight"):
        return ops.Weight(name, Literal(data.view(dtype.numpy)))
    return ops.constant(data.view(dtype.numpy))


@handles("convert", elementwise=True)
def _convert(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.Convert(x, op.type.dtype)


@handles("bitcast_convert")
def _bitcast(importer: Importer, op: Operation, x: Value) -> Value:
    dtype = op.type.dtype
    return ops.Bitcast(x, dtype) if dtype.bits == x.dtype.bits else ops.Repack(x, dtype)


@handles("compare", elementwise=True)
def _compare(importer: Importer, op: Operation, x: Value, y: Value) -> Value:
    total_order = x.dtype.is_float and op.get("compare_type") == "TOTALORDER"
    return ops.Compare(x, y, op["comparison_direction"], total_order)


@handles("select", elementwise=True)
def _select(importer: Importer, op: Operation, condition: Value, yes: Value, no: Value) -> Value:
    return ops.Select(_stretch_scalar(condition, yes), yes, no)


@handles("clamp", elementwise=True)
def _clamp(importer: Importer, op: Operation, low: Value, x: Value, high: Value) -> Value:
    return ops.Clamp(_stretch_scalar(low, x), x, _stretch_scalar(high, x))


def _stretch_scalar(value: Value, like: Value) -> Value:
    return value if value.rank else ops.broadcast(value, like.shape)


@handles("reduce_precision", elementwise=True)
def _reduce_precision(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.ReducePrecision(x, op["exponent_bits"], op["mantissa_bits"])
