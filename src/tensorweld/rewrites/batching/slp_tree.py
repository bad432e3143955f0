"""Bottom-up SLP vectorization: a tree of isomorphic ops becomes one op for each group."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import MultiOp, Node, Parameter, Result, Value
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching.batch import Batch, UnbatchableError, reshaped
from tensorweld.rewrites.batching.budget import fits, largest
from tensorweld.rewrites.batching.dynamic_slices import fixed_start, view_of_blocks
from tensorweld.rewrites.batching.vmap import batch_node
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import op_count

Members = tuple[Node, ...]
_SMALL_CONSTANT = 1024


class _Tree(NamedTuple):
    computed: list[Members]
    """The groups that become one op each, users first."""
    known: dict[Members, Any]
    dead: set[Node]
    """The nodes that nothing will read any more."""


def replaced_by_batch(
    members: Sequence[Value],
    readers: set[Node],
    saved: int,
    finish: Callable[[Batch], Value],
    context: Context,
) -> Value | None:
    """`finish` of the members' batch, if that takes fewer ops.

    The `readers` will no longer read the members, and `saved` of them will go.
    """
    root, count = tuple(members), len(members)
    try:
        computed, known, dead = _build_tree(root, readers, context)
        for group in reversed(computed):
            operands = [known[column] for column in zip(*(node.operands for node in group))]
            known[group] = batch_node(group[0], operands, count)
    except UnbatchableError:
        return None
    if not isinstance(known[root], Batch):
        return None
    result = finish(known[root])
    kept = {operand for node in dead for operand in node.operands}.union(members) - dead
    made = topological([result], kept)
    existing = largest([*kept, *dead])
    if op_count(made) >= op_count(dead) + saved or not fits(made, existing, count, native=False):
        return None
    return result


def _build_tree(root: Members, readers: set[Node], context: Context) -> _Tree:
    """Go up from the members for as long as they are the same op and nothing else reads them."""
    tree = _Tree([], {}, set())
    tickets = itertools.count()
    # Each member is younger than its operand, so a group comes out after all that read it.
    heap = [(0, next(tickets), root)]
    seen = {root}
    while heap:
        group = heapq.heappop(heap)[2]
        if len(set(group)) == 1:
            first = group[0]
            tree.known[group] = first.results if isinstance(first, MultiOp) else first
            continue
        unread = [node for node in group if _only_read_by(node, readers, tree.dead, context)]
        values = [node for node in group if isinstance(node, Value)]
        if values and (batch := from_slices(values) or _from_constants(values)):
            tree.known[group] = batch
            tree.dead.update(unread)
        elif len(unread) == len(group) and _same_op(group) and tree.dead.isdisjoint(group):
            tree.computed.append(group)
            tree.dead.update(group)
            for column in zip(*(node.operands for node in group)):
                if column not in seen:
                    seen.add(column)
                    age = -min(node.serial for node in column)
                    heapq.heappush(heap, (age, next(tickets), column))
        elif values and group is not root and not context.native:
            tree.known[group] = _joined(values)
        else:
            raise UnbatchableError
    return tree


def _only_read_by(node: Node, readers: set[Node], dead: set[Node], context: Context) -> bool:
    if context.used_once(node):
        return True
    users = context.users(node)
    return users is not None and all(user in readers or user in dead for user in users)


def _same_op(group: Members) -> bool:
    first = group[0]
    if isinstance(first, Parameter) or not first.operands:
        return False
    signature = first.signature
    if not all(node.signature == signature for node in group):
        return False
    return not isinstance(first, Result) or _same_op(tuple(node.operands[0] for node in group))


def from_slices(members: Sequence[Value]) -> Batch | None:
    slices = [x for x in members if isinstance(x, ops.Slice) and set(x.strides) == {1}]
    if len(slices) < len(members) or len({x.x for x in slices}) > 1:
        return None
    starts = []
    for column in zip(*(x.starts for x in slices)):
        steps = {after - before for before, after in itertools.pairwise(column)}
        if len(steps) > 1:
            return None
        starts.append(fixed_start(column[0], steps.pop(), len(slices)))
    return view_of_blocks(slices[0].x, starts, slices[0].shape, len(slices))


def _from_constants(members: Sequence[Value]) -> Batch | None:
    shape = (len(members), *members[0].shape)
    splats = [x.element for x in members if isinstance(x, ops.Splat)]
    if len(splats) == len(members):
        return Batch(ops.Constant(ops.Literal(np.stack(splats))), (0,), shape)
    known = [x for x in members if isinstance(x, ops.Splat | ops.Constant)]
    if len(known) < len(members) or members[0].size * len(members) > _SMALL_CONSTANT:
        return None
    return Batch.of(ops.constant(np.stack([x.evaluate() for x in known])))


def _joined(members: Sequence[Value]) -> Batch:
    """Any values of one type, by way of a concatenation."""
    shape = (len(members), *members[0].shape)
    if not members[0].size:
        raise UnbatchableError
    if members[0].rank == 0:
        return Batch.of(ops.concat([reshaped(x, (1,)) for x in members], 0))
    axis = members[0].shape.index(min(members[0].shape))
    split = (*shape[1 : axis + 1], shape[0], *shape[axis + 1 :])
    axes = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
    return Batch.of(reshaped(ops.concat(members, axis), split), axes, shape)
