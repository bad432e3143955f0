"""The members of the Llama family, as a checkpoint's config.json describes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.llm.files import read_settings

FAMILY = "llama", "mistral", "qwen2", "qwen3"
_ROPE_TYPES = "default", "dynamic", "linear", "llama3", "yarn"
_MOST_LAYERS = 4096


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Array
    """The angle by which each pair of channels turns from one position to the next."""
    positions: int
    """How many the model can take, with its scaling."""
    amplitude: float = 1
    dynamic: tuple[float, int] | None = None
    """The factor of dynamic NTK scaling, and the length past which it acts."""

    def stretches(self, length: int) -> bool:
        return self.dynamic is not None and length > self.dynamic[1]

    def at(self, positions: Array, lengths: Sequence[int]) -> tuple[Array, Array]:
        """The cosines and sines. Each position comes with the length of its sequence just then."""
        frequencies = self.frequencies
        if self.dynamic and self.stretches(max(lengths)):
            factor, trained = self.dynamic
            growth = np.maximum(factor * (np.array(lengths) / trained - 1) + 1, 1)
            frequencies = frequencies / growth[:, None] ** np.linspace(0, 1, len(frequencies))
        # Models are trained with angles rounded to single precision.
        angles = positions[:, None] * frequencies.astype(np.float32)
        amplitude = np.float32(self.amplitude)
        return np.cos(angles) * amplitude, np.sin(angles) * amplitude


@dataclass(frozen=True, eq=False)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    cache_heads: int
    head_size: int
    epsilon: float
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees."""
    ties_embeddings: bool
    normalizes_heads: bool
    rope: Rope

    @property
    def layer_weights(self) -> int:
        """The elements in the matrices of all the layers."""
        attention = 2 * (self.heads + self.cache_heads) * self.head_size
        return len(self.windows) * self.hidden * (attention + 3 * self.intermediate)


class _Settings:
    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values, self.path = {k: v for k, v in values.items() if v is not None}, path

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = self.values.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ParseError(f"{self.path}: {name} must be a positive number, not {value!r}")
        return float(value)

    def count(self, name: str, default: int | None = None) -> int:
        if not (value := self.number(name, default)).is_integer() or value >= 2**31:
            raise ParseError(f"{self.path}: {name} must be a whole number of 31 bits, not {value}")
        return int(value)


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    if not path.exists():
        raise ArgumentError(f"{folder} has no config.json to say what model its weights are of")
    written = read_settings(path)
    config = _Settings(written, path)
    kind = _family_member(config)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    cache_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", 128 if kind == "qwen3" else hidden // heads)
    if heads % cache_heads or head_size % 2:
        problem = f"{heads} heads of size {head_size} do not fit {cache_heads} key-value heads"
        raise ParseError(f"{path}: {problem}")
    if kind == "mistral" and "sliding_window" not in written:
        config.values["sliding_window"] = 4096
    return Architecture(
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=heads,
        cache_heads=cache_heads,
        head_size=head_size,
        epsilon=config.number("rms_norm_eps", 1e-6),
        windows=_windows(config, kind),
        ties_embeddings=bool(config.values.get("tie_word_embeddings")),
        normalizes_heads=kind == "qwen3",
        rope=_rope(config, head_size),
    )


def _family_member(config: _Settings) -> str:
    kind, classes = config.values.get("model_type"), config.values.get("architectures")
    names = [str(name) for name in classes] if isinstance(classes, list) else []
    expected = f"{kind}forcausallm"
    if kind not in FAMILY or (names and expected not in map(str.lower, names)):
        called = f" ({', '.join(names)})" if names else ""
        raise UnsupportedError(
            f"{config.path}: unknown architecture {kind!r}{called}: a checkpoint must be a causal "
            f"language model of type {', '.join(FAMILY)}. Others may run from an ONNX export"
        )
    if (activation := config.values.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise UnsupportedError(f"{config.path}: hidden_act is {activation!r}, not 'silu'")
    if "quantization_config" in config.values:
        raise UnsupportedError(f"{config.path}: it is quantized already; use its float original")
    return str(kind)


def _windows(config: _Settings, kind: str) -> tuple[int | None, ...]:
    layers = config.count("num_hidden_layers")
    if layers > _MOST_LAYERS:
        raise ParseError(f"{config.path}: {layers} layers are past the limit of {_MOST_LAYERS}")
    slides = kind == "mistral" or (kind != "llama" and config.values.get("use_sliding_window"))
    if not slides or "sliding_window" not in config.values:
        return (None,) * layers
    window, types = config.count("sliding_window"), config.values.get("layer_types")
    if isinstance(types, list) and len(types) == layers:
        return tuple(window if type_ == "sliding_attention" else None for type_ in types)
    first = 0 if kind == "mistral" else config.values.get("max_window_layers", 28)
    if type(first) is not int:
        raise ParseError(f"{config.path}: max_window_layers must be a whole number, not {first!r}")
    return tuple(window if layer >= first else None for layer in range(layers))


def _rope(config: _Settings, head_size: int) -> Rope:
    positions = config.count("max_position_embeddings", 2048)
    given = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    if type(given) is not dict or dict in map(type, given.values()):
        problem = f"must be one set of parameters for all layers, not {given!r:.80}"
        raise UnsupportedError(f"{config.path}: rope scaling {problem}")
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in _ROPE_TYPES:
        known = ", ".join(_ROPE_TYPES)
        raise UnsupportedError(f"{config.path}: rope scaling {kind!r} is not one of {known}")
    rope = _Settings(config.values | given, config.path)
    pairs = int(head_size * min(rope.number("partial_rotary_factor", 1), 1)) // 2
    if (base := rope.number("rope_theta", 10000)) <= 1:
        raise ParseError(f"{config.path}: rope_theta must be above 1, not {base}")
    plain = base ** -(np.arange(pairs) / pairs)
    if kind == "default":
        return Rope(plain, positions)
    if (factor := rope.number("factor")) * positions >= 2**31:
        raise ParseError(f"{config.path}: a rope factor of {factor} gives too many positions")
    extended = max(int(factor * positions), positions)
    if kind == "dynamic":
        return Rope(plain, extended, dynamic=(factor, positions))
    if kind == "linear":
        return Rope(plain / factor, extended)
    trained = rope.count("original_max_position_embeddings", positions)
    # Pairs that turned often in training stay as they are, and slow ones are slowed further.
    if kind == "llama3":
        band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = np.interp(plain * trained / math.tau, band, (0, 1))
        return Rope(plain * (kept + (1 - kept) / factor), positions)
    first, last = (
        pairs * math.log(trained / (math.tau * turns), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    kept = np.interp(np.arange(pairs), (max(first, 0), min(last, 2 * pairs - 1) + 1e-9), (1, 0))
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        amplitude = (1 + growth * rope.number("mscale")) / (
            1 + growth * rope.number("mscale_all_dim")
        )
    frequencies, extended = plain * (kept + (1 - kept) / factor), int(factor * trained)
    return Rope(frequencies, max(extended, positions), rope.number("attention_factor", amplitude))
