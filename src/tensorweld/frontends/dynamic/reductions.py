"""The padder's rules for ops that combine or order elements, and so must not see the padding."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.dynamic.padder import Padder, pads
from tensorweld.fusion.combiners import as_arg_extreme
from tensorweld.ir import dims, ops
from tensorweld.ir.dims import is_dynamic, resolved
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import BOOL, Shape


def _exists(shape: Shape, axes: Sequence[int], padder: Padder) -> Value:
    return padder.masked(ops.full(shape, True, BOOL), axes, False)


@pads(ops.Reduce)
def _reduce(op: ops.Reduce, padder: Padder) -> Sequence[Value]:
    shape, inits = op.xs[0].shape, tuple(map(padder, op.inits))
    monoids = ops.monoids_of(op.body)
    # An argmax may see its inits any number of times.
    if monoids or as_arg_extreme(op.body) or not any(is_dynamic(shape[axis]) for axis in op.axes):
        fills = [*map(neutral_element, monoids or (), (x.dtype for x in op.xs))] or inits
        xs = (padder.masked(x, op.axes, fill, shape) for x, fill in zip(op.xs, fills))
        return ops.Reduce(op.body, tuple(xs), inits, op.axes).results
    # No element is known to be neutral, so each comes with a flag that says whether it exists.
    params, count = scalar_parameters([*(x.dtype for x in op.xs), BOOL] * 2), len(op.xs)
    (*left, has_left), (*right, has_right) = params[: count + 1], params[count + 1 :]
    combined = (
        ops.Select(has_right, ops.Select(has_left, both, new), old)
        for both, old, new in zip(op.body.inline(*left, *right), left, right)
    )
    body = Region(params, (*combined, has_left | has_right))
    flagged = *(padder.bounded(x, shape) for x in op.xs), _exists(shape, op.axes, padder)
    return ops.Reduce(body, flagged, (*inits, ops.scalar(True, BOOL)), op.axes).results[:count]


@pads(ops.Dot)
def _dot(op: ops.Dot, padder: Padder) -> Any:
    """Both operands are masked, since 0 times a NaN is no 0."""
    axes, shape = op.dims, list(op.rhs.shape)
    for left, right in zip(
        axes.lhs_batch + axes.lhs_contracting, axes.rhs_batch + axes.rhs_contracting
    ):
        shape[right] = op.lhs.shape[left]
    lhs = padder.masked(op.lhs, axes.lhs_contracting, 0)
    return op.with_operands([lhs, padder.masked(op.rhs, axes.rhs_contracting, 0, tuple(shape))])


@pads(ops.QuantizedDot)
def _quantized_dot(op: ops.QuantizedDot, padder: Padder) -> Any:
    shapes = op.x.shape[-1:], op.words.shape, op.scales.shape, op.zeros.shape
    if any(map(is_dynamic, dims.dims_in(shapes))):
        return None
    return op.with_operands(map(padder, op.inputs))


def _slid(
    x: Value,
    fill: Value,
    axes: Sequence[int],
    window: Sequence[ops.WindowAxis],
    padder: Padder,
    mixes: bool = False,
) -> tuple[Value, tuple[ops.WindowAxis, ...]]:
    """An operand and its window, with the fill wherever a step that exists reads past the count."""
    lows = [0] * x.rank
    steps = [w.steps(x.shape[axis]) for axis, w in zip(axes, window)]
    for axis, w in zip(axes, window):
        lows[axis] = w.low if is_dynamic(w.low) and w.base_dilation == 1 else 0
    if any(map(is_dynamic, lows)):
        x = ops.pad(x, lows, [0] * x.rank, fill)
    reaching = [axis for axis, w in zip(axes, window) if mixes or is_dynamic(w.high) or w.high > 0]
    padded, result = padder.masked(x, reaching, padder(fill)), []
    for axis, w, count in zip(axes, window, padder.capacities(steps)):
        high = resolved(w.high)
        w = ops.WindowAxis(*map(operator.index, w._replace(low=w.low - lows[axis], high=0)))
        if is_dynamic(high) or w._replace(high=high).steps(padded.shape[axis]) != count:
            reach = dilated(count, w.stride) + dilated(w.size, w.dilation) - 1
            high = reach - w.low - dilated(padded.shape[axis], w.base_dilation)
        result.append(w._replace(high=high))
    return padded, tuple(result)


@pads(ops.Convolution)
def _convolution(op: ops.Convolution, padder: Padder) -> Any:
    """In the gradient of a kernel, the channels that are summed are a dynamic batch."""
    (batch, features, *space), (_, summed, *_) = op.dims.lhs, op.dims.rhs
    fixed = [n for axis, n in enumerate(op.rhs.shape) if axis != summed]
    fixed += [op.lhs.shape[features], op.rhs.shape[summed]] * (op.feature_groups > 1)
    for size in *fixed, *[op.lhs.shape[batch]] * (op.batch_groups > 1):
        padder.environment.specialize(size, "a convolution needs its exact kernel and groups")
    zero, shape = ops.scalar(0, op.lhs.dtype), list(op.rhs.shape)
    # Winograd's transform mixes all of a tile, and so also elements that no step reads.
    mixes = (
        op.dtype.is_float
        and len(space) == 2
        and all(w.stride == 1 for w in op.window)
        and all(w.size >= 3 for w in op.window)
    )
    lhs, window = _slid(op.lhs, zero, space, op.window, padder, mixes)
    if not any(is_dynamic(w.low) for w in op.window):
        padder.share(op.lhs, lhs)
    if is_dynamic(channels := op.lhs.shape[features]):
        lhs, shape[summed] = ops.Prefix(lhs, features, padder.count(channels), zero), channels
    return op.replace(lhs=lhs, rhs=padder.masked(op.rhs, [summed], 0, tuple(shape)), window=window)


@pads(ops.SelectAndScatter)
def _select_and_scatter(op: ops.SelectAndScatter, padder: Padder) -> Any:
    """Only the axes that the window slides along must be exact."""
    shape = list(op.source.shape)
    for axis, (size, w) in enumerate(zip(op.x.shape, op.window)):
        if dims.same(w, ops.WindowAxis(1)):
            shape[axis] = size
        else:
            padder.environment.specialize(size, "the gradient of a pool needs its exact extent")
    window = tuple(ops.WindowAxis(*map(operator.index, w)) for w in op.window)
    x, source = padder(op.x), padder(op.source, shape)
    return op.replace(x=x, source=source, init=padder(op.init), window=window)


@pads(ops.ReduceWindow)
def _reduce_window(op: ops.ReduceWindow, padder: Padder) -> Node | None:
    shape, inits = op.xs[0].shape, tuple(map(padder, op.inits))
    dynamic = [axis for axis, w in enumerate(op.window) if is_dynamic(w.size)]
    if not dynamic:
        axes = range(len(shape))
        slid = (
            _slid(ops.reshape(x, shape), init, axes, op.window, padder)
            for x, init in zip(op.xs, op.inits)
        )
        xs, windows = zip(*slid)
        return ops.ReduceWindow(op.body, xs, inits, windows[0])
    # A cumulative window grows with its axis, and so takes in more of the fill.
    (axis, *others), monoid = dynamic, op.monoid
    is_neutral = monoid and inits[0] in (
        neutral_element(monoid, inits[0].dtype),
        _zero_for(monoid, inits[0]),
    )
    if others or not is_neutral:
        return None
    window = [ops.WindowAxis(1)] * len(shape)
    for end in "low", "high":
        window[axis] = ops.WindowAxis(shape[axis], **{end: shape[axis] - 1})
        if all(map(dims.same, window, op.window)):
            x = padder.masked(op.xs[0], [axis] * (end == "high"), inits[0])
            window[axis] = ops.WindowAxis(x.shape[axis], **{end: x.shape[axis] - 1})
            return ops.ReduceWindow(op.body, (x,), inits, tuple(window))
    return None


def _zero_for(monoid: type[ops.Binary], like: Value) -> Value | None:
    return ops.scalar(0, like.dtype) if monoid is ops.Add else None


@pads(ops.SegmentIds)
def _segment_ids(op: ops.SegmentIds, padder: Padder) -> Node:
    """Segments of padding are empty."""
    starts = padder.masked(op.starts, [0], ops.convert(padder.count(op.entries), op.dtype))
    return ops.SegmentIds(starts, *padder.capacities(op.shape))


@pads(ops.Sort)
def _sort(op: ops.Sort, padder: Padder) -> Sequence[Value]:
    """The padding sorts last, by a key of its own."""
    shape = op.xs[0].shape
    xs = tuple(padder.bounded(x, shape) for x in op.xs)
    if not is_dynamic(shape[op.axis]):
        return ops.Sort(op.body, xs, op.axis).results
    params = scalar_parameters([BOOL, BOOL, *(param.dtype for param in op.body.params)])
    (left, right), (is_less,) = params[:2], op.body.inline(*params[2:])
    body = Region(params, ((left < right) | (left.eq(right) & is_less),))
    return ops.Sort(body, (~_exists(shape, [op.axis], padder), *xs), op.axis).results[1:]


@pads(ops.TopK)
def _top_k(op: ops.TopK, padder: Padder) -> Node:
    """The fill is the least in total order, and loses its ties by coming later."""
    dtype, (k,) = op.x.dtype, padder.capacities([op.k])
    least: Value = neutral_element(ops.Max, dtype)
    if dtype.is_float:
        least = ops.bitcast(ops.scalar(-1, dtype.unsigned), dtype)
    x = padder.masked(op.x, [op.x.rank - 1], least)
    spare = max(k - x.shape[-1], 0)
    return ops.TopK(ops.pad_axis(x, x.rank - 1, 0, spare, least) if spare else x, k)


@pads(ops.Fft)
def _fft(op: ops.Fft, padder: Padder) -> Any:
    """Rows do not mix, so only the transformed axes must be exact."""
    for size in *op.lengths, *op.inputs[0].shape[-len(op.lengths) :]:
        padder.environment.specialize(size, "a Fourier transform needs its exact length")
    return op.replace(lengths=tuple(map(resolved, op.lengths)), x=padder(op.inputs[0]))
