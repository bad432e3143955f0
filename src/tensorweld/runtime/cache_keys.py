"""What compiled code depends on besides its program: this package, its libraries, the machine."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cache

import llvmlite
import numpy as np

from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.host import address_space_bytes, host_machine, memory_bytes
from tensorweld.version import __version__

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _source_files(folder: str = _PACKAGE) -> Iterator[tuple[str, tuple[int, int]]]:
    with contextlib.suppress(OSError):  # an archive has no files, and an editor's come and go
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.endswith(".py") and entry.is_file():
                yield entry.path, _stamp(entry.path)
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from _source_files(entry.path)


def _stamp(path: str) -> tuple[int, int]:
    """Size and modification time, by which Python invalidates bytecode too."""
    return (status := os.stat(path)).st_size, status.st_mtime_ns


_SOURCE_AT_IMPORT = dict(_source_files())
_is_as_at_import: dict[str, bool] = {}


@cache
def _environment() -> bytes:
    machine = [sorted(x) if isinstance(x, frozenset) else x for x in astuple(host_machine())]
    versions = __version__, sys.version, llvmlite.__version__, np.__version__
    return repr((versions, [*_SOURCE_AT_IMPORT.values()], machine, memory_bytes())).encode()


def cache_key(*parts: str | bytes) -> str:
    """A hash of these parts, this version and this machine."""
    digest = hashlib.sha256(_environment() + str(address_space_bytes()).encode())
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def _source_is_unchanged() -> bool:
    """Modules load late, so after an edit or an upgrade this process may run a mix of versions."""
    for name in [x for x in sys.modules.copy() if x.startswith("tensorweld.")]:
        if name not in _is_as_at_import and _SOURCE_AT_IMPORT:
            path = getattr(sys.modules.get(name), "__file__", None) or ""
            try:
                _is_as_at_import[name] = _SOURCE_AT_IMPORT.get(path) == _stamp(path)
            except OSError:
                _is_as_at_import[name] = False
    return all(_is_as_at_import.copy().values())


def cache_put(key: str, data: bytes) -> None:
    if _source_is_unchanged():
        ObjectCache.default().put(key, data)


def cached_bytes(key: str, make: Callable[[], bytes]) -> bytes:
    data = ObjectCache.default().get(key)
    if data is None:
        cache_put(key, data := make())
    return data
