"""Random pieces of a language model: quantized products, and attention over a cache."""

import random

import numpy as np

from support.quantized import Matrix, graph_on
from tensorweld.frontends.layers.attention import (
    Cache,
    Scoring,
    cached_attention,
    merge_heads,
    split_packed,
)
from tensorweld.frontends.layers.norms import rms_norm
from tensorweld.ir import ops


def decoder_layer(seed):
    """A graph and its inputs."""
    rng, data = random.Random(seed), np.random.default_rng(seed)
    batch, tokens = rng.choice([1, 1, 1, 2]), rng.choice([1, 1, 1, 2, 5, 13])
    width = rng.choice([16, 24, 32, 40, 64, 96, 130])

    def normal(*shape):
        return data.standard_normal(shape).astype(np.float32)

    def project(x, columns):
        block, bits = rng.choice([16, 32, 32, 64]), rng.choice([2, 4, 4, 4, 8])
        zeros = rng.choice([None, None, np.uint8, np.float32])
        matrix = Matrix(columns, x.shape[-1], block, bits, zeros, rng.getrandbits(32))
        return matrix.times(x, rounds=rng.random() < 0.6)

    def normalized(x):
        return rms_norm(x, ops.constant(normal(width)), 1e-5) if rng.random() < 0.5 else x

    def feed_forward(x):
        hidden = rng.choice([1, 7, 16, 33, 48, 80])
        both = project(normalized(x), 2 * hidden)
        gate, up = (ops.slice_axis(both, 2, start, start + hidden) for start in (0, hidden))
        gated = gate * ops.Logistic(gate) * up
        return x + project(gated, width) if rng.random() < 0.4 else gated

    x = normal(batch, tokens, width)
    if rng.random() < 0.5:
        return graph_on(feed_forward, x), [x]
    groups, channels = rng.choice([1, 2, 3]), rng.choice([4, 8, 16, 20])
    heads, capacity = groups * rng.choice([1, 2, 3]), tokens + rng.choice([0, 3, 15, 40, 70])
    starts = data.integers(0, capacity - tokens + 1, batch).astype(np.int32)
    caches = [normal(batch, groups, capacity, channels) for _ in "kv"]
    for cache in caches:
        cache[:, :, starts.max() + tokens :] = np.nan  # Nothing may depend on these.
    scoring = Scoring(softcap=rng.choice([0, 0, 5.0]), window=rng.choice([None, None, 3, 20]))
    packed = (heads + 2 * groups) * channels
    is_projected = rng.random() < 0.3
    x = x if is_projected else normal(batch, tokens, packed)

    def attention(x, starts, *caches):
        query, *new = split_packed(project(x, packed) if is_projected else x, heads, groups)
        cache = Cache(*caches).with_tokens(*new, starts)
        return merge_heads(cached_attention(query, cache, starts, scoring)), *cache

    return graph_on(attention, x, starts, *caches), [x, starts, *caches]
