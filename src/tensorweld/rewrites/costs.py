"""What a replacement would save, counting the nodes that it adds and those that die with the op.

Rules that build a candidate and keep it only if it `improves` the program cannot undo one another:
each lowers the work or the number of ops, and raises neither.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.rewrites.context import Context

SMALL = 1 << 12
"""Elements that take about as long to copy as an op takes to start."""
HEAVY = 4096
"""From this many lanes on, the work that an op does matters more than the count of ops."""
_MOST_FREED = 256  # nodes, beyond which a saving is not worth counting


class Cost(NamedTuple):
    ops: int
    work: int
    """Elements computed."""
    copied: int
    """Elements moved into place. Views move none, since their readers absorb them."""


def moves_only(node: Node) -> bool:
    """Whether each element of the result is an element of an operand."""
    return isinstance(
        node, ops.View | ops.Pad | ops.Concat | ops.DynamicSlice | ops.DynamicUpdateSlice
    )


def computes(node: Node) -> bool:
    return bool(node.operands) and not moves_only(node)


def leads_to_work(x: Node, depth: int = 4) -> bool:
    """Whether x is computed, or moved by at most `depth` ops from something that is."""
    if not moves_only(x):
        return computes(x)
    return depth > 0 and any(leads_to_work(y, depth - 1) for y in x.inputs[:4] if y.rank)


def _work(node: Node) -> int:
    match node:
        case ops.Dot(lhs, _, dims):
            return node.size * math.prod(lhs.shape[axis] for axis in dims.lhs_contracting)
        case ops.Elementwise():
            return node.size
    return max(type_.size for x in (node, *node.inputs) for type_ in x.types) * computes(node)


def _copied(node: Node) -> int:
    match node:
        case ops.DynamicUpdateSlice(x, update):
            has_no_buffer = isinstance(
                x, ops.View | ops.Splat | ops.Constant | ops.Weight | ops.Iota
            )
            return update.size + has_no_buffer * x.size
        case ops.Pad() | ops.Concat():
            return node.size
    return 0


def cost_of(nodes: Iterable[Node]) -> Cost:
    real = [node for node in nodes if not isinstance(node, Parameter | Result)]
    return Cost(len(real), sum(map(_work, real)), sum(map(_copied, real)))


def new_nodes(new: Value, context: Context) -> tuple[list[Node], set[Node]]:
    """The nodes that a value would add to the graph, and those with the old ones that they use."""
    added: list[Node] = []
    needed: set[Node] = set()
    pending: list[Node] = [new]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            if not context.use_count(node):
                added.append(node)
                pending += node.operands
    return added, needed


def change(op: Value, new: Value, context: Context, ignored: tuple[type[Node], ...] = ()) -> Cost:
    """The cost of the program with `new` in place of op, less its cost now, but for `ignored`."""
    if new is op:
        return Cost(0, 0, 0)
    added, needed = new_nodes(new, context)
    freed: list[Node] = [op]
    released: Counter[Node] = Counter()
    for node in freed:
        if len(freed) > _MOST_FREED + 8 * (len(op.operands) + len(added)):
            break
        for x in dict.fromkeys(node.operands):
            released[x] += 1
            if x not in needed and released[x] == context.use_count(x):
                freed.append(x)
    sides = (cost_of(x for x in side if not isinstance(x, ignored)) for side in (added, freed))
    return Cost(*(more - less for more, less in zip(*sides)))


def is_no_worse(op: Value, new: Value, context: Context) -> bool:
    """For rules that move an op in one direction only, and so need no saving in order to end."""
    return max(change(op, new, context)) <= 0


def improves(op: Value, new: Value, context: Context) -> bool:
    """Text may trade a little copying for fewer ops; native code gains nothing by that."""
    delta = change(op, new, context)
    allowed = 0 if context.native or delta.ops >= 0 else max(SMALL, op.size // 8)
    saves = (delta.ops, delta.work, delta.copied) < (0, 0, 0)
    return saves and delta.work <= 0 and delta.copied <= allowed
