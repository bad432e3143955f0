"""Binding parameters to constants, and choosing the ones that are worth binding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from numpy.typing import ArrayLike

from tensorweld.frontends.arguments import as_constant, checked_position
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import ORDER
from tensorweld.ir.walk import substitute


def specialize(graph: Graph, values: Mapping[int, ArrayLike]) -> Graph:
    """The graph with these parameters as constants. They stay in its signature, unread."""
    if not values:
        return graph
    main = graph.main
    types = [type_ for type_ in main.param_types if type_ != ORDER]
    bound = {
        main.params[checked_position(at, len(types))]: ops.constant(as_constant(x, types[at], at))
        for at, x in values.items()
    }
    return replace(graph, main=Region(main.params, substitute(main.results, bound)))


class _Known(NamedTuple):
    """A value that is a constant once these parameters are."""

    params: frozenset[int]
    uniform: bool
    """Whether all its elements are equal."""


def choose_guards(graph: Graph) -> tuple[int, ...]:
    """The integer and boolean scalar parameters that bound a mask or choose a branch."""
    known: list[_Known | None] = [
        _Known(frozenset({index}), True)
        if param.rank == 0 and (param.dtype.is_integer or param.dtype.is_bool)
        else None
        for index, param in enumerate(graph.main.params)
    ]
    guards: set[int] = set()
    pending = [(graph.main, known)] if any(known) else []
    while pending:
        region, known = pending.pop()
        facts: dict[Node, _Known | None] = dict(zip(region.params, known))
        for node in region.nodes:
            operands = [facts[operand] for operand in node.operands]
            if not isinstance(node, Parameter):
                facts[node] = _propagate(node, operands)
            guards.update(*(fact.params for fact in _deciding(node, operands) if fact))
            pending += _nested(node, operands)
    return tuple(sorted(guards))


def _propagate(node: Node, operands: Sequence[_Known | None]) -> _Known | None:
    if isinstance(node, ops.Splat | ops.Constant | ops.Weight | ops.Iota):
        return _Known(frozenset(), isinstance(node, ops.Splat))
    known = [operand for operand in operands if operand]
    if len(known) < len(operands) or not isinstance(node, ops.Elementwise | ops.View):
        return None
    return _Known(frozenset().union(*(k.params for k in known)), all(k.uniform for k in known))


def _deciding(node: Node, operands: Sequence[_Known | None]) -> Sequence[_Known | None]:
    """The operands that, as constants, would decide a branch or where a mask ends."""
    if isinstance(node, ops.Case):
        return operands[:1]
    if not isinstance(node, Value) or node.size <= 1:
        return ()
    uniform = [operand for operand in operands if operand and operand.uniform]
    if isinstance(node, ops.Compare):
        return uniform if all(operands) and len(uniform) == 1 else ()
    if isinstance(node, ops.Select):
        return operands[:1] if operands[0] and operands[0].uniform else ()
    return uniform if isinstance(node, ops.And | ops.Or) and node.dtype.is_bool else ()


def _nested(node: Node, operands: list[_Known | None]) -> list[tuple[Region, list[_Known | None]]]:
    """The node's regions, with what is known of their parameters."""
    if isinstance(node, ops.Case):
        return [(branch, operands[1:]) for branch in node.branches if any(operands[1:])]
    if isinstance(node, ops.While):
        known = list(operands)
        for index, result in enumerate(node.body.results):
            if result is not node.body.params[index]:
                known[index] = None
        return [(node.body, known)] if any(known) else []
    return []
