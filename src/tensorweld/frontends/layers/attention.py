"""Scaled dot-product attention, with grouped heads, on its own or over a cache.

Queries, keys, values and caches are `[batch, heads, tokens, channels]`. Scores are
`[batch, query heads, queries, keys]`.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.frontends.layers.rotary import positions_from
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters

_BY_HEAD = (0, 1)


def split_heads(x: Value, heads: int) -> Value:
    """From `[batch, tokens, heads * channels]`."""
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def split_packed(x: Value, heads: int, cache_heads: int) -> tuple[Value, Value, Value]:
    """The queries, keys and values that lie side by side in `[batch, tokens, channels]`."""
    cuts = (0, heads, heads + cache_heads, heads + 2 * cache_heads)
    x = split_heads(x, cuts[3])
    query, keys, values = (ops.slice_axis(x, 1, *span) for span in itertools.pairwise(cuts))
    return query, keys, values


def merge_heads(x: Value) -> Value:
    batch, heads, tokens, channels = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, tokens, heads * channels))


def _per_group(x: Value, other: Value, contracted: int) -> Value:
    """Multiply each head of x by the head of `other` that its group shares."""
    batch, heads, rows, depth = x.shape
    grouped = ops.reshape(x, (batch, other.shape[1], heads // other.shape[1], rows, depth))
    dims = ops.DotDims((4,), (contracted,), _BY_HEAD, _BY_HEAD)
    product = ops.Dot(grouped, other, dims, x.dtype)
    return ops.reshape(product, (batch, heads, rows, product.shape[-1]))


def scores_of(query: Value, keys: Value, scale: float | None = None) -> Value:
    """In single precision at least. The scale defaults to 1 / sqrt(channels)."""
    scores, channels = _per_group(ops.widened(query), ops.widened(keys), 3), query.shape[3]
    if scale is None and is_dynamic(channels):
        return scores / ops.Sqrt(ops.splat(channels, scores.type))
    return scores * (1 / math.sqrt(channels) if scale is None else scale)


def soft_capped(scores: Value, cap: float) -> Value:
    return ops.Tanh(scores / cap) * cap if cap else scores


def weighted_sum(weights: Value, values: Value) -> Value:
    return _per_group(weights, ops.convert(values, weights.dtype), 2)


def softmax(scores: Value) -> Value:
    """Over the keys. A query that sees no key gets zeros."""
    peak = ops.reduce(ops.Max, scores, last := [scores.rank - 1])
    is_blind = peak.eq(-math.inf)
    weights = ops.Exp(scores - ops.broadcast_leading(ops.where(is_blind, 0, peak), scores.shape))
    total = ops.where(is_blind, 1, ops.reduce(ops.Add, weights, last))
    return weights / ops.broadcast_leading(total, scores.shape)


class Cache(NamedTuple):
    keys: Value
    values: Value

    def with_tokens(self, keys: Value, values: Value, starts: Value) -> Cache:
        """Written from each row's start on. They must fit."""
        return Cache(_written(self.keys, keys, starts), _written(self.values, values, starts))


def _written(cache: Value, new: Value, starts: Value) -> Value:
    if is_dynamic(cache.shape[0]):
        body = Region.of(scalar_parameters([cache.dtype] * 2), lambda _, update: update)
        dims = ops.IndexingDims((1, 3), (2,), (2,), 2, (0,), (0,))
        places, updates = positions_from(starts, new.shape[2]), (ops.convert(new, cache.dtype),)
        return ops.Scatter(body, (cache,), places, updates, dims).results[0]
    zero = ops.scalar(0, starts.dtype)
    for row in range(cache.shape[0]):
        start = ops.reshape(ops.slice_axis(starts, 0, row, row + 1), ())
        update = ops.convert(ops.slice_axis(new, 0, row, row + 1), cache.dtype)
        cache = ops.DynamicUpdateSlice(
            cache, update, (ops.scalar(row, zero.dtype), zero, start, zero)
        )
    return cache


@dataclass(frozen=True)
class Scoring:
    """How a query weighs the keys up to its own."""

    scale: float | None = None
    softcap: float = 0.0
    window: int | None = None
    """How many keys a query sees at most, its own among them."""
    bias: Value | None = None
    """Added to the capped scores."""
    sinks: Value | None = None
    """A score for each head that takes part in the softmax but has no value."""


def cached_attention(
    query: Value, cache: Cache, starts: Value, scoring: Scoring, lengths: Value | None = None
) -> Value:
    """Causal attention of queries at positions `starts[row] + i`, which the cache holds already.

    Nothing past the last query's position is read, so the work does not depend on the cache's
    capacity. Nor does a row see keys past its entry of `lengths`.
    """
    batch, _, count, _ = query.shape
    ends = starts + count if lengths is None else lengths
    filled = ops.reshape(ends, ()) if batch == 1 else ops.reduce(ops.Max, ends, (0,), init=0)

    def live(x: Value, axis: int, fill: float) -> Value:
        return ops.Prefix(x, axis, filled, ops.scalar(fill, x.dtype))

    scores = soft_capped(scores_of(query, cache.keys, scoring.scale), scoring.softcap)
    if scoring.bias is not None:
        scores += ops.broadcast(ops.convert(scoring.bias, scores.dtype), scores.shape)
    shape, values = scores.shape, ops.widened(cache.values)
    key_at = ops.iota(shape, 3, starts.dtype)
    query_at = ops.broadcast(positions_from(starts, count), shape, (0, 2))
    if lengths is not None:
        query_at = ops.Min(query_at, ops.broadcast_leading(lengths - 1, shape))
    if count > 1 or batch > 1:  # or else the filled part is just what the one query sees
        scores = ops.where(key_at <= query_at, scores, -math.inf)
    if scoring.window is not None and scoring.window < shape[3]:
        scores = ops.where(key_at > query_at - scoring.window, scores, -math.inf)
    if batch > 1:  # a weight of 0 would not hide a NaN in the unwritten part of a shorter row
        is_written = ops.iota(values.shape, 2, ends.dtype) < ops.broadcast_leading(
            ends, values.shape
        )
        values = ops.where(is_written, values, 0)

    peak = ops.reduce(ops.Max, live(scores, 3, -math.inf), (3,))
    if scoring.sinks is not None:
        sinks = ops.broadcast(ops.convert(scoring.sinks, peak.dtype), peak.shape, (1,))
        peak = ops.Max(peak, sinks)
    weights = ops.Exp(scores - ops.broadcast_leading(peak, shape))
    total = ops.reduce(ops.Add, live(weights, 3, 0), (3,))
    if scoring.sinks is not None:
        total = total + ops.Exp(sinks - peak)
    # The prefix must be the product's own operand, so the heads are grouped before it is taken.
    groups = values.shape[1]
    grouped = ops.reshape(weights, (batch, groups, shape[1] // groups, *shape[2:]))
    dims = ops.DotDims((4,), (2,), _BY_HEAD, _BY_HEAD)
    mixed: Value = ops.Dot(live(grouped, 4, 0), live(values, 2, 0), dims, weights.dtype)
    mixed = ops.reshape(mixed, (*shape[:3], values.shape[3]))
    return ops.convert(mixed / ops.broadcast_leading(total, mixed.shape), query.dtype)
