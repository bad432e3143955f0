"""Keeps long reductions, windows and scatters from stalling, for every back end.

In a chain, each term is rounded against an accumulator that holds all before it, until it changes
nothing. A tree keeps the two alike in size. Where the order is fixed, a wider accumulator does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from tensorweld.analysis.value_ranges import range_of
from tensorweld.fusion.combiners import as_arg_extreme
from tensorweld.fusion.crowding import by_crowding, can_sample
from tensorweld.ir import accumulation, ops
from tensorweld.ir.accumulation import SHORT_CHAIN, Reducing, chain_length, rounds, widened
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import is_elementwise, overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64, DType, TensorType
from tensorweld.legalize import trees
from tensorweld.rewrites.indexing.access import most_collisions

_FEW_OUTPUTS = 8
"""So few chains fill no vector, and a tree is faster even where nothing is rounded."""
_WORTH_A_TREE = 2048
_CROWDED = 1 << 10
"""A scatter needs f64 if the mean number of updates to an element is past this."""
_WORTH_COMPACTING = 8
"""Elements for each update. Fewer are widened in less time than slots for them are found."""
_WORTH_SAMPLING = 1 << 15
"""Elements. Fewer stay in cache however wide they are."""
_VECTOR = 8
_EXACT_IN_F32 = 1 << 24


def accumulate_safely(
    main: Region, numerics: Numerics, has_f64: bool = True, may_branch: bool = False
) -> Region:
    """`may_branch` is for a target on which a test at run time costs next to nothing."""
    # A dynamic loop bound would not reach into the branch.
    may_branch = may_branch and not any(isinstance(x, ops.Prefix) for x in main.all_nodes())
    return _replacing(main, numerics, has_f64, _stalls_natively, _reduction, may_branch)


def widen_for_xla(main: Region, numerics: Numerics, has_f64: bool) -> Region:
    """Wider accumulators alone, since XLA runs the variadic scans of a tree in quadratic time."""
    return _replacing(main, numerics, has_f64, _stalls_in_xla, _chain)


def _replacing(
    main: Region,
    numerics: Numerics,
    has_f64: bool,
    stalls: Callable[[ops.Combining], bool],
    reduction: Callable[[Reducing, DType], Sequence[Value]],
    may_branch: bool = False,
) -> Region:
    widest = F64 if has_f64 else F32

    def is_wanted(op: Node) -> bool:
        is_long = isinstance(op, ops.Combining) and chain_length(op) > SHORT_CHAIN
        return is_long and op.types[0].size > 0 and stalls(cast(ops.Combining, op))

    def visit(op: Reducing | ops.Scatter) -> Node | None:
        if not is_wanted(op):
            return None
        if isinstance(op, ops.Scatter):
            return Forward(tuple(_scatter(op, widest, may_branch)))
        results = reduction(op, widest)
        return Forward(tuple(ops.convert(x, type_.dtype) for x, type_ in zip(results, op.types)))

    changes = numerics.reorders and any(map(is_wanted, main.all_nodes()))
    return main.transform(visit) if changes else main


def _stalls_natively(op: ops.Combining) -> bool:
    """Back ends take the reductions of known monoids in blocks themselves."""
    if isinstance(op, ops.Scatter):
        # A narrow extremum loses nothing, but would be converted to and fro for each update.
        is_scalar = math.prod(op.sizes) < _VECTOR and op.xs[0].size <= op.updates[0].size
        return rounds(op.body) or (is_scalar and op.monoid in (ops.Max, ops.Min))
    return not ops.monoids_of(op.body) and not as_arg_extreme(op.body)


def _stalls_in_xla(op: ops.Combining) -> bool:
    """It makes its own trees for a reduction or a scan of one operand."""
    if not is_elementwise(op.body):  # it may hold ops that only XLA knows
        return False
    has_tree = isinstance(op, ops.Reduce) or accumulation.cumulative_axis(op)
    return rounds(op.body) and not (has_tree and len(op.xs) == 1)


def _chain(op: Reducing, widest: DType) -> Sequence[Value]:
    return widened(op, widest if trees.is_long(op) else F32).results


def _reduction(op: Reducing, widest: DType) -> Sequence[Value]:
    is_serial = chain_length(op) >= _WORTH_A_TREE and op.types[0].size <= _FEW_OUTPUTS
    if trees.is_long(op) and (rounds(op.body) or is_serial) and accumulation.is_associative(op):
        return trees.as_tree(widened(op, F32) if rounds(op.body) else op)
    return _chain(op, widest) if rounds(op.body) else op.results


def _scatter(op: ops.Scatter, widest: DType, may_branch: bool) -> Sequence[Value]:
    """Its body need not be associative, and which updates meet is known only at run time."""
    size, updates = op.xs[0].size, op.updates[0].size
    is_crowded = updates > _CROWDED * size
    is_long = most_collisions(op) > accumulation.DRIFTING_CHAIN or is_crowded
    if not is_long or not rounds(op.body) or _counts(op) or widened(op, widest).types == op.types:
        return _widened_scatter(op, F32)
    if may_branch and not is_crowded and size >= _WORTH_SAMPLING and can_sample(op):
        return by_crowding(op, *(partial(_widened_scatter, least=x) for x in (F32, widest)))
    return _widened_scatter(op, widest)


def _widened_scatter(op: ops.Scatter, least: DType) -> Sequence[Value]:
    wide, is_dense = widened(op, least), op.xs[0].size <= _WORTH_COMPACTING * op.updates[0].size
    results = wide.results if wide.types == op.types or is_dense else _compactly(op, wide)
    return [ops.convert(x, type_.dtype) for x, type_ in zip(results, op.types)]


def _counts(op: ops.Scatter) -> bool:
    """Whether it adds only zeros, or whole numbers whose every sum f32 holds exactly."""
    x, update = op.xs[0], op.updates[0]
    if op.monoid is not ops.Add or not x.dtype.is_float:
        return False
    if isinstance(update, ops.Splat) and update.value == 0:
        return True
    return _largest_whole(x) + _largest_whole(update) * chain_length(op) <= _EXACT_IN_F32


def _largest_whole(x: Value) -> float:
    """The greatest magnitude, or infinity unless all elements are whole numbers."""
    if isinstance(x, ops.Splat):
        return abs(float(x.value)) if float(x.value).is_integer() else math.inf
    if isinstance(x, ops.Convert) and not x.x.dtype.is_inexact:
        return float(max(map(abs, range_of(x.x)[:2])))
    return _largest_whole(x.x) if isinstance(x, ops.View) else math.inf


def _compactly(op: ops.Scatter, wide: ops.Scatter) -> Sequence[Value]:
    """For an operand too large to widen whole: accumulators only for the rows that are updated.

    A row is what a window covers along the axes that no index moves. Each update of a row gets an
    accumulator, and all of them use that of the last.
    """
    dims, shape, grid = op.dims, op.xs[0].shape, op.updates[0].shape
    moved = sorted((*dims.indexed, *dims.operand_batch))
    still = [at for at, axis in zip(dims.window, dims.windowed(len(shape))) if axis not in moved]
    sliding = (at for at in dims.window if at not in still)
    order = *ops.other_axes(len(grid), dims.window), *sliding, *still
    width = math.prod(grid[at] for at in still)
    count = math.prod(grid) // width

    def as_rows(x: Value) -> Value:
        return ops.reshape(ops.transpose(x, order), (count, width))

    def updated(x: Value) -> Value:
        return ops.Gather(x, op.indices, dims, op.sizes)

    numbers = ops.linear_indices(tuple(shape[axis] for axis in moved))
    rows = ops.where(ops.scatter_mask(op), updated(ops.broadcast(numbers, shape, moved)), -1)
    rows = ops.reshape(ops.slice_axis(as_rows(rows), 1, 0, 1), (count,))
    each, by_element = ops.linear_indices((count,)), ops.IndexingDims((), (0,), (0,), 1)
    blank = ops.Undefined(TensorType((numbers.size,), each.dtype))
    (lasts,) = ops.Scatter(overwriting(each.dtype), (blank,), rows, (each,), by_element).results
    slots = ops.where(rows >= 0, ops.Gather(lasts, rows, by_element, (1,)), -1)

    by_row = ops.IndexingDims((1,), (0,), (0,), 1)
    starts = (ops.convert(as_rows(updated(x)), y.dtype) for x, y in zip(op.xs, wide.xs))
    totals = ops.Scatter(wide.body, tuple(starts), slots, tuple(map(as_rows, wide.updates)), by_row)
    results: list[Value] = []
    for x, total in zip(op.xs, totals.results):
        new = ops.convert(ops.Gather(total, slots, by_row, (1, width)), x.dtype)
        new = ops.reshape(new, (grid[at] for at in order))
        new = ops.transpose(new, map(order.index, range(len(grid))))
        results += ops.Scatter(overwriting(x.dtype), (x,), op.indices, (new,), dims).results
    return results
