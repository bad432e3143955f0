"""The use-def edges of a region, kept up to date while its nodes are replaced."""

from __future__ import annotations

from collections.abc import Iterable

from tensorweld.ir.node import Node
from tensorweld.ir.region import Region
from tensorweld.ir.walk import topological

RETURNED = None
"""Stands among a value's users for the region that returns it."""


class Uses:
    """The edges of the graph as it will be once every user is rebuilt on its new operands.

    Nodes are immutable, so rebuilding all that depends on each replacement would take quadratic
    time. A sweep moves only these edges, and rebuilds each node once.
    """

    def __init__(self, region: Region) -> None:
        self.users: dict[Node, dict[Node | None, None]] = {}
        self._operands: dict[Node | None, set[Node]] = {RETURNED: set(region.results)}
        self._link(region.nodes)
        for result in region.results:
            self.users[result][RETURNED] = None

    def _link(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.users[node] = {}
            self._operands[node] = set(node.operands)
            for operand in node.operands:
                self.users[operand][node] = None

    def move(self, old: Node, new: Node) -> None:
        """Replace all uses of `old` with `new`, and erase whatever becomes dead."""
        if old is new or old not in self.users:
            return
        self._link(topological([new], self.users))
        for user in self.users[old]:
            self._operands[user].remove(old)
            self._operands[user].add(new)
            self.users[new][user] = None
        dead = [old]
        while dead:
            node = dead.pop()
            del self.users[node]
            for operand in self._operands.pop(node):
                del self.users[operand][node]
                if not self.users[operand]:
                    dead.append(operand)
