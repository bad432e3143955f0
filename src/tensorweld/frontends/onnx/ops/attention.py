"""Attention and MultiHeadAttention, which see all the keys that they are given."""

from __future__ import annotations

import math

from tensorweld.frontends.layers.attention import (
    merge_heads,
    scores_of,
    soft_capped,
    softmax,
    split_heads,
    weighted_sum,
)
from tensorweld.frontends.layers.broadcasting import broadcast_to
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F64, I32, Shape


def _after_past(op: Op, first: int, keys: Value, values: Value) -> tuple[Value, Value]:
    if op.optional(first) is None and op.optional(first + 1) is None:
        return keys, values
    return ops.concat([op.input(first), keys], 2), ops.concat([op.input(first + 1), values], 2)


def _by_row(x: Value, shape: Shape) -> Value:
    return ops.broadcast_leading(ops.convert(ops.reshape(x, (x.size,)), I32), shape)


@imports("Attention")
def attention(op: Op) -> list[Value]:
    query, keys, values = op.input(0), op.input(1), op.input(2)
    is_merged = query.rank == 3
    if is_merged:
        query = split_heads(query, op["q_num_heads"])
        keys, values = (split_heads(x, op["kv_num_heads"]) for x in (keys, values))
    new_keys = keys.shape[2]
    keys, values = _after_past(op, 4, keys, values)
    is_double = op.dtype("softmax_precision", query.dtype) is F64
    wide = [ops.convert(x, F64) if is_double else x for x in (query, keys)]
    scores = scores_of(wide[0], wide[1], op.get("scale"))
    capped = soft_capped(scores, op.get("softcap", 0.0))
    masked = _masked(op, capped, keys.shape[2] - new_keys)
    weights = softmax(masked)
    mixed = ops.convert(weighted_sum(weights, values), query.dtype)
    shown = (scores, capped, masked, weights)[op.get("qk_matmul_output_mode", 0)]
    mixed = merge_heads(mixed) if is_merged else mixed
    return [mixed, keys, values, ops.convert(shown, query.dtype)]


def _masked(op: Op, scores: Value, past: int) -> Value:
    shape, mask, lengths = scores.shape, op.optional(3), op.optional(6)
    key_at, query_at = ops.iota(shape, 3), ops.iota(shape, 2) + past
    seen = []
    if mask is not None:
        # Before opset 24 a last extent of 1 is broadcast. From then on it is padded like any other.
        if mask.rank and mask.shape[-1] < shape[3] and (op.opset >= 24 or mask.shape[-1] != 1):
            seen.append(key_at < mask.shape[-1])
            mask = ops.pad_axis(mask, mask.rank - 1, 0, shape[3] - mask.shape[-1])
        if mask.dtype.is_bool:
            seen.append(broadcast_to(mask, shape))
        else:
            scores += broadcast_to(ops.convert(mask, scores.dtype), shape)
    if lengths is not None:
        op.require(op.optional(4) is None, "nonpad_kv_seqlen does not go with a past")
        lengths = op.within(lengths, 0, shape[3], "nonpad_kv_seqlen")
        seen.append(key_at < _by_row(lengths, shape))
        query_at += _by_row(lengths, shape) - shape[2]
    reach = shape[2] + shape[3]
    if op.get("is_causal"):
        seen.append(key_at <= query_at)
    if 0 <= (left := op.get("left_window_size", -1)) < reach:
        seen.append(key_at >= query_at - left)
    if 0 <= (right := op.get("right_window_size", -1)) < reach:
        seen.append(key_at <= query_at + right)
    for condition in seen:
        scores = ops.where(condition, scores, -math.inf)
    return scores


@imports("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(op: Op) -> list[Value]:
    accept_only(op, "num_heads scale mask_filter_value unidirectional", 8)
    query, keys, values = _projections(op)
    new_keys = keys.shape[2]
    keys, values = _after_past(op, 6, keys, values)
    scores = scores_of(query, keys, op.get("scale") or None)
    shape, mask, bias = scores.shape, op.optional(4), op.optional(5)
    if bias is not None:
        scores += broadcast_to(ops.convert(bias, scores.dtype), shape)
    if mask is not None:
        penalty = ops.full(shape, op.get("mask_filter_value", -10000.0), scores.dtype)
        scores += ops.where(_is_padding(op, mask, shape), penalty, 0)
    if op.get("unidirectional") and shape[2] > 1:
        if new_keys != shape[2]:
            raise op.unsupported("unidirectional attention needs one new key for each query")
        query_at = ops.iota(shape, 2) + (shape[3] - new_keys)
        scores = ops.where(ops.iota(shape, 3) <= query_at, scores, -math.inf)
    mixed = ops.convert(weighted_sum(softmax(scores), values), query.dtype)
    return [merge_heads(mixed), keys, values]


def _projections(op: Op) -> list[Value]:
    """The queries, keys and values by head, with their biases."""
    heads, query, keys = op["num_heads"], op.input(0), op.optional(1)
    if keys is None:
        given = _unstacked(op, query, 3)
    else:
        given = [query, *(_unstacked(op, keys, 2) if keys.rank == 5 else (keys, op.input(2)))]
    bias, start, parts = op.optional(3), 0, []
    for x in given:
        if x.rank == 3:  # or else it is from a cache, and has had its bias
            if bias is not None:
                x += ops.broadcast(ops.slice_axis(bias, 0, start, start + x.shape[2]), x.shape)
            start += x.shape[2]
        parts.append(split_heads(x, heads) if x.rank == 3 else x)
    return parts


def _unstacked(op: Op, x: Value, count: int) -> list[Value]:
    op.require(x.rank == 5 and x.shape[3] == count, f"{x.type} does not pack {count} projections")
    merged = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(ops.slice_axis(x, 3, at, at + 1), merged) for at in range(count)]


def _is_padding(op: Op, mask: Value, shape: Shape) -> Value:
    if mask.rank > 1:
        return ops.broadcast(mask <= 0, shape, (0, 3) if mask.rank == 2 else (0, 2, 3))
    if mask.size != shape[0]:
        raise op.unsupported("a key_padding_mask of cumulative lengths is not supported")
    return ops.iota(shape, 3) >= _by_row(
        op.within(mask, 0, shape[3], "a length in the mask"), shape
    )
