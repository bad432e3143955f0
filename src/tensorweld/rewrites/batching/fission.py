"""Take out of a counted loop the carries whose trips are independent, and compute them batched."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tensorweld.analysis.loops import facts_of, is_movable
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import While
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching.batch import UnbatchableError, last_member
from tensorweld.rewrites.batching.steps import Steps, steps_of
from tensorweld.rewrites.batching.trips import AllTrips
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.drafts import LoopDraft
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
    """What each trip computes alone, to store or to accumulate, is computed for all at once."""
    return _split(loop, context, lambda node: True, Value)


def _only_moves_data(node: Node) -> bool:
    return isinstance(node, ops.View | ops.DynamicSlice) or not node.operands


def _split(
    loop: While, context: Context, may_batch: Callable[[Node], bool], last_step: type[Node]
) -> Replacement:
    facts = facts_of(loop)
    if facts.trips is None or facts.trips < 2:
        return None
    results = loop.body.results
    if not any(isinstance(x, last_step) for at, x in enumerate(results) if at not in facts.steps):
        return None
    free = _free_nodes(loop)
    trips = functools.cache(lambda: AllTrips(loop))
    finals: dict[int, Value] = {}
    for group in _groups(loop, free):
        roots = [results[index] for index in group]
        if not all(isinstance(root, last_step) for root in roots):
            continue
        if (steps := _steps_for(loop, group, context)) is None:
            continue
        nodes = topological(roots, free)
        if all(is_movable(node) and (node in steps or may_batch(node)) for node in nodes):
            finals |= zip(group, _final_values(trips(), roots, steps, context))
    if not finals:
        return None
    draft = LoopDraft(loop)
    for index in finals:
        del draft.nexts[draft.carries[index]]
    return draft.results(finals)


def _free_nodes(loop: While) -> set[Node]:
    """The nodes that cost nothing to have both in the loop and outside it."""
    facts = facts_of(loop)
    free = {*facts.invariant, *facts.progressions.modular}
    free.update(loop.body.params[index] for index in facts.steps)
    free.update(topological(loop.body.results[index] for index in facts.steps))
    for node in loop.body.nodes:
        if node.operands and _only_moves_data(node) and free.issuperset(node.operands):
            free.add(node)
    return free


def _groups(loop: While, free: set[Node]) -> list[list[int]]:
    """The carries other than counters, in groups that share no work and do not read each other."""
    facts = facts_of(loop)
    params, results = loop.body.params, loop.body.results
    carries = [
        i for i in range(len(results)) if i not in facts.steps and results[i] is not params[i]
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
                    pending += (*node.operands, *facts.users.get(node, ()), *links.get(node, ()))
        group_of[params[index]].append(index)
    return groups


def _steps_for(loop: While, group: list[int], context: Context) -> Steps | None:
    """None unless every carry of the group can be had without running the trips in turn."""
    facts = facts_of(loop)
    steps: Steps = {}
    for index in group:
        if index in facts.tested:
            return None
        # A carry that nothing reads, or that is set anew on each trip, needs no steps.
        read = loop.body.params[index] in facts.users
        if read and loop.body.results[index] not in facts.independent:
            if not (found := steps_of(loop, index, context)):
                return None
            steps |= found
    return steps


def _final_values(
    trips: AllTrips, roots: list[Value], steps: Steps, context: Context
) -> list[Value]:
    """One for each root, or none."""
    any_order = all(root in steps for root in roots) and not any(s.ordered for s in steps.values())
    try:
        finals = [last_member(x) for x in trips.values(roots, steps, may_reverse=any_order)]
    except UnbatchableError:
        return []
    return finals if trips.within_budget(finals, context.native) else []
