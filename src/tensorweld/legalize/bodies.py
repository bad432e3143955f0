"""Makes the bodies of reductions, scatters and sorts elementwise on scalars.

A body that only passes through small tensors and branches is run symbolically, on arrays of scalar
nodes. Any other, such as one that holds a loop, turns its op into loops that run it as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorweld.ir import accumulation, ops
from tensorweld.ir.location import located
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops.reductions import is_elementwise
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64, Array
from tensorweld.legalize import trees
from tensorweld.legalize.lowering import BEFORE_SPLITTING, Context, Lowered, lowers

_LARGEST_UNROLLED = 16  # elements
_LEAVES = Parameter | ops.Splat | ops.Constant | ops.Iota
_STATIC_MOVES = ops.View | ops.Concat | ops.Pad | ops.Barrier | Result


def _each(function: Callable[..., Value], *arrays: Any) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _unrolls(body: Region) -> bool:
    return all(
        isinstance(node, _LEAVES | _STATIC_MOVES | ops.Elementwise | ops.Case)
        and all(0 < type_.size <= _LARGEST_UNROLLED for type_ in node.types)
        for node in body.all_nodes()
    )


def _run_on_scalars(region: Region, arguments: Iterable[Array]) -> list[Array]:
    arrays: dict[Node, Any] = dict(zip(region.params, arguments))
    for node in region.nodes:
        if node not in arrays:
            with located(node.location):
                arrays[node] = _unroll(node, [arrays[operand] for operand in node.operands])
    return [arrays[result] for result in region.results]


def _unroll(node: Any, operands: Sequence[Any]) -> Any:
    if isinstance(node, ops.Case):
        index, *captures = operands
        *branches, results = (_run_on_scalars(branch, captures) for branch in node.branches)
        for number, branch in enumerate(branches):
            taken = _each(lambda x, number=number: x.eq(number), index)
            results = [_each(ops.Select, taken, *pair) for pair in zip(branch, results)]
        return results
    if isinstance(node, ops.Elementwise):
        return _each(lambda *scalars: node.with_operands(scalars), *operands)
    moved = node.evaluate(*operands)
    if isinstance(node, ops.Barrier):
        return moved
    if operands:
        return np.asarray(moved, object)
    scalars = [ops.constant(element) for element in np.asarray(moved).reshape(-1)]
    return np.array(scalars, object).reshape(node.shape)


@lowers(ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.Sort, table=BEFORE_SPLITTING)
def _simplify_body(op: ops.WithBody, context: Context) -> Lowered:
    if is_elementwise(op.body):
        return None
    if _unrolls(op.body):
        arrays = _run_on_scalars(op.body, [np.array(param, object) for param in op.body.params])
        body = Region(op.body.params, tuple(array.item() for array in arrays))
        simplified: ops.WithBody = op.replace(body=body)
        return simplified.results
    if any(x.size == 0 for x in op.inputs) and isinstance(op, ops.Scatter | ops.Sort):
        return op.xs
    if context.numerics.reorders and (results := _without_stalling(op)):
        return results
    match op:
        case ops.Reduce(body, xs, inits, axes):
            sizes = [n if axis in axes else 1 for axis, n in enumerate(xs[0].shape)]
            window = [ops.WindowAxis(size) for size in sizes]
            return _window_loop(op, xs, inits, window)
        case ops.ReduceWindow(body, xs, inits, window):
            return _window_loop(op, xs, inits, window)
        case ops.Scatter():
            return _scatter_loop(op)
    return None  # a merge sort runs any comparator


def _without_stalling(op: ops.WithBody) -> Lowered:
    """Once it is a loop, `fusion.accumulators` no longer sees the op."""
    if not isinstance(op, ops.Combining) or not accumulation.rounds(op.body):
        return None
    results: Sequence[Value] = ()
    is_long = trees.is_long(op)
    if is_long and isinstance(op, accumulation.Reducing) and accumulation.is_associative(op):
        results = trees.as_tree(accumulation.widened(op, F32))
    elif (wide := accumulation.widened(op, F64 if is_long else F32)).types != op.types:
        results = wide.results
    return [ops.convert(x, type_.dtype) for x, type_ in zip(results, op.types)]


def _combine_at(
    body: Region, totals: Sequence[Value], at: Value, elements: Iterable[Value]
) -> list[Value]:
    combined = body.inline(*[ops.dynamic_index(total, at) for total in totals], *elements)
    return [ops.dynamic_update_index(total, at, new) for total, new in zip(totals, combined)]


def _window_loop(
    op: ops.WithBody, xs: Sequence[Value], inits: Sequence[Value], window: Sequence[ops.WindowAxis]
) -> Sequence[Value]:
    """One iteration for each element of each window."""
    low, high = tuple(w.low for w in window), tuple(w.high for w in window)
    holes = tuple(w.base_dilation - 1 for w in window)
    padded = [ops.Pad(x, init, low, high, holes) for x, init in zip(xs, inits)]
    count, area = op.types[0].size, math.prod(w.size for w in window)

    def step(i: Value, totals: Sequence[Value], sources: Sequence[Value]) -> Iterable[Value]:
        position = i / area
        offset = i - position * area
        starts: list[Value] = []
        for w, extent in zip(window[::-1], xs[0].shape[::-1]):
            steps, size = ops.splat(w.steps(extent), i.type), ops.splat(w.size, i.type)
            start = ops.Rem(position, steps) * w.stride + ops.Rem(offset, size) * w.dilation
            starts.insert(0, start)
            position, offset = position / steps, offset / size
        blocks = (ops.DynamicSlice(x, tuple(starts), (1,) * x.rank) for x in sources)
        return _combine_at(op.body, totals, i / area, (ops.reshape(b, ()) for b in blocks))

    totals = ops.fori_loop(
        count * area, [ops.broadcast(init, (count,)) for init in inits], padded, step
    )
    return [ops.reshape(total, op.types[0].shape) for total in totals]


def _scatter_loop(op: ops.Scatter) -> Sequence[Value]:
    """One iteration for each update. Those that are dropped go to a spare element past the end."""
    dims, shape, size = op.dims, op.xs[0].shape, op.xs[0].size
    places: Value = ops.Gather(ops.linear_indices(shape), op.indices, dims, op.sizes)
    places = ops.where(ops.scatter_mask(op), places, size)

    def step(i: Value, totals: Sequence[Value], lists: Sequence[Value]) -> Iterable[Value]:
        at, *updates = (ops.dynamic_index(values, i) for values in lists)
        return _combine_at(op.body, totals, at, updates)

    lists = [ops.reshape(values, (places.size,)) for values in (places, *op.updates)]
    totals = [ops.pad_axis(ops.reshape(x, (size,)), 0, 0, 1) for x in op.xs]
    results = ops.fori_loop(places.size, totals, lists, step)
    return [ops.reshape(ops.slice_axis(result, 0, 0, size), shape) for result in results]
