"""Shorthand for the ops that move data, for tables of cases."""

import numpy as np

from support.rewriting import tensor_type
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32

at = np.s_


def cut(x, index):
    """`cut(x, at[1:3, ::2])`. Axes that are left out stay whole."""
    index = index if isinstance(index, tuple) else (index,)
    index += (slice(None),) * (x.rank - len(index))
    spans = [range(extent)[part] for extent, part in zip(x.shape, index)]
    limits = tuple(span[-1] + 1 if span else span.start for span in spans)
    strides = tuple(span.step if len(span) > 1 else 1 for span in spans)
    return ops.Slice(x, tuple(span.start for span in spans), limits, strides)


def turn(x, *perm):
    return ops.Transpose(x, perm)


def shaped(x, *shape):
    return ops.Reshape(x, shape)


def flip(x, *axes):
    return ops.Reverse(x, axes)


def spread(x, shape, *dims):
    return ops.Broadcast(x, tuple(shape), dims)


def join(axis, *parts):
    return ops.Concat(parts, axis)


def pad(x, low, high, interior=None, fill=0):
    fill = fill if isinstance(fill, Value) else ops.scalar(fill, x.dtype)
    return ops.Pad(x, fill, tuple(low), tuple(high), tuple(interior or [0] * x.rank))


def _starts(starts):
    return tuple(s if isinstance(s, Value) else ops.scalar(s, I32) for s in starts)


def read(x, starts, shape):
    return ops.DynamicSlice(x, _starts(starts), tuple(shape))


def write(x, update, *starts):
    return ops.DynamicUpdateSlice(x, update, _starts(starts))


def same(number, type_):
    return ops.splat(number, tensor_type(type_))


def iota(type_, axis):
    return ops.Iota(tensor_type(type_), axis)


def data(values, dtype=np.float32):
    return ops.constant(np.array(values, dtype))


def pooled(x, *window, op=ops.Max):
    zero = ops.scalar(0, x.dtype)
    return ops.ReduceWindow(ops.combiner(op, x.dtype), (x,), (zero,), window).results[0]


def summed(x, *axes):
    zero = ops.scalar(0, x.dtype)
    return ops.Reduce(ops.combiner(ops.Add, x.dtype), (x,), (zero,), axes).results[0]


def ordered(x, axis):
    body = ops.combiner(lambda a, b: ops.Compare(a, b, "LT", x.dtype.is_float), x.dtype)
    return ops.Sort(body, (x,), axis).results[0]


def by_rule(cases):
    """Test ids for a table whose rows begin with a rule's name."""
    return [case[0] for case in cases]
