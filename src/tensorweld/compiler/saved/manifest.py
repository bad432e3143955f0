"""The manifest of a saved executable. docs/saved.md specifies the format."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from pathlib import Path
from typing import Any

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.frontends.onnx.wire import check_not_lfs_pointer
from tensorweld.version import __version__

FORMAT, VERSION = "tensorweld-executable", 1
MANIFEST, LIBRARY, WEIGHTS, HEADER = FILES = (
    "manifest.json",
    "libmodel.so",
    "weights.bin",
    "model.h",
)

Manifest = dict[str, Any]


def _checksum(manifest: Manifest) -> str:
    """Of its values, so that an editor may lay the file out anew."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    text = json.dumps(rest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def write(folder: Path, fields: Manifest) -> None:
    """Once the folder's other files are whole."""
    files = {}
    for name in LIBRARY, WEIGHTS, HEADER:
        with open(folder / name, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            files[name] = {"bytes": os.fstat(file.fileno()).st_size, "sha256": digest}
    manifest = {"format": FORMAT, "version": VERSION, "producer": f"tensorweld {__version__}"}
    manifest = json.loads(json.dumps(manifest | fields | {"files": files}))
    manifest["checksum"] = _checksum(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def read(folder: Path) -> Manifest:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise ArgumentError(f"{folder} {problem}: a saved executable is a folder")
    path = folder / MANIFEST
    try:
        manifest = json.loads(data := _read(path))
    except (ValueError, RecursionError) as error:
        check_not_lfs_pointer(data, str(path))
        raise ParseError(f"{path} is cut off or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ParseError(f"{path} is not the manifest of a saved executable")
    if isinstance(version := manifest.get("version"), int) and version > VERSION:
        raise UnsupportedError(
            f"{folder} has format version {version}, and tensorweld {__version__} reads versions "
            f"up to {VERSION}: upgrade tensorweld, or save the program again with this one"
        )
    if manifest.get("checksum") != _checksum(manifest):
        raise ParseError(f"{path} has been changed since it was saved")
    return manifest


def verified(folder: Path, manifest: Manifest, name: str) -> bytes:
    """The contents of a file. The library tests those of the weights, much faster."""
    path, expected = folder / name, manifest["files"][name]
    data = _read(path, 256 if name == WEIGHTS else -1)
    check_not_lfs_pointer(data, str(path))
    data = data.replace(b"\r\n", b"\n") if name == HEADER else data  # as Git may check it out
    if (size := path.stat().st_size if name == WEIGHTS else len(data)) != expected["bytes"]:
        problem = "is cut off" if size < expected["bytes"] else "has been changed"
        raise ParseError(f"{path} {problem}: it has {size:,} bytes, not {expected['bytes']:,}")
    if name != WEIGHTS and hashlib.sha256(data).hexdigest() != expected["sha256"]:
        raise ParseError(f"{path} has been changed since it was saved")
    return data


def _read(path: Path, size: int = -1) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ParseError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            return file.read(size)
    except FileNotFoundError:
        raise ArgumentError(f"{path} is missing: a saved executable needs it") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
