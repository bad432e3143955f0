"""Causal attention for a flat list of tokens, each with its own position and page table.

Keys are `[heads, pages, channels, slots]` and values `[heads, pages, slots, channels]`. So each sum
runs along an outer axis, and is vectorized with its terms in order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorweld.frontends.layers.attention import Cache
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import F16, F32, I32

_LARGEST_HALF = 65504.0


class Paging(NamedTuple):
    positions: Value
    """`[tokens]`."""
    slots: Value
    """`[tokens, 2]`: a page and a place in it. A row of padding has -1."""
    tables: Value
    """`[tokens, pages]`."""
    longest: Value | None
    """If given, every token reads this many pages. Otherwise each reads just its own."""

    def written(self, cache: Cache, keys: Value, values: Value) -> Cache:
        """With the tokens' keys and values, `[heads, tokens, channels]`, in their slots."""
        return Cache(self._written(cache.keys, keys, 3), self._written(cache.values, values, 2))

    def _written(self, cache: Value, new: Value, slot_axis: int) -> Value:
        if (
            cache.dtype is F16
        ):  # A weight of 0 would not hide an infinity that a page was left with.
            largest = ops.splat(_LARGEST_HALF, new.type)
            new = ops.Clamp(-largest, new, largest)
        body = Region.of(scalar_parameters([cache.dtype] * 2), lambda _, update: update)
        dims = ops.IndexingDims((0, 2), (1, slot_axis), (1, slot_axis), 1)
        updates = (ops.convert(new, cache.dtype),)
        return ops.Scatter(body, (cache,), self.slots, updates, dims, True).results[0]

    def attend(self, query: Value, cache: Cache, window: int | None) -> Value:
        """Queries are `[heads, tokens, channels]`, like the result. The cache has them already."""
        heads, tokens, channels = query.shape
        groups, _, slots, _ = cache.values.shape
        query = ops.reshape(query, (groups, heads // groups, tokens, channels))
        query = ops.transpose(query, (0, 2, 1, 3)) * (1 / math.sqrt(channels))
        keys, values = (ops.take(x, self.tables, 1) for x in cache)
        pages = self.longest or ops.broadcast(self.positions / slots + 1, (groups, tokens), (1,))

        def live(x: Value, axis: int, fill: float) -> Value:
            return ops.Prefix(x, axis, pages, ops.scalar(fill, x.dtype))

        # [groups, tokens, heads in a group, pages, slots]
        scores: Value = ops.Dot(query, keys, _by_token((3,), (3,)), F32, ops.FUSED)
        shape = scores.shape
        key_at = ops.iota(shape, 3, I32) * slots + ops.iota(shape, 4, I32)
        query_at = ops.broadcast(self.positions, shape, (1,))
        scores = ops.where(key_at <= query_at, scores, -math.inf)
        if window is not None and window < shape[3] * slots:
            scores = ops.where(key_at > query_at - window, scores, -math.inf)
        peak = ops.reduce(ops.Max, live(scores, 3, -math.inf), (3, 4))
        weights = ops.Exp(scores - ops.broadcast_leading(peak, shape))
        total = ops.reduce(ops.Add, ops.reduce(ops.Add, live(weights, 3, 0), (3,)), (3,))
        dims = _by_token((3, 4), (2, 3))
        mixed: Value = ops.Dot(live(weights, 3, 0), live(values, 2, 0), dims, F32, ops.FUSED)
        mixed = ops.transpose(mixed / ops.broadcast_leading(total, mixed.shape), (0, 2, 1, 3))
        return ops.reshape(mixed, (heads, tokens, channels))


def _by_token(lhs: tuple[int, ...], rhs: tuple[int, ...]) -> ops.DotDims:
    return ops.DotDims(lhs, rhs, (0, 1), (0, 1))
