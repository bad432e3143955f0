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
_LOWEST = -3e38
_MOST_IN_A_CHUNK = 4


class Paging(NamedTuple):
    positions: Value
    """`[tokens]`."""
    slots: Value
    """`[tokens, 2]`: a page and a place in it. A row of padding has -1."""
    tables: Value
    """`[tokens, pages]`."""
    longest: Value | None
    """If given, every token reads this many pages. Otherwise each reads just its own."""
    in_chunks: bool = False
    """Split the keys, as flash-decoding does, so that few queries fill a GPU."""

    def written(self, cache: Cache, keys: Value, values: Value) -> Cache:
        """With the tokens' keys and values, `[heads, tokens, channels]`, in their slots."""
        return Cache(self._written(cache.keys, keys, 3), self._written(cache.values, values, 2))

    def _written(self, cache: Value, new: Value, slot_axis: int) -> Value:
        if cache.dtype is F16:
            # A weight of 0 would not hide an infinity that a page was left with.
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
        if self.in_chunks and self.longest:
            return _by_head(self._attend_in_chunks(query, cache, window, self.longest))
        keys, values = (ops.take(x, self.tables, 1) for x in cache)
        pages = self.longest or ops.broadcast(self.positions / slots + 1, (groups, tokens), (1,))

        def live(x: Value, axis: int, fill: float) -> Value:
            return ops.Prefix(x, axis, pages, ops.scalar(fill, x.dtype))

        # [groups, tokens, heads in a group, pages, slots]
        scores: Value = ops.Dot(query, keys, _by_token((3,), (3,)), F32, ops.FUSED)
        scores, shape = self._masked(scores, window), scores.shape
        peak = ops.reduce(ops.Max, live(scores, 3, -math.inf), (3, 4))
        weights = ops.Exp(scores - ops.broadcast_leading(peak, shape))
        total = ops.reduce(ops.Add, ops.reduce(ops.Add, live(weights, 3, 0), (3,)), (3,))
        dims = _by_token((3, 4), (2, 3))
        mixed: Value = ops.Dot(live(weights, 3, 0), live(values, 2, 0), dims, F32, ops.FUSED)
        return _by_head(mixed / ops.broadcast_leading(total, mixed.shape))

    def _masked(self, scores: Value, window: int | None) -> Value:
        """Its axes from the fourth on number the keys."""
        shape, keys = scores.shape, scores.shape[3:]
        key_at = ops.iota(shape, 3, I32)
        for axis, extent in enumerate(keys[1:], 4):
            key_at = key_at * extent + ops.iota(shape, axis, I32)
        query_at = ops.broadcast(self.positions, shape, (1,))
        scores = ops.where(key_at <= query_at, scores, -math.inf)
        if window is not None and window < math.prod(keys):
            scores = ops.where(key_at > query_at - window, scores, -math.inf)
        return scores

    def _attend_in_chunks(
        self, query: Value, cache: Cache, window: int | None, longest: Value
    ) -> Value:
        """Each chunk of pages has a softmax of its own, and those are then rescaled to one."""
        tokens, count = self.tables.shape
        pages = math.gcd(count, _MOST_IN_A_CHUNK)
        tables = ops.reshape(self.tables, (tokens, count // pages, pages))
        keys, values = (ops.take(x, tables, 1) for x in cache)

        def live(x: Value, fill: float) -> Value:
            return ops.Prefix(x, 3, (longest + (pages - 1)) / pages, ops.scalar(fill, F32))

        # [groups, tokens, heads in a group, chunks, pages, slots]
        scores = self._masked(ops.Dot(query, keys, _by_token((3,), (4,)), F32, ops.FUSED), window)
        peaks = ops.reduce(ops.Max, scores, (4, 5), _LOWEST)  # A window may hide a whole chunk.
        weights = ops.Exp(scores - ops.broadcast_leading(peaks, scores.shape))
        dims = ops.DotDims((4, 5), (3, 4), (0, 1, 3), (0, 1, 2))
        parts = ops.transpose(ops.Dot(weights, values, dims, F32, ops.FUSED), (0, 1, 3, 2, 4))
        peak = ops.reduce(ops.Max, live(peaks, -math.inf), (3,))
        scales = ops.Exp(peaks - ops.broadcast_leading(peak, peaks.shape))
        total = ops.reduce(ops.Add, live(scales * ops.reduce(ops.Add, weights, (4, 5)), 0), (3,))
        mixed = ops.reduce(
            ops.Add, live(ops.broadcast_leading(scales, parts.shape) * parts, 0), (3,)
        )
        return mixed / ops.broadcast_leading(total, mixed.shape)


def _by_head(mixed: Value) -> Value:
    groups, tokens, heads, channels = mixed.shape
    return ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (groups * heads, tokens, channels))


def _by_token(lhs: tuple[int, ...], rhs: tuple[int, ...]) -> ops.DotDims:
    return ops.DotDims(lhs, rhs, (0, 1), (0, 1))
