"""In a loop that must stay, do for all trips beforehand what each does with its own input."""

from __future__ import annotations

import math

from tensorweld.analysis.loops import counted, facts_of
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import I64
from tensorweld.rewrites.batching.batch import UnbatchableError, reshaped, stacked
from tensorweld.rewrites.batching.trips import AllTrips
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.drafts import LoopDraft
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.rule import Replacement, rule

_FEWEST_TRIPS = 32
_NARROW = 4  # elements; so few leave most of a vector idle
_FEW_ROWS = 4  # a product with so few is bound by loading the other operand
_WORTH_STORING = 16  # operations for each element


@rule(While)
def while_batch_ahead(loop: While, context: Context) -> Replacement:
    """For native code: scalar functions of a scan's inputs, and their matrix-vector products.

    Batched, the first fill vectors and the second reuse the matrix. Wider work gains nothing.
    """
    counter = counted(loop) if context.native else None
    if counter is None or counter.trips < _FEWEST_TRIPS or not (chosen := _worth_storing(loop)):
        return None
    trips = AllTrips(loop)
    try:
        tables = [stacked(x, counter.trips) for x in trips.values(chosen)]
    except UnbatchableError:
        return None
    if not trips.within_budget(tables, native=True):
        return None
    draft = LoopDraft(loop)
    trip = draft.carries[counter.counter]
    if counter.start or counter.step != 1:
        trip = (ops.convert(trip, I64) - counter.start) / counter.step
    rows = {}
    for value, table in zip(chosen, tables):
        starts = trip, *[ops.scalar(0, trip.dtype)] * value.rank
        row = ops.DynamicSlice(draft.capture(table), starts, (1, *value.shape))
        rows[value] = reshaped(row, value.shape)
    draft.replace(rows)
    return draft.results()


def _worth_storing(loop: While) -> list[Value]:
    """The last values that need no general carry, and whose batching saves enough."""
    facts = facts_of(loop)
    ready = facts.independent
    saved: dict[Node, float] = {}
    for node in loop.body.nodes:
        if node in ready and node not in facts.invariant and node not in facts.progressions.modular:
            inherited = max((saved.get(operand, 0) for operand in node.operands), default=0)
            saved[node] = inherited + _saving(node, facts.invariant)
    read: set[Node] = set(loop.body.results)
    chosen = []
    for node in reversed(loop.body.nodes):
        if node not in read:
            continue
        computes = isinstance(node, Value) and not isinstance(node, ops.View)
        if computes and saved.get(node, -1) >= _WORTH_STORING * node.types[0].size:
            assert isinstance(node, Value)
            chosen.append(node)
        else:
            read.update(node.operands)
    return chosen


def _saving(node: Node, invariant: set[Node]) -> float:
    if isinstance(node, ops.Dot) and (node.lhs in invariant) != (node.rhs in invariant):
        own, free = (
            (node.rhs, node.rhs_free) if node.lhs in invariant else (node.lhs, node.lhs_free)
        )
        return work(node) if math.prod(own.shape[axis] for axis in free) <= _FEW_ROWS else 0
    return work(node) if isinstance(node, ops.Elementwise) and node.size <= _NARROW else 0
