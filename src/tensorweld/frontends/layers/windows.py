"""Convolutions and pools, on images that have their channels first, after the batch."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.dims import same
from tensorweld.ir.node import Value
from tensorweld.ir.ops.shape import dilated
from tensorweld.ir.types import I32, DType

Window = tuple[ops.WindowAxis, ...]


def convolve(x: Value, kernel: Value, window: Window, groups: int, dtype: DType) -> Value:
    roles = tuple(range(x.rank))
    return ops.Convolution(x, kernel, ops.ConvDims(roles, roles, roles), window, dtype, groups)


def mirrored(kernel: Value, groups: int) -> Value:
    """A transposed convolution's kernel, as that of a convolution that dilates its input."""
    inputs, outputs, *sizes = kernel.shape
    kernel = ops.reshape(kernel, (groups, inputs // groups, outputs, *sizes))
    taps = tuple(range(3, kernel.rank))
    kernel = ops.transpose(ops.Reverse(kernel, taps), (0, 2, 1, *taps))
    return ops.reshape(kernel, (groups * outputs, inputs // groups, *sizes))


def rounded_up(w: ops.WindowAxis, extent: int) -> ops.WindowAxis:
    """With the padding that `ceil_mode` adds."""
    span = dilated(w.size, w.dilation)
    last = -((span - w.low - extent - w.high) // w.stride) * w.stride
    last -= w.stride * (last >= w.low + extent)  # No window starts in the padding at the end.
    return w._replace(high=last + span - w.low - extent)


def window_counts(window: Window, extents: Sequence[int], counted: Window | None) -> Value:
    """How many elements each step covers, with those in the padding of `counted`."""
    grid = [w.steps(extent) for w, extent in zip(window, extents)]
    counts: Value = ops.full(grid, 1, I32)
    for axis, (w, extent) in enumerate(zip(window, extents)):
        low, high = (counted[axis].low, counted[axis].high) if counted else (0, 0)
        if same([w.low, w.high], [low, high]):
            counts *= w.size
            continue
        taps = grid[axis], w.size
        places = ops.iota(taps, 0) * w.stride - w.low + ops.iota(taps, 1) * w.dilation
        is_inside = (places >= -low) & (places < extent + high)
        counts *= ops.broadcast(ops.reduce(ops.Add, ops.convert(is_inside, I32), [1]), grid, [axis])
    return counts
