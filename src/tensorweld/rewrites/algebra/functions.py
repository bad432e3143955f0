"""Identities of powers, roots, logarithms and rounding."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, Cos, Exp, Expm1, Log, Log1p, Pow, Rsqrt, Sqrt, splat
from tensorweld.ir.ops.elementwise import FLOATS
from tensorweld.rewrites.algebra.identities import Identity, floating, inexact, real, table
from tensorweld.rewrites.algebra.predicates import has_clear_sign, is_nonzero
from tensorweld.rewrites.rule import rule


def _to_the(x: Value, exponent: float) -> Value:
    return Pow(x, splat(exponent, x.type))


table(
    "pow_simplify",
    "The powers 0, 1, 2, -1 and 1/2 need no power function. A root differs at -0 and -infinity.",
    real(lambda x: _to_the(x, 0), lambda x: 1),
    real(lambda x: _to_the(x, 1), lambda x: x),
    real(lambda x: _to_the(x, 2), lambda x: x * x, when=lambda x: x.dtype.bits > 2),
    real(lambda x: Pow(splat(1, x.type), x), lambda x: 1),
    floating(lambda x: _to_the(x, -1), lambda x: 1 / x),
    inexact(lambda x: _to_the(x, 0.5), Sqrt, proof=has_clear_sign),
    inexact(lambda x: _to_the(x, -0.5), Rsqrt, proof=has_clear_sign),
)
table(
    "power_multiply_to_power",
    "Powers of one base multiply by adding their exponents.",
    inexact(lambda x, y, z: Pow(x, y) * Pow(x, z), lambda x, y, z: Pow(x, y + z)),
    inexact(lambda x, c: Pow(x, c) * x, lambda x, c: Pow(x, c + 1)),
    inexact(lambda x, y: Exp(x) * Exp(y), lambda x, y: Exp(x + y)),
    inexact(lambda x, y: Exp(x) / Exp(y), lambda x, y: Exp(x - y)),
)
table(
    "divide_sqrt_to_multiply_rsqrt",
    "x / sqrt(y) is x * rsqrt(y).",
    inexact(lambda x: 1 / Sqrt(x), Rsqrt),
    inexact(lambda x, y: x / Sqrt(y), lambda x, y: x * Rsqrt(y)),
    inexact(lambda x, y: x / Rsqrt(y), lambda x, y: x * Sqrt(y)),
)
table(
    "sqrt_square",
    "A root and a square cancel.",
    inexact(lambda x: Sqrt(x) * Sqrt(x), lambda x: x),
    inexact(lambda x: Sqrt(x * x), Abs),
)
table(
    "log_simplify",
    "A logarithm undoes an exponential, and makes a power or a root a factor.",
    inexact(lambda x: Log(Exp(x)), lambda x: x),
    inexact(lambda x: Exp(Log(x)), lambda x: x),
    inexact(lambda x: Log1p(Expm1(x)), lambda x: x),
    inexact(lambda x: Log(x + 1), Log1p),
    inexact(lambda x: Log(Sqrt(x)), lambda x: Log(x) * 0.5),
    inexact(lambda x: Log(Rsqrt(x)), lambda x: Log(x) * -0.5),
    inexact(lambda x: Log(ops.Cbrt(x)), lambda x: Log(x) * (1 / 3)),
    # An even power of a negative number has a logarithm, and that number has none.
    inexact(
        lambda x, c: Log(Pow(x, c)),
        lambda x, c: Log(x) * c,
        when=lambda x, c: has_clear_sign(x) and is_nonzero(c),
    ),
)
table(
    "exponential_minus_one_fuse",
    "exp(x) - 1 and 1 / (1 + exp(-x)) are functions of their own.",
    inexact(lambda x: Exp(x) - 1, Expm1),
    inexact(lambda x: Exp(x) + -1, Expm1),
    inexact(lambda x: 1 / (Exp(-x) + 1), ops.Logistic),
)
table(
    "even_function",
    "A cosine ignores the sign of its operand.",
    Identity(lambda x: Cos(-x), Cos, FLOATS),
    Identity(lambda x: Cos(Abs(x)), Cos, FLOATS),
)

_ROUNDINGS = ops.Floor, ops.Ceil, ops.RoundEven, ops.RoundAway


@rule(*_ROUNDINGS, benefit=8)
def round_whole_number(op: ops.Unary) -> Value | None:
    """Rounding does nothing to what is already whole."""
    x = op.x
    from_integer = isinstance(x, ops.Convert) and (x.x.dtype.is_integer or x.x.dtype.is_bool)
    return (
        x if isinstance(x, (*_ROUNDINGS, ops.Sign)) or (from_integer and x.dtype.bits > 8) else None
    )
