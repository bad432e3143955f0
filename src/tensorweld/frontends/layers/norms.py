"""Normalization over the last axes, or in groups of channels. Statistics are f32 at least."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorweld.frontends.layers.packing import per_element
from tensorweld.ir import ops
from tensorweld.ir.node import Value


class Normalized(NamedTuple):
    """All in the precision of the statistics, which lack the normalized axes."""

    value: Value
    mean: Value
    inverse_deviation: Value


def normalize(x: Value, epsilon: float, *, centres: bool, axis: int = -1) -> Normalized:
    """Give the axes from `axis` on a mean square of 1, and first a mean of 0 if `centres`."""
    x, axis = ops.widened(x), axis % x.rank

    def mean_of(terms: Value) -> Value:
        return ops.mean(terms, range(axis, x.rank))

    mean = mean_of(x) if centres else ops.full(x.shape[:axis], 0, x.dtype)
    if centres:
        x = x - ops.broadcast_leading(mean, x.shape)
    inverse = ops.Rsqrt(mean_of(x * x) + epsilon)
    return Normalized(x * ops.broadcast_leading(inverse, x.shape), mean, inverse)


def group_means(sums: Value, groups: int, count: int) -> Value:
    """From each channel's sum over its `count` places, so that the image's axes are never split."""
    batch, channels = sums.shape
    (sums,) = ops.Barrier((sums,)).results  # As one sum, it would split a convolution's vectors.
    total = ops.reduce(ops.Add, ops.reshape(sums, (batch, groups, channels // groups)), [2])
    return total / (channels // groups * count)


def for_channels(values: Value, x: Value) -> Value:
    """From a last axis of groups to one of the channels of x, in its type."""
    each = x.shape[1] // values.shape[-1]
    return per_element(ops.convert(values, x.dtype), values.rank - 1, each, x.shape[1])


def group_norm(
    x: Value, groups: int, epsilon: float, gain: Value | None, bias: Value | None
) -> Normalized:
    """x has its channels second. The gain and the bias are by channel or by group."""
    x, space, count = ops.widened(x), range(2, x.rank), math.prod(x.shape[2:])
    mean = group_means(ops.reduce(ops.Add, x, space), groups, count)
    centred = x - ops.broadcast_leading(for_channels(mean, x), x.shape)
    variance = group_means(ops.reduce(ops.Add, centred * centred, space), groups, count)
    scale = for_channels(inverse := ops.Rsqrt(variance + epsilon), x)
    scale = scale if gain is None else scale_and_shift(scale, for_channels(gain, x))
    y = centred * ops.broadcast_leading(scale, x.shape)
    y = y if bias is None else y + ops.broadcast(for_channels(bias, x), x.shape, [1])
    return Normalized(y, mean, inverse)


def scale_and_shift(x: Value, gain: Value, bias: Value | None = None) -> Value:
    """In the type of x. The gain and the bias are broadcast as in NumPy."""
    x = x * ops.broadcast(ops.convert(gain, x.dtype), x.shape)
    return x if bias is None else x + ops.broadcast(ops.convert(bias, x.dtype), x.shape)


def rms_norm(x: Value, gain: Value, epsilon: float) -> Value:
    return ops.convert(scale_and_shift(normalize(x, epsilon, centres=False).value, gain), x.dtype)
