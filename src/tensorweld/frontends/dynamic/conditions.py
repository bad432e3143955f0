"""Booleans that depend on sizes, with as few guards as may be.

Programs spell a floor division or a modulo as a test of a remainder and a select. A guard on that
would double the compiles for each strided layer, so such a test is a `Dim` that is 0 or 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tensorweld.frontends.dynamic.ranges import range_of
from tensorweld.ir import dims, ops
from tensorweld.ir.node import Value

_MAX_DIVISOR = 1 << 16


class Condition:
    """It is evaluated, and so perhaps guarded on, only if a size depends on it."""

    def __init__(self, function: Callable[..., int], *operands: Any) -> None:
        self.indicator = functools.cache(functools.partial(function, *operands))

    def __bool__(self) -> bool:
        return self.indicator() > 0


def _indicator(flag: Any) -> int:
    return flag.indicator() if isinstance(flag, Condition) else int(flag)


def _remainder_range(size: int) -> tuple[int, int] | None:
    atoms = (atom for monomial in dims.terms_of(size) for atom in monomial)
    if not any(isinstance(atom, dims.Apply) and atom.function == "//" for atom in atoms):
        return None
    low, high = range_of(size)
    return (low, high) if high - low < _MAX_DIVISOR else None


def _at_least(size: int, least: int) -> int:
    span = _remainder_range(size := dims.resolved(size))
    if span and span[0] < least <= span[1]:
        return (size - least) // (span[1] - span[0] + 1) + 1
    return int(size >= least)


def _compare(direction: str, left: int, right: int) -> int:
    gap = dims.resolved(left - right)
    if direction not in ("EQ", "NE"):
        holds = _at_least(gap, int(direction in ("GT", "LE")))
    elif _remainder_range(gap):
        holds = _at_least(gap, 0) - _at_least(gap, 1)
    else:  # Unlike `==`, this does not pass over what it cannot decide.
        holds = int(dims.are_equal(left, right))
    return holds if direction in ("EQ", "GE", "GT") else 1 - holds


def _and(left: Any, right: Any) -> int:
    if dims.same([first := _indicator(left)], [0]):
        return 0
    second = _indicator(right)
    return first if dims.same([first], [second]) else first * second


def _not(flag: Any) -> int:
    return 1 - _indicator(flag)


def _or(left: Any, right: Any) -> int:
    return 1 - _and(Condition(_not, left), Condition(_not, right))


def _xor(left: Any, right: Any) -> int:
    return _indicator(left) + _indicator(right) - 2 * _and(left, right)


_LOGIC: dict[type[Value], Callable[..., int]] = {
    ops.And: _and,
    ops.Or: _or,
    ops.Xor: _xor,
    ops.Not: _not,
}


def function_of(node: Value) -> Callable[..., Condition] | None:
    """What a boolean op makes of one element of each operand."""
    function = _LOGIC.get(type(node))
    if isinstance(node, ops.Compare) and node.x.dtype.is_bool:
        function = _xor if node.direction == "NE" else None
    elif isinstance(node, ops.Compare):
        function = functools.partial(_compare, node.direction)
    elif isinstance(node, ops.Convert) and not node.x.dtype.is_bool:
        function = functools.partial(_compare, "NE", 0)
    return function and functools.partial(Condition, function)


def sign(size: int) -> int:
    return _at_least(size, 1) + _at_least(size, 0) - 1


def select(condition: Any, if_true: int, if_false: int) -> int:
    if dims.is_dynamic(difference := if_true - if_false):
        return if_true if condition else if_false
    return if_false + difference * _indicator(condition) if difference else if_false
