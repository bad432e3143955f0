"""The `arith`, `math` and `affine` ops. Integers are signless: each op says how it reads them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import ml_dtypes
from xdsl.ir import affine

from tensorweld.errors import UnsupportedError
from tensorweld.frontends import stablehlo
from tensorweld.frontends.linalg.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each
from tensorweld.ir.region import Region
from tensorweld.ir.types import BOOL, F32, F64, I8, I64, U8, DType

Function = Callable[..., Value]

PREDICATES = {
    "arith.cmpi": ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"],
    "arith.cmpf": [
        "false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord",
        "ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true",
    ],
}  # fmt: skip
ROUNDINGS = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def signed(x: Value) -> Value:
    return -ops.Convert(x, I8) if x.dtype is BOOL else ops.convert(x, x.dtype.signed)


def unsigned(x: Value) -> Value:
    return ops.convert(x, U8 if x.dtype is BOOL else x.dtype.unsigned)


def truncated(x: Value, dtype: DType) -> Value:
    return (x & 1).ne(0) if dtype is BOOL and x.dtype is not BOOL else ops.convert(x, dtype)


def cast(x: Value, dtype: DType, is_unsigned: bool = False) -> Value:
    """Between any two types, as named ops convert their operands."""
    if x.dtype is dtype or (x.dtype.is_inexact and dtype.is_inexact):
        return ops.convert(x, dtype)
    if x.dtype.is_float:
        whole = I8 if dtype is BOOL else dtype.unsigned if is_unsigned else dtype.signed
        return truncated(ops.Convert(x, whole), dtype)
    return truncated(unsigned(x) if is_unsigned else signed(x), dtype)


def _reading(read: Callable[[Value], Value], function: Function) -> Function:
    return lambda *xs: truncated(function(*map(read, xs)), xs[0].dtype)


def _wrapping(function: Function) -> Function:
    """For ops that do not care about signs."""
    return _reading(lambda x: signed(x) if x.dtype is BOOL else x, function)


def floor_divide(x: Value, y: Value) -> Value:
    quotient = x / y
    return ops.Select(_has_other_sign(ops.Rem(x, y), y), quotient - 1, quotient)


def modulo(x: Value, y: Value) -> Value:
    rest = ops.Rem(x, y)
    return ops.Select(_has_other_sign(rest, y), rest + y, rest)


def _has_other_sign(rest: Value, divisor: Value) -> Value:
    # Where the dividend is a loop counter, the back end can see that this is false.
    if isinstance(divisor, ops.Splat) and divisor.value > 0:
        return rest < 0
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _ceil_divide(x: Value, y: Value) -> Value:
    quotient, rest = x / y, ops.Rem(x, y)
    return ops.Select(rest.ne(0) & ~_has_other_sign(rest, y), quotient + 1, quotient)


def ignoring_nan(pick: type[ops.Binary], x: Value, y: Value) -> Value:
    return pick(ops.Select(x.ne(x), y, x), ops.Select(y.ne(y), x, y))


def _copy_sign(x: Value, sign: Value) -> Value:
    bits = x.dtype.unsigned
    top = 1 << bits.bits - 1
    return ops.Bitcast(ops.Bitcast(x, bits) & top - 1 | ops.Bitcast(sign, bits) & top, x.dtype)


def _integer_power(x: Value, n: Value) -> Value:
    """The exponent's parity, which decides the sign, may not survive its conversion."""
    wide = ops.convert(x, F64)
    size = ops.Pow(ops.Abs(wide), ops.Convert(n, F64))
    return ops.convert(ops.Select((n & 1).ne(0), _copy_sign(size, wide), size), x.dtype)


def _composite(name: str) -> Function:
    """CHLO has these functions, with the care that they need far from zero."""

    def apply(x: Value) -> Value:
        wide = ops.convert(x, F64 if x.dtype is F64 else F32)
        return ops.convert(apply_each(_expansion(name, wide.dtype), wide)[0], x.dtype)

    return apply


