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


def _source_files(folder: str = _PACKAGE) -> Iterator[tuple[str, int, int]]:
    """Size and modification time, by which Python invalidates bytecode too."""
    with contextlib.suppress(OSError):  # an archive has no files, and an editor's come and go
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.endswith(".py") and entry.is_file():
                yield entry.name, entry.stat().st_size, entry.stat().st_mtime_ns
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from _source_files(entry.path)


_SOURCE_AT_IMPORT = list(_source_files())


@cache
def _environment() -> bytes:
    machine = [sorted(x) if isinstance(x, frozenset) else x for x in astuple(host_machine())]
    versions = __version__, sys.version, llvmlite.__version__, np.__version__
    return repr((versions, _SOURCE_AT_IMPORT, machine, memory_bytes())).encode()


def cache_key(*parts: str | bytes) -> str:
    """A hash of these parts, this version and this machine."""
    digest = hashlib.sha256(_environment() + str(address_space_bytes()).encode())
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


@cache
def _source_is_unchanged(modules_loaded: int) -> bool:
    """Modules load late, so after an edit or an upgrade this process may run a mix of versions."""
    return list(_source_files()) == _SOURCE_AT_IMPORT


def cache_put(key: str, data: bytes) -> None:
    if _source_is_unchanged(len(sys.modules)):
        ObjectCache.default().put(key, data)


def cached_bytes(key: str, make: Callable[[], bytes]) -> bytes:
    data = ObjectCache.default().get(key)
    if data is None:
        cache_put(key, data := make())
    return data
