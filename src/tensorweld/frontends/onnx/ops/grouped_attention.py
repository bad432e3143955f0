"""GroupQueryAttention: causal attention that adds its keys and values to a cache."""

from __future__ import annotations

from tensorweld.frontends.layers.attention import (
    Cache,
    Scoring,
    cached_attention,
    merge_heads,
    split_heads,
    split_packed,
)
from tensorweld.frontends.layers.norms import rms_norm
from tensorweld.frontends.layers.rotary import Rotation, positions_from
from tensorweld.frontends.onnx.contrib import MICROSOFT, accept_only
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.ops.rotary import in_table
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32

_ATTRIBUTES = (
    "num_heads kv_num_heads scale softcap local_window_size smooth_softmax do_rotary "
    "rotary_interleaved qk_norm_epsilon q_norm_epsilon k_norm_epsilon"
)
_INERT = {
    "causal": 1,
    "qk_output": 0,
    "sliding_window_cache": 0,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
}
PAST_KEYS, PAST_VALUES, LENGTHS, TOTAL, COS, SIN, POSITIONS, BIAS, SINKS = range(3, 12)
_QUERY_GAIN, _KEY_GAIN = 14, 15


@imports("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(op: Op) -> list[Value]:
    accept_only(op, _ATTRIBUTES, _KEY_GAIN + 1, _INERT)
    if any(op.optional(at) is not None for at in range(SINKS + 1, _QUERY_GAIN)):
        raise op.unsupported("a quantized cache is not supported")
    query, keys, values = _projections(op)
    batch, _, count, _ = query.shape
    (total,) = op.context.sizes(op.input(TOTAL))
    op.require(total >= count, f"total_sequence_length is {total}, with {count} new tokens")
    cache = Cache(_past(op, PAST_KEYS, keys, total), _past(op, PAST_VALUES, values, total))
    is_first = count == total  # Only then may rows be padded.
    lasts = ops.reshape(op.input(LENGTHS), (batch,))
    lasts = op.within(lasts, 0 if is_first else count - 1, cache.keys.shape[2] - 1, "seqlens_k")
    lengths = ops.convert(lasts, I32) + 1
    starts = ops.full((batch,), 0, I32) if is_first else lengths - count
    if op.get("do_rotary"):
        rotation = _rotation(op, starts, count, total)
        query, keys = rotation.apply(query), rotation.apply(keys)
    cache = cache.with_tokens(keys, values, starts)
    scoring = _scoring(op, cache.keys.shape[2])
    mixed = cached_attention(query, cache, starts, scoring, lengths if is_first else None)
    return [merge_heads(mixed), *cache]


def _projections(op: Op) -> tuple[Value, Value, Value]:
    heads, cache_heads, query = op["num_heads"], op["kv_num_heads"], op.input(0)
    op.require(query.rank == 3, f"the query must have 3 axes, but is {query.type}")
    op.require(cache_heads > 0 and heads % cache_heads == 0, "kv_num_heads must divide num_heads")
    if op.optional(1) is None:
        query, keys, values = split_packed(query, heads, cache_heads)
    else:
        query = split_heads(query, heads)
        keys, values = (split_heads(op.input(at), cache_heads) for at in (1, 2))
        if keys.shape[2] != query.shape[2]:
            raise op.unsupported("there must be one new key for each query")
    if op.optional(_QUERY_GAIN) is not None or op.optional(_KEY_GAIN) is not None:
        epsilon = op.get("qk_norm_epsilon", 1e-6)
        query = rms_norm(query, op.input(_QUERY_GAIN), op.get("q_norm_epsilon", epsilon))
        keys = rms_norm(keys, op.input(_KEY_GAIN), op.get("k_norm_epsilon", epsilon))
    return query, keys, values


def _rotation(op: Op, starts: Value, count: int, total: int) -> Rotation:
    positions, cos = op.optional(POSITIONS), op.input(COS)
    if positions is None:
        fits = count < total or count <= cos.shape[0]
        op.require(fits, f"cos_cache has fewer rows than the {count} tokens")
        positions = positions_from(starts, count)
    elif count == total:
        first = ops.slice_axis(ops.reshape(positions, (positions.size,)), 0, 0, 1)
        positions = positions_from(first, count)
    positions = in_table(op, positions, cos)
    return Rotation.at(positions, cos, op.input(SIN), bool(op.get("rotary_interleaved")))


def _past(op: Op, at: int, new: Value, total: int) -> Value:
    """The cache, padded to `total` positions. A shared buffer is long enough already."""
    past, (batch, heads, _, channels) = op.optional(at), new.shape
    if past is None or not past.size:
        return ops.full((batch, heads, total, channels), 0, new.dtype)
    fits = past.rank == 4 and (*past.shape[:2], past.shape[3]) == (batch, heads, channels)
    op.require(fits, f"input {at} must be [{batch}, {heads}, past, {channels}], not {past.type}")
    return past if past.shape[2] >= total else ops.pad_axis(past, 2, 0, total - past.shape[2])


def _scoring(op: Op, capacity: int) -> Scoring:
    window, bias, sinks = op.get("local_window_size", -1), op.optional(BIAS), op.optional(SINKS)
    op.require(window == -1 or window > 0, f"local_window_size is {window}")
    if sinks is None and op.get("smooth_softmax") == 1:
        sinks = ops.full((1,), 0, F32)
    if bias is not None:
        op.require(bias.rank == 4, f"attention_bias must have 4 axes, but is {bias.type}")
        bias = ops.pad_axis(bias, 3, 0, capacity - bias.shape[3])
    scale, softcap = op.get("scale") or None, op.get("softcap", 0.0)
    return Scoring(scale, softcap, None if window == -1 else window, bias, sinks)
