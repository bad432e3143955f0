"""Layout propagation through a connected subgraph of elementwise ops, all at once."""

from __future__ import annotations

from tensorweld.analysis.index_maps import ViewStep
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import Constant, Elementwise, Iota, Reshape, Reverse, Splat, Transpose, View
from tensorweld.ir.walk import topological
from tensorweld.rewrites.builders import view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import new_nodes
from tensorweld.rewrites.rule import fed_by, rule

_MOST_OPS = 64


def _connected(start: Value, context: Context) -> list[Value]:
    """The elementwise ops that are linked to this one through operands and users, nearest first."""
    found = {start: None}
    pending = [start]
    for node in pending:
        for near in (*node.operands, *(context.users(node) or ())):
            if isinstance(near, Elementwise) and near not in found and len(found) < _MOST_OPS:
                found[near] = None
                pending.append(near)
    return pending


def _subgraph(start: Value, step: ViewStep, context: Context) -> tuple[set[Node], set[View]]:
    """Those ops that are read only by one another and through this step, and the views that do."""
    members: set[Node] = set()
    exits: set[View] = set()
    for node in sorted(_connected(start, context), key=lambda node: -node.serial):
        users = context.users(node) or ()
        views = {user for user in users if isinstance(user, View) and ViewStep.of(user) == step}
        if users and all(user in members or user in views for user in users):
            members.add(node)
            exits |= views
    return members, exits


@rule(Transpose, Reshape, Reverse, benefit=0)
@fed_by(Elementwise)
def elementwise_network_layout(op: View, context: Context) -> Value | None:
    """Ops whose every result is viewed alike work in that layout, if fewer views then remain."""
    if context.native or not op.size:
        return None  # the back end absorbs views wherever they are
    step = ViewStep.of(op)
    members, exits = _subgraph(op.x, step, context)
    if op not in exits or len(exits) < 2:
        return None
    inputs = {x for node in members for x in node.inputs if x not in members}
    new: dict[Node, Value] = {x: view_of(x, step) for x in inputs}
    for node in topological((view.x for view in exits), inputs):
        new[node] = node.with_operands(new[x] for x in node.operands)
    added: set[Node] = set()
    needed: set[Node] = set()
    for view in exits:
        fresh, read = new_nodes(new[view.x], context)
        added.update(fresh)
        needed.update(read)
    freed = len(members) + len(exits)
    for x in inputs - needed:
        if isinstance(x, View | Splat | Constant | Iota) and (users := context.users(x)):
            freed += members.issuperset(users)
    return new[op.x] if len(added) < freed else None
