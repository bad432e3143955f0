"""What follows from counting trips: final values, and tests that the counter's range decides."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tensorweld.analysis.loops import facts_of
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import DType
from tensorweld.ir.walk import topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.drafts import LoopDraft
from tensorweld.rewrites.costs import is_speculable
from tensorweld.rewrites.rule import Replacement, rule


def _trips(loop: While) -> Callable[[DType], Value] | None:
    """The trip count in any integer type, where it is constant or the loop counts up to a limit."""
    facts = facts_of(loop)
    if (trips := facts.trips) is not None:
        return lambda dtype: ops.scalar(trips, dtype)
    match loop.cond.results[0]:
        case ops.Compare(Parameter() as counter, limit, "LT") | ops.Compare(
            limit, Parameter() as counter, "GT"
        ) if facts.constant_steps.get(counter.index) == 1:
            if isinstance(limit, Parameter) and limit.index in facts.fixed:
                limit = loop.inputs[limit.index]
            elif not isinstance(limit, ops.Splat):
                return None
            start = loop.inits[counter.index]
            return lambda dtype: (
                ops.convert(ops.Max(limit, start), dtype) - ops.convert(start, dtype)
            )
    return None


def _settled(loop: While) -> list[int]:
    """The carries that every trip sets to the same value."""
    facts = facts_of(loop)
    return [
        index
        for index, following in enumerate(loop.body.results)
        if following in facts.invariant
        and following is not loop.body.params[index]
        and not following.type.is_token
        and (facts.trips or all(map(is_speculable, topological([following]))))
    ]


def _wanted(loop: While, context: Context, indices: Collection[int]) -> list[int]:
    """Those of the results that are read.

    Unless the trip count is constant their closed forms cost ops, so the whole loop must then go.
    """
    facts, used = facts_of(loop), context.used_results(loop)
    if not used or not indices or facts.trips == 0:
        return []
    if facts.trips is None:
        closed = {*_settled(loop), *facts.fixed, *(facts.steps if _trips(loop) else ())}
        if not used <= closed:
            return []
    return sorted(used.intersection(indices))


@rule(While, benefit=5)
def while_op_induction_replacement(loop: While, context: Context) -> Replacement:
    """An integer that grows by a fixed step ends at its start plus the step times the trips."""
    steps, trips = facts_of(loop).steps, _trips(loop)
    if trips is None or not (wanted := _wanted(loop, context, steps)):
        return None
    draft = LoopDraft(loop)
    finals = {}
    for index, step in zip(wanted, draft.lift(steps[index] for index in wanted)):
        finals[index] = loop.inits[index] + step * ops.broadcast(trips(step.dtype), step.shape)
    return draft.results(finals)


@rule(While, benefit=5)
def while_licm(loop: While, context: Context) -> Replacement:
    """A carry that every trip sets to the same value ends as that value, if the loop runs."""
    wanted = _wanted(loop, context, _settled(loop))
    if not wanted:
        return None
    draft = LoopDraft(loop)
    finals = dict(zip(wanted, draft.lift(loop.body.results[index] for index in wanted)))
    if not facts_of(loop).trips:
        finals = {index: draft.if_it_ran(value, index) for index, value in finals.items()}
    return draft.results(finals)


@rule(While, benefit=4)
def while_counters_in_step(loop: While, context: Context) -> Replacement:
    """A counter that keeps its distance from the one that the loop tests need not be carried."""
    facts, used = facts_of(loop), context.used_results(loop)
    tested = facts.tested
    leaders = {(loop.inits[i].type, c.step): i for i, c in facts.counters.items() if i in tested}
    followers = {
        index: leaders[key]
        for index, counter in facts.counters.items()
        if (key := (loop.inits[index].type, counter.step)) in leaders
        and index not in tested
        and used is not None
        and index not in used
    }
    if not followers:
        return None
    draft = LoopDraft(loop)
    replacements = {}
    for index, leader in followers.items():
        distance = facts.counters[index].start - facts.counters[leader].start
        replacements[draft.carries[index]] = draft.carries[leader] + distance
        del draft.nexts[draft.carries[index]]
    draft.replace(replacements)
    return draft.results()


@rule(While, benefit=4)
def remove_no_ops_from_while_loop(loop: While) -> Replacement:
    """Fold the comparisons, clamps and index arithmetic that the counters' ranges decide."""
    facts = facts_of(loop)
    known = facts.progressions
    counters = {known.exact(loop.body.params[i]): loop.body.params[i] for i in facts.counters}
    stepping = set(topological(loop.body.results[index] for index in facts.counters))
    simpler: dict[Node, Value] = {}
    for node, progression in known.modular.items():
        if not isinstance(node, ops.Elementwise | ops.DynamicSlice | ops.Reshape):
            continue
        counter = None if node in stepping else counters.get(progression)
        same = [
            x for x in node.inputs if x.type == node.type and known.modular.get(x) == progression
        ]
        if not progression.step:
            simpler[node] = ops.splat(progression.start, node.type)
        elif counter and counter.shape == node.shape:
            simpler[node] = ops.convert(counter, node.dtype)
        elif same:
            simpler[node] = same[0]
    simpler = {node: value for node, value in simpler.items() if value is not node}
    if not simpler or not facts.counters:
        return None
    draft = LoopDraft(loop)
    # The test also runs after the last trip, where the ranges no longer hold.
    test = draft.test
    draft.replace(simpler)
    draft.test = test
    return draft.results()
