"""Induction variable simplification: exit values, redundant variables and known comparisons."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tensorweld.analysis.loops import loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import DType
from tensorweld.ir.walk import topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.costs import is_speculable
from tensorweld.rewrites.rule import Replacement, rule


def _trip_count(loop: While) -> Callable[[DType], Value] | None:
    """The trip count in any integer type, where it is constant or the loop counts up to a limit."""
    info = loop_info(loop)
    if (trip_count := info.trip_count) is not None:
        return lambda dtype: ops.scalar(trip_count, dtype)
    match loop.cond.results[0]:
        case ops.Compare(Parameter() as induction, limit, "LT") | ops.Compare(
            limit, Parameter() as induction, "GT"
        ) if info.constant_steps.get(induction.index) == 1:
            if isinstance(limit, Parameter) and limit.index in info.invariant_inputs:
                limit = loop.inputs[limit.index]
            elif not isinstance(limit, ops.Splat):
                return None
            start = loop.inits[induction.index]
            return lambda dtype: (
                ops.convert(ops.Max(limit, start), dtype) - ops.convert(start, dtype)
            )
    return None


def _set_to_invariants(loop: While) -> list[int]:
    """The carries that every iteration sets to the same value."""
    info = loop_info(loop)
    return [
        index
        for index, following in enumerate(loop.body.results)
        if following in info.invariant
        and following is not loop.body.params[index]
        and not following.type.is_token
        and (info.trip_count or all(map(is_speculable, topological([following]))))
    ]


def _live_results(loop: While, context: Context, indices: Collection[int]) -> list[int]:
    """Those of the results that are read.

    Unless the trip count is constant their closed forms cost ops, so the whole loop must then go.
    """
    info, used = loop_info(loop), context.used_results(loop)
    if not used or not indices or info.trip_count == 0:
        return []
    if info.trip_count is None:
        closed = {
            *_set_to_invariants(loop),
            *info.invariant_inputs,
            *(info.steps if _trip_count(loop) else ()),
        }
        if not used <= closed:
            return []
    return sorted(used.intersection(indices))


@rule(While, benefit=5)
def while_op_induction_replacement(loop: While, context: Context) -> Replacement:
    """An induction variable's exit value is its start plus its step times the trip count."""
    steps, trip_count = loop_info(loop).steps, _trip_count(loop)
    if trip_count is None or not (wanted := _live_results(loop, context, steps)):
        return None
    editor = LoopEditor(loop)
    finals = {}
    for index, step in zip(wanted, editor.hoist(steps[index] for index in wanted)):
        finals[index] = loop.inits[index] + step * ops.broadcast(trip_count(step.dtype), step.shape)
    return editor.results(finals)


@rule(While, benefit=5)
def while_licm(loop: While, context: Context) -> Replacement:
    """A carry that every iteration sets to the same value ends as that value, if the loop runs."""
    wanted = _live_results(loop, context, _set_to_invariants(loop))
    if not wanted:
        return None
    editor = LoopEditor(loop)
    finals = dict(zip(wanted, editor.hoist(loop.body.results[index] for index in wanted)))
    if not loop_info(loop).trip_count:
        finals = {index: editor.if_entered(value, index) for index, value in finals.items()}
    return editor.results(finals)


@rule(While, benefit=4)
def while_counters_in_step(loop: While, context: Context) -> Replacement:
    """An induction variable at a constant offset from the condition's need not be carried."""
    info, used = loop_info(loop), context.used_results(loop)
    read_by_cond = info.read_by_cond
    leaders = {
        (loop.inits[i].type, c.step): i for i, c in info.inductions.items() if i in read_by_cond
    }
    followers = {
        index: leaders[key]
        for index, induction in info.inductions.items()
        if (key := (loop.inits[index].type, induction.step)) in leaders
        and index not in read_by_cond
        and used is not None
        and index not in used
    }
    if not followers:
        return None
    editor = LoopEditor(loop)
    replacements = {}
    for index, leader in followers.items():
        distance = info.inductions[index].start - info.inductions[leader].start
        replacements[editor.carries[index]] = editor.carries[leader] + distance
        del editor.nexts[editor.carries[index]]
    editor.replace(replacements)
    return editor.results()


@rule(While, benefit=4)
def remove_no_ops_from_while_loop(loop: While) -> Replacement:
    """Comparisons, clamps and index arithmetic fold by the ranges of induction variables."""
    info = loop_info(loop)
    known = info.scev
    inductions = {known.exact(loop.body.params[i]): loop.body.params[i] for i in info.inductions}
    stepping = set(topological(loop.body.results[index] for index in info.inductions))
    simpler: dict[Node, Value] = {}
    for node, recurrence in known.modular.items():
        if not isinstance(node, ops.Elementwise | ops.DynamicSlice | ops.Reshape):
            continue
        induction = None if node in stepping else inductions.get(recurrence)
        same = [
            x for x in node.inputs if x.type == node.type and known.modular.get(x) == recurrence
        ]
        if not recurrence.step:
            simpler[node] = ops.splat(recurrence.start, node.type)
        elif induction and induction.shape == node.shape:
            simpler[node] = ops.convert(induction, node.dtype)
        elif same:
            simpler[node] = same[0]
    simpler = {node: value for node, value in simpler.items() if value is not node}
    if not simpler or not info.inductions:
        return None
    editor = LoopEditor(loop)
    # The condition also runs after the last iteration, where the ranges no longer hold.
    cond = editor.cond
    editor.replace(simpler)
    editor.cond = cond
    return editor.results()
