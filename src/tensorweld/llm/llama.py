"""The graph of a Llama-family model, for a flat list of tokens on a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorweld.frontends.layers.attention import Cache, merge_heads, split_packed
from tensorweld.frontends.layers.norms import rms_norm
from tensorweld.frontends.layers.packing import dequantize, unpack
from tensorweld.frontends.layers.rotary import Rotation
from tensorweld.ir import ops
from tensorweld.ir.location import Location, located
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32, I64, U8, scalar_type
from tensorweld.llm.checkpoint import Checkpoint
from tensorweld.llm.paged_attention import Paging
from tensorweld.llm.quantizing import BLOCK

if TYPE_CHECKING:
    from tensorweld.llm.paged_engine import Batch


class Llama:
    def __init__(self, checkpoint: Checkpoint, batch: Batch[Value], is_on_cpu: bool) -> None:
        """On a CPU each token's attention is bounded by its own length, and not by the longest."""
        self._model, self._arrays, self._batch = checkpoint.architecture, checkpoint.arrays, batch
        self._is_one = batch.ids.size == 1
        self._tokens = self._count(0, 2, batch.ids.size)
        slots = batch.slots
        if not self._is_one:
            slots = ops.Prefix(slots, 0, self._tokens, ops.scalar(-1, I32))
        longest = self._count(2, 1, batch.tables.shape[1])
        pages = None if is_on_cpu and not self._is_one else longest
        self._paging = Paging(
            batch.positions, slots, batch.tables, pages, self._is_one and not is_on_cpu
        )
        cos, sin = (ops.reshape(x, (1, *x.shape)) for x in (batch.cos, batch.sin))
        self._rotation = Rotation(cos, sin)

    def _count(self, at: int, least: int, most: int) -> Value:
        """It is clamped, so that tiles are sized for its range."""
        count = ops.convert(ops.index_axis(self._batch.counts, 0, at), I64)
        return ops.Clamp(ops.scalar(least, I64), count, ops.scalar(most, I64))

    def forward(self, caches: Sequence[Value]) -> tuple[Value, ...]:
        """The logits of the scored rows, and then the caches with the tokens added."""
        batch, x, updated = self._batch, self._embedded(self._batch.ids), list[Value]()
        for layer in range(len(self._model.windows)):
            with located(Location(name=f"layer {layer}")):
                mixed, cache = self._attention(layer, x, Cache(*caches[2 * layer : 2 * layer + 2]))
                x += mixed
                x += self._feed_forward(layer, x)
                updated += cache
        if not self._is_one:
            x = ops.take(_first_rows(x, self._tokens), batch.scored)
        logits = self._linear("head", self._normalized("norm", x))
        if not self._is_one:
            logits = _first_rows(logits, self._count(1, 0, batch.scored.size))
        return logits, *updated

    def _weight(self, name: str) -> Value:
        """Never a constant, however small: those are cached with the code, within a limit."""
        return ops.Weight(name, ops.Literal(self._arrays[name]))

    def _normalized(self, name: str, x: Value) -> Value:
        return rms_norm(x, self._weight(name), self._model.epsilon)

    def _linear(self, name: str, x: Value) -> Value:
        y: Value
        if name in self._arrays:
            y = ops.Dot(x, self._weight(name), ops.DotDims((1,), (1,)), F32, ops.FUSED)
        else:
            words, scales = self._weight(f"{name}.words"), self._weight(f"{name}.scales")
            bits = _bits(words)
            y = ops.QuantizedDot(x, words, scales, _zeros(words), bits, True, bits == 8)
        if f"{name}.bias" in self._arrays:
            y += ops.broadcast(self._weight(f"{name}.bias"), y.shape)
        return y

    def _embedded(self, ids: Value) -> Value:
        for name in "embedding", "head":
            if name in self._arrays:
                return ops.convert(ops.take(self._weight(name), ids), F32)
        words, scales = (ops.take(self._weight(f"head.{x}"), ids) for x in ("words", "scales"))
        codes = unpack(ops.reshape(words, (ids.size, words.size // ids.size)), _bits(words))
        codes = ops.slice_axis(codes, 1, 0, self._model.hidden)
        return dequantize(codes, ops.convert(scales, F32), _zeros(words), 1, BLOCK)

    def _attention(self, layer: int, x: Value, cache: Cache) -> tuple[Value, Cache]:
        model = self._model
        packed = self._linear(f"{layer}.qkv", self._normalized(f"{layer}.input_layernorm", x))
        packed = ops.reshape(packed, (1, *packed.shape))
        query, keys, values = split_packed(packed, model.heads, model.cache_heads)
        if model.normalizes_heads:
            query = self._normalized(f"{layer}.q_norm", query)
            keys = self._normalized(f"{layer}.k_norm", keys)
        turned = self._rotation.apply(query), self._rotation.apply(keys), values
        query, keys, values = (ops.reshape(y, y.shape[1:]) for y in turned)
        cache = self._paging.written(cache, keys, values)
        mixed = self._paging.attend(query, cache, model.windows[layer])
        mixed = merge_heads(ops.reshape(mixed, (1, *mixed.shape)))
        return self._linear(f"{layer}.o", ops.reshape(mixed, mixed.shape[1:])), cache

    def _feed_forward(self, layer: int, x: Value) -> Value:
        x = self._normalized(f"{layer}.post_attention_layernorm", x)
        gate, up = self._linear(f"{layer}.gate", x), self._linear(f"{layer}.up", x)
        return self._linear(f"{layer}.down", gate * ops.Logistic(gate) * up)


def _first_rows(x: Value, count: Value) -> Value:
    return ops.Prefix(x, 0, count, ops.Undefined(scalar_type(x.dtype)))


def _bits(words: Value) -> int:
    return words.shape[2] * 32 // BLOCK


def _zeros(words: Value) -> Value:
    return ops.full(words.shape[:2], 2 ** (_bits(words) - 1), U8)
