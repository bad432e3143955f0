"""Branches: constant conditions, dead results, code sinking and if-conversion."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensorweld.analysis.loops import computed_from, is_pure
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops import Case
from tensorweld.ir.region import Region
from tensorweld.ir.types import BOOL, scalar_type
from tensorweld.ir.walk import topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import BranchEditor, has_redundant_captures
from tensorweld.rewrites.costs import ConstantLike, is_speculable, op_count, work
from tensorweld.rewrites.rule import Replacement, fed_by, rule

SPECULATED_WORK = 4096
"""The most work that may be done for branches that would not have run."""
_SPECULATED_NATIVE_WORK = 128


@rule(Case, benefit=10, aliases=["case_inline"])
def if_inline(case: Case) -> Replacement:
    """Where only one branch can run, it replaces the op."""
    if isinstance(case.index, ops.Splat):
        return case.branch_for(int(case.index.value)).inline(*case.captures)
    return case.branches[0].inline(*case.captures) if len(case.branches) == 1 else None


@rule(Case, benefit=8)
def case_to_if(case: Case) -> Replacement:
    """An index that a boolean chooses is that boolean, and a negated one swaps the branches."""
    match case.index:
        case ops.Convert(flag) if flag.dtype is BOOL:
            chosen = 0, 1
        case ops.Not(flag) if flag.dtype is BOOL:
            chosen = 1, 0
        case ops.Select(flag, ops.Splat() as yes, ops.Splat() as no):
            chosen = int(no.value), int(yes.value)
        case _:
            return None
    return Case(flag, case.captures, tuple(map(case.branch_for, chosen))).results


@rule(Case, benefit=7, aliases=["case_remove_unused"])
def if_remove_unused(case: Case, context: Context) -> Replacement:
    """Results that nothing reads, repeated results and captures that no branch reads go."""
    used = context.used_results(case)
    firsts: dict[tuple[Value, ...], int] = {}
    leaders = {
        index: firsts.setdefault(column, index)
        for index, column in enumerate(zip(*(branch.results for branch in case.branches)))
        if used is None or index in used
    }
    spare = [index for index in range(len(case.types)) if leaders.get(index) != index]
    if not spare and not has_redundant_captures(case):
        return None
    results = BranchEditor(case).results({index: Result(case, index) for index in spare})
    return [results[leaders.get(index, index)] for index in range(len(results))]


@rule(Case, benefit=6, aliases=["select_op_used_within_if"])
def if_pred_propagation(case: Case) -> Replacement:
    """Inside a branch, the index is the one that leads there."""
    if case.index not in case.captures:
        return None
    at = case.captures.index(case.index)
    # Any index that is out of range leads to the last branch.
    known = len(case.branches) if case.index.dtype is BOOL else len(case.branches) - 1
    branches = list(case.branches)
    for number, branch in enumerate(case.branches[:known]):
        arguments: list[Value] = list(branch.params)
        arguments[at] = ops.scalar(number, case.index.dtype)
        branches[number] = Region(branch.params, branch.inline(*arguments))
    changed = case.replace(branches=tuple(branches))
    return None if changed is case else changed.results


@rule(Case, benefit=5, aliases=["if_op_lift_common_ops"])
def if_same_result(case: Case) -> Replacement:
    """A result that every branch computes alike is hoisted out."""
    editor = BranchEditor(case)
    movable = computed_from(case.branches[0], case.branches[0].params)
    alike = {
        index: column[0]
        for index, column in enumerate(zip(*editor.branches))
        if len(set(column)) == 1 and column[0] in movable
    }
    if not alike:
        return None
    lifted = editor.hoist(alike.values())
    editor.replace({x: editor.capture(y) for x, y in zip(alike.values(), lifted) if x.operands})
    return editor.results(dict(zip(alike, lifted)))


@rule(Case, benefit=5)
def if_op_lift_common_ops(case: Case) -> Replacement:
    """The op with which every branch ends is sunk below the branch."""
    editor = BranchEditor(case)
    uses = [
        Counter([*branch, *(x for node in topological(branch) for x in node.operands)])
        for branch in editor.branches
    ]
    endings = {
        index: (column[0], position)
        for index, column in enumerate(zip(*editor.branches))
        if all(used[x] == 1 for x, used in zip(column, uses))
        and (position := _only_difference(column)) is not None
    }
    if not endings:
        return None
    for branch in editor.branches:
        for index, (_, position) in endings.items():
            branch[index] = branch[index].inputs[position]
    results = editor.results()
    for index, (ending, position) in endings.items():
        operands = [editor.bindings.get(x, x) for x in ending.inputs]
        operands[position] = results[index]
        results[index] = ending.with_operands(operands)
    return results


def _only_difference(column: Sequence[Value]) -> int | None:
    """The one operand in which these ops differ, if the others come from outside."""
    first = column[0]
    if isinstance(first, Result | ops.Broadcast) or not is_pure(first):
        return None
    if len({value.signature for value in column}) > 1:
        return None
    if isinstance(first, ops.View) and _absorb([value.inputs[0] for value in column], first):
        return None
    own = [
        position
        for position, operands in enumerate(zip(*(value.inputs for value in column)))
        if len(set(operands)) > 1 or not isinstance(operands[0], Parameter | ConstantLike)
    ]
    return own[0] if len(own) == 1 and first.inputs[own[0]].size <= first.size else None


@rule(
    ops.Slice, ops.Transpose, ops.Reshape, name="slice_if", aliases=["transpose_if", "reshape_if"]
)
@fed_by(Case)
def view_of_branches(view: ops.View, context: Context) -> Value | None:
    """A view of a branch's only result moves inside, where all branches but one can absorb it."""
    if not isinstance(view.x, Result) or not isinstance(case := view.x.op, Case):
        return None
    if len(case.types) > 1 or not context.used_once(view.x):
        return None
    # Native code gains from any slice, since the branches then compute less.
    shrinks = context.native and view.size < view.x.size
    if not shrinks and not _absorb([branch.results[0] for branch in case.branches], view):
        return None
    branches = (Region(b.params, (view.replace(x=b.results[0]),)) for b in case.branches)
    return Result(case.with_regions(list(branches)), 0)


