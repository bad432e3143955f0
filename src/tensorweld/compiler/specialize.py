"""Specializing a graph on the values of parameters, and choosing which to guard on."""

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


class _Const(NamedTuple):
    """A value that is a constant once these parameters are."""

    params: frozenset[int]
    is_splat: bool


def choose_guards(graph: Graph) -> tuple[int, ...]:
    """The integer and boolean scalar parameters that bound a mask or choose a branch."""
    known: list[_Const | None] = [
        _Const(frozenset({index}), True)
        if param.rank == 0 and (param.dtype.is_integer or param.dtype.is_bool)
        else None
        for index, param in enumerate(graph.main.params)
    ]
    guards: set[int] = set()
    pending = [(graph.main, known)] if any(known) else []
    while pending:
        region, known = pending.pop()
        constants: dict[Node, _Const | None] = dict(zip(region.params, known))
        for node in region.nodes:
            operands = [constants[operand] for operand in node.operands]
            if not isinstance(node, Parameter):
                constants[node] = _propagate(node, operands)
            guards.update(*(const.params for const in _to_guard(node, operands) if const))
            pending += _nested(node, operands)
    return tuple(sorted(guards))


def _propagate(node: Node, operands: Sequence[_Const | None]) -> _Const | None:
    if isinstance(node, ops.Splat | ops.Constant | ops.Weight | ops.Iota):
        return _Const(frozenset(), isinstance(node, ops.Splat))
    known = [operand for operand in operands if operand]
    if len(known) < len(operands) or not isinstance(node, ops.Elementwise | ops.View):
        return None
    return _Const(frozenset().union(*(k.params for k in known)), all(k.is_splat for k in known))


def _to_guard(node: Node, operands: Sequence[_Const | None]) -> Sequence[_Const | None]:
    """The operands that, as constants, would decide a branch or where a mask ends."""
    if isinstance(node, ops.Case):
        return operands[:1]
    if not isinstance(node, Value) or node.size <= 1:
        return ()
    splats = [operand for operand in operands if operand and operand.is_splat]
    if isinstance(node, ops.Compare):
        return splats if all(operands) and len(splats) == 1 else ()
    if isinstance(node, ops.Select):
        return operands[:1] if operands[0] and operands[0].is_splat else ()
    return splats if isinstance(node, ops.And | ops.Or) and node.dtype.is_bool else ()


def _nested(node: Node, operands: list[_Const | None]) -> list[tuple[Region, list[_Const | None]]]:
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
