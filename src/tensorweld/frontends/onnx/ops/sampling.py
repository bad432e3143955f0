"""Ops that read images between their pixels, at run-time coordinates."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld.frontends.layers.broadcasting import broadcast_along
from tensorweld.frontends.layers.einsum import einsum
from tensorweld.frontends.layers.functions import clamped, relu
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.frontends.onnx.windows import window_over
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32

_CUBIC = -0.75


class _Tap(NamedTuple):
    """A pixel's coordinate along one axis, as a whole float, and its weight."""

    place: Value
    weight: Value


def _taps(x: Value, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(ops.RoundEven(x), ops.splat(1, x.type))]
    below = ops.Floor(x)
    t = x - below
    if mode == "linear":
        return [_Tap(below, 1 - t), _Tap(below + 1, t)]
    near = [(d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [d * (1 - d) * (1 - d) * _CUBIC for d in (t, 1 - t)]
    return [_Tap(below + (n - 1), w) for n, w in enumerate((far[0], *near, far[1]))]


def _weighted(x: Value, images: Value, taps: Sequence[Sequence[_Tap]]) -> Iterator[Value]:
    """A term for each choice of taps, and 0 outside the image. Channels are its last axis.

    x is `[images, channels, *space]`, and `images` says which of them each sample is from.
    """
    indexed, rank = (0, *range(2, x.rank)), images.rank
    dims = ops.IndexingDims((rank,), indexed, indexed, rank)
    sizes = (1, x.shape[1], *[1] * len(taps))
    for chosen in itertools.product(*taps):
        places = [ops.convert(i, I32) for i in (images, *(tap.place for tap in chosen))]
        indices = ops.concat([ops.reshape(i, (*i.shape, 1)) for i in places], rank)
        pixels = ops.Gather(x, indices, dims, sizes)
        weight = functools.reduce(ops.Mul, (tap.weight for tap in chosen))
        tests = ((tap.place >= 0) & (tap.place < n) for tap, n in zip(chosen, x.shape[2:]))
        inside = ops.broadcast_leading(functools.reduce(ops.And, tests), pixels.shape)
        yield ops.where(
            inside, pixels * ops.broadcast_leading(ops.convert(weight, x.dtype), pixels.shape), 0
        )


def _sample(x: Value, images: Value, taps: Sequence[Sequence[_Tap]]) -> Value:
    return functools.reduce(ops.Add, _weighted(x, images, taps))


def _channels_first(x: Value) -> Value:
    return ops.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def _bordered(x: Value, extent: int, padding: str, aligns: bool) -> Value:
    """A coordinate outside the image, moved to the one whose pixel it shows."""
    low, span = (0, extent - 1) if aligns else (-0.5, extent)
    if padding == "reflection" and span:
        folded = ops.Rem(ops.Abs(x - low), ops.splat(2 * span, x.type))
        x = ops.Min(folded, 2 * span - folded) + low
    return x if padding == "zeros" else clamped(x, 0, extent - 1)


@imports("GridSample")
def grid_sample(op: Op) -> Value:
    x, grid = op.input(0), ops.widened(op.input(1))
    mode, padding, aligns = op["mode"].removeprefix("bi"), op["padding_mode"], op["align_corners"]
    op.require(mode in ("nearest", "linear", "cubic"), f"no mode is {mode!r}")
    op.require(padding in ("zeros", "border", "reflection"), f"no padding_mode is {padding!r}")
    fits = (grid.rank, grid.shape[0], grid.shape[-1]) == (x.rank, x.shape[0], x.rank - 2)
    op.require(fits, f"{grid.type} is no grid for {x.type}")
    taps = []
    for at, extent in zip(reversed(range(x.rank - 2)), x.shape[2:]):
        place = ops.index_axis(grid, -1, at) + 1
        place = place * (extent - 1) * 0.5 if aligns else (place * extent - 1) * 0.5
        if mode == "cubic":
            found = _taps(place, mode)
            taps.append([_Tap(_bordered(p, extent, padding, aligns), w) for p, w in found])
        else:
            taps.append(_taps(_bordered(place, extent, padding, aligns), mode))
    wide = ops.widened(x) if x.dtype.is_float else x if mode == "nearest" else ops.convert(x, F32)
    return ops.convert(_channels_first(_sample(wide, ops.iota(grid.shape[:-1], 0), taps)), x.dtype)


@imports("RoiAlign")
def region_align(op: Op) -> Value:
    x, regions, images = ops.widened(op.input(0)), ops.widened(op.input(1)), op.input(2)
    op.require(x.rank == 4 and regions.shape == (images.size, 4), "it takes images and boxes")
    images = op.within(images, 0, x.shape[0] - 1, "a batch index")
    is_centred = op.get("coordinate_transformation_mode") == "half_pixel"
    corners = regions * op["spatial_scale"] - 0.5 * is_centred
    bins, starts, widths, counts = (op["output_height"], op["output_width"]), [], [], []
    for at, count in zip((1, 0), bins):
        starts.append(ops.index_axis(corners, -1, at))
        length = ops.index_axis(corners, -1, at + 2) - starts[-1]
        widths.append((length if is_centred else clamped(length, 1, math.inf)) / count)
        fixed = op["sampling_ratio"]
        counts.append(ops.splat(fixed, length.type) if fixed > 0 else ops.Ceil(relu(widths[-1])))
    shape = (images.size, *bins, *(_most_samples(op, count) for count in counts))
    taps, taken = [], []
    for axis, extent in enumerate(x.shape[2:]):
        start, width, count = (
            ops.broadcast_leading(each[axis], shape) for each in (starts, widths, counts)
        )
        cell, step = ops.iota(shape, 1 + axis, start.dtype), ops.iota(shape, 3 + axis, start.dtype)
        place = start + cell * width + (step + 0.5) * width / count
        is_near = (place >= -1) & (place <= extent)
        taps.append(_taps(ops.where(is_near, clamped(place, 0, extent - 1), -2), "linear"))
        taken.append(step < count)
    terms = _weighted(x, ops.broadcast_leading(images, shape), taps)
    is_mean = op["mode"] == "avg"
    monoid = ops.Add if is_mean else ops.Max
    samples = functools.reduce(monoid, terms)
    is_taken = ops.broadcast_leading(taken[0] & taken[1], samples.shape)
    y = ops.reduce(monoid, ops.where(is_taken, samples, 0 if is_mean else -math.inf), (3, 4))
    area = ops.broadcast_leading(ops.convert(counts[0] * counts[1], y.dtype), y.shape)
    y = ops.where(area > 0, y / area if is_mean else y, 0)
    return ops.convert(_channels_first(y), op.input(0).dtype)


def _most_samples(op: Op, counts: Value) -> int:
    """Where the regions decide, it is a power of two, so that few variants are compiled."""
    if op["sampling_ratio"] > 0:
        return int(op["sampling_ratio"])
    most = ops.Max(ops.convert(ops.reduce(ops.Max, counts, [0]), I32), ops.scalar(1, I32))
    return 1 << int(op.known(32 - ops.CountLeadingZeros(most - 1)))


@imports("DeformConv")
def deformable_convolution(op: Op) -> Value:
    x, kernel, offsets = (ops.widened(op.input(at)) for at in range(3))
    (batch, channels, *extents), (outputs, inputs, *sizes) = x.shape, kernel.shape
    groups, parts, rank = op["group"], op["offset_group"], len(sizes)
    window = window_over(op, extents, sizes)
    steps = [w.steps(n) for w, n in zip(window, extents)]
    shape = (batch * parts, *sizes, *steps)
    offsets = ops.reshape(offsets, (batch * parts, *sizes, rank, *steps))
    taps = []
    for axis, w in enumerate(window):
        regular = (
            ops.iota(shape, 1 + axis) * w.dilation + ops.iota(shape, 1 + rank + axis) * w.stride
        )
        own = ops.reshape(ops.slice_axis(offsets, 1 + rank, axis, axis + 1), shape)
        taps.append(_taps(ops.convert(regular - w.low, own.dtype) + own, "linear"))
    x = ops.reshape(x, (batch * parts, channels // parts, *extents))
    columns = _sample(x, ops.iota(shape, 0), taps)
    if (mask := op.optional(4)) is not None:
        columns *= ops.broadcast_leading(ops.reshape(ops.widened(mask), shape), columns.shape)
    terms = inputs * math.prod(sizes)
    columns = ops.reshape(_channels_first(columns), (batch, groups, terms, math.prod(steps)))
    kernel = ops.reshape(kernel, (groups, outputs // groups, terms))
    y = ops.reshape(einsum("gok,ngkp->ngop", [kernel, columns], x.dtype), (batch, outputs, *steps))
    if (bias := op.optional(3)) is not None:
        y += broadcast_along(ops.widened(bias), 1, y.shape)
    return ops.convert(y, op.input(0).dtype)
