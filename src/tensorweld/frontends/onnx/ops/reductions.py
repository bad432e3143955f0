"""Reductions, cumulative sums, and argmax and top-k."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F64, I64


def _as_float(x: Value) -> Value:
    return x if x.dtype.is_float else ops.convert(x, F64)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """A mean fits its integer type even where the sum does not."""
    return ops.mean(x if x.dtype.is_float or x.dtype.bits == 64 else ops.convert(x, I64), axes)


def _length(x: Value, axes: Sequence[int]) -> Value:
    return ops.Sqrt(ops.reduce(ops.Add, _as_float(x) * _as_float(x), axes))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _as_float(x)
    top = ops.reduce(ops.Max, x, axes)
    top = ops.where(ops.IsFinite(top), top, 0)
    return ops.log_sum_exp(x - ops.broadcast_over(top, axes, x), axes) + top


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceL1": lambda x, axes: ops.reduce(ops.Add, ops.Abs(x), axes),
    "ReduceL2": _length,
    "ReduceLogSum": lambda x, axes: ops.Log(ops.reduce(ops.Add, _as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: ops.reduce(ops.Max, x, axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: ops.reduce(ops.Min, x, axes),
    "ReduceProd": lambda x, axes: ops.reduce(ops.Mul, x, axes),
    "ReduceSum": lambda x, axes: ops.reduce(ops.Add, x, axes),
    "ReduceSumSquare": lambda x, axes: ops.reduce(ops.Add, x * x, axes),
}


def _reduced(op: Op, x: Value, reduce: Callable[[Value, Sequence[int]], Value]) -> Value:
    axes = sorted({op.axis(axis, x.rank) for axis in op.ints(1, "axes") or ()})
    if not axes and not op.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    total = ops.convert(reduce(ops.widened(x) if x.dtype.is_float else x, axes), x.dtype)
    return ops.keep_dims(total, axes, x) if op["keepdims"] else total


@imports(*_REDUCTIONS)
def reduction(op: Op) -> Value:
    return _reduced(op, op.input(0), _REDUCTIONS[op.type])


@imports("Log")
def logarithm(op: Op) -> Value:
    """Log(ReduceSum(Exp(x))) is computed as accurately as in LogSoftmax."""
    total = op.producer(0)
    terms = total.producer(0) if total and total.type == "ReduceSum" else None
    if total and terms and terms.type == "Exp" and not total.node.domain + terms.node.domain:
        return _reduced(total, terms.input(0), ops.log_sum_exp)
    return ops.Log(op.input(0))


@imports("ArgMax", "ArgMin")
def place_of_extreme(op: Op) -> Value:
    x, monoid = op.input(0), ops.Max if op.type == "ArgMax" else ops.Min
    axis = op.axis(op["axis"], x.rank)
    op.require(x.shape[axis], f"axis {axis} is empty")
    if op.get("select_last_index"):
        place = (x.shape[axis] - 1) - ops.arg_extreme(monoid, ops.Reverse(x, (axis,)), axis)
    else:
        place = ops.arg_extreme(monoid, x, axis)
    return ops.convert(ops.keep_dims(place, [axis], x) if op["keepdims"] else place, I64)


@imports("CumSum", "CumProd")
def cumulative(op: Op) -> Value:
    x, is_sum = op.input(0), op.type == "CumSum"
    axis = op.axis(op.array(1).item(), x.rank)
    if op["exclusive"] and x.size:
        step = -1 if op["reverse"] else 1
        x = ops.pad_axis(x, axis, step, -step, 0 if is_sum else 1)
    return ops.cumulative(ops.Add if is_sum else ops.Mul, x, axis, op["reverse"])


@imports("TopK")
def top_k(op: Op) -> list[Value]:
    x = op.input(0)
    axis, (count,) = op.axis(op["axis"], x.rank), op.sizes(1, "k") or [op["k"]]
    op.require(0 <= count <= x.shape[axis], f"an axis of {x.shape[axis]} has no {count} elements")

    def ranked(x: Value) -> Value:
        """The sort key. It is its own inverse, except that it makes -0 and +0 tie."""
        x = x if op.get("largest", 1) else -x if x.dtype.is_float else ~x
        return ops.where(x.eq(0), 0, x) if x.dtype.is_float else x

    order = (*ops.other_axes(x.rank, (axis,)), axis)
    found = ops.TopK(ranked(ops.transpose(x, order)), count).results
    values, places = (ops.transpose(y, map(order.index, range(x.rank))) for y in found)
    return [ranked(values), ops.convert(places, I64)]
