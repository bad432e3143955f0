"""A Llama-family safetensors checkpoint, with its weights in the precision that was asked for."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir.types import F16, F32, Array, TensorType
from tensorweld.llm.architecture import Architecture, read_architecture
from tensorweld.llm.decoder import Dimensions
from tensorweld.llm.files import Progress, checkpoint_files, identity, no_progress
from tensorweld.llm.quantizing import BLOCK, quantize
from tensorweld.llm.tensor_files import TensorFiles
from tensorweld.runtime.cache import ArrayCache
from tensorweld.runtime.host import address_space_bytes, memory_bytes

_LAYOUT = "checkpoint 4"
"""Change it with the names or the meaning of the arrays that are kept in the cache."""
_BITS: dict[str, tuple[int | None, int | None]] = {
    "int8": (8, 8),
    "int4": (4, 8),
    "original": (None, None),
}
"""Of the layers' matrices, and of the output head."""
DEFAULT_WEIGHTS = "int8"

Named = Iterator[tuple[str, Array]]


def check_weights(weights: object) -> None:
    if not isinstance(weights, str) or weights not in _BITS:
        raise ArgumentError(f"weights must be one of {list(_BITS)}, not {weights!r}")


def check_fits(model: Architecture, weights: str) -> None:
    """Before anything is downloaded or converted. Original weights have 16 bits at least."""

    def size(kind: str) -> float:
        counts = model.layer_weights, model.vocabulary * model.hidden
        each = (bits / 8 + 2 / BLOCK if bits else 2 for bits in _BITS[kind])
        return sum(count * nbytes for count, nbytes in zip(counts, each))

    if size(weights) > (limit := min(memory_bytes(), address_space_bytes())):
        smaller = [f'weights="{x}" (--weights {x})' for x in ("int8", "int4") if size(x) <= limit]
        least = f"{size('int4') / 2**30:.1f} GiB"
        remedy = f"use {' or '.join(smaller)}" if smaller else f"even int4 takes {least}"
        raise LimitError(
            f"the model's {weights} weights take {size(weights) / 2**30:.1f} GiB, past the "
            f"{limit / 2**30:.1f} GiB of memory here: {remedy}"
        )


class Checkpoint:
    def __init__(self, folder: Path, weights: str, progress: Progress, threads: int = 1) -> None:
        self._threads = threads
        self.architecture = model = read_architecture(folder)
        self._folder, self._weights, files = folder, weights, checkpoint_files(folder)
        check_fits(model, weights)
        self.source = f"{_LAYOUT} {weights} {identity([folder / 'config.json', *files])}"
        dtype = F32 if weights == "original" else F16
        caches = (TensorType((1, model.cache_heads, 1, model.head_size), dtype),) * 2
        self.dimensions = Dimensions(
            model.vocabulary, model.rope.positions, caches * len(model.windows)
        )
        self.arrays = ArrayCache.default().mapped(
            self.source, lambda: self._converted(TensorFiles(files), progress)
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Checkpoint, (self._folder, self._weights, no_progress)

    def weight(self, name: str) -> Array:
        return self.arrays[name]

    def _converted(self, tensors: TensorFiles, progress: Progress) -> Named:
        model, layers = self.architecture, len(self.architecture.windows)
        stage = "Reading" if self._weights == "original" else "Quantizing"
        for layer in range(layers):
            progress(stage, layer, layers + 1)
            for name, array in self._layer(tensors, f"model.layers.{layer}."):
                yield f"{layer}.{name}", array
        progress(stage, layers, layers + 1)
        yield "norm", _vector(tensors, "model.norm.weight", model.hidden)
        embedding, head = "model.embed_tokens", "lm_head"
        shape = model.vocabulary, model.hidden
        names = f"{embedding}.weight", f"{head}.weight"
        # As in transformers, a stored output head overrides `tie_word_embeddings`.
        differ = all(x in tensors for x in names) and not tensors.are_equal(*names, shape)
        if differ or not model.ties_embeddings:
            yield "embedding", _joined(list(tensors.rows(names[0], shape)))
        elif names[0] in tensors:
            head = embedding
        bits = _BITS[self._weights][1]
        yield from self._linear(tensors, "head", {head: model.vocabulary}, model.hidden, bits)
        progress(stage, layers + 1, layers + 1)

    def _layer(self, tensors: TensorFiles, layer: str) -> Named:
        model, attention, mlp = self.architecture, f"{layer}self_attn.", f"{layer}mlp."
        queries, keys = model.heads * model.head_size, model.cache_heads * model.head_size
        bits = _BITS[self._weights][0]
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield name, _vector(tensors, f"{layer}{name}.weight", model.hidden)
        for name in ("q_norm", "k_norm") if model.normalizes_heads else ():
            yield name, _vector(tensors, f"{attention}{name}.weight", model.head_size)
        parts = {f"{attention}{x}_proj": queries if x == "q" else keys for x in "qkv"}
        yield from self._linear(tensors, "qkv", parts, model.hidden, bits)
        yield from self._linear(tensors, "o", {f"{attention}o_proj": model.hidden}, queries, bits)
        for name in ("gate", "up"):
            parts = {f"{mlp}{name}_proj": model.intermediate}
            yield from self._linear(tensors, name, parts, model.hidden, bits)
        parts = {f"{mlp}down_proj": model.hidden}
        yield from self._linear(tensors, "down", parts, model.intermediate, bits)

    def _linear(
        self, tensors: TensorFiles, name: str, parts: dict[str, int], inputs: int, bits: int | None
    ) -> Named:
        """One linear layer with the outputs of all these, each of which has so many."""
        pieces = (
            x for part, n in parts.items() for x in tensors.rows(f"{part}.weight", (n, inputs))
        )
        if bits:
            words, scales = zip(*(quantize(rows, bits, self._threads) for rows in pieces))
            yield f"{name}.words", np.concatenate(words)
            yield f"{name}.scales", np.concatenate(scales)
        else:
            yield name, _joined(list(pieces))
        if any(f"{part}.bias" in tensors for part in parts):
            biases = [_vector(tensors, f"{part}.bias", rows) for part, rows in parts.items()]
            yield f"{name}.bias", np.concatenate(biases)


def _vector(tensors: TensorFiles, name: str, length: int) -> Array:
    return tensors.read(name, (length,)).astype(np.float32)


def _joined(pieces: list[Array]) -> Array:
    """In their own type if they have just one, and it is no wider than the arithmetic."""
    is_kept = len({x.dtype for x in pieces}) == 1 and pieces[0].itemsize <= 4
    return np.concatenate(pieces if is_kept else [x.astype(np.float32) for x in pieces])
