"""A rough count of the cycles that a stage takes with vectors along a given axis."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tensorweld import maths
from tensorweld.ir import costs, ops
from tensorweld.ir.index import Affine, Axis, Clip, FloorDiv, Index, Mod, volume
from tensorweld.ir.kernel import ALWAYS, Stage
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Load, Variable, first_load
from tensorweld.ir.walk import topological

_SCALAR_POINTS = 4
_HOISTED = 16
"""What takes no more different values than this is computed once, outside the loops."""
_TERMS: WeakKeyDictionary[Stage, tuple[list[_Term], list[_Term]]] = WeakKeyDictionary()


def interior_stride(x: Index, axis: Axis) -> int | None:
    """The stride, if the axis so dominates x that peeling leaves an interior with no clipping."""
    stride = x.stride(axis)
    return stride if stride and 4 * (x.hi - x.lo) <= 5 * abs(stride) * (axis.extent + 1) else None


def peeled_stride(offset: Index, axis: Axis) -> int | None:
    """The stride along an axis, once its loop has been peeled where clipping starts and ends."""
    if (stride := offset.stride(axis)) is not None:
        return stride
    total = 0
    for term, factor in offset.parts[0].items():
        if term is axis:
            total += factor
        elif isinstance(term, Clip) and (inner := interior_stride(term.x, axis)):
            total += factor * inner * (2 * (term.hi - term.lo + 1) > axis.extent)
        elif axis in term.symbols:
            return None
    return total


def transposing_axis(stage: Stage, offset: Index, axis: Axis) -> Axis | None:
    """For a strided access, the axis along which it is contiguous."""
    if abs(offset.stride(axis) or 0) <= 1 or stage.ordered or stage.writes[0].guard is not ALWAYS:
        return None
    others = stage.axes if stage.operands else stage.all_axes
    return next((other for other in others if offset.stride(other) in (1, -1)), None)


def _access_cost(stage: Stage, offset: Index, axis: Axis, width: int, is_store: bool) -> float:
    stride = peeled_stride(offset, axis)
    if stride in (0, 1) or width == 1:
        return 1
    if stride is None:
        return costs.GATHERED_LANE * width
    if (across := transposing_axis(stage, offset, axis)) and (is_store or not stage.operands):
        count = min(across.extent, width, 4 if stage.operands else width)
        moves = 1 if count == stride else width / count
        return moves + costs.TRANSPOSE_ROUND * math.log2(count) + is_store
    is_short = stride == -1 or (abs(stride) <= 4 and not is_store)
    return costs.SHUFFLED_LOAD * abs(stride) if is_short else costs.STRIDED_LANE * width


def scalar_cost(node: Node) -> int:
    if isinstance(node, ops.Elementwise):
        return maths.cost(node)
    if isinstance(node, Axis | Affine | Variable | ops.Splat):
        return 0
    return costs.INDEX_DIVISION if isinstance(node, FloorDiv | Mod) else 1


def total_cost(nodes: Iterable[Node]) -> int:
    return sum(map(scalar_cost, nodes))


def may_vectorize(stage: Stage, axis: Axis) -> bool:
    if axis in stage.reduce_axes:
        return stage.reorders
    if axis in stage.ordered and not stage.ordered.isdisjoint(
        stage.axes[stage.axes.index(axis) + 1 :]
    ):
        return False
    return all(w.offset.stride(axis) and axis not in w.guard.symbols for w in stage.writes)


class _Term(NamedTuple):
    """What is known of a node's cost whichever axis is vectorized."""

    node: Node
    unit: float
    values: int
    """How many it takes, or 0 if it depends on a variable."""
    offset: Index | None
    """If it is a load. That of a word counts words."""


def _terms_of(stage: Stage) -> tuple[list[_Term], list[_Term]]:
    """Inside the reduction loops, and outside them."""
    if found := _TERMS.get(stage):
        return found
    words = (x for x in stage.summand_nodes if isinstance(x, ops.Word))
    word_of: dict[Node, ops.Word] = {load: word for word in words if (load := first_load(word))}
    merged = {*topological(x for word in word_of.values() for x in word.parts[1:])}
    counts: dict[frozenset[Any], int] = {}

    def terms(nodes: Iterable[Node]) -> Iterator[_Term]:
        for node in nodes:
            if (unit := scalar_cost(node)) and node not in merged:
                if (symbols := node.symbols) not in counts:
                    counts[symbols] = 0 if Variable in map(type, symbols) else volume(symbols)
                offset = node.offset if isinstance(node, Load) else None
                if offset and node in word_of:
                    offset //= len(word_of[node].parts)
                yield _Term(node, unit, counts[symbols], offset)

    _TERMS[stage] = [*terms(stage.summand_nodes)], [*terms(stage.write_nodes)]
    return _TERMS[stage]


def estimate(stage: Stage, axis: Axis | None, lanes: int, dense: Container[Node] = ()) -> float:
    """`dense` are expressions to be counted as contiguous loads."""
    extent = axis.extent if axis else 1
    width = min(extent, lanes)
    vectors = -(-extent // width) + costs.RAGGED_TAIL * ((extent % width or width).bit_count() > 1)
    is_horizontal = axis in stage.reduce_axes

    has_operands, (summands, written) = bool(stage.operands), _terms_of(stage)

    def cost(terms: Iterable[_Term], points: int, is_summand: bool) -> float:
        total = 0.0
        for node, unit, values, offset in terms:
            varies = axis in node.symbols or (not values and not is_horizontal)
            if axis and varies and offset and node not in dense:
                unit = _access_cost(stage, offset, axis, width, is_store=False)
            elif axis and varies and not offset and node in dense:
                unit = 0  # it is computed as the operand is packed
            if 0 < values <= _HOISTED < points:
                total += unit * values
            elif is_horizontal and not is_summand:
                total += unit * points
            else:
                if offset and is_summand and has_operands and unit <= 1 and not is_horizontal:
                    unit *= costs.OPERAND_REUSE
                total += unit * points / extent * (vectors if varies or is_summand else 1)
        return total

    outputs = stage.points if stage.is_scan else volume(stage.axes)
    total = cost(summands, stage.points, True) + cost(written, outputs, False)
    for reduction in stage.reductions:
        combining = total_cost(reduction.body.nodes) - len(reduction.body.params)
        each = max(combining - reduction.contracts, 0 if axis else costs.LATENCY)
        total += each * stage.points / extent * vectors
        total += is_horizontal * outputs * (combining + 2) * math.log2(2 * width)
    for write in stage.writes:
        if axis and not is_horizontal:
            unit = _access_cost(stage, write.offset, axis, width, is_store=True)
            total += unit * outputs / extent * vectors
        else:
            total += outputs
    return total


def best_vector_axis(stage: Stage, lanes: int) -> tuple[Axis | None, float]:
    if stage.plan:
        return stage.plan.vector, estimate(stage, stage.plan.vector, lanes)
    axes = (*stage.reduce_axes[::-1], *stage.axes[::-1]) if stage.points > _SCALAR_POINTS else ()
    options = [axis for axis in axes if may_vectorize(stage, axis)]
    ranked = sorted(((a, estimate(stage, a, lanes)) for a in (*options, None)), key=lambda o: o[1])
    return ranked[min(stage.knobs.vector, len(options))]
