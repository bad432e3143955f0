"""Convolutions and windowed reductions absorb the transposes and padding around them."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Convolution, ReduceWindow, Transpose, WindowAxis
from tensorweld.ir.types import Shape
from tensorweld.rewrites.builders import reshape_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.labels import Labelled, if_profitable, peel_view
from tensorweld.rewrites.contractions.monoids import adds_nothing, free_monoid, is_neutral, reduced
from tensorweld.rewrites.costs import work
from tensorweld.rewrites.rule import rule

_WORTH_TWO_PASSES = 2


def _permutation(x: Value) -> Shape | None:
    """The source's axis for each axis of x, if x only reorders them, by whichever op."""
    source = (
        peel_view(Labelled(x, tuple(range(x.rank)))) if isinstance(x, ops.View) and x.size else None
    )
    if source is None or set(source.labels) != set(range(x.rank)):
        return None
    return source.axes(range(x.rank))


@rule(Convolution)
def convolution_transpose(op: Convolution) -> Value | None:
    """A convolution reads a transposed operand in place."""
    for side in ("lhs", "rhs"):
        x = getattr(op, side)
        if perm := _permutation(x):
            roles = tuple(perm[axis] for axis in getattr(op.dims, side))
            new: Value = op.replace(**{side: x.x}, dims=op.dims._replace(**{side: roles}))
            return new
    return None


@rule(Transpose, ops.Reshape, ops.Broadcast)
def transpose_convolution(op: ops.View, context: Context) -> Value | None:
    """A convolution writes its result in any order of axes."""
    if not isinstance(op.x, Convolution) or not (perm := _permutation(op)):
        return None
    dims = op.x.dims._replace(out=tuple(map(perm.index, op.x.dims.out)))
    return if_profitable(op, op.x.replace(dims=dims), context)


def _over_padding(
    window: Sequence[WindowAxis], pad: ops.Pad, axes: Shape
) -> tuple[WindowAxis, ...] | None:
    """The window on the pad's source, if only these axes are padded, and none of them twice."""
    new = dict(zip(axes, window))
    for axis, (low, high, gap) in enumerate(zip(pad.low, pad.high, pad.interior)):
        if low or high or gap:
            own = new.get(axis)
            if own is None or own.base_dilation > 1 or min(low, high) < 0 or not pad.x.size:
                return None
            new[axis] = own._replace(low=own.low + low, high=own.high + high, base_dilation=gap + 1)
    return tuple(new.values())


@rule(Convolution)
def convolution_pad(op: Convolution, context: Context) -> Value | None:
    """A convolution pads with zeros itself."""
    pad = op.lhs
    if not isinstance(pad, ops.Pad) or not is_neutral(ops.Add, pad.fill):
        return None
    window = _over_padding(op.window, pad, op.dims.lhs[2:])
    return if_profitable(op, op.replace(lhs=pad.x, window=window), context) if window else None


@rule(ReduceWindow, aliases=["pad_reduce_window"])
def reduce_window_pad(op: ReduceWindow, context: Context) -> Value | None:
    """A windowed reduction pads with its initial value itself."""
    pad, monoid = op.xs[0], op.monoid
    if not monoid or not isinstance(pad, ops.Pad) or pad.fill is not op.inits[0]:
        return None
    # XLA skips the padding of a window, which only a value that adds nothing allows.
    window = _over_padding(op.window, pad, tuple(range(pad.rank)))
    if not window or not adds_nothing(monoid, pad.fill, pad.fill):
        return None
    return if_profitable(op.results[0], op.replace(xs=(pad.x,), window=window).results[0], context)


@rule(ReduceWindow, aliases=["noop_reduce_window_op_canon"])
def trivial_reduce_window_to_reduce_op(op: ReduceWindow, context: Context) -> Value | None:
    """Windows that each span a whole axis, or one element, make a plain reduction."""
    monoid, x = free_monoid(op, context.numerics), op.xs[0]
    whole = [w == WindowAxis(n, w.stride) for w, n in zip(op.window, x.shape)]
    if not monoid or not all(spans or w == WindowAxis(1) for spans, w in zip(whole, op.window)):
        return None
    total = reduced(monoid, x, op.inits[0], (a for a, spans in enumerate(whole) if spans))
    return reshape_of(total, op.types[0].shape)


@rule(ReduceWindow)
def separate_window(op: ReduceWindow, context: Context) -> Value | None:
    """For native code: a large window over several axes is reduced one axis at a time."""
    axes = [axis for axis, own in enumerate(op.window) if own.size > 1]
    monoid = free_monoid(op, context.numerics) if context.native and len(axes) > 1 else None
    if not monoid or not is_neutral(monoid, op.inits[0]) or op.xs[0].dtype.is_narrow:
        return None
    parts = (
        tuple(w if (at == axes[0]) is is_first else WindowAxis(1) for at, w in enumerate(op.window))
        for is_first in (True, False)
    )
    first = ReduceWindow(op.body, op.xs, op.inits, next(parts))
    second = ReduceWindow(op.body, first.results, op.inits, next(parts))
    return second.results[0] if _WORTH_TWO_PASSES * work(first, second) <= work(op) else None
