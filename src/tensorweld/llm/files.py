"""A model's folder: finding it, here or on the Hugging Face hub, and reading its settings."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.frontends.onnx.wire import check_not_lfs_pointer
from tensorweld.frontends.text import decode_text
from tensorweld.runtime.cache import ObjectCache

Progress = Callable[[str, int, int], None]
"""Told what is being done, how many of its steps are finished, and how many there are."""

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SETTINGS = [
    "config.json",
    "generation_config.json",
    "genai_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
CHECKPOINT, CHECKPOINT_INDEX = "model.safetensors", "model.safetensors.index.json"


def no_progress(stage: str, done: int, total: int) -> None:
    """The default progress callback."""


def library(name: str) -> Any:
    """A module that comes with the extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        advice = "in a checkout of tensorweld, run pip install '.[llm]'"
        raise UnsupportedError(f"language models need {error.name or name}: {advice}") from None


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    check_not_lfs_pointer(data, str(path))
    return data


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ParseError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ParseError(f"{path} must hold a JSON object, not {type(settings).__name__}")
    return settings


def identity(paths: Iterable[Path]) -> str:
    """Changes whenever one of these files does, and is found without reading them."""

    def marks(path: Path) -> tuple[object, ...]:
        try:
            status = path.stat()
        except OSError as error:
            return str(path), error.errno
        return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return repr(list(map(marks, paths)))


def checkpoint_files(folder: Path) -> list[Path]:
    """The safetensors files that make up the model, if there are any."""
    index = folder / CHECKPOINT_INDEX
    if (folder / CHECKPOINT).exists() or not index.exists():
        return [folder / CHECKPOINT] * (folder / CHECKPOINT).exists()
    shards = read_settings(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ParseError(f"{index} has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ParseError(f"{index} names {name!r}, which is not a file beside it")
    return [folder / name for name in sorted(set(shards.values()))]


def locate(
    model: str | os.PathLike[str], progress: Progress, validate: Callable[[Path], object]
) -> Path:
    """The model's folder or file. `validate` sees a hub model's settings before its weights."""
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(f"a model is a folder or a hub name, not {type(model).__name__}")
    if os.path.exists(path := os.path.expanduser(model)):
        return Path(path)
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise ArgumentError(
            f"there is no folder {os.fspath(model)!r}, and a hub name has the form owner/model"
        )
    return _downloaded(model) or _download(model, progress, validate)


def _downloaded(name: str) -> Path | None:
    """An earlier download, if it is still whole. The hub is not checked for updates."""
    for anchor in ("config.json", "genai_config.json"):
        found = library("huggingface_hub").try_to_load_from_cache(name, anchor)
        if isinstance(found, str) and ObjectCache.default().get(_manifest(Path(found).parent)):
            return Path(found).parent
    return None


def _manifest(folder: Path) -> str:
    """Other programs fetch parts of a model into the same folder, and may remove some."""
    return "downloaded " + identity(sorted(folder.iterdir()))


def _download(name: str, progress: Progress, validate: Callable[[Path], object]) -> Path:
    hub = library("huggingface_hub")

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(hub.snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # the hub's client raises those of its HTTP library too
            cause = " ".join(str(error).split()) or type(error).__name__
            raise ArgumentError(
                f"there is no folder {name!r}, and the Hugging Face hub did not give it: {cause}"
            ) from None

    progress(f"Downloading {name}", 0, 1)
    folder = fetch([*_SETTINGS, CHECKPOINT_INDEX])
    if (folder / "genai_config.json").exists():
        fetch(["*.onnx", "*.onnx.data", "*.onnx_data"])
    else:
        validate(folder)
        fetch([path.name for path in checkpoint_files(folder)] or [CHECKPOINT])
    ObjectCache.default().put(_manifest(folder), b"whole")
    progress(f"Downloading {name}", 1, 1)
    return folder