def _absorb(results: Sequence[Value], view: Value) -> bool:
    """Whether the view would merge into all of the branches' results but one."""
    absorbing: tuple[type[Node], ...] = (ops.Splat, ops.Constant, type(view))
    if isinstance(view, ops.Slice):
        absorbing += (ops.Broadcast, ops.Concat, ops.Pad)
    return sum(not isinstance(result, absorbing) for result in results) <= 1


def speculated(case: Case, most_work: float) -> list[Value] | None:
    """The results as selects among all the branches, unless that is unsafe or too much work."""
    nodes = [node for branch in case.branches for node in branch.nodes]
    if work(*nodes) > most_work or not all(map(is_speculable, nodes)):
        return None
    *others, last = (branch.inline(*case.captures) for branch in case.branches)
    results = list(last)
    for number, other in enumerate(others):
        for at, (value, rest) in enumerate(zip(other, results)):
            if case.index.dtype is BOOL:
                results[at] = ops.Select(ops.broadcast(case.index, value.shape), rest, value)
            else:
                taken = ops.broadcast(case.index.eq(number), value.shape)
                results[at] = ops.Select(taken, value, rest)
    return results


@rule(Case, aliases=["speculate_if_pad_to_select"])
def if_to_select(case: Case, context: Context) -> Replacement:
    """If-conversion: cheap branches are all speculated, and a select chooses."""
    if context.native:
        # A branch hands on a large tensor in place, where a select would copy it.
        copied = sum(type_.size for type_ in case.types)
        return speculated(case, _SPECULATED_NATIVE_WORK - copied)
    results = speculated(case, SPECULATED_WORK)
    if results is None:
        return None
    made = (node for node in topological(results, case.inputs) if not _is_flag(node))
    return results if op_count(made) <= op_count([case]) else None


def _is_flag(node: Node) -> bool:
    """A select prints a scalar condition without its broadcast."""
    return isinstance(node, ops.Broadcast) and node.x.type == scalar_type(BOOL)
