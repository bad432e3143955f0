"""Swaps a slice with its producer: a window of an op's result, from windows of its operands.

Where only an enclosing window can be computed, the wanted one is sliced from that. Every function
here returns None unless something shrinks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from tensorweld.analysis.dynamic_windows import Span, dynamic_window, start_values
from tensorweld.analysis.index_maps import ViewStep, canonicalize, reshape_groups
from tensorweld.analysis.windows import (
    Window,
    overlap,
    relative,
    shape_of,
    subwindow,
    whole,
    window_of,
    with_axis,
)
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import Shape
from tensorweld.rewrites.builders import (
    clone_or_fold,
    pad_into,
    reshape_of,
    slice_of,
    slice_step,
    view_of,
)

_WIDEST_WINDOW = 16


@functools.singledispatch
def slice_producer(op: Node, window: Window) -> Value | None:
    """`window` has elements. An op with several results is sliced through `Result`."""
    return None


def _rest(part: Value, computed: Window, window: Window, shape: Shape) -> Value | None:
    return None if shape_of(computed) == shape else slice_of(part, relative(computed, window))


@slice_producer.register
def _elementwise(op: ops.Elementwise, window: Window) -> Value:
    return clone_or_fold(op, (slice_of(x, window) for x in op.inputs))


@slice_producer.register
def _view(op: ops.View, window: Window) -> Value | None:
    steps = canonicalize(op.x.shape, (ViewStep.of(op), slice_step(window)))
    if steps is None or any(step.kind is ops.Slice for step in steps[1:]):
        return _reshape_enclosing(op, window) if isinstance(op, ops.Reshape) else None
    return functools.reduce(view_of, steps, op.x)


def _reshape_enclosing(op: ops.Reshape, window: Window) -> Value | None:
    """Cut each run's outermost axis, where rows of the operand and of the result both end."""
    source, computed = whole(op.x.shape), whole(op.shape)
    for (old, *old_rest), (new, *new_rest) in reshape_groups(op.x.shape, op.shape):
        old_row = math.prod(op.x.shape[axis] for axis in old_rest)
        new_row = math.prod(op.shape[axis] for axis in new_rest)
        unit = math.lcm(old_row, new_row)
        first = window[new][0] * new_row // unit * unit
        limit = -(-(window[new][-1] + 1) * new_row // unit) * unit
        source = with_axis(source, old, range(first // old_row, limit // old_row))
        computed = with_axis(computed, new, range(first // new_row, limit // new_row))
    part = reshape_of(slice_of(op.x, source), shape_of(computed))
    return _rest(part, computed, window, op.shape)


@slice_producer.register
def _iota(op: ops.Iota, window: Window) -> Value | None:
    span = window[op.axis]
    line = ops.Iota(op.type.with_shape([span[-1] + 1]), 0)
    if line is op:
        return None
    counts = clone_or_fold(slice_step((span,)).on(line), [line])
    return view_of(counts, ViewStep(ops.Broadcast, (shape_of(window), (op.axis,))))


def _parts_read(op: ops.Concat, window: Window) -> Iterator[tuple[Value, Window]]:
    wanted, start = window[op.axis], 0
    for part in op.parts:
        limit = start + part.shape[op.axis]
        if start <= wanted[0] and wanted[-1] < limit:
            span = range(wanted.start - start, wanted.stop - start, wanted.step)
        elif start <= wanted[-1] and wanted[0] < limit:
            _, span = overlap(wanted, range(start, limit))
        else:
            span = range(0)
        if span:
            yield part, with_axis(window, op.axis, span)
        start = limit


@slice_producer.register
def _concat(op: ops.Concat, window: Window) -> Value:
    # An unrolled shift register nests as deep as it is wide, so go down without making nodes.
    while len(read := list(_parts_read(op, window))) == 1:
        ((part, window),) = read
        if not isinstance(part, ops.Slice) or not isinstance(part.x, ops.Concat):
            break
        op, window = part.x, subwindow(window_of(part), window)
    return ops.concat([slice_of(*part) for part in read], op.axis)


def places_of(op: ops.Pad) -> Window:
    """Where the operand's elements land. Under negative padding, some land outside."""
    spans = zip(op.low, op.x.shape, op.interior)
    return tuple(range(low, low + dilated(n, gap + 1), gap + 1) for low, n, gap in spans)


@slice_producer.register
def _pad(op: ops.Pad, window: Window) -> Value:
    met = list(map(overlap, window, places_of(op)))
    places, source = tuple(at for at, _ in met), tuple(at for _, at in met)
    if not all(places):
        return ops.broadcast(op.fill, shape_of(window))
    return pad_into(slice_of(op.x, source), op.fill, places, shape_of(window))


@slice_producer.register
def _update(op: ops.DynamicUpdateSlice, window: Window) -> Value | None:
    computed, source, block = [], [], []
    for wanted, span in zip(window, dynamic_window(op)):
        if span.positions is None:
            computed.append(range(span.extent))
            source.append(range(span.size))
            block.append(span)
            continue
        places, read = overlap(wanted, span.positions)
        if not places:
            return slice_of(op.x, window)
        computed.append(wanted)
        source.append(read)
        block.append(Span(places.start, len(places), len(wanted)))
    part = slice_of(op.update, tuple(source))
    if not all(span.is_whole for span in block):
        if (starts := start_values(block, op.starts[0].dtype)) is None:
            return None
        part = ops.DynamicUpdateSlice(slice_of(op.x, tuple(computed)), part, starts)
    return _rest(part, tuple(computed), window, op.shape)


@slice_producer.register
def _dot(op: ops.Dot, window: Window) -> Value:
    batch, free = len(op.dims.lhs_batch), len(op.lhs_free)
    left = dict(zip(op.dims.lhs_batch + op.lhs_free, window))
    right = dict(zip(op.dims.rhs_batch + op.rhs_free, window[:batch] + window[batch + free :]))
    part: Value = op.replace(lhs=_cut(op.lhs, left), rhs=_cut(op.rhs, right))
    return part


def _cut(x: Value, spans: dict[int, range]) -> Value:
    return slice_of(x, tuple(spans.get(axis, range(n)) for axis, n in enumerate(x.shape)))


@slice_producer.register
def _repack(op: ops.Repack, window: Window) -> Value | None:
    shared = window[: op.x.rank]
    computed = (*shared, *whole(op.shape)[len(shared) :])
    part = ops.Repack(_cut(op.x, dict(enumerate(shared))), op.dtype)
    return _rest(part, computed, window, op.shape)


def _sliding(
    axes: Sequence[ops.WindowAxis], sizes: Sequence[int], window: Sequence[range]
) -> tuple[tuple[ops.WindowAxis, ...], Window, Window]:
    """Windows that take only these steps, the elements under them, and the steps taken."""
    new, source, computed = [], [], []
    for axis, extent, steps in zip(axes, sizes, window):
        stride = axis.stride * steps.step if len(steps) > 1 else 1
        first = steps[0] * axis.stride - axis.low
        limit = first + (len(steps) - 1) * stride + dilated(axis.size, axis.dilation)
        read = range(max(first, 0), min(limit, extent))
        # A wide padded window is a running total, which is quick only while it stays whole.
        is_scan = axis.size > _WIDEST_WINDOW and len(steps) > 1 and (axis.low or axis.high)
        if len(steps) == axis.steps(extent) or axis.base_dilation > 1 or not read or is_scan:
            read, steps = range(extent), range(axis.steps(extent))
        else:
            axis = axis._replace(stride=stride, low=read.start - first, high=limit - read.stop)
        new.append(axis)
        source.append(read)
        computed.append(steps)
    return tuple(new), tuple(source), tuple(computed)


@slice_producer.register
def _convolution(op: ops.Convolution, window: Window) -> Value | None:
    batch, features, *space = (window[axis] for axis in op.dims.out)
    sizes = [op.lhs.shape[axis] for axis in op.dims.lhs[2:]]
    axes, source, steps = _sliding(op.window, sizes, space)
    left, right = dict(zip(op.dims.lhs[2:], source)), {}
    computed = dict(zip(op.dims.out[2:], steps))
    if op.batch_groups == 1:
        left[op.dims.lhs[0]] = computed[op.dims.out[0]] = batch
    if op.groups == 1:
        right[op.dims.rhs[0]] = computed[op.dims.out[1]] = features
    part = op.replace(lhs=_cut(op.lhs, left), rhs=_cut(op.rhs, right), window=axes)
    spans = tuple(computed.get(axis, range(n)) for axis, n in enumerate(op.shape))
    return _rest(part, spans, window, op.shape)


@slice_producer.register
def _result(value: Result, window: Window) -> Value | None:
    op, computed = value.op, window
    match op:
        case ops.Reduce():
            op = op.replace(xs=tuple(_cut(x, dict(zip(op.kept, window))) for x in op.xs))
        case ops.ReduceWindow():
            axes, source, computed = _sliding(op.window, op.xs[0].shape, window)
            op = op.replace(xs=tuple(slice_of(x, source) for x in op.xs), window=axes)
        case ops.Sort():
            computed = with_axis(window, op.axis, range(value.shape[op.axis]))
            op = op.replace(xs=tuple(slice_of(x, computed) for x in op.xs))
        case _:
            return None
    return _rest(op.results[value.index], computed, window, value.shape)
