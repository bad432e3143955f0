"""A Llama-family safetensors checkpoint as a decoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensorweld.ir.types import F32, Array, TensorType
from tensorweld.llm.architecture import read_architecture
from tensorweld.llm.decoder import Dimensions
from tensorweld.llm.files import Progress, checkpoint_files, identity, no_progress
from tensorweld.llm.quantizing import TensorFiles
from tensorweld.runtime.cache import ArrayCache

if TYPE_CHECKING:
    from tensorweld.ir.node import Value

_LAYOUT = "checkpoint 2"
"""Change it with the names or the meaning of the arrays that are kept in the cache."""

Named = Iterator[tuple[str, Array]]


class Checkpoint:
    def __init__(self, folder: Path, progress: Progress) -> None:
        self._model = model = read_architecture(folder)
        self._folder, files = folder, checkpoint_files(folder)
        self.source = _LAYOUT + identity([folder / "config.json", *files])
        cache = TensorType((1, model.cache_heads, 1, model.head_size), F32)
        caches = (cache,) * 2 * len(model.windows)
        self.dimensions = Dimensions(model.vocabulary, model.positions, caches)
        self._arrays = ArrayCache.default().mapped(
            self.source, lambda: self._converted(TensorFiles(files), progress)
        )
        self._tables: dict[int, dict[str, Array]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Checkpoint, (self._folder, no_progress)

    def weight(self, name: str, capacity: int) -> Array:
        return self._arrays[name] if name in self._arrays else self._weights(capacity)[name]

    def check_weights(self) -> None:
        """They are a copy in the cache, whose entries are never written in place."""

    def _weights(self, capacity: int) -> Mapping[str, Array]:
        if capacity not in self._tables:
            self._tables[capacity] = self._model.rotary_tables(capacity)
        return self._arrays | self._tables[capacity]

    def forward(self, ids: Value, start: Value, caches: Sequence[Value]) -> Sequence[Value]:
        from tensorweld.llm.llama import Llama  # compiled code from the cache needs no graph

        return Llama(self._model, self._weights(caches[0].shape[2])).forward(ids, start, caches)

    def _converted(self, tensors: TensorFiles, progress: Progress) -> Named:
        model, layers = self._model, len(self._model.windows)
        for layer in range(layers):
            progress("Quantizing", layer, layers + 1)
            for name, array in self._layer(tensors, f"model.layers.{layer}."):
                yield f"{layer}.{name}", array
        progress("Quantizing", layers, layers + 1)
        yield "norm", _vector(tensors, "model.norm.weight", model.hidden)
        embedding, head = "model.embed_tokens", "lm_head"
        shape = model.vocabulary, model.hidden
        names = f"{embedding}.weight", f"{head}.weight"
        # As in transformers, a stored output head overrides `tie_word_embeddings`.
        differ = all(x in tensors for x in names) and not tensors.are_equal(*names, shape)
        if differ or not model.ties_embeddings:
            yield "embedding", tensors.read(names[0], shape)
        elif names[0] in tensors:
            head = embedding
        yield from _linear(tensors, "head", {head: model.vocabulary}, model.hidden)
        progress("Quantizing", layers + 1, layers + 1)

    def _layer(self, tensors: TensorFiles, layer: str) -> Named:
        model, attention, mlp = self._model, f"{layer}self_attn.", f"{layer}mlp."
        queries, keys = model.heads * model.head_size, model.cache_heads * model.head_size
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield name, _vector(tensors, f"{layer}{name}.weight", model.hidden)
        for name in ("q_norm", "k_norm") if model.normalizes_heads else ():
            yield name, _vector(tensors, f"{attention}{name}.weight", model.head_size)
        parts = {f"{attention}{x}_proj": queries if x == "q" else keys for x in "qkv"}
        yield from _linear(tensors, "qkv", parts, model.hidden)
        yield from _linear(tensors, "o", {f"{attention}o_proj": model.hidden}, queries)
        for name in ("gate", "up"):
            yield from _linear(
                tensors, name, {f"{mlp}{name}_proj": model.intermediate}, model.hidden
            )
        yield from _linear(tensors, "down", {f"{mlp}down_proj": model.hidden}, model.intermediate)


def _vector(tensors: TensorFiles, name: str, length: int) -> Array:
    return tensors.read(name, (length,)).astype(np.float32)


def _linear(tensors: TensorFiles, name: str, parts: dict[str, int], inputs: int) -> Named:
    """One linear layer with the outputs of all these, each of which has so many."""
    words, scales = tensors.quantized({f"{x}.weight": rows for x, rows in parts.items()}, inputs)
    yield f"{name}.words", words
    yield f"{name}.scales", scales
    if any(f"{part}.bias" in tensors for part in parts):
        biases = [_vector(tensors, f"{part}.bias", rows) for part, rows in parts.items()]
        yield f"{name}.bias", np.concatenate(biases)