@functools.cache
def _expansion(name: str, dtype: DType) -> Region:
    type_ = f"tensor<{dtype}>"
    text = f"""func.func @main(%x: {type_}) -> {type_} {{
      %y = "chlo.{name}"(%x) : ({type_}) -> {type_}
      return %y : {type_}
    }}"""
    return stablehlo.parse(text, name).graph().main


def _is_normal(x: Value) -> Value:
    return ops.IsFinite(x) & (ops.Abs(x) >= float(ml_dtypes.finfo(x.dtype.numpy).tiny))


_SAME_TYPE: dict[str, Function] = {
    "arith.addf": ops.Add,
    "arith.subf": ops.Sub,
    "arith.mulf": ops.Mul,
    "arith.divf": ops.Div,
    "arith.remf": ops.Rem,
    "arith.negf": ops.Neg,
    "arith.maximumf": ops.Max,
    "arith.minimumf": ops.Min,
    "arith.maxnumf": functools.partial(ignoring_nan, ops.Max),
    "arith.minnumf": functools.partial(ignoring_nan, ops.Min),
    "arith.andi": ops.And,
    "arith.ori": ops.Or,
    "arith.xori": ops.Xor,
    "arith.addi": _wrapping(ops.Add),
    "arith.subi": _wrapping(ops.Sub),
    "arith.muli": _wrapping(ops.Mul),
    "arith.shli": _reading(unsigned, ops.ShiftLeft),
    "arith.shrsi": _reading(signed, ops.ShiftRightArithmetic),
    "arith.shrui": _reading(unsigned, ops.ShiftRightLogical),
    "arith.floordivsi": _reading(signed, floor_divide),
    **{
        f"arith.{name}{suffix}": _reading(read, function)
        for suffix, read in (("si", signed), ("ui", unsigned))
        for name, function in [
            ("div", ops.Div), ("rem", ops.Rem), ("max", ops.Max), ("min", ops.Min),
            ("ceildiv", _ceil_divide),
        ]
    },
    **{
        f"math.{name}": getattr(ops, name.capitalize())
        for name in (
            "atan2", "cbrt", "ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "fma", "log",
            "log1p", "log2", "rsqrt", "sin", "sqrt", "tan", "tanh",
        )
    },
    **{
        f"math.{name}": _composite(name)
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "sinh")
    },
    **{
        f"complex.{name}": getattr(ops, name.capitalize())
        for name in (
            "abs", "add", "atan2", "cos", "div", "exp", "expm1", "log", "log1p", "mul", "neg",
            "pow", "rsqrt", "sign", "sin", "sqrt", "sub", "tan", "tanh",
        )
    },
    "complex.angle": lambda x: ops.Atan2(ops.Imag(x), ops.Real(x)),
    "complex.conj": ops.conjugate,
    "complex.create": ops.Complex,
    "complex.eq": lambda x, y: x.eq(y),
    "complex.im": ops.Imag,
    "complex.neq": lambda x, y: x.ne(y),
    "complex.powi": lambda x, n: ops.Pow(x, ops.Convert(n, x.dtype)),
    "complex.re": ops.Real,
    "math.absf": ops.Abs,
    "math.absi": _reading(signed, ops.Abs),
    "math.clampf": lambda x, low, high: ops.Clamp(low, x, high),
    "math.copysign": _copy_sign,
    "math.ctlz": ops.CountLeadingZeros,
    "math.ctpop": ops.Popcount,
    "math.cttz": lambda x: ops.Popcount(~x & x - 1),
    "math.fpowi": _integer_power,
    "math.ipowi": _reading(signed, ops.Pow),
    "math.isfinite": ops.IsFinite,
    "math.isinf": lambda x: ~ops.IsFinite(x) & x.eq(x),
    "math.isnan": lambda x: x.ne(x),
    "math.isnormal": _is_normal,
    "math.log10": lambda x: ops.convert(ops.Log(ops.convert(x, F64)) / math.log(10), x.dtype),
    "math.powf": ops.Pow,
    "math.round": ops.RoundAway,
    "math.roundeven": ops.RoundEven,
    "math.trunc": lambda x: ops.Select(x < 0, ops.Ceil(x), ops.Floor(x)),
    "arith.select": lambda c, x, y: ops.Select(ops.broadcast(c, x.shape), x, y),
}  # fmt: skip
_SIGNED_CASTS = ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast")
_UNSIGNED_CASTS = ("extui", "uitofp", "fptoui", "index_castui")
_CASTS = {f"arith.{name}": name in _UNSIGNED_CASTS for name in _SIGNED_CASTS + _UNSIGNED_CASTS}

