"""Random tensors, from a counter-based generator. Each draw has a key of its own."""

from __future__ import annotations

import math
from typing import Any

import torch
from ml_dtypes import finfo

from tensorweld.frontends.torch.op import Op, Scalar, widened
from tensorweld.frontends.torch.ops.sorting import search, sorted_along
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import dims, ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.random import halves, threefry, whole
from tensorweld.ir.types import F32, F64, I64, U8, U32, U64, DType, Shape


def draws(module: Any) -> bool:
    """Whether an FX graph, or one within it, has a random operator."""
    graphs = (inner.graph for inner in module.modules() if hasattr(inner, "graph"))
    return any(is_random(node.target) for graph in graphs for node in graph.nodes)


def is_random(target: Any) -> bool:
    if torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()):
        return "attention" not in str(target)  # Its CPU kernel takes no dropout.
    return str(target) in (
        "run_and_save_rng_state",
        "prims.normal.default",
        "prims.uniform.default",
    )


def _words(op: Op, shape: Shape) -> tuple[Value, Value]:
    """Two for each element. The counter does not depend on the padding."""
    is_small = not dims.dims_in(shape) and math.prod(shape) < 2**32
    counter: Value = ops.full(shape, 0, U32 if is_small else U64)
    for axis, extent in enumerate(shape):
        counter = counter * extent + ops.iota(shape, axis, counter.dtype)
    return threefry(halves(op.importer.random_key()), halves(ops.convert(counter, U64)))


def _uniform(op: Op, shape: Shape, dtype: DType) -> Value:
    """From 0 up to 1, in steps that the type holds exactly."""
    words, bits = _words(op, shape), int(finfo(dtype.numpy).nmant) + 1
    drawn = whole(*words) if dtype is F64 else words[0]
    steps = ops.convert(drawn >> drawn.dtype.bits - bits, drawn.dtype.signed)
    return ops.convert(steps, F64 if dtype is F64 else F32) * 2.0**-bits


@imports("rand rand_like")
def rand(op: Op, *_: Any) -> Value:
    parts = [_uniform(op, op.shape, op.dtype.real) for _ in range(1 + op.dtype.is_complex)]
    return ops.Complex(*parts) if op.dtype.is_complex else parts[0]


@imports("uniform prims.uniform")
def uniform(op: Op, _: Any, low: Scalar, high: Scalar, **__: Any) -> Value:
    return rand(op) * (op.operand(high) - op.operand(low)) + op.operand(low)


@imports("randn randn_like")
def standard_normal(op: Op, *_: Any) -> Value:
    """By Box and Muller's transform."""
    size, turn = (_uniform(op, op.shape, op.wide_dtype.real) for _ in range(2))
    radius = ops.Sqrt(ops.Log(1 - size) * (-1 if op.dtype.is_complex else -2))
    real = radius * ops.Cos(turn * math.tau)
    return ops.Complex(real, radius * ops.Sin(turn * math.tau)) if op.dtype.is_complex else real


@imports("normal_functional prims.normal")
def normal(op: Op, _: Any, mean: Scalar, std: Scalar) -> Value:
    return standard_normal(op) * op.operand(std) + op.operand(mean)


@imports("randint randint_like")
def random_integers(op: Op, *arguments: Any) -> Value:
    ends = arguments[:-1] if op.name == "randint" else arguments[1:]
    low, high = (op.operand(x, I64) for x in (0, *ends)[-2:])
    offset = ops.Rem(whole(*_words(op, op.shape)), ops.convert(high - low, U64))
    return low + ops.convert(offset, I64)


@imports("randperm")
def random_permutation(op: Op, count: int) -> Value:
    return sorted_along(whole(*_words(op, op.shape)), 0)[1]


def _bernoulli(op: Op, chance: Scalar) -> Value:
    dtype = F64 if op.dtype is F64 else F32
    return _uniform(op, op.shape, dtype) < op.operand(chance, dtype)


@imports("bernoulli")
def bernoulli(op: Op, x: Value, chance: Scalar | None = None) -> Value:
    chance = x if chance is None else chance
    if isinstance(chance, Value):
        op.check((chance >= 0) & (chance <= 1), chance, "a probability must be from 0 to 1, but is")
    return _bernoulli(op, chance)


@imports("native_dropout")
def dropout(op: Op, x: Value, p: float, is_training: bool | None) -> list[Value]:
    p = 0 if is_training is False else p
    is_kept = _bernoulli(op, 1 - p)
    return [dropout_backward(op, x, is_kept, 0 if p == 1 else 1 / (1 - p)), is_kept]


@imports("native_dropout_backward")
def dropout_backward(op: Op, grad: Value, is_kept: Value, scale: float) -> Value:
    return op.operand(grad) * (op.operand(is_kept) * scale)


@imports("multinomial")
def multinomial(op: Op, weights: Value, count: int, replaces: bool) -> Value:
    """The classes race, each with an exponential time at the rate of its weight."""
    weights, last = widened(weights), weights.rank - 1
    is_valid = (weights >= 0) & ops.IsFinite(weights)
    op.check(is_valid, weights, "a probability must be finite and not negative, but is")
    total = ops.reduce(ops.Add, weights, [last])
    op.check(total > 0, total, "the probabilities must have a positive sum, not")
    if replaces:
        ends = ops.cumulative(ops.Add, ops.convert(weights, F64), last)
        drawn = _uniform(op, op.shape, F64) * op.operand(
            ops.slice_axis(ends, last, weights.shape[-1] - 1, weights.shape[-1]), F64
        )
        return search(ends, drawn, right=True)
    times = -ops.Log(_uniform(op, weights.shape, F64))
    return ops.TopK(ops.convert(weights, F64) / times, count).results[1]


# Activation checkpointing repeats a draw in the backward pass. The saved state is its key.


@imports("run_and_save_rng_state")
def save_state(op: Op, target: Any, *arguments: Any) -> list[Any]:
    key = op.importer.random_key()
    return [ops.Repack(key, U8), op.importer.with_key(key, op.node, target, arguments)]


@imports("run_with_rng_state")
def restore_state(op: Op, state: Any, target: Any, *arguments: Any) -> Any:
    key = ops.Repack(ops.slice_axis(op.importer.items[state], 0, 0, U64.itemsize), U64)
    return op.importer.with_key(key, op.node, target, arguments)
