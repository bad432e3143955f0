"""Loop rotation of reductions, such as an iterative solver's residual norm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.walk import substitute, topological, users_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.rule import Replacement, rule

_FEWEST_TERMS, _FEWEST_TRIPS = 2048, 8


def _reduces_to_a_scalar(node: Node) -> bool:
    is_sum = isinstance(node, ops.Dot) or (isinstance(node, ops.Reduce) and len(node.xs) == 1)
    return is_sum and node.types[0].size == 1 and node.inputs[0].size >= _FEWEST_TERMS


def _can_move(
    reduction: Node, nexts: Mapping[Value, Value], users: Mapping[Node, Sequence[Node]]
) -> bool:
    """Whether it has terms of its own, made from carries that the body computes in a dense loop."""
    cone, returned = set(topological([reduction])) - {reduction}, set(nexts.values())
    for node in cone:
        if isinstance(node, ops.Elementwise):
            is_shared = node in returned or not set(users[node]) <= {*cone, reduction}
            if is_shared and node.size >= _FEWEST_TERMS:
                return False
        elif not isinstance(node, Parameter | ops.View | ops.Splat):
            return False
    made = [new for old, new in nexts.items() if old in cone and old.size >= _FEWEST_TERMS]
    computed = [x for x in made if not isinstance(x, Parameter)]
    return bool(computed) and all(isinstance(x, ops.Elementwise) for x in computed)


@rule(ops.While, benefit=0)
def rotate_reductions(loop: ops.While, context: Context) -> Replacement:
    """A scalar reduced from carries is itself carried, and so fuses with what computes them."""
    nodes = (node for region in loop.regions for node in region.nodes)
    if not context.native or not any(map(_reduces_to_a_scalar, nodes)):
        return None
    if (trips := loop_info(loop).max_trip_count) is not None and trips < _FEWEST_TRIPS:
        return None
    editor = LoopEditor(loop)
    users = users_of(inside := topological(editor.roots))
    moved = [
        x
        for x in inside
        if isinstance(x, Value)
        and _reduces_to_a_scalar(op := x.op if isinstance(x, Result) else x)
        and _can_move(op, editor.nexts, users)
    ]
    if not moved:
        return None
    carries = [*map(editor.capture, editor.hoist(moved))]
    editor.replace(dict(zip(moved, carries)))
    editor.nexts.update(zip(carries, substitute(moved, editor.nexts)))
    return editor.results()
