"""A checkpoint's generation_config.json, with the meaning that it has in transformers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.llm.files import read_settings
from tensorweld.llm.sampling import Constraints, Sampling, whole_number
from tensorweld.llm.text import stop_strings

_SAMPLING = "top_k", "top_p", "min_p", "repetition_penalty"
_REFUSED: dict[str, object] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_decoder_ids": [],
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
}
"""Each with the value at which it does nothing."""
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


@dataclass(frozen=True)
class GenerationConfig:
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for the arguments of `generate`."""
    temperature: float | None = None
    """What the checkpoint recommends, if it recommends sampling."""
    stop: tuple[str, ...] = ()
    constraints: Constraints = field(default_factory=Constraints)
    not_for_sampling: str = ""
    """Why sampling is refused, if it is."""


def read_generation_config(folder: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Older checkpoints have these settings in config.json."""
    path = folder / "generation_config.json"
    settings = read_settings(path if path.exists() else folder / "config.json") | dict(changes)
    return {name: value for name, value in settings.items() if value is not None}


def parse_generation_config(
    settings: Mapping[str, Any], folder: Path, vocabulary: int
) -> GenerationConfig:
    source = f"the generation config of {folder}"

    def refusal(table: Mapping[str, object]) -> str:
        for name in (name for name, idle in table.items() if settings.get(name, idle) != idle):
            return (
                f"{source} sets {name} to {settings[name]!r:.40}, which is not implemented. To do "
                f"without it, load with generation_config={{{name!r}: None}} (--unset {name})"
            )
        return ""

    if problem := refusal(_REFUSED):
        raise UnsupportedError(problem)
    try:
        sampling = {name: settings[name] for name in _SAMPLING if name in settings}
        temperature = settings.get("temperature", 1) if settings.get("do_sample") else None
        Sampling(temperature or 0, **sampling)
        stop, constraints = (
            stop_strings(settings.get("stop_strings")),
            _constraints(settings, vocabulary),
        )
    except ArgumentError as error:
        raise ParseError(f"{source}: {error}") from None
    return GenerationConfig(sampling, temperature, stop, constraints, refusal(_REFUSED_IN_SAMPLING))


def _constraints(settings: Mapping[str, Any], vocabulary: int) -> Constraints:
    def each(name: str, given: Any, read: Callable[[str, Any], Any]) -> tuple[Any, ...]:
        if not isinstance(given, list | tuple):
            raise ArgumentError(f"{name} must be a list, not {given!r:.40}")
        return tuple(read(name, x) for x in given)

    def token(name: str, given: Any) -> int:
        if (number := whole_number(given, f"a token in {name}", 0)) >= vocabulary:
            raise ArgumentError(f"{name} has the token {given}, which is past the vocabulary")
        return number

    def phrase(name: str, given: Any) -> tuple[int, ...]:
        if not (found := each(name, given, token)):
            raise ArgumentError(f"{name} has an empty list of tokens")
        return found

    def biased(name: str, given: Any) -> tuple[tuple[int, ...], float]:
        match given:
            case [ids, int() | float() as bias] if -math.inf <= bias < 1e30:
                return phrase(name, ids), float(bias)
        raise ArgumentError(f"{name} must pair lists of tokens with numbers, not {given!r:.40}")

    def listed(name: str, read: Callable[[str, Any], Any]) -> tuple[Any, ...]:
        given = settings.get(name, [])
        return each(name, [given] if type(given) is int else given, read)

    def count(name: str) -> int:
        return whole_number(settings.get(name, 0), name, 0)

    return Constraints(
        biases=listed("sequence_bias", biased),
        bad_words=listed("bad_words_ids", phrase),
        no_repeat=count("no_repeat_ngram_size"),
        min_length=0 if "min_new_tokens" in settings else count("min_length"),
        min_new_tokens=count("min_new_tokens"),
        forced_last=listed("forced_eos_token_id", token),
        suppressed=listed("suppress_tokens", token),
        suppressed_first=listed("begin_suppress_tokens", token),
    )
