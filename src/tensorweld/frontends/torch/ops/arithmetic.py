"""Elementwise arithmetic, logic and comparison, with PyTorch's type promotion."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from tensorweld.frontends.layers.functions import (
    floored_quotient,
    floored_remainder,
    truncated,
    with_sign_of,
)
from tensorweld.frontends.torch.op import Op, Scalar, as_value, wide, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.frontends.torch.tensors import element_type
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I64, DType


def common_type(op: Op, *xs: Scalar) -> DType:
    if len({getattr(x, "dtype", None) for x in xs}) == 1 and isinstance(xs[0], Value):
        return xs[0].dtype
    kind = torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    examples = map(op.example, range(len(xs)))
    return element_type(
        torch._prims_common.elementwise_dtypes(*examples, type_promotion_kind=kind)[1]
    )


def promoted(op: Op, *xs: Scalar) -> list[Value]:
    """As operands of the result. A scalar is not first rounded to a narrow type."""
    own = (ops.convert(x, op.dtype) if isinstance(x, Value) and x.rank else x for x in xs)
    return [op.operand(x) for x in own]


def elementwise(table: dict[str, Callable[..., Value]]) -> None:
    """Registers functions of operands that all have the result's wide type."""
    for names, function in table.items():
        imports(names)(functools.partial(_apply, function))


def _apply(function: Callable[..., Value], op: Op, *xs: Scalar) -> Value:
    return function(*promoted(op, *xs))


