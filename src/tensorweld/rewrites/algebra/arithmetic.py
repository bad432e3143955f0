"""Identities of sums, products, quotients, signs and extrema."""

from __future__ import annotations

import math

from tensorweld.analysis.value_ranges import range_of
from tensorweld.ir.node import Value
from tensorweld.ir.ops import (
    Abs,
    Add,
    And,
    Binary,
    Clamp,
    Fma,
    Max,
    Min,
    Mul,
    Neg,
    Or,
    Rem,
    Sign,
    Xor,
    splat,
)
from tensorweld.ir.ops.elementwise import BITS, FLOATS, INEXACT, INTEGERS
from tensorweld.rewrites.algebra.identities import (
    NONE,
    REALS,
    SIGNED,
    Identity,
    always,
    floating,
    inexact,
    integer,
    real,
    ring,
    table,
)
from tensorweld.rewrites.algebra.predicates import (
    greatest,
    has_clear_sign,
    has_normal_inverse,
    is_finite,
    is_nonzero,
    is_power_of_two,
    lacks_minus_zero,
    lies_in,
    scales_up_exactly,
)

_SIGNED_REALS = SIGNED | FLOATS

table(
    "add_simplify",
    "x + 0 is x, unless x may be -0.",
    real(lambda x: x + -0.0, lambda x: x),
    ring(lambda x: x + 0, lambda x: x, proof=lacks_minus_zero),
)
table(
    "sub_simplify",
    "x - 0 is x, and 0 - x is -x unless x may be +0.",
    always(lambda x: x - 0, lambda x: x),
    real(lambda x: -0.0 - x, lambda x: -x),
    ring(lambda x: 0 - x, lambda x: -x, proof=is_nonzero),
)
table(
    "mul_simplify",
    "x * 1 is x, and x * -1 is -x.",
    real(lambda x: x * 1, lambda x: x),
    real(lambda x: x * -1, lambda x: -x),
)
table(
    "div_simplify",
    "x / 1 is x, and a float is multiplied by the inverse of a power of two.",
    real(lambda x: x / 1, lambda x: x),
    Identity(lambda x: x / -1, lambda x: -x, _SIGNED_REALS),
    inexact(
        lambda x, c: x / c,
        lambda x, c: x * (1 / c),
        when=lambda x, c: has_normal_inverse(c),
        proof=lambda x, c: is_power_of_two(c),
    ),
)
table(
    "rem_simplify",
    "An integer leaves no remainder by 1 or by itself, and a remainder leaves itself.",
    integer(lambda x: Rem(x, splat(1, x.type)), lambda x: 0),
    Identity(lambda x: Rem(x, splat(-1, x.type)), lambda x: 0, SIGNED),
    integer(lambda x: Rem(splat(0, x.type), x), lambda x: 0),
    integer(lambda x: Rem(x, x), lambda x: 0),
    Identity(lambda x, y: Rem(Rem(x, y), y), Rem, REALS),
)
table(
    "fma_simplify",
    "A fused multiply-add with a factor of 1 is a sum, and with an addend of -0 a product.",
    Identity(lambda x, z: Fma(x, splat(1, x.type), z), Add, FLOATS),
    Identity(lambda x, z: Fma(splat(1, x.type), x, z), Add, FLOATS),
    Identity(lambda x, y: Fma(x, y, splat(-0.0, x.type)), Mul, FLOATS),
)

table(
    "no_nan_self_sub_simplify",
    "x - x is 0, if x is finite.",
    ring(lambda x: x - x, lambda x: 0, proof=is_finite),
)
table(
    "no_nan_mul_simplify",
    "x * 0 is 0, if x is finite and not negative.",
    ring(lambda x: x * 0, lambda x: 0, proof=lambda x: is_finite(x) and has_clear_sign(x)),
)
table(
    "no_nan_div_simplify",
    "x / x is 1 and 0 / x is 0, if x is finite and not zero.",
    integer(lambda x: x / x, lambda x: 1, when=is_nonzero),
    integer(lambda x: 0 / x, lambda x: 0, when=is_nonzero),
    inexact(lambda x: x / x, lambda x: 1, proof=lambda x: is_finite(x) and is_nonzero(x)),
    inexact(
        lambda x: 0 / x, lambda x: 0, proof=lambda x: is_nonzero(x) and lies_in(x, 0, math.inf)
    ),
    inexact(lambda x, y: (x * y) / y, lambda x, y: x),
    inexact(lambda x, y: (x / y) * y, lambda x, y: x),
)
table(
    "no_nan_add_sub_simplify",
    "A term that is added and subtracted cancels.",
    ring(lambda x, y: (x + y) - y, lambda x, y: x),
    ring(lambda x, y: (x - y) + y, lambda x, y: x),
    ring(lambda x, y: x - (x - y), lambda x, y: y),
    ring(lambda x, y: (x - y) - x, lambda x, y: -y),
    ring(lambda x, y: x - (x + y), lambda x, y: -y),
    ring(lambda x, y, z: (x + y) - (x + z), lambda x, y, z: y - z),
    ring(lambda x, y, z: (x - y) + (y - z), lambda x, y, z: x - z),
)

