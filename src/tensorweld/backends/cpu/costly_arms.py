"""Finds the arms of selects that are worth a branch, to skip them where no lane takes them.

Piecewise functions mostly take one piece. Where lanes differ the branch is always taken, and is
predicted; in between, a skipped arm saves more than a misprediction costs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeGuard

from tensorweld import maths
from tensorweld.ir import ops
from tensorweld.ir.node import Node

_WORTH_A_BRANCH, _LEAST_COST = 48, 14
"""In instructions: for all the registers of a vector, and for each."""

Arms = dict[int, list[Node]]
"""By the position of a select's operand, what that arm needs from outside its branch."""


def _is_piecewise(node: Node) -> TypeGuard[ops.Select]:
    """Beside a constant or a special case, an arm is nearly always taken and its branch wasted."""

    def is_a_piece(arm: Node) -> bool:
        numbers = (x.value for x in arm.operands if isinstance(x, ops.Splat))
        return isinstance(arm, ops.Elementwise) and all(map(math.isfinite, numbers))

    return isinstance(node, ops.Select) and all(map(is_a_piece, node.operands[1:]))


def costly_arms(
    roots: Iterable[Node],
    nodes: Sequence[Node],
    may_move: Callable[[Node, ops.Select], bool],
    registers: Callable[[ops.Select], int],
) -> dict[Node, Arms]:
    """The outermost ones. An arm has the nodes that only it uses. They are in topological order."""
    owners: dict[Node, tuple[ops.Select, int] | None] = dict.fromkeys(roots)
    members: dict[tuple[ops.Select, int], list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        owner = owners[node]
        if owner and not (isinstance(node, ops.Elementwise) and may_move(node, owner[0])):
            owner = None
        if owner:
            members[owner].append(node)
        select = node if not owner and _is_piecewise(node) else None
        for position, x in enumerate(node.operands):
            use = (select, position) if select and position else owner
            owners[x] = use if owners.get(x, use) == use else None
    found: dict[Node, Arms] = defaultdict(dict)
    for (select, position), own in members.items():
        cost = sum(maths.cost(node) for node in own if not node.types[0].dtype.is_bool)
        if cost >= _LEAST_COST and cost * registers(select) >= _WORTH_A_BRANCH:
            inside = set(own)
            found[select][position] = [x for node in own for x in node.operands if x not in inside]
    return found