def _if_float(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype.is_float else x


def _ignoring_nan(pick: type[ops.Binary]) -> Callable[[Value, Value], Value]:
    return lambda x, y: ops.where(x.ne(x), y, ops.where(y.ne(y), x, pick(x, y)))


def _hypot(x: Value, y: Value) -> Value:
    return ops.Abs(ops.Complex(x, y))


def _sign(x: Value) -> Value:
    return x if x.dtype.is_bool else ops.convert(x > 0, x.dtype) - ops.convert(x < 0, x.dtype)


def _gcd(x: Value, y: Value) -> Value:
    def goes_on(a: Value, b: Value) -> Value:
        return ops.reduce(ops.Or, b.ne(0), range(b.rank))

    def step(a: Value, b: Value) -> tuple[Value, Value]:
        return ops.where(b.eq(0), a, b), ops.where(b.eq(0), b, ops.Rem(a, b))

    return ops.While.of([ops.Abs(x), ops.Abs(y)], [], goes_on, step).results[0]


elementwise({
    "mul prims.mul": ops.Mul, "neg prims.neg _neg_view": ops.Neg, "sign prims.sign": _sign,
    "reciprocal prims.reciprocal": lambda x: 1 / x, "true_divide prims.div": ops.Div,
    "maximum prims.maximum": ops.Max, "minimum prims.minimum": ops.Min,
    "fmax prims.fmax": _ignoring_nan(ops.Max), "fmin prims.fmin": _ignoring_nan(ops.Min),
    "ceil prims.ceil": _if_float(ops.Ceil), "floor prims.floor": _if_float(ops.Floor),
    "round.default prims.round": _if_float(ops.RoundEven),
    "trunc prims.trunc": _if_float(truncated),
    "bitwise_and __and__ prims.bitwise_and": ops.And, "bitwise_or __or__ prims.bitwise_or": ops.Or,
    "bitwise_xor __xor__ prims.bitwise_xor": ops.Xor, "bitwise_not prims.bitwise_not": ops.Not,
    "bitwise_left_shift __lshift__": Value.__lshift__,
    "bitwise_right_shift __rshift__": Value.__rshift__,
    "copysign": lambda x, y: with_sign_of(y, ops.Abs(x)), "hypot": _hypot, "gcd prims.gcd": _gcd,
    "prims.fma": lambda x, y, z: x * y + z,
    "_conj _conj_physical conj_physical prims.conj prims.conj_physical": ops.conjugate,
})  # fmt: skip


@imports("add sub rsub prims.add prims.sub")
def add(op: Op, x: Scalar, y: Scalar, alpha: Scalar = 1) -> Value:
    x, y = promoted(op, *((y, x) if op.name == "rsub" else (x, y)))
    y = y if alpha == 1 else y * op.operand(alpha)
    return x + y if op.name == "add" else x - y


@imports("div floor_divide fmod remainder prims.fmod prims.remainder")
def divide(op: Op, x: Scalar, y: Scalar, rounding_mode: str | None = None) -> Value:
    if not op.dtype.is_inexact and 0 not in op.shape:
        divisor = as_value(y, op.dtype)
        op.check(divisor.ne(0), divisor, "ZeroDivisionError: it divides an integer by")
    x, y = promoted(op, x, y)
    if op.name in ("fmod", "remainder"):
        return ops.Rem(x, y) if op.name == "fmod" else floored_remainder(x, y)
    if rounding_mode == "floor" or op.name == "floor_divide":
        return floored_quotient(x, y)
    return _if_float(truncated)(widened(ops.convert(x / y, op.dtype))) if rounding_mode else x / y


_POWERS: dict[Any, Callable[[Value], Value]] = {
    0.5: ops.Sqrt,
    -0.5: ops.Rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


@imports("pow prims.pow")
def power(op: Op, x: Scalar, exponent: Scalar) -> Value:
    if op.dtype.is_bool:
        return op.operand(x) | ~op.operand(exponent)
    if op.dtype.is_inexact and exponent in _POWERS:
        return _POWERS[exponent](*promoted(op, x))
    return ops.Pow(*promoted(op, x, exponent))


@imports("abs prims.abs")
def absolute(op: Op, x: Value) -> Value:
    return x if x.dtype.is_bool else ops.Abs(x)


@imports("round.decimals")
def round_to(op: Op, x: Value, decimals: int) -> Value:
    x, scale = widened(x), 10.0 ** abs(decimals)
    return ops.RoundEven(x / scale) * scale if decimals < 0 else ops.RoundEven(x * scale) / scale


@imports("clamp hardtanh")
def clamp(op: Op, x: Value, low: Scalar | None, high: Scalar | None) -> Value:
    (x,) = promoted(op, x)
    x = x if low is None else ops.Max(x, *promoted(op, low))
    return x if high is None else ops.Min(x, *promoted(op, high))


@imports("where.self prims.where")
def where(op: Op, condition: Value, *choices: Scalar) -> Value:
    return ops.Select(op.operand(condition, BOOL), *(op.operand(x, op.dtype) for x in choices))


@imports("masked_fill")
def masked_fill(op: Op, x: Value, mask: Value, fill: Scalar) -> Value:
    return where(op, mask, fill, x)


@imports("eq ne lt le gt ge prims.eq prims.ne prims.lt prims.le prims.gt prims.ge")
def compare(op: Op, x: Scalar, y: Scalar) -> Value:
    dtype = common_type(op, x, y)
    return ops.Compare(op.operand(x, dtype), op.operand(y, dtype), op.name.upper())


_LOGIC: dict[str, Callable[..., Value]] = {
    "logical_and": ops.And, "logical_or": ops.Or, "logical_xor": ops.Xor, "logical_not": ops.Not,
}  # fmt: skip


@imports(" ".join(_LOGIC))
def logic(op: Op, *xs: Value) -> Value:
    return _LOGIC[op.name](*(op.operand(x, BOOL) for x in xs))


@imports("isnan")
def is_nan(op: Op, x: Value) -> Value:
    return x.ne(x)


@imports("isinf")
def is_infinite(op: Op, x: Value) -> Value:
    if not x.dtype.is_inexact:
        return op.operand(False)
    return functools.reduce(
        ops.Or, (ops.Abs(y).eq(math.inf) for y in ops.complex_parts(widened(x)))
    )


@imports("signbit prims.signbit")
def sign_bit(op: Op, x: Value) -> Value:
    return (ops.bitcast(x, x.dtype.signed) if x.dtype.is_float else x) < 0


@imports("complex polar")
def from_parts(op: Op, x: Value, y: Value) -> Value:
    x, y = (op.operand(part, op.dtype.real) for part in (x, y))
    return (
        ops.Complex(x, y) if op.name == "complex" else ops.Complex(x * ops.Cos(y), x * ops.Sin(y))
    )


@imports("prims.real prims.imag")
def part(op: Op, x: Value) -> Value:
    return ops.Real(x) if op.name == "real" else ops.Imag(x)


@imports("angle")
def angle(op: Op, x: Value) -> Value:
    if x.dtype.is_complex:
        return ops.Atan2(ops.Imag(x), ops.Real(x))
    x = op.operand(x)
    return ops.where(x.ne(x), x, ops.convert(x < 0, x.dtype) * math.pi)


def cast(x: Value, dtype: DType) -> Value:
    """A float wraps around a narrow integer type, as it does on PyTorch's CPUs."""
    if x.dtype.is_inexact and dtype.is_integer and dtype.bits < 32:
        x = ops.convert(x, I64)
    return ops.convert(ops.convert(x, wide(dtype)), dtype)


@imports("_to_copy prims.convert_element_type prims.device_put")
def to(op: Op, x: Value, *_: Any) -> Value:
    return x if x.dtype is op.dtype else cast(x, op.dtype)


@imports("copy copy_")
def copy(op: Op, x: Value, source: Scalar, *_: Any) -> Value:
    return op.operand(to(op, source) if isinstance(source, Value) else source, op.dtype)
