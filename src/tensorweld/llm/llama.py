"""The graph of a Llama-family model on quantized weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorweld.frontends.layers.attention import (
    Cache,
    Scoring,
    cached_attention,
    merge_heads,
    split_packed,
)
from tensorweld.frontends.layers.norms import rms_norm
from tensorweld.frontends.layers.packing import as_bf16_if_exact, dequantize, unpack
from tensorweld.frontends.layers.rotary import Rotation, positions_from
from tensorweld.ir import ops
from tensorweld.ir.location import Location, located
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, U8, Array
from tensorweld.llm.architecture import Architecture
from tensorweld.llm.quantizing import BITS, BLOCK, ZERO


class Llama:
    def __init__(self, model: Architecture, arrays: Mapping[str, Array]) -> None:
        self._model, self._arrays = model, arrays

    def forward(self, ids: Value, start: Value, caches: Sequence[Value]) -> Sequence[Value]:
        starts = ops.reshape(start, (1,))
        tables = self._weight("cos"), self._weight("sin")
        rotation = Rotation.at(positions_from(starts, ids.size), *tables)
        x = ops.reshape(self._embedded(ids), (1, ids.size, self._model.hidden))
        updated: list[Value] = []
        for layer in range(len(self._model.windows)):
            with located(Location(name=f"layer {layer}")):
                cache = Cache(*caches[2 * layer : 2 * layer + 2])
                mixed, cache = self._attention(layer, x, cache, starts, rotation)
                x += mixed
                x += self._feed_forward(layer, x)
                updated += cache
        logits = self._linear("head", self._normalized("norm", x))
        return ops.reshape(logits, logits.shape[1:]), *updated

    def _weight(self, name: str) -> Value:
        return ops.weight(name, self._arrays[name])

    def _normalized(self, name: str, x: Value) -> Value:
        return rms_norm(x, self._weight(name), self._model.epsilon)

    def _linear(self, name: str, x: Value) -> Value:
        words = self._weight(f"{name}.words")
        scales = as_bf16_if_exact(self._weight(f"{name}.scales"))
        y: Value = ops.QuantizedDot(x, words, scales, ops.full(scales.shape, ZERO, U8), BITS, True)
        if f"{name}.bias" in self._arrays:
            y += ops.broadcast(self._weight(f"{name}.bias"), y.shape)
        return y

    def _embedded(self, ids: Value) -> Value:
        if "embedding" in self._arrays:
            return ops.convert(ops.take(self._weight("embedding"), ids), F32)
        words, scales = (
            ops.take(self._weight(f"head.{part}"), ids) for part in ("words", "scales")
        )
        codes = unpack(ops.reshape(words, (ids.size, words.size // ids.size)), BITS)
        codes = ops.slice_axis(codes, 1, 0, self._model.hidden)
        return dequantize(codes, scales, ops.full(scales.shape, ZERO, U8), 1, BLOCK)

    def _attention(
        self, layer: int, x: Value, cache: Cache, starts: Value, rotation: Rotation
    ) -> tuple[Value, Cache]:
        model = self._model
        packed = self._linear(f"{layer}.qkv", self._normalized(f"{layer}.input_layernorm", x))
        query, keys, values = split_packed(packed, model.heads, model.cache_heads)
        if model.normalizes_heads:
            query = self._normalized(f"{layer}.q_norm", query)
            keys = self._normalized(f"{layer}.k_norm", keys)
        cache = cache.with_tokens(rotation.apply(keys), values, starts)
        scoring = Scoring(window=model.windows[layer])
        mixed = cached_attention(rotation.apply(query), cache, starts, scoring)
        return self._linear(f"{layer}.o", merge_heads(mixed)), cache

    def _feed_forward(self, layer: int, x: Value) -> Value:
        x = self._normalized(f"{layer}.post_attention_layernorm", x)
        gate, up = self._linear(f"{layer}.gate", x), self._linear(f"{layer}.up", x)
        return self._linear(f"{layer}.down", gate * ops.Logistic(gate) * up)
