"""Identities of booleans, bits and shifts."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import (
    And,
    Binary,
    Not,
    Or,
    ShiftLeft,
    ShiftRightArithmetic,
    ShiftRightLogical,
    splat,
)
from tensorweld.rewrites.algebra.identities import bitwise, integer, table
from tensorweld.rewrites.algebra.predicates import greatest, lies_in
from tensorweld.rewrites.rule import rule

_ALL_BITS = -1


def _lattice(name: str, op: type[Binary], dual: type[Binary], neutral: int) -> None:
    table(
        f"{name}_simplify",
        f"A constant, repeated or negated operand of an `{name}` drops out or decides it.",
        bitwise(lambda x: op(x, splat(neutral, x.type)), lambda x: x),
        bitwise(lambda x: op(x, splat(~neutral, x.type)), lambda x: ~neutral),
        bitwise(lambda x: op(x, x), lambda x: x),
        bitwise(lambda x: op(x, ~x), lambda x: ~neutral),
        bitwise(lambda x, y: op(op(x, y), y), op),
        bitwise(lambda x, y: op(dual(x, y), x), lambda x, y: x),
        bitwise(lambda x, y: op(dual(~x, y), x), op),
        bitwise(lambda x, y: op(dual(x, y), dual(x, ~y)), lambda x, y: x),
        bitwise(lambda x, y, z: op(dual(x, y), dual(x, z)), lambda x, y, z: dual(x, op(y, z))),
        bitwise(lambda x, y, z: op(op(x, y), op(x, z)), lambda x, y, z: op(op(x, y), z)),
    )


_lattice("and", And, Or, _ALL_BITS)
_lattice("or", Or, And, 0)
table(
    "xor_simplify",
    "An `xor` with 0 does nothing, with all bits negates, and with the same operand cancels.",
    bitwise(lambda x: x ^ 0, lambda x: x),
    bitwise(lambda x: x ^ _ALL_BITS, Not),
    bitwise(lambda x: x ^ x, lambda x: 0),
    bitwise(lambda x: x ^ ~x, lambda x: _ALL_BITS),
    bitwise(lambda x, y: (x ^ y) ^ y, lambda x, y: x),
    bitwise(lambda x, y: ~x ^ ~y, lambda x, y: x ^ y),
    bitwise(lambda x, y: ~(~x ^ y), lambda x, y: x ^ y),
)
table("involution_not_simplify", "Two `not`s cancel.", bitwise(lambda x: Not(~x), lambda x: x))
table(
    "de_morgan",
    "An `and` or an `or` among two `not`s is the other, with one.",
    bitwise(lambda x, y: ~x & ~y, lambda x, y: ~(x | y)),
    bitwise(lambda x, y: ~x | ~y, lambda x, y: ~(x & y)),
    bitwise(lambda x, y: ~(~x & y), lambda x, y: x | ~y),
    bitwise(lambda x, y: ~(~x | y), lambda x, y: x & ~y),
    benefit=0,
)


@rule(ops.Add, ops.Mul, ops.Max, ops.Min, benefit=8)
def boolean_arithmetic(op: Binary) -> Value | None:
    """On booleans, sums and maxima are `or`, and products and minima are `and`."""
    if not op.dtype.is_bool:
        return None
    return op.x | op.y if isinstance(op, ops.Add | ops.Max) else op.x & op.y


def _add_up_within_width(x: Value, c1: Value, c2: Value) -> bool:
    most = x.dtype.bits - 1
    return lies_in(c1, 0, most) and lies_in(c2, 0, min(most, x.dtype.limits[1]) - greatest(c1))


def _shift(name: str, op: type[Binary]) -> None:
    def clears(x: Value, c: Value) -> bool:
        return lies_in(c, x.dtype.bits, x.dtype.limits[1])

    table(
        f"{name}_simplify",
        "A shift by 0 or of 0 does nothing, and two by constants are one.",
        integer(lambda x: op(x, splat(0, x.type)), lambda x: x),
        integer(lambda x: op(splat(0, x.type), x), lambda x: 0),
        integer(
            lambda x, c1, c2: op(op(x, c1), c2),
            lambda x, c1, c2: op(x, c1 + c2),
            when=_add_up_within_width,
        ),
        *[integer(lambda x, c: op(x, c), lambda x, c: 0, when=clears)]
        * (op is not ShiftRightArithmetic),
    )


_shift("shift_left", ShiftLeft)
_shift("shift_right_logical", ShiftRightLogical)
_shift("shift_right_arithmetic", ShiftRightArithmetic)
