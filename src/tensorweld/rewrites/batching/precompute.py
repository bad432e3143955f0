"""Partial fission of a sequential loop: its independent work is batched before it."""

from __future__ import annotations

import math

from tensorweld.analysis.loops import counted_loop, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import I64
from tensorweld.rewrites.batching.batch import UnbatchableError, reshaped, stacked
from tensorweld.rewrites.batching.vectorized_loop import VectorizedLoop
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.rule import Replacement, rule

_MIN_TRIP_COUNT = 32
_NARROW = 4  # elements; so few leave most of a vector idle
_FEW_ROWS = 4  # a product with so few is bound by loading the other operand
_WORTH_STORING = 16  # operations for each element


@rule(While)
def while_batch_ahead(loop: While, context: Context) -> Replacement:
    """For native code: scalar functions of a scan's inputs, and their matrix-vector products.

    Batched, the first fill vectors and the second reuse the matrix. Wider work gains nothing.
    """
    counted = counted_loop(loop) if context.native else None
    if not counted or counted.trip_count < _MIN_TRIP_COUNT or not (chosen := _worth_storing(loop)):
        return None
    vectorized = VectorizedLoop(loop)
    try:
        tables = [stacked(x, counted.trip_count) for x in vectorized.values(chosen)]
    except UnbatchableError:
        return None
    if not vectorized.within_budget(tables, native=True):
        return None
    editor = LoopEditor(loop)
    iteration = editor.carries[counted.induction]
    if counted.start or counted.step != 1:
        iteration = (ops.convert(iteration, I64) - counted.start) / counted.step
    rows = {}
    for value, table in zip(chosen, tables):
        starts = iteration, *[ops.scalar(0, iteration.dtype)] * value.rank
        row = ops.DynamicSlice(editor.capture(table), starts, (1, *value.shape))
        rows[value] = reshaped(row, value.shape)
    editor.replace(rows)
    return editor.results()


def _worth_storing(loop: While) -> list[Value]:
    """The last values with no loop-carried dependence, where batching saves enough."""
    info = loop_info(loop)
    ready = info.independent
    saved: dict[Node, float] = {}
    for node in loop.body.nodes:
        if node in ready and node not in info.invariant and node not in info.scev.modular:
            inherited = max((saved.get(operand, 0) for operand in node.operands), default=0)
            saved[node] = inherited + _saving(node, info.invariant)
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
