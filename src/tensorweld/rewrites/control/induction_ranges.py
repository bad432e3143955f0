"""The value ranges of induction variables, propagated through a loop's body."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tensorweld.analysis.intervals import Interval, full_range
from tensorweld.analysis.loops import induction_ranges, loop_info
from tensorweld.analysis.value_ranges import RangeAnalysis
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.ops import Case, While
from tensorweld.ir.ops.reductions import is_elementwise
from tensorweld.ir.region import Region
from tensorweld.ir.walk import rebuild
from tensorweld.rewrites.indexing.access import is_empty, lanes_of, last_starts
from tensorweld.rewrites.indexing.affine import updated_at
from tensorweld.rewrites.rule import Replacement, rule

_USES_RANGES = ops.Compare, ops.Scatter, While, Case


@rule(While, benefit=4)
def while_counter_ranges(loop: While) -> Replacement:
    """In the body and all that it nests, decided comparisons fold and scatters update blocks."""
    if not any(isinstance(node, _USES_RANGES) for node in loop.body.nodes):
        return None
    narrowed = _within_loop(loop, {})
    return None if narrowed is loop else narrowed.results


def _within_loop(loop: While, given: Mapping[int, Interval]) -> While:
    info = loop_info(loop)
    ranges = {index: given[index] for index in info.invariant_inputs if index in given}
    ranges |= {index: Interval(*span) for index, span in induction_ranges(loop).items()}
    regular = info.invariant | info.scev.modular.keys()
    narrowed: While = loop.replace(body=_within(loop.body, ranges, regular)) if ranges else loop
    return narrowed


def _within(region: Region, ranges: Mapping[int, Interval], regular: set[Node] | None) -> Region:
    """`regular` holds the indices that a dependence test can follow; None stands for all."""
    analysis = RangeAnalysis({region.params[index]: range_ for index, range_ in ranges.items()})
    informed: set[Node] = {region.params[index] for index in ranges}
    new: dict[Node, Any] = {}
    for node in region.nodes:
        with located(node.location):
            new[node] = rebuild(node, [new[operand] for operand in node.operands])
            if informed.isdisjoint(node.operands):
                continue
            if isinstance(node, Value) and (node.dtype.is_integer or node.dtype.is_bool):
                informed.add(node)
            if isinstance(node, ops.Compare) and node.size:
                outcome = analysis.facts(node).constant
                new[node] = new[node] if outcome is None else ops.splat(outcome, node.type)
            elif isinstance(node, ops.Scatter) and _lands_as_a_block(node, analysis, regular):
                new[node] = _block_update(new[node])
            elif isinstance(node, While | Case):
                new[node] = _within_nested(node, new[node], informed, analysis)
    return Region(region.params, tuple(new[result] for result in region.results))


def _within_nested(
    old: Node, new: While | Case, informed: set[Node], analysis: RangeAnalysis
) -> Node:
    inputs = old.captures if isinstance(old, Case) else old.inputs
    found = {i: analysis.facts(x).range for i, x in enumerate(inputs) if x in informed and x.size}
    given = {i: range_ for i, range_ in found.items() if range_ != full_range(inputs[i].dtype)}
    if isinstance(new, While):
        return _within_loop(new, given) if given else new
    changed: Node = new.with_regions([_within(branch, given, None) for branch in new.branches])
    return changed


def _components(indices: Value) -> list[Value]:
    """The scalars that one lane's indices were put together from."""
    parts = indices.parts if isinstance(indices, ops.Concat) else [indices]
    if len(parts) < indices.size:
        line = ops.reshape(indices, [indices.size])
        parts = [ops.slice_axis(line, 0, at, at + 1) for at in range(indices.size)]
    return [x.x if isinstance(x, ops.Reshape | ops.Broadcast) else x for x in parts]


def _lands_as_a_block(op: ops.Scatter, analysis: RangeAnalysis, regular: set[Node] | None) -> bool:
    if is_empty(op) or math.prod(lanes_of(op)) > 1 or not is_elementwise(op.body):
        return False
    # A scatter at an index that no test can follow batches as it is, and an update would not.
    return op.indices.dtype.bits >= 32 and all(
        (regular is None or start in regular) and analysis.facts(start).range.within(0, last)
        for start, last in zip(_components(op.indices), last_starts(op))
    )


def _block_update(op: ops.Scatter) -> Forward:
    starts = (ops.reshape(start, ()) for start in _components(op.indices))
    return Forward(tuple(updated_at(op, starts)))
