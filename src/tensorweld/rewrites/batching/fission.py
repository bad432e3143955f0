"""Loop fission: carries whose iterations are independent leave the loop, and are vectorized."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import While
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching.batch import UnbatchableError, last_member
from tensorweld.rewrites.batching.carry_updates import Updates, updates_of
from tensorweld.rewrites.batching.vectorized_loop import VectorizedLoop
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.rule import Replacement, rule


@rule(While, benefit=3)
def while_is_copy_simplify(loop: While, context: Context) -> Replacement:
    """A loop that copies blocks is a copy."""
    return _split(loop, context, _only_moves_data, ops.DynamicUpdateSlice)


@rule(While, benefit=3)
def while_elementwise_reduction_to_reduce(loop: While, context: Context) -> Replacement:
    """A loop that accumulates blocks of a tensor is a reduction."""
    return _split(loop, context, _only_moves_data, ops.Binary)


@rule(While, benefit=3, aliases=["remove_loop_carried_dependencies_from_while_load_operations"])
def greedy_while_loop_batch_fission(loop: While, context: Context) -> Replacement:
    """Independent iterations that store or accumulate their results become batched ops."""
    return _split(loop, context, lambda node: True, Value)


def _only_moves_data(node: Node) -> bool:
    return isinstance(node, ops.View | ops.DynamicSlice) or not node.operands


def _split(
    loop: While, context: Context, may_batch: Callable[[Node], bool], root_kind: type[Node]
) -> Replacement:
    info = loop_info(loop)
    if info.trip_count is None or info.trip_count < 2:
        return None
    results = loop.body.results
    if not any(isinstance(x, root_kind) for at, x in enumerate(results) if at not in info.steps):
        return None
    free = _free_nodes(loop)
    vectorized = functools.cache(lambda: VectorizedLoop(loop))
    finals: dict[int, Value] = {}
    for group in _groups(loop, free):
        roots = [results[index] for index in group]
        if not all(isinstance(root, root_kind) for root in roots):
            continue
        if (updates := _updates_for(loop, group, context)) is None:
            continue
        nodes = topological(roots, free)
        if all(is_pure(node) and (node in updates or may_batch(node)) for node in nodes):
            finals |= zip(group, _final_values(vectorized(), roots, updates, context))
    if not finals:
        return None
    editor = LoopEditor(loop)
    for index in finals:
        del editor.nexts[editor.carries[index]]
    return editor.results(finals)


def _free_nodes(loop: While) -> set[Node]:
    """The nodes that cost nothing to have both in the loop and outside it."""
    info = loop_info(loop)
    free = {*info.invariant, *info.scev.modular}
    free.update(loop.body.params[index] for index in info.steps)
    free.update(topological(loop.body.results[index] for index in info.steps))
    for node in loop.body.nodes:
        if node.operands and _only_moves_data(node) and free.issuperset(node.operands):
            free.add(node)
    return free


def _groups(loop: While, free: set[Node]) -> list[list[int]]:
    """The carries other than induction variables, in groups that share no work or values."""
    info = loop_info(loop)
    params, results = loop.body.params, loop.body.results
    carries = [
        i for i in range(len(results)) if i not in info.steps and results[i] is not params[i]
    ]
    links: dict[Node, list[Node]] = {}
    for index in carries:
        links.setdefault(params[index], []).append(results[index])
        links.setdefault(results[index], []).append(params[index])
    group_of: dict[Node, list[int]] = {}
    groups = []
    for index in carries:
        if params[index] not in group_of:
            groups.append(group := list[int]())
            pending: list[Node] = [params[index]]
            while pending:
                if (node := pending.pop()) not in group_of and node not in free:
                    group_of[node] = group
                    pending += (*node.operands, *info.users.get(node, ()), *links.get(node, ()))
        group_of[params[index]].append(index)
    return groups


def _updates_for(loop: While, group: list[int], context: Context) -> Updates | None:
    """None unless every carry of the group can be computed without a sequential loop."""
    info = loop_info(loop)
    updates: Updates = {}
    for index in group:
        if index in info.read_by_cond:
            return None
        # A carry that nothing reads, or that is overwritten on each iteration, needs no updates.
        read = loop.body.params[index] in info.users
        if read and loop.body.results[index] not in info.independent:
            if not (found := updates_of(loop, index, context)):
                return None
            updates |= found
    return updates


def _final_values(
    vectorized: VectorizedLoop, roots: list[Value], updates: Updates, context: Context
) -> list[Value]:
    """One for each root, or none."""
    any_order = updates.keys() >= set(roots) and not any(u.ordered for u in updates.values())
    try:
        finals = [last_member(x) for x in vectorized.values(roots, updates, may_reverse=any_order)]
    except UnbatchableError:
        return []
    return finals if vectorized.within_budget(finals, context.native) else []