table("involution_neg_simplify", "Two negations cancel.", always(lambda x: Neg(-x), lambda x: x))
table(
    "replace_neg_add_with_subtract",
    "x + -y is x - y.",
    always(lambda x, y: x + -y, lambda x, y: x - y),
    benefit=7,
)
table(
    "replace_subtract_neg_with_add",
    "x - -y is x + y.",
    always(lambda x, y: x - -y, Add),
    always(lambda x, c: -x - c, lambda x, c: -c - x),
)
table("negate_subtract", "-(x - y) is y - x.", ring(lambda x, y: -(x - y), lambda x, y: y - x))
table(
    "multiply_negated_operands_simplify",
    "Two negations in a product cancel, and a constant absorbs one.",
    real(lambda x, y: -x * -y, Mul),
    real(lambda x, y: -(-x * y), Mul),
    real(lambda x, c: -x * c, lambda x, c: x * -c),
)
table(
    "divide_negated_operands_simplify",
    "Two negations in a quotient of floats cancel, and a constant absorbs one.",
    floating(lambda x, y: -x / -y, lambda x, y: x / y),
    floating(lambda x, y: -(-x / y), lambda x, y: x / y),
    floating(lambda x, y: -(x / -y), lambda x, y: x / y),
    floating(lambda x, c: -x / c, lambda x, c: x / -c),
    floating(lambda x, c: c / -x, lambda x, c: -c / x),
)
table(
    "neg_mul_const_simplify",
    "-(x * c) is x * -c.",
    real(lambda x, c: -(x * c), lambda x, c: x * -c),
)
table(
    "neg_div_const_simplify",
    "-(x / c) is x / -c, for floats.",
    floating(lambda x, c: -(x / c), lambda x, c: x / -c),
    floating(lambda x, c: -(c / x), lambda x, c: -c / x),
)

table(
    "abs_positive_simplify",
    "What is never negative is its own magnitude, and a negation does not change a magnitude.",
    Identity(lambda x: Abs(x), lambda x: x, REALS, when=has_clear_sign),
    Identity(lambda x: Abs(Abs(x)), Abs, REALS),
    Identity(lambda x: Abs(-x), Abs, _SIGNED_REALS),
)
table(
    "square_abs_simplify",
    "|x| * |x| is x * x.",
    Identity(lambda x: Abs(x) * Abs(x), lambda x: x * x, REALS),
)
table(
    "sign_abs_simplify",
    "sign(x) * |x| is x, and sign(x) * x is |x|.",
    Identity(lambda x: Sign(x) * Abs(x), lambda x: x, REALS),
    Identity(lambda x: Sign(x) * x, Abs, _SIGNED_REALS),
    Identity(lambda x: Sign(Sign(x)), Sign, REALS),
)


def _extremum(name: str, op: type[Binary], dual: type[Binary], neutral: float) -> None:
    table(
        f"{name}_simplify",
        f"An operand that repeats, or can never win, drops out of a {name}imum.",
        Identity(lambda x: op(x, x), lambda x: x, REALS | INEXACT),
        Identity(lambda x: op(x, splat(neutral, x.type)), lambda x: x, FLOATS),
        Identity(lambda x, y: op(op(x, y), y), op, REALS),
        Identity(lambda x, y: op(dual(x, y), x), lambda x, y: x, INTEGERS, FLOATS),
    )


_extremum("max", Max, Min, -math.inf)
_extremum("min", Min, Max, math.inf)
table("max_to_abs", "max(x, -x) is |x|.", Identity(lambda x: Max(x, -x), Abs, _SIGNED_REALS))
table(
    "min_max_to_clamp",
    "A lower and an upper bound are a clamp.",
    Identity(lambda x, c1, c2: Min(Max(x, c1), c2), lambda x, c1, c2: Clamp(c1, x, c2), REALS),
    Identity(
        lambda x, c1, c2: Max(Min(x, c2), c1),
        lambda x, c1, c2: Clamp(c1, x, c2),
        REALS,
        when=lambda x, c1, c2: (
            is_finite(c1) and is_finite(c2) and range_of(c1).high < range_of(c2).low
        ),
    ),
    benefit=0,
)


