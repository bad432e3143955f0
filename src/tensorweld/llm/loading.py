"""`load`: from a name to a model that is ready to run."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import target_named
from tensorweld.errors import ArgumentError
from tensorweld.llm.architecture import read_architecture
from tensorweld.llm.checkpoint import DEFAULT_WEIGHTS, Checkpoint, check_fits, check_weights
from tensorweld.llm.engine import Engine, EngineSettings
from tensorweld.llm.files import (
    Progress,
    checkpoint_files,
    library,
    locate,
    no_progress,
    read_settings,
)
from tensorweld.llm.generation_config import parse_generation_config, read_generation_config
from tensorweld.llm.model import Model
from tensorweld.llm.paged_engine import PagedEngine
from tensorweld.llm.sampling import whole_number
from tensorweld.llm.text import Text
from tensorweld.runtime.host import thread_count
from tensorweld.tuning.requests import requested

if TYPE_CHECKING:
    from tensorweld.llm.export import Export

DEFAULT_CONTEXT = 8192


def load(
    folder_or_hub_id: str | os.PathLike[str],
    threads: int | None = None,
    *,
    weights: str | None = None,
    context: int | None = None,
    prefix_cache: int | None = None,
    preallocate: bool = False,
    generation_config: Mapping[str, Any] | None = None,
    target: str = "cpu",
    tune: bool | float = False,
    progress: Progress | None = None,
) -> Model:
    """Load an ONNX export or a Llama-family checkpoint: a folder, an `.onnx` file or a hub name.

    A checkpoint's `weights` are "int8" by default, or "int4" or "original". `context` is the most
    tokens in a sequence: by default the model's own limit, up to 8,192. `prefix_cache` is how many
    tokens the cache may grow to for the sake of later prompts: by default, as many. `preallocate`
    takes that memory at once. `generation_config` changes entries of the model's own. `progress` is
    called with what is being done, the steps finished and the steps in all. `tune` measures
    schedules first; a number is the seconds for each of its two programs.
    """
    threads, report = thread_count(threads), progress or no_progress
    context = None if context is None else whole_number(context, "context", 1)
    retained = None if prefix_cache is None else whole_number(prefix_cache, "prefix_cache", 0)
    check_weights(precision := DEFAULT_WEIGHTS if weights is None else weights)
    if not isinstance(generation_config, Mapping | None):
        raise ArgumentError(f"generation_config must be a dict, not {generation_config!r:.80}")
    if not callable(report):
        raise ArgumentError(f"progress must be a function, not {type(report).__name__}")
    target_named(target)
    options = Options(tuning=requested(tune, threads))
    path = locate(folder_or_hub_id, report, lambda x: check_fits(read_architecture(x), precision))
    model, folder = os.fspath(folder_or_hub_id), _settings_folder(path)
    genai = _section(read_settings(folder / "genai_config.json"), "model")
    config = read_settings(folder / "config.json")
    decoder = _decoder(path, _section(genai, "decoder"), weights, report, threads)
    written = read_generation_config(folder, generation_config or {})
    defaults = parse_generation_config(written, folder, decoder.dimensions.vocabulary)
    limits: list[Any] = [decoder.dimensions.positions]
    if not isinstance(decoder, Checkpoint):
        trained = config.get("max_position_embeddings", config.get("n_positions"))
        limits += genai.get("context_length"), trained
    most = min((n for n in limits if type(n) is int and n > 0), default=None)
    if context and most and context > most:
        raise ArgumentError(f"context is {context}, past the {most} positions that {model} has")
    context = context or min(most or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    settings = EngineSettings(
        context,
        context if retained is None else retained,
        bool(preallocate),
        target,
        threads,
        options,
    )
    engine = _engine(decoder, settings)
    engine.prepare(report)
    text = Text(folder)
    end_ids = frozenset(_end_ids(genai, config, written)) or frozenset(text.end_ids())
    return Model(model, engine, text, defaults, end_ids, most)


def _engine(decoder: Checkpoint | Export, settings: EngineSettings) -> Engine[Any]:
    if isinstance(decoder, Checkpoint):
        return PagedEngine(decoder, settings)
    from tensorweld.llm.export_engine import ExportEngine

    return ExportEngine(decoder, settings)


def _settings_folder(path: Path) -> Path:
    """A checkpoint's exports are often in a folder `onnx` beside its tokenizer."""
    folder = path if path.is_dir() else path.parent
    is_inner = folder.absolute().name == "onnx" and not (folder / "tokenizer.json").exists()
    return folder.absolute().parent if is_inner else folder


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := settings.get(key), dict) else {}


def _decoder(
    path: Path, settings: dict[str, Any], weights: str | None, progress: Progress, threads: int
) -> Checkpoint | Export:
    if path.is_dir() and not settings and checkpoint_files(path):
        return Checkpoint(path, weights or DEFAULT_WEIGHTS, progress, threads)
    file = _onnx_file(path, settings) if path.is_dir() else path
    if file.suffix in (".safetensors", ".gguf"):
        raise ArgumentError(f"{file}: give the folder of a checkpoint, or an ONNX export")
    if weights not in (None, "original"):
        raise ArgumentError(
            f"{file} runs with its weights as they are, and cannot be made {weights}"
        )
    library("onnx")
    from tensorweld.llm.export import Export

    progress("Reading", 0, 1)
    export = Export(file, settings)
    progress("Reading", 1, 1)
    return export


def _onnx_file(folder: Path, settings: dict[str, Any]) -> Path:
    if isinstance(name := settings.get("filename"), str):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ArgumentError(f"genai_config.json names {name!r}, which is outside {folder}")
        return folder / name
    found = sorted(folder.glob("model.onnx")) or sorted(folder.glob("*.onnx"))
    if len(found) > 1:
        raise ArgumentError(f"{folder} has {', '.join(x.name for x in found)}: name one of them")
    if not found:
        if (folder / "config.json").exists():
            read_architecture(folder)  # Fetching the weights of an unknown one would not help.
        raise ArgumentError(f"{folder} holds no model: neither model.safetensors nor an .onnx file")
    return found[0]


def _end_ids(*settings: dict[str, Any]) -> Iterator[int]:
    for section in settings:
        given = section.get("eos_token_id")
        yield from (x for x in (given if isinstance(given, list) else [given]) if type(x) is int)
