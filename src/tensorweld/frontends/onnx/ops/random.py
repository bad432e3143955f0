"""Random tensors. A node with a seed has a reproducible stream, and any other a fresh one."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.random import split_key
from tensorweld.ir.types import BOOL, F32, DType


def _draw(op: Op, kind: str, a: float, b: float, shape: Sequence[int], dtype: DType) -> Value:
    """The key comes from the call and the trip, so a loop draws alike whether it is unrolled."""
    importer, seed = op.scope.importer, op.get("seed")
    stream = importer.weight_name(op.type) if seed is None else repr(seed)
    key = functools.reduce(split_key, importer.counters, ops.Seed().word(seed is not None))
    site = int.from_bytes(hashlib.sha256(stream.encode()).digest()[:7])
    return ops.Rng(kind, ops.scalar(a, dtype), ops.scalar(b, dtype), tuple(shape), site).expand(key)


@imports("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random_tensor(op: Op) -> Value:
    like = op.optional(0)
    shape, dtype = (op["shape"], F32) if like is None else (like.shape, like.dtype)
    dtype = op.dtype("dtype", dtype)
    if "Normal" in op.type:
        return _draw(op, "NORMAL", op["mean"], op["scale"], shape, dtype)
    return _draw(op, "UNIFORM", op["low"], op["high"], shape, dtype)


@imports("Bernoulli")
def bernoulli(op: Op) -> Value:
    chance = ops.widened(op.input(0))
    hits = _draw(op, "UNIFORM", 0, 1, chance.shape, chance.dtype) < chance
    return ops.convert(hits, op.dtype("dtype", op.input(0).dtype))


@imports("Multinomial")
def multinomial(op: Op) -> Value:
    """The largest of the logits, each with Gumbel noise added, is a fair sample."""
    logits = ops.widened(op.input(0))
    batch, classes = logits.shape
    shape = batch, op["sample_size"], classes
    noise = -ops.Log(-ops.Log(_draw(op, "UNIFORM", 0, 1, shape, logits.dtype)))
    chosen = ops.arg_extreme(ops.Max, ops.broadcast(logits, shape, (0, 2)) + noise, 2)
    return ops.convert(chosen, op.dtype("dtype"))


@imports("Dropout")
def dropout(op: Op) -> list[Value]:
    x, ratio, is_training = op.input(0), op.optional(1), op.optional(2)
    if is_training and op.known(is_training) and (ratio is None or op.known(ratio)):
        raise op.unsupported("training mode is not supported")
    return [x, ops.full(x.shape, 1, BOOL if op.opset >= 10 else x.dtype)]
