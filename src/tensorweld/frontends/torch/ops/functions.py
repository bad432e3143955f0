"""Elementary and special functions, and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.layers import functions
from tensorweld.frontends.torch.op import Op, Scalar, widened
from tensorweld.frontends.torch.ops.arithmetic import elementwise, promoted
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.mlir_syntax import mlir_type
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each
from tensorweld.ir.region import Region
from tensorweld.ir.types import F64, I32, DType, scalar_type


@functools.cache
def _expansion(name: str, dtype: DType, count: int) -> Region:
    from tensorweld.frontends import stablehlo

    type_, names = mlir_type(scalar_type(dtype)), [f"%x{at}" for at in range(count)]
    text = f"""func.func @main({", ".join(f"{x}: {type_}" for x in names)}) -> {type_} {{
      %y = "chlo.{name}"({", ".join(names)}) : ({", ".join([type_] * count)}) -> {type_}
      return %y : {type_}
    }}"""
    return stablehlo.parse(text, name).graph().main


def _chlo(name: str, *xs: Value) -> Value:
    """A function that the graph has no node for, as JAX's programs get it."""
    return apply_each(_expansion(name, xs[0].dtype, len(xs)), *xs)[0]


def _zeta(s: Value, q: Value) -> Value:
    """Hurwitz's. The expansion takes too few terms for a negative q, so those are reflected."""
    s, q = ops.convert(s, F64), ops.convert(q, F64)
    part = q - ops.Floor(q)
    is_reflected = (q < 0) & part.ne(0) & s.eq(ops.Floor(s)) & (s > 1)
    negative = _chlo("zeta", s, 1 - part) - _chlo("zeta", s, 1 - q)
    positive = _chlo("zeta", s, ops.where(is_reflected, part, q))
    total = ops.where(
        is_reflected, positive + ops.Pow(ops.splat(-1, s.type), s) * negative, positive
    )
    return ops.where((q <= 0) & part.eq(0) & (s >= 1), math.inf, total)


def _scaled_erfc(x: Value) -> Value:
    """By the asymptotic series where `erfc` would underflow."""
    x = ops.convert(x, F64)
    series: Value = ops.splat(1, x.type)
    for k in range(8, 0, -1):
        series = 1 - series * (k - 0.5) / (x * x)
    return ops.where(x > 25, series / (x * math.sqrt(math.pi)), ops.Exp(x * x) * _chlo("erfc", x))


def _formula(name: str) -> Callable[[Value], Value]:
    return lambda x: _chlo(name, x) if x.dtype.is_complex else getattr(functions, name)(x)


def _digamma(x: Value) -> Value:
    is_pole = (x < 0) & x.eq(ops.Floor(x))
    return ops.where(x.eq(0), -1 / x, ops.where(is_pole, math.nan, ops.Digamma(x)))


def _normal_quantile(p: Value) -> Value:
    """Newton's steps on the logarithm of the lower tail keep what `2 * p - 1` loses."""
    p = ops.convert(p, F64)
    tail = ops.Min(p, 1 - p)
    x = ops.where(tail < 0.1, -ops.Sqrt(-2 * ops.Log(tail * 2)), (tail - 0.5) * 2.5)
    for _ in range(5):
        mass = _chlo("erfc", x * -math.sqrt(0.5)) * 0.5
        x -= ops.Log(mass / tail) * mass * ops.Exp(x * x * 0.5) * math.sqrt(math.tau)
    x = ops.where(tail.eq(0), -math.inf, x)
    return ops.where(p > 0.5, -x, x)


def _bessel_i(order: int, is_scaled: bool, x: Value) -> Value:
    """The power series, and from 20 on the asymptotic one. Both reach double precision there."""
    x = ops.convert(x, F64)
    size = ops.Abs(x)
    near: Value = ops.splat(1, x.type)
    far = near
    for k in range(40, 0, -1):
        near = 1 + near * (x * x) * (0.25 / (k * (k + order)))
    for k in range(24, 0, -1):
        far = 1 + far * (1 / size) * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    near, far = near * size * 0.5 if order else near, far * ops.Rsqrt(size * math.tau)
    if is_scaled:
        y = ops.where(size < 20, near * ops.Exp(-size), far)
    else:
        y = ops.where(size < 20, near, far * ops.Exp(size))
    return functions.with_sign_of(x, y) if order else y


