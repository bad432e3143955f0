"""Finds the keys that a sort's comparator orders by, however its logic is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.region import Region
from tensorweld.ir.walk import substitute, topological


class Key(NamedTuple):
    """An expression of the left elements, which is compared with the same of the right."""

    value: Value
    total_order: bool


class Ordering(NamedTuple):
    keys: list[tuple[Key, bool]]
    """The most significant first, each with whether it descends."""
    reverses_ties: bool
    """True of a comparator such as <=, which calls either of two equal elements the lesser."""


_LESS, _EQUAL, _GREATER = -1, 0, 1
_HOLDS_FOR = {
    "LT": {_LESS},
    "LE": {_LESS, _EQUAL},
    "EQ": {_EQUAL},
    "NE": {_LESS, _GREATER},
    "GE": {_EQUAL, _GREATER},
    "GT": {_GREATER},
}
_Tests = Mapping[Node, tuple[Key, set[int]]]
"""Comparisons of a key, each with the relations of left to right for which it is true."""


def ordering_of(comparator: Region) -> Ordering | None:
    """The comparator as a lexicographic order, if it is one.

    The next key is one that settles the answer whenever it differs and all before it are equal.
    """
    tests = _key_tests(comparator)
    logic = topological(comparator.results, stop=tests)
    open_keys = dict.fromkeys(key for key, _ in tests.values())
    equal: dict[Key, int] = {}
    keys: list[tuple[Key, bool]] = []

    def answer(relations: Mapping[Key, int]) -> bool | None:
        truths: dict[Node, bool | None] = {
            test: relations[key] in holds
            for test, (key, holds) in tests.items()
            if key in relations
        }
        for node in logic:
            truths[node] = _truth(node, [truths.get(operand) for operand in node.operands])
        return truths.get(comparator.results[0])

    while (tie := answer(equal)) is None:
        for key in open_keys:
            less, greater = (answer(equal | {key: relation}) for relation in (_LESS, _GREATER))
            if {less, greater} == {True, False}:
                break
        else:
            return None
        keys.append((key, bool(greater)))
        equal[key] = _EQUAL
        del open_keys[key]
    return Ordering(keys, tie)


def _key_tests(comparator: Region) -> _Tests:
    lefts, rights = comparator.params[::2], comparator.params[1::2]
    values = [node for node in comparator.nodes if isinstance(node, Value)]
    # With each right element read as the left one, the two sides of a test are the same node.
    as_left = dict(zip(values, substitute(values, dict(zip(rights, lefts)))))
    as_right = dict(zip(values, substitute(values, dict(zip(lefts, rights)))))
    tests: dict[Node, tuple[Key, set[int]]] = {}
    for node in values:
        if isinstance(node, ops.Compare):
            holds = _HOLDS_FOR[node.direction]
            for left, right, sign in ((node.x, node.y, 1), (node.y, node.x, -1)):
                if left is not right and as_left[right] is left and as_right[left] is right:
                    tests[node] = Key(left, node.total_order), {sign * r for r in holds}
    return tests


def _truth(node: Node, operands: list[bool | None]) -> bool | None:
    """Three-valued logic, in which None is unknown."""
    if not isinstance(node, Value) or not node.dtype.is_bool:
        return None
    match node, operands:
        case ops.Splat() as constant, _:
            return bool(constant.value)
        case ops.And() | ops.Mul() | ops.Min(), _:
            return False if False in operands else None if None in operands else True
        case ops.Or() | ops.Add() | ops.Max(), _:
            return True if True in operands else None if None in operands else False
        case ops.Select(), [condition, yes, no]:
            return yes if condition else no if condition is False or yes == no else None
        case ops.Not(), [bool(x)]:
            return not x
        case ops.Xor(), [bool(x), bool(y)]:
            return x != y
        case ops.Compare(direction=direction), [bool(x), bool(y)]:
            return x - y in _HOLDS_FOR[direction]
    return None
