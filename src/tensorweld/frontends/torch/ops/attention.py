"""Scaled dot-product attention, as PyTorch's CPU kernel takes it, and its gradient."""

from __future__ import annotations

import math
from typing import Any

from tensorweld.frontends.layers.attention import scores_of, weighted_sum
from tensorweld.frontends.torch.op import Op, widened
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value


def _scores(query: Value, keys: Value, is_causal: bool, mask: Value | None, scale: Any) -> Value:
    scores = scores_of(query, keys, scale)
    if mask is not None:
        mask = ops.broadcast(mask, scores.shape)
        is_bool = mask.dtype.is_bool
        scores = (
            ops.where(mask, scores, -math.inf)
            if is_bool
            else scores + ops.convert(mask, scores.dtype)
        )
    is_seen = ops.iota(scores.shape, 3) <= ops.iota(scores.shape, 2)
    return ops.where(is_seen, scores, -math.inf) if is_causal else scores


@imports("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    op: Op,
    query: Value,
    keys: Value,
    values: Value,
    dropout: float,
    is_causal: bool,
    attn_mask: Value | None,
    scale: float | None,
) -> list[Value]:
    """A query that sees no key gets zeros."""
    scores = _scores(query, keys, is_causal, attn_mask, scale)
    peak = ops.reduce(ops.Max, scores, [3])
    peak = ops.where(peak.eq(-math.inf), 0, peak)
    weights = ops.Exp(scores - ops.broadcast_leading(peak, scores.shape))
    total = ops.reduce(ops.Add, weights, [3])
    total = ops.where(total.eq(0), 1, total)
    mixed = weighted_sum(weights, values)
    return [mixed * ops.broadcast_leading(1 / total, mixed.shape), peak + ops.Log(total)]


@imports("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    op: Op,
    grad: Value,
    query: Value,
    keys: Value,
    values: Value,
    mixed: Value,
    log_total: Value,
    dropout: float,
    is_causal: bool,
    attn_mask: Value | None,
    scale: float | None,
) -> list[Value]:
    grad, query = widened(grad), widened(query)
    scores = _scores(query, keys, is_causal, attn_mask, scale)
    weights = ops.Exp(scores - ops.broadcast_leading(log_total, scores.shape))
    drift = ops.broadcast_leading(ops.reduce(ops.Add, grad * widened(mixed), [3]), scores.shape)
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    of_scores = weights * (scores_of(grad, values, 1) - drift) * scale

    def over_queries(x: Value, y: Value) -> Value:
        groups = keys.shape[1]
        x, y = (
            ops.reshape(z, (z.shape[0], groups, z.shape[1] // groups, *z.shape[2:])) for z in (x, y)
        )
        return ops.Dot(x, y, ops.DotDims((2, 3), (2, 3), (0, 1), (0, 1)), x.dtype)

    return [
        weighted_sum(of_scores, keys),
        over_queries(of_scores, query),
        over_queries(weights, grad),
    ]
