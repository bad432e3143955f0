"""Softmax, and normalization by statistics of the data.

Their decompositions would give the same graphs, but tracing them is much of a model's compile.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorweld.frontends.layers import norms
from tensorweld.frontends.layers.norms import for_channels, group_means, normalize, scale_and_shift
from tensorweld.frontends.torch.op import Op, axes_of, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value


def _total(x: Value, axes: Sequence[int]) -> Value:
    return ops.broadcast_over(ops.reduce(ops.Add, x, axes), axes, x)


@imports("_softmax _log_softmax _safe_softmax")
def softmax(op: Op, x: Value, dim: int, _: Any) -> Value:
    x, axes = op.operand(ops.convert(x, op.dtype)), axes_of(x, dim)
    peak = ops.reduce(ops.Max, x, axes)
    x -= ops.broadcast_over(peak, axes, x)
    if op.name == "_log_softmax":
        return x - ops.broadcast_over(ops.Log(ops.reduce(ops.Add, ops.Exp(x), axes)), axes, x)
    y = ops.Exp(x) * ops.broadcast_over(1 / ops.reduce(ops.Add, ops.Exp(x), axes), axes, x)
    is_blind = ops.broadcast_over(peak.eq(-math.inf), axes, x)
    return ops.where(is_blind, 0, y) if op.name == "_safe_softmax" else y


@imports("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(op: Op, grad: Value, y: Value, dim: int, _: Any) -> Value:
    grad, y, axes = op.operand(grad), op.operand(y), axes_of(y, dim)
    if op.name.startswith("_log"):
        return grad - ops.Exp(y) * _total(grad, axes)
    return y * (grad - _total(grad * y, axes))


@imports("native_layer_norm")
def layer_norm(
    op: Op, x: Value, shape: Sequence[int], gain: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    axes = range(x.rank - len(shape), x.rank)
    y, *statistics = normalize(x, epsilon, centres=True, axis=axes[0])
    y = scale_and_shift(y, gain or ops.scalar(1, y.dtype), bias)
    return [y, *(ops.keep_dims(s, axes, x) for s in statistics)]


@imports("native_layer_norm_backward")
def layer_norm_backward(
    op: Op, grad: Value, x: Value, shape: Sequence[int], mean: Value, inverse: Value, *rest: Any
) -> list[Value]:
    grad, x, gain = widened(grad), widened(x), rest[0]
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    mean, inverse = (ops.broadcast(ops.convert(s, x.dtype), x.shape) for s in (mean, inverse))
    normal = (x - mean) * inverse
    scaled = grad if gain is None else scale_and_shift(grad, gain)
    drift, stretch = (
        ops.broadcast_over(ops.mean(y, axes), axes, x) for y in (scaled, scaled * normal)
    )
    of_input = (scaled - drift - normal * stretch) * inverse
    return [of_input, ops.reduce(ops.Add, grad * normal, rows), ops.reduce(ops.Add, grad, rows)]


def _by_channel(values: Value, like: Value) -> Value:
    return ops.broadcast(ops.convert(values, like.dtype), like.shape, [1])


def _or(x: Value | None, default: float, like: Value) -> Value:
    return ops.splat(default, like.type) if x is None else ops.convert(x, like.dtype)


@imports("native_group_norm")
def group_norm(op: Op, x: Value, gain: Value | None, bias: Value | None, *rest: Any) -> list[Value]:
    return [*norms.group_norm(x, rest[-2], rest[-1], gain, bias)]


@imports("native_group_norm_backward")
def group_norm_backward(
    op: Op, grad: Value, x: Value, mean: Value, inverse: Value, gain: Value | None, *rest: Any
) -> list[Value]:
    grad, x, space, (*_, count, groups, _) = widened(grad), widened(x), range(2, x.rank), rest

    def spread(values: Value) -> Value:
        return ops.broadcast_leading(values, x.shape)

    inverse = for_channels(inverse, x)
    normal = (x - spread(for_channels(mean, x))) * spread(inverse)
    sums = [ops.reduce(ops.Add, terms, space) for terms in (grad * normal, grad)]
    gains = ops.broadcast(ops.convert(gain or ops.scalar(1, x.dtype), x.dtype), inverse.shape)
    stretch, drift = (for_channels(group_means(y * gains, groups, count), x) for y in sums)
    of_input = (grad * spread(gains) - spread(drift) - normal * spread(stretch)) * spread(inverse)
    return [of_input, *(ops.reduce(ops.Add, y, [0]) for y in sums)]


@imports("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    op: Op,
    x: Value,
    gain: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    x = widened(x)
    mean, variance = ops.convert(mean, x.dtype), ops.convert(variance, x.dtype)
    scale = _or(gain, 1, mean) / ops.Sqrt(variance + epsilon)
    y = x * _by_channel(scale, x) + _by_channel(_or(bias, 0, mean) - mean * scale, x)
    return [y, *(ops.full(op.shape_of(unused), 0, x.dtype) for unused in op.examples[1:3])]


@imports("_native_batch_norm_legit_functional")
def batch_norm(op: Op, x: Value, gain: Value | None, bias: Value | None, *rest: Any) -> list[Value]:
    *running, is_training, momentum, epsilon = rest
    if not is_training:
        return [*frozen_batch_norm(op, x, gain, bias, *running, momentum, epsilon), *running]  # type: ignore[call-arg]
    x, axes = widened(x), ops.other_axes(x.rank, (1,))
    centred = x - _by_channel(mean := ops.mean(x, axes), x)
    squares = ops.reduce(ops.Add, centred * centred, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    inverse = ops.Rsqrt(squares / count + epsilon)
    y = centred * _by_channel(_or(gain, 1, mean) * inverse, x) + _by_channel(_or(bias, 0, mean), x)
    updated = (
        ops.convert(old, x.dtype) * (1 - momentum) + new * momentum
        for old, new in zip(running, (mean, squares / (count - 1)))
    )
    return [y, mean, inverse, *updated]


@imports("native_batch_norm_backward")
def batch_norm_backward(
    op: Op, grad: Value, x: Value, gain: Value | None, *rest: Any
) -> list[Value]:
    running_mean, variance, mean, inverse, is_training, epsilon, _ = rest
    grad, x, axes = widened(grad), widened(x), ops.other_axes(x.rank, (1,))
    if not is_training:
        mean, inverse = running_mean, ops.Rsqrt(ops.convert(variance, x.dtype) + epsilon)
    centred, inverse = x - _by_channel(mean, x), ops.convert(inverse, x.dtype)
    of_bias = ops.reduce(ops.Add, grad, axes)
    of_gain = ops.reduce(ops.Add, grad * centred, axes) * inverse
    if is_training:
        count = math.prod(x.shape[axis] for axis in axes)
        grad -= _by_channel(of_bias / count, x) + centred * _by_channel(
            of_gain * inverse / count, x
        )
    return [grad * _by_channel(_or(gain, 1, inverse) * inverse, x), of_gain, of_bias]
