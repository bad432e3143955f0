"""Softmax, and normalization by statistics of the data."""

from __future__ import annotations

import math

from ml_dtypes import finfo

from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.layers.norms import group_norm, normalize, scale_and_shift
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, F64


def _rows(op: Op) -> tuple[Value, int]:
    """The input and its axis. Before opset 13, that stands for all the axes from it on."""
    x = op.input(0)
    axis = op.axis(op["axis"], x.rank)
    if op.opset < 13:
        x = ops.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return ops.widened(x), axis


def _like_input(op: Op, y: Value) -> Value:
    return ops.reshape(ops.convert(y, op.input(0).dtype), op.input(0).shape)


@imports("Softmax", "LogSoftmax")
def softmax(op: Op) -> Value:
    x, axis = _rows(op)
    x -= ops.broadcast_over(ops.reduce(ops.Max, x, [axis]), [axis], x)
    if op.type == "LogSoftmax":
        return _like_input(op, x - ops.broadcast_over(ops.log_sum_exp(x, [axis]), [axis], x))
    if (dtype := op.input(0).dtype).is_narrow:
        # Each step rounds, as in the function that defines the op, but the sum cannot overflow.
        terms = ops.widened(ops.Exp(ops.convert(x, dtype)))
        total = ops.ReducePrecision(ops.reduce(ops.Add, terms, [axis]), 8, finfo(dtype.numpy).nmant)
        return _like_input(op, terms / ops.broadcast_over(total, [axis], x))
    return _like_input(
        op, ops.Exp(x) * ops.broadcast_over(1 / ops.reduce(ops.Add, ops.Exp(x), [axis]), [axis], x)
    )


@imports("Hardmax")
def hardmax(op: Op) -> Value:
    x, axis = _rows(op)
    first = ops.arg_extreme(ops.Max, x, axis)
    return _like_input(
        op, ops.iota(x.shape, axis, first.dtype).eq(ops.broadcast_over(first, [axis], x))
    )


@imports("LayerNormalization", "RMSNormalization")
def layer_normalization(op: Op) -> list[Value]:
    x, gain, bias = op.input(0), op.input(1), op.optional(2)
    axis, stash = op.axis(op["axis"], x.rank), op.dtype("stash_type", F32)
    centres = op.type == "LayerNormalization"
    wide = ops.convert(x, F64) if stash is F64 else x
    value, *statistics = normalize(wide, op["epsilon"], centres=centres, axis=axis)
    y = scale_and_shift(value, broadcast_to(gain, x.shape), bias and broadcast_to(bias, x.shape))
    kept = (ops.keep_dims(s, range(axis, x.rank), x) for s in statistics)
    return [ops.convert(y, gain.dtype), *(ops.convert(s, stash) for s in kept)]


@imports("MeanVarianceNormalization")
def mean_variance_normalization(op: Op) -> Value:
    """The standard's function has an f32 constant whatever the type, and its variance cancels."""
    x = ops.widened(op.input(0))
    axes = sorted(op.axis(axis, x.rank) for axis in op["axes"])
    x -= ops.broadcast_over(ops.mean(x, axes), axes, x)
    return _like_input(op, x / ops.broadcast_over(ops.Sqrt(ops.mean(x * x, axes)) + 1e-9, axes, x))


def _per_channel(op: Op, values: Value, like: Value) -> Value:
    """Their axes are the ones after the batch."""
    fits = values.rank and values.shape == like.shape[1 : values.rank + 1]
    op.require(fits, f"{values.type} does not fit the channels of {like.type}")
    return ops.broadcast(ops.convert(values, like.dtype), like.shape, range(1, values.rank + 1))


@imports("BatchNormalization")
def batch_normalization(op: Op) -> list[Value]:
    x = ops.widened(op.input(0))
    x = x if x.rank > 1 else ops.reshape(x, (x.size, 1))
    gain, bias, mean, variance = (ops.convert(op.input(at), x.dtype) for at in range(1, 5))
    updated = []
    if op.get("training_mode", any(map(op.wants, range(1, op.output_count)))):
        axes, momentum = (0, *range(mean.rank + 1, x.rank)), op["momentum"]
        own_mean = ops.mean(x, axes)
        x -= ops.broadcast_over(own_mean, axes, x)
        own_variance = ops.mean(x * x, axes)
        for old, new in ((mean, own_mean), (variance, own_variance)):
            updated.append(ops.convert(old * momentum + new * (1 - momentum), op.input(3).dtype))
        mean, variance = ops.splat(0, mean.type), own_variance
    scale = gain / ops.Sqrt(variance + op["epsilon"])
    y = x * _per_channel(op, scale, x) + _per_channel(op, bias - mean * scale, x)
    return [_like_input(op, y), *updated]


@imports("InstanceNormalization", "GroupNormalization")
def group_normalization(op: Op) -> Value:
    x = op.input(0)
    groups = op.get("num_groups", x.shape[1])
    # Exporters write a group norm as an instance norm, with the groups as channels.
    if isinstance(x, ops.Reshape) and op.type == "InstanceNormalization" and x.size:
        is_grouped = x.x.rank > 2 and x.x.shape[0] == x.shape[0] and x.x.shape[1] % groups == 0
        x = x.x if is_grouped and op.input(1).size == op.input(2).size == groups else x
    channels, gain, bias = x.shape[1], op.input(1), op.input(2)
    op.require(groups > 0 and channels % groups == 0, f"{channels} channels in {groups} groups")
    for given in gain, bias:
        op.require(given.shape in ((groups,), (channels,)), f"{given.type} does not fit {x.type}")
    return _like_input(op, group_norm(x, groups, op["epsilon"], gain, bias).value)


@imports("LRN")
def local_response_normalization(op: Op) -> Value:
    x, size = ops.widened(op.input(0)), op["size"]
    window = [ops.WindowAxis(1)] * x.rank
    window[1] = ops.WindowAxis(size, low=(size - 1) // 2, high=size // 2)
    base = ops.reduce_window(ops.Add, x * x, window) * (op["alpha"] / size) + op["bias"]
    return _like_input(op, x * ops.Pow(base, ops.splat(-op["beta"], x.type)))


@imports("LpNormalization")
def lp_normalization(op: Op) -> Value:
    x = ops.widened(op.input(0))
    axes = [op.axis(op["axis"], x.rank)]
    op.require(op["p"] in (1, 2), "p must be 1 or 2")
    norm = (
        ops.reduce(ops.Add, ops.Abs(x), axes)
        if op["p"] == 1
        else ops.Sqrt(ops.reduce(ops.Add, x * x, axes))
    )
    norm = ops.broadcast_over(norm, axes, x)
    return _like_input(op, ops.where(norm.eq(0), 0, x / norm))