OF_PARTS = "complex.abs", "complex.angle", "complex.im", "complex.re"
OPS = (*_SAME_TYPE, *_CASTS, *PREDICATES, "arith.bitcast")


def function(name: str) -> Function:
    return _SAME_TYPE[name]


def _reads_floats(name: str) -> bool:
    if name.startswith("math."):
        return name.removeprefix("math.") not in ("absi", "ctlz", "ctpop", "cttz", "ipowi")
    return name.endswith("f") or name.startswith("arith.fp")


def apply(op: Operation, *xs: Value) -> Value:
    takes_any = op.name in ("arith.bitcast", "arith.select")
    reads_complex = op.name.startswith("complex.") and op.name != "complex.create"
    wanted = reads_complex, op.name == "complex.create" or _reads_floats(op.name)
    if not takes_any and (xs[0].dtype.is_complex, xs[0].dtype.is_float) != wanted:
        raise ValueError(f"it is not defined on {xs[0].dtype}")
    if op.get("roundingmode"):
        mode = ROUNDINGS[op["roundingmode"]]
        raise UnsupportedError(f"{op.location}: {op.name} with rounding {mode} is not supported")
    if op.name in _CASTS:
        (x,) = xs
        return cast(x, op.type.dtype, _CASTS[op.name])
    if op.name in PREDICATES:
        compare = _compare_floats if op.name == "arith.cmpf" else _compare_integers
        return compare(PREDICATES[op.name][op["predicate"]], *xs)
    if op.name == "arith.bitcast":
        (x,) = xs
        return ops.bitcast(x, op.type.dtype)
    return _SAME_TYPE[op.name](*xs)


def _compare_integers(predicate: str, x: Value, y: Value) -> Value:
    read = {"s": signed, "u": unsigned}.get(predicate[0], lambda same: same)
    return ops.Compare(read(x), read(y), predicate[-2:].upper())


def _compare_floats(predicate: str, x: Value, y: Value) -> Value:
    match predicate:
        case "true" | "false":
            return ops.full(x.shape, predicate == "true", BOOL)
        case "ord":
            return x.eq(x) & y.eq(y)
        case "uno":
            return x.ne(x) | y.ne(y)
        case "one":
            return (x < y) | (x > y)
        case "une":
            return x.ne(y)
    if predicate[0] == "u":
        return ~_compare_floats("o" + _OPPOSITE[predicate[1:]], x, y)
    return ops.Compare(x, y, predicate[1:].upper())


_AFFINE: dict[affine.AffineBinaryOpKind, Function] = {
    affine.AffineBinaryOpKind.Add: ops.Add,
    affine.AffineBinaryOpKind.Mul: ops.Mul,
    affine.AffineBinaryOpKind.Mod: modulo,
    affine.AffineBinaryOpKind.FloorDiv: floor_divide,
    affine.AffineBinaryOpKind.CeilDiv: lambda x, y: floor_divide(x + (y - 1), y),
}


def apply_map(mapping: affine.AffineMap, operands: Sequence[Value]) -> tuple[Value, ...]:
    """The operands are the dimensions and then the symbols."""
    if len(operands) != mapping.num_dims + mapping.num_symbols:
        raise ValueError(f"the map {mapping} does not take {len(operands)} values")

    def value(x: affine.AffineExpr) -> Value:
        if isinstance(x, affine.AffineBinaryOpExpr):
            return _AFFINE[x.kind](value(x.lhs), value(x.rhs))
        if isinstance(x, affine.AffineConstantExpr):
            return ops.scalar(x.value, I64)
        assert isinstance(x, affine.AffineDimExpr | affine.AffineSymExpr)
        return operands[x.position + mapping.num_dims * isinstance(x, affine.AffineSymExpr)]

    return tuple(map(value, mapping.results))