def _merging_constants(op: type[Binary]) -> list[Identity]:
    exact_on = {Add: INTEGERS, Mul: INTEGERS, Max: REALS, Min: REALS}.get(op, BITS)
    fast_on = INEXACT if op in (Add, Mul) else NONE
    return [
        Identity(
            lambda x, c1, c2: op(op(x, c1), c2),
            lambda x, c1, c2: op(x, op(c1, c2)),
            exact_on,
            fast_on,
            proof=lambda x, c1, c2: op is Mul and scales_up_exactly(c1, c2),
        ),
        Identity(
            lambda x, y, c1, c2: op(op(x, c1), op(y, c2)),
            lambda x, y, c1, c2: op(op(x, y), op(c1, c2)),
            exact_on,
            fast_on,
        ),
        Identity(
            lambda x, y, c1, c2: op(op(op(x, c1), y), c2),
            lambda x, y, c1, c2: op(op(x, y), op(c1, c2)),
            exact_on,
            fast_on,
        ),
    ]


table(
    "associative_binary_op_reordering",
    "The constants in a chain of one associative op are combined.",
    *(each for op in (Add, Mul, Max, Min, And, Or, Xor) for each in _merging_constants(op)),
    aliases=["common_associative_commutative_op_reorder"],
    benefit=4,
)


def _divides_in_one_step(x: Value, c1: Value, c2: Value) -> bool:
    most = x.dtype.limits[1]
    return lies_in(c1, 1, most) and lies_in(c2, 1, most // greatest(c1))


table(
    "binop_const_simplify",
    "The constants in a mixed chain of sums, or of products and quotients, are combined.",
    ring(lambda x, c1, c2: (x + c1) - c2, lambda x, c1, c2: x + (c1 - c2)),
    ring(lambda x, c1, c2: (x - c1) + c2, lambda x, c1, c2: x + (c2 - c1)),
    ring(lambda x, c1, c2: (x - c1) - c2, lambda x, c1, c2: x - (c1 + c2)),
    ring(lambda x, c1, c2: (c1 - x) + c2, lambda x, c1, c2: (c1 + c2) - x),
    ring(lambda x, c1, c2: (c1 - x) - c2, lambda x, c1, c2: (c1 - c2) - x),
    ring(lambda x, c1, c2: c2 - (x + c1), lambda x, c1, c2: (c2 - c1) - x),
    ring(lambda x, c1, c2: c2 - (x - c1), lambda x, c1, c2: (c2 + c1) - x),
    ring(lambda x, c1, c2: c2 - (c1 - x), lambda x, c1, c2: x + (c2 - c1)),
    ring(lambda x, c: -(x + c), lambda x, c: -c - x),
    ring(lambda x, c1, c2, c3: (x * c1 + c2) * c3, lambda x, c1, c2, c3: x * (c1 * c3) + c2 * c3),
    ring(lambda x, c1, c2, c3: (x + c1) * c2 + c3, lambda x, c1, c2, c3: x * c2 + (c1 * c2 + c3)),
    inexact(lambda x, c1, c2: (c1 / x) * c2, lambda x, c1, c2: (c1 * c2) / x),
    inexact(lambda x, c1, c2: c2 / (x * c1), lambda x, c1, c2: (c2 / c1) / x),
    integer(
        lambda x, c1, c2: (x / c1) / c2, lambda x, c1, c2: x / (c1 * c2), when=_divides_in_one_step
    ),
    benefit=4,
)
table(
    "associative_common_mul_op_reordering",
    "x * y + x * z is x * (y + z).",
    ring(lambda x, y, z: x * y + x * z, lambda x, y, z: x * (y + z)),
    ring(lambda x, y, z: x * y - x * z, lambda x, y, z: x * (y - z)),
    ring(lambda x, c: x * c + x, lambda x, c: x * (c + 1)),
    ring(lambda x, c: x * c - x, lambda x, c: x * (c - 1)),
    inexact(lambda x, y, z: y / x + z / x, lambda x, y, z: (y + z) / x),
    benefit=3,
)
table(
    "divide_divide_simplify",
    "Two divisions of floats are one, and a product.",
    inexact(lambda x, y, z: (x / y) / z, lambda x, y, z: x / (y * z)),
    inexact(lambda x, y, z: x / (y / z), lambda x, y, z: (x * z) / y),
    inexact(lambda x, y: x * (1 / y), lambda x, y: x / y),
    benefit=3,
)
