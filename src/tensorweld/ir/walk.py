"""Walks over graphs. None recurses on a graph's depth, and none enters a region."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorweld.ir.location import current_location
from tensorweld.ir.node import Forward, Node, Result, Value


def topological(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The nodes that the roots depend on, operands first, leaving out `stop` and all behind it."""
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    unvisited = [iter(roots)]  # the roots, and the operands of each node on the path
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen and node not in stop:
                seen.add(node)
                if node.operands:
                    path.append(node)
                    unvisited.append(iter(node.operands))
                    break
                order.append(node)
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def on_demand(
    root: Node, known: Container[Any], needs_of: Callable[[Any], Sequence[Any]]
) -> Iterator[tuple[Any, Sequence[Any]]]:
    """Each unknown node that the root needs, after its own needs. The caller makes it known."""
    stack: list[tuple[Node, Sequence[Any] | None]] = [(root, None)]
    while stack:
        node, needs = stack.pop()
        if node in known:
            continue
        if needs is None:
            stack.append((node, needs := needs_of(node)))
            stack += [(need, None) for need in reversed(needs)]
        else:
            yield node, needs


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Each node's distinct users. `nodes` is in topological order."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users[node] = []
        for operand in dict.fromkeys(node.operands):
            users[operand].append(node)
    return users


def rebuild(node: Node, operands: Sequence[Node]) -> Node:
    """The node on new operands: itself if they are the old ones."""
    if isinstance(node, Result) and isinstance(operands[0], Forward):
        return operands[0].values[node.index]
    if tuple(operands) == node.operands:
        return node
    rebuilt: Node = node.with_operands(operands)
    return rebuilt


def transform(
    roots: Sequence[Value],
    visit: Callable[[Any], Node | None] | None = None,
    replacements: Mapping[Any, Node] | None = None,
) -> tuple[Value, ...]:
    """Rebuild a graph from its leaves.

    `replacements` are substituted all at once, and are not themselves visited. `visit` sees every
    other node on its new operands and may return another for it (a `Forward` for a `MultiOp`).
    New nodes take the location of the node that they replace.
    """
    new: dict[Node, Any] = dict(replacements or {})
    token = current_location.set(current_location.get())
    try:
        for node in topological(roots, new):
            current_location.set(node.location)
            rebuilt = rebuild(node, [new[operand] for operand in node.operands])
            dissolved = isinstance(node, Result) and isinstance(new[node.op], Forward)
            new[node] = (visit and not dissolved and visit(rebuilt)) or rebuilt
    finally:
        current_location.reset(token)
    return tuple(new[root] for root in roots)


def substitute(roots: Sequence[Value], replacements: Mapping[Any, Node]) -> tuple[Value, ...]:
    return transform(roots, None, replacements)
