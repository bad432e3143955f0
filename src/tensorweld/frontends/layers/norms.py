"""Normalization over the last axes. Statistics are taken in single precision at least."""

from __future__ import annotations

from typing import NamedTuple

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


def scale_and_shift(x: Value, gain: Value, bias: Value | None = None) -> Value:
    """In the type of x. The gain and the bias are broadcast as in NumPy."""
    x = x * ops.broadcast(ops.convert(gain, x.dtype), x.shape)
    return x if bias is None else x + ops.broadcast(ops.convert(bias, x.dtype), x.shape)


def rms_norm(x: Value, gain: Value, epsilon: float) -> Value:
    return ops.convert(scale_and_shift(normalize(x, epsilon, centres=False).value, gain), x.dtype)
