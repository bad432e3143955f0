"""Traversals of a scalar body that do not enter the enclosing graph, which may be of any size.

A node is created after the parameters that it depends on, so no older node needs a visit.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from tensorweld.ir.node import Node, Value
from tensorweld.ir.walk import substitute, topological


class _OlderThan:
    def __init__(self, sources: Iterable[Node], done: Container[Node]) -> None:
        self._oldest = min((source.serial for source in sources), default=math.inf)
        self._done = done

    def __contains__(self, node: Any) -> bool:
        return node.serial < self._oldest or node in self._done


def nodes_since(
    sources: Iterable[Node], roots: Iterable[Node], done: Container[Node] = ()
) -> list[Node]:
    """What the roots need and that may depend on the sources, operands first."""
    return topological(roots, _OlderThan(sources, done))


def dependents(sources: Sequence[Value], roots: Sequence[Value]) -> tuple[set[Node], list[Value]]:
    """The nodes that depend on the sources, and the other values that those and the roots use."""
    varying, used = set[Node](sources), list(roots)
    for node in nodes_since(sources, roots):
        if not varying.isdisjoint(node.operands):
            varying.add(node)
            used += node.inputs
    return varying, [value for value in used if value not in varying]


def replace_in(roots: Sequence[Value], replacements: Mapping[Value, Value]) -> tuple[Value, ...]:
    _, fixed = dependents(list(replacements), roots)
    return substitute(roots, {**{value: value for value in fixed}, **replacements})
