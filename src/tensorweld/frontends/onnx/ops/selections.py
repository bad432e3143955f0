"""Ops with data-dependent result shapes."""

from __future__ import annotations

import math

from tensorweld.frontends.layers.scatters import nonzero, prefix_ranks, scatter_last
from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, F32, I64


@imports("NonZero")
def non_zero(op: Op) -> Value:
    x = op.input(0)
    found, count = nonzero(ops.reshape(ops.convert(x, BOOL), [x.size]))
    flat, shape = ops.reshape(found, (1, x.size)), x.shape or (1,)
    digits = [
        ops.Rem(flat / math.prod(shape[axis + 1 :]), ops.splat(extent, flat.type))
        for axis, extent in enumerate(shape)
    ]
    return op.truncated(ops.slice_axis(ops.concat(digits, 0), 0, 0, x.rank), count, 1)


def _along_axis(op: Op) -> tuple[Value, int]:
    """Without an axis, the input counts as a vector."""
    x, axis = op.input(0), op.get("axis")
    return (ops.reshape(x, [x.size]), 0) if axis is None else (x, op.axis(axis, x.rank))


@imports("Compress")
def compress(op: Op) -> Value:
    (x, axis), mask = _along_axis(op), op.input(1)
    found, count = nonzero(ops.slice_axis(mask, 0, 0, min(mask.size, x.shape[axis])))
    return op.truncated(ops.take(x, found, axis), count, axis)


def _ordered_by(key: Value, order: Value) -> Value:
    """A stable sort of `order` by `key`."""
    left, right, *carried = scalar_parameters([key.dtype, key.dtype, I64, I64])
    less = ops.Compare(left, right, "LT", key.dtype.is_float)
    return ops.Sort(Region((left, right, *carried), (less,)), (key, order), 0).results[1]


def _in_lexical_order(rows: Value) -> Value:
    """Sorts by one column at a time, the last first."""
    count, width = rows.shape
    if width == 1:
        return _ordered_by(ops.reshape(rows, [count]), ops.iota((count,), 0, I64))

    def step(column: Value, order: Value, table: Value) -> tuple[Value, Value]:
        key = ops.DynamicSlice(table, (ops.scalar(0, I64), column), (count, 1))
        return column - 1, _ordered_by(ops.take(ops.reshape(key, [count]), order, 0), order)

    inits = ops.scalar(width - 1, I64), ops.iota((count,), 0, I64)
    if not width:
        return inits[1]
    return ops.While.of(inits, [rows], lambda column, *_: column >= 0, step).results[1]


@imports("Unique")
def unique(op: Op) -> list[Item]:
    x, axis = _along_axis(op)
    size, others = x.shape[axis], ops.other_axes(x.rank, (axis,))
    if not size:
        return [x, *[ops.iota((0,), 0, I64)] * 3]
    rows = ops.reshape(ops.transpose(x, (axis, *others)), (size, x.size // size))
    if x.dtype.is_float:  # In total order, zeros and NaNs would each be several values.
        rows = ops.convert(rows, F32) if x.dtype.is_narrow else rows
        rows = ops.where(rows.ne(rows), math.nan, ops.where(rows.eq(0), 0, rows))
    order, steps = _in_lexical_order(rows), ops.iota((size,), 0, I64)
    ordered = ops.take(rows, order, 0)
    differs = ops.Compare(ordered, ops.take(ordered, steps - 1, 0), "NE", x.dtype.is_float)
    is_first = ops.reduce(ops.Or, differs, [1]) | steps.eq(0)
    (starts, count), groups = nonzero(is_first), prefix_ranks(is_first)
    firsts = ops.take(order, starts, 0)
    if not op["sorted"]:
        exists = steps < ops.broadcast(count, [size])
        by_first = _ordered_by(ops.where(exists, firsts, size), steps)
        firsts = ops.take(firsts, by_first, 0)
        groups = ops.take(scatter_last(by_first, steps, size), groups, 0)
    counts = scatter_last(groups, ops.splat(1, groups.type), size, ops.Add)
    values, firsts = ops.take(x, firsts, axis), op.truncated(firsts, count)
    values = ops.slice_axis(values, axis, 0, firsts.size)
    counts = ops.slice_axis(counts, 0, 0, firsts.size)
    inverse = scatter_last(order, groups, size)
    return [values, firsts, inverse, counts]
