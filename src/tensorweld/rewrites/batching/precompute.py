"""Partial fission of a sequential loop: the work that no later trip waits for is batched."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorweld.analysis.loops import CountedLoop, counted_loop, is_pure, loop_info
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import I64
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching.batch import UnbatchableError, reshaped, stacked
from tensorweld.rewrites.batching.budget import fits, largest
from tensorweld.rewrites.batching.vectorized_loop import VectorizedLoop
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.rule import Replacement, rule

_MIN_TRIP_COUNT = 32
_NARROW = 4  # elements; so few leave most of a vector idle
_FEW_ROWS = 4  # a product with so few is bound by loading the other operand
_WORTH_STORING = 16  # operations for each element
_MOST_SPLITS = 4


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
    _read_rows(editor, counted, dict(zip(chosen, tables)))
    return editor.results()


@rule(While)
def while_distribute(loop: While, context: Context) -> Replacement:
    """For native code: a recurrence runs first, so that the functions of it can be batched.

    Such are the terms of a filter's likelihood, and the draws from a key that each trip splits.
    """
    counted = counted_loop(loop) if context.native else None
    if not counted or counted.trip_count < _MIN_TRIP_COUNT or not is_pure(loop):
        return None
    if not (split := max(_splits(loop), key=lambda split: split.gain, default=None)):
        return None
    shapes = (x.type.with_shape((counted.trip_count, *x.shape)) for x in split.passed)
    blanks = [ops.Undefined(type_) for type_ in shapes]
    if split.gain < 0 or not fits(blanks, largest(loop.body.nodes), counted.trip_count, True):
        return None
    first, second, steps = LoopEditor(loop), LoopEditor(loop), loop_info(loop).steps
    for index, carry in enumerate(first.carries):
        if index not in steps:
            del (second if index in split.carries else first).nexts[carry]
    tables = {x: first.capture(blank) for x, blank in zip(split.passed, blanks)}
    for x, table in tables.items():
        row = reshaped(x, (1, *x.shape))
        first.nexts[table] = ops.DynamicUpdateSlice(table, row, _row_start(first, counted, x))
    finals = first.close()
    _read_rows(second, counted, {x: finals[table] for x, table in tables.items()})
    return second.results({index: finals[first.carries[index]] for index in split.carries})


def has_work_to_batch(loop: While) -> bool:
    """Whether either rule would gain, given a trip count within the budget."""
    return bool(_worth_storing(loop)) or any(split.gain >= 0 for split in _splits(loop))


def _row_start(editor: LoopEditor, counted: CountedLoop, value: Value) -> tuple[Value, ...]:
    iteration = editor.carries[counted.induction]
    if counted.start or counted.step != 1:
        iteration = (ops.convert(iteration, I64) - counted.start) / counted.step
    return iteration, *[ops.scalar(0, iteration.dtype)] * value.rank


def _read_rows(editor: LoopEditor, counted: CountedLoop, tables: Mapping[Value, Value]) -> None:
    rows = {}
    for x, table in tables.items():
        row = ops.DynamicSlice(editor.capture(table), _row_start(editor, counted, x), (1, *x.shape))
        rows[x] = reshaped(row, x.shape)
    editor.replace(rows)


class _Split(NamedTuple):
    carries: frozenset[int]
    """Those of the first loop, which depend on no other."""
    passed: list[Value]
    """What the second loop needs of its values."""
    gain: int


def _splits(loop: While) -> Iterator[_Split]:
    info, body = loop_info(loop), loop.body
    varying = (x for x in body.nodes if x not in info.independent)
    savings = {x: n for x in varying if (n := _saving(x, info.invariant))}
    is_counter_only = info.read_by_cond <= {*info.steps, *info.invariant_inputs}
    if sum(savings.values()) < _WORTH_STORING or not is_counter_only:
        return
    sources = _sources(loop)
    totals: Counter[frozenset[int]] = Counter()
    for node, saving in savings.items():
        totals[sources[node]] += saving
    for carries, _ in totals.most_common(_MOST_SPLITS):
        kept = set(topological(body.results[index] for index in carries)) - info.independent
        kept |= {body.params[index] for index in carries}
        kept |= {x for x in body.nodes if isinstance(x, Result) and x.op in kept}
        others = [x for index, x in enumerate(body.results) if index not in carries]
        rest = topological(others, kept)
        read = dict.fromkeys([*others, *(x for node in rest for x in node.operands)])
        passed = [x for x in read if x in kept and isinstance(x, Value)]
        freed = sum(savings.get(x, 0) for x in rest if sources[x] <= carries)
        if passed:
            yield _Split(carries, passed, freed - _WORTH_STORING * sum(x.size for x in passed))


def _sources(loop: While) -> dict[Node, frozenset[int]]:
    """The carries that each node depends on, in this trip or earlier ones, but for counters."""
    info, body = loop_info(loop), loop.body
    pairs = enumerate(zip(body.params, body.results))
    recurrent = {x: (at, result) for at, (x, result) in pairs if x not in info.independent}
    found: dict[Node, frozenset[int]] = {x: frozenset([at]) for x, (at, _) in recurrent.items()}
    for node in body.nodes:
        found.setdefault(node, frozenset().union(*map(found.__getitem__, node.operands)))
    closed = {at: found[x] | found[result] for x, (at, result) in recurrent.items()}
    for via in closed:  # Warshall's transitive closure
        closed = {at: own | closed[via] if via in own else own for at, own in closed.items()}
    whole = {own: own.union(*map(closed.__getitem__, own)) for own in set(found.values())}
    return {node: whole[own] for node, own in found.items()}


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


def _saving(node: Node, invariant: set[Node]) -> int:
    if isinstance(node, ops.Dot) and (node.lhs in invariant) != (node.rhs in invariant):
        own, free = (
            (node.rhs, node.rhs_free) if node.lhs in invariant else (node.lhs, node.lhs_free)
        )
        return work(node) if math.prod(own.shape[axis] for axis in free) <= _FEW_ROWS else 0
    return work(node) if isinstance(node, ops.Elementwise) and node.size <= _NARROW else 0