_NODES = "Sqrt Rsqrt Exp Exp2 Expm1 Log Log2 Log1p Sin Cos Tan Tanh Erf Lgamma Atan2"
_FORMULAS = "asin acos atan sinh cosh asinh acosh atanh"
elementwise(
    {
        **{f"{x.lower()} prims.{x.lower()}": getattr(ops, x) for x in _NODES.split()},
        **{f"{x} prims.{x}": _formula(x) for x in _FORMULAS.split()},
        "log10 prims.log10": lambda x: (
            ops.Log(x if x.dtype.is_complex else ops.convert(x, F64)) / math.log(10)
        ),
        "digamma prims.digamma": _digamma,
        "erfc prims.erfc": functools.partial(_chlo, "erfc"),
        "erfinv prims.erf_inv": functools.partial(_chlo, "erf_inv"),
        "i0 special_modified_bessel_i0": functools.partial(_bessel_i, 0, False),
        "special_i1 special_modified_bessel_i1": functools.partial(_bessel_i, 1, False),
        "special_i0e": functools.partial(_bessel_i, 0, True),
        "special_i1e": functools.partial(_bessel_i, 1, True),
        "special_ndtri prims.ndtri": _normal_quantile,
        "special_zeta prims.zeta": _zeta,
        "special_erfcx prims.erfcx": _scaled_erfc,
        "sigmoid": ops.Logistic,
        "relu": functions.relu,
        "silu": lambda x: x * ops.Logistic(x),
        "mish": lambda x: x * ops.Tanh(functions.softplus(x)),
        "hardsigmoid": lambda x: functions.clamped(x + 3, 0, 6) * (1 / 6),
        "hardswish": lambda x: x * functions.clamped(x + 3, 0, 6) * (1 / 6),
        "leaky_relu": functions.leaky_relu,
        "threshold_backward": lambda grad, x, least: ops.where(x <= least, 0, grad),
        "sigmoid_backward": lambda grad, y: grad * ops.conjugate((1 - y) * y),
        "tanh_backward": lambda grad, y: grad * ops.conjugate(1 - y * y),
    }
)


@imports("polygamma")
def polygamma(op: Op, order: int, x: Value) -> Value:
    x = op.operand(x, F64)
    if order == 0:
        return _digamma(x)
    return _zeta(ops.splat(order + 1, x.type), x) * ((-1.0) ** (order + 1) * math.factorial(order))


@imports("nextafter prims.nextafter")
def next_after(op: Op, x: Scalar, y: Scalar) -> Value:
    return _chlo("next_after", op.operand(x, op.dtype), op.operand(y, op.dtype))


@imports("frexp prims.frexp")
def split_exponent(op: Op, x: Value) -> list[Value]:
    if x.dtype is F64:
        raise UnsupportedError("it is not supported in f64")
    x = ops.convert(x, F64)  # No number is subnormal there.
    bits, is_plain = ops.bitcast(x, F64.signed), ops.IsFinite(x) & x.ne(0)
    fraction = ops.bitcast(bits & ~(0x7FF << 52) | 1022 << 52, F64)
    exponent = ops.convert((bits >> 52 & 0x7FF) - 1022, I32)
    return [ops.where(is_plain, fraction, x), ops.where(is_plain, exponent, 0)]


@imports("gelu")
def gelu(op: Op, x: Value, approximate: str) -> Value:
    return functions.gelu(widened(x), approximate == "tanh")


@imports("gelu_backward")
def gelu_backward(op: Op, grad: Value, x: Value, approximate: str) -> Value:
    grad, x = promoted(op, grad, x)
    if approximate == "tanh":
        scale = 2 * math.sqrt(2 / math.pi)
        gate = ops.Logistic(x * (x * x * (0.044715 * scale) + scale))
        return grad * (gate + x * gate * (1 - gate) * (x * x * (3 * 0.044715 * scale) + scale))
    density = ops.Exp(x * x * -0.5) * (1 / math.sqrt(math.tau))
    return grad * (ops.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)
