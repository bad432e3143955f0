"""The cost model of the graph: the work of an op, and what replacing one would save.

Rules that build a candidate and keep it only if it `improves` the program cannot undo one another:
each lowers the work or the number of ops, and raises neither.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.ir import ops
from tensorweld.ir.accumulation import cumulative_axis
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.rewrites.context import Context

SMALL = 1 << 12
"""Elements that take about as long to copy as an op takes to start."""
HEAVY = 4096
"""From this many lanes on, the work that an op does matters more than the count of ops."""
_MOST_FREED = 256  # nodes, beyond which a saving is not worth counting
_EXPENSIVE_WORK = 16  # additions; about the length of an elementary function's polynomial
_ASSUMED_TRIP_COUNT = 32  # of a loop whose trip count has no bound
_MOST_GROWTH = 16  # in work; one exponential in place of one addition is this much

ConstantLike = ops.Splat | ops.Constant | ops.Weight | ops.Iota | ops.Undefined
"""The ops that are known at compile time."""
Expensive = ops.Function | ops.Div | ops.Rem
_Free = ConstantLike | Parameter | Result | ops.View
_Bounded = (
    _Free | ops.Elementwise | ops.Concat | ops.Pad | ops.Repack | ops.DynamicSlice | ops.Gather
    | ops.DynamicUpdateSlice | ops.WithBody | ops.TopK | ops.Decomposable | ops.Dot
    | ops.Convolution
)  # fmt: skip


class Cost(NamedTuple):
    ops: int
    work: int
    """Of the ops that compute."""
    copied: int
    """Elements moved into place. Views move none, since their readers absorb them."""


def is_data_movement(node: Node) -> bool:
    """Whether each element of the result is an element of an operand."""
    return isinstance(
        node, ops.View | ops.Pad | ops.Concat | ops.DynamicSlice | ops.DynamicUpdateSlice
    )


def computes(node: Node) -> bool:
    return bool(node.operands) and not is_data_movement(node)


def leads_to_work(x: Node, depth: int = 4) -> bool:
    """Whether x is computed, or moved by at most `depth` ops from something that is."""
    if not is_data_movement(x):
        return computes(x)
    return depth > 0 and any(leads_to_work(y, depth - 1) for y in x.inputs[:4] if y.rank)


def work(*nodes: Node, in_place: bool = False) -> int:
    """Roughly how many operations as cheap as an addition these nodes take.

    `in_place` assumes that no update has to copy its operand.
    """
    return sum(_work(node, in_place) for node in nodes)


def _work(node: Node, in_place: bool = False) -> int:
    if isinstance(node, ops.Elementwise):
        return node.size * _EXPENSIVE_WORK if isinstance(node, Expensive) else node.size
    if isinstance(node, _Free):
        return 0
    size = max((type_.size for type_ in node.types), default=0)
    match node:
        case ops.While():
            most = loop_info(node).max_trip_count
            return (_ASSUMED_TRIP_COUNT if most is None else most) * work(
                *node.body.nodes, in_place=in_place
            )
        case ops.Case():
            return max(work(*branch.nodes, in_place=in_place) for branch in node.branches)
        case ops.Invoke():
            return work(*node.body.nodes, in_place=in_place)
        case ops.DynamicUpdateSlice(_, update) | ops.Scatter(updates=(update, *_)) if in_place:
            return update.size
        case ops.Dot():
            return size * math.prod(node.lhs.shape[axis] for axis in node.dims.lhs_contracting)
        case ops.QuantizedDot():
            return size * node.x.shape[-1]
        case ops.Convolution():
            return size * node.rhs.size // max(node.rhs.shape[node.dims.rhs[0]], 1)
        case ops.ReduceWindow() if cumulative_axis(node):
            return size
        case ops.ReduceWindow() | ops.SelectAndScatter():
            windows = size if isinstance(node, ops.ReduceWindow) else node.source.size
            return max(size, windows * math.prod(axis.size for axis in node.window))
        case ops.Cholesky(a) | ops.TriangularSolve(a):
            return size * a.shape[-1]
        case ops.Fft():
            return size * math.prod(node.lengths).bit_length()
        case ops.Gather() | ops.DynamicSlice() | ops.DynamicUpdateSlice():
            return size
    return max(size, sum(x.size for x in node.inputs if x.rank))


def has_bounded_work(node: Node) -> bool:
    """Whether `work` is more than a guess, as it is for a call or an unknown trip count."""
    if isinstance(node, ops.While) and not (trip_count := loop_info(node).max_trip_count):
        return trip_count == 0
    if isinstance(node, ops.While | ops.Case):
        return all(has_bounded_work(x) for region in node.regions for x in region.nodes)
    return isinstance(node, _Bounded)


def is_speculable(node: Node) -> bool:
    """Whether it may run where the program would not have run it: it ends, and cannot fail."""
    return is_pure(node) and has_bounded_work(node)


def is_cheap(node: Node) -> bool:
    """Whether recomputing an element costs about as much as loading it."""
    cheap = ConstantLike | ops.View | ops.Elementwise | ops.Concat | ops.Pad | ops.DynamicSlice
    return isinstance(node, cheap) and not isinstance(node, Expensive)


def op_count(nodes: Iterable[Node]) -> int:
    """How many ops the nodes print as, with those of their regions."""
    return sum(
        1 + sum(op_count(region.nodes) + 1 for region in node.regions)
        for node in nodes
        if not isinstance(node, Parameter | Result)
    )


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
    return Cost(len(real), work(*filter(computes, real)), sum(map(_copied, real)))


def new_nodes(new: Node, context: Context) -> tuple[list[Node], set[Node]]:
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


def _exchanged(op: Node, new: Node, context: Context) -> tuple[list[Node], list[Node]]:
    """The nodes that `new` in place of op adds to the graph, and those that it frees."""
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
    return added, freed


def cost_delta(
    op: Value, new: Value, context: Context, ignored: tuple[type[Node], ...] = ()
) -> Cost:
    """The cost of the program with `new` in place of op, less its cost now, but for `ignored`."""
    if new is op:
        return Cost(0, 0, 0)
    exchanged = _exchanged(op, new, context)
    sides = (cost_of(x for x in side if not isinstance(x, ignored)) for side in exchanged)
    return Cost(*(more - less for more, less in zip(*sides)))


def raises_order(op: Node, new: Node, fresh: Sequence[Node], context: Context) -> bool:
    """Whether a replacement, which has these new nodes, takes many times the work that it frees.

    A pass over each operand and result is allowed besides, since a view has no work to compare.
    An update counts its own size, or every loop that stacks its results would seem quadratic.
    """
    passes = sum(type_.size for x in (op, *op.operands) for type_ in x.types) + HEAVY
    if (added := work(*fresh, in_place=True)) <= _MOST_GROWTH * passes:
        return False
    freed = _exchanged(op, new, context)[1]
    is_more = added > _MOST_GROWTH * (passes + work(*freed, in_place=True))
    return is_more and all(map(_has_known_trips, (*fresh, *freed)))


def _has_known_trips(node: Node) -> bool:
    """A rewrite that only reveals a trip count changes the estimate, and not the work."""
    if isinstance(node, ops.While) and loop_info(node).trip_count is None:
        return False
    return all(_has_known_trips(x) for region in node.regions for x in region.nodes)


def is_no_worse(op: Value, new: Value, context: Context) -> bool:
    """For rules that move an op in one direction only, and so need no saving in order to end."""
    return max(cost_delta(op, new, context)) <= 0


def improves(op: Value, new: Value, context: Context) -> bool:
    """Text may trade a little copying for fewer ops; native code gains nothing by that."""
    delta = cost_delta(op, new, context)
    allowed = 0 if context.native or delta.ops >= 0 else max(SMALL, op.size // 8)
    saves = (delta.ops, delta.work, delta.copied) < (0, 0, 0)
    return saves and delta.work <= 0 and delta.copied <= allowed
