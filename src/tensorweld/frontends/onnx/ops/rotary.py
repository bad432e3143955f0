"""RotaryEmbedding, as the standard has it and as ONNX Runtime does."""

from __future__ import annotations

from tensorweld.frontends.layers.attention import merge_heads, split_heads
from tensorweld.frontends.layers.rotary import Rotation, positions_from
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value


def in_table(op: Op, positions: Value, cos: Value) -> Value:
    return op.within(positions, 0, cos.shape[0] - 1, "a position in the rotary table")


def _rotated(op: Op, cos: Value, sin: Value, heads: int) -> Value:
    """`cos` and `sin` have a row for each token."""
    given = op.input(0)
    op.require(given.rank == 4 or (given.rank == 3 and heads), "it needs num_heads, or 4 axes")
    x = given if given.rank == 4 else split_heads(given, heads)
    pairs = (op.get("rotary_embedding_dim") or x.shape[3]) // 2
    op.require(cos.rank == 3 and cos.shape[2] == pairs, f"the tables need {pairs} columns")
    x = Rotation(cos, sin, bool(op.get("interleaved"))).apply(x)
    return x if given.rank == 4 else merge_heads(x)


@imports("RotaryEmbedding")
def rotary_embedding(op: Op) -> Value:
    cos, sin, positions = op.input(1), op.input(2), op.optional(3)
    if positions is not None:
        cos, sin, _ = Rotation.at(in_table(op, positions, cos), cos, sin)
    return _rotated(op, cos, sin, op.get("num_heads", 0))


@imports("RotaryEmbedding", domain=MICROSOFT)
def contrib_rotary_embedding(op: Op) -> Value:
    inert = {"scale": 1.0, "is_packed_batching": 0}
    accept_only(op, "interleaved num_heads rotary_embedding_dim", 4, inert)
    x, positions = op.input(0), op.input(1)
    if positions.size == 1:  # the first token's
        positions = positions_from(ops.reshape(positions, (1,)), x.shape[-2])
    cos, sin, _ = Rotation.at(in_table(op, positions, op.input(2)), op.input(2), op.input(3))
    heads = op.get("num_heads", 0)
    if not heads and not op.get("rotary_embedding_dim"):
        heads = x.shape[-1] // (2 * cos.shape[-1])
    return _rotated(op, cos, sin, heads)
