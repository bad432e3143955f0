"""The cache folder: its sections, and how any entry in them is trusted, written and evicted."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import warnings
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import BinaryIO

from tensorweld.errors import ArgumentError
from tensorweld.files import DRAFT, replacing

_DEFAULT_SIZE = "16G"
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([KMGT]?)(?:i?B)?", re.IGNORECASE)
_ENTRY = re.compile(rf"[0-9a-f]{{62,64}}|{DRAFT}\w{{8}}")
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class _TooLargeError(Exception):
    """Drops a draft that its writer has no more use for."""


class Section(Enum):
    """A subfolder. Each has its own capacity, so that no model evicts code or tuning records."""

    OBJECTS = "compiled programs"
    TUNING = "tuned schedules"
    ARRAYS = "converted weights"

    @property
    def folder(self) -> Path:
        return cache_root() / self.name.lower()

    @property
    def capacity(self) -> int:
        total = _total_capacity()
        objects, tuning = min(total // 2, 1 << 30), min(total // 16, 64 << 20)
        shares = {Section.OBJECTS: objects, Section.TUNING: tuning}
        return shares.get(self, total - objects - tuning)


def cache_root() -> Path:
    return Path(os.path.expanduser(os.environ.get("TENSORWELD_CACHE_DIR") or _default_root()))


def _default_root() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("tensorweld")


def _total_capacity() -> int:
    setting = os.environ.get("TENSORWELD_CACHE_SIZE", "").strip() or _DEFAULT_SIZE
    if not (found := _SIZE.fullmatch(setting)):
        raise ArgumentError(
            f"TENSORWELD_CACHE_SIZE must be a size like 500M or 4G, not {setting!r}"
        )
    return int(float(found[1]) * (1 << 10 * " KMGT".index(found[2].upper() or " ")))


def why_untrusted(folder: Path) -> str | None:
    """Why a section's folder, or the cache folder around it, cannot be trusted with code."""
    for path in (folder.parent, folder):
        with contextlib.suppress(OSError):
            status = path.stat()
            if status.st_uid not in (os.geteuid(), 0):
                return f"{path} belongs to another user"
            if status.st_mode & _OTHERS_WRITE and str(path) == _default_root():
                path.chmod(0o700)  # tensorweld made this one, perhaps under a generous umask
            elif status.st_mode & _OTHERS_WRITE:
                return f"other users can write to {path} (chmod go-w would stop that)"
    return None


def _require_private(folder: Path) -> None:
    if problem := why_untrusted(folder):
        warnings.warn(f"tensorweld's cache is not used: {problem}", RuntimeWarning, stacklevel=1)
        raise PermissionError(problem)


@contextlib.contextmanager
def reading(folder: Path, path: Path) -> Iterator[BinaryIO]:
    """An entry of a section, marked as used. One that others could have written is an OSError."""
    _require_private(folder)
    with open(path, "rb", opener=_open_without_waiting) as file:
        status = os.fstat(file.fileno())
        is_own = status.st_uid == os.geteuid() and not status.st_mode & _OTHERS_WRITE
        if not (is_own and stat.S_ISREG(status.st_mode)):
            raise PermissionError(path)
        with contextlib.suppress(OSError):
            os.utime(file.fileno())
        yield file


def _open_without_waiting(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


@contextlib.contextmanager
def writing(folder: Path, path: Path, capacity: int) -> Iterator[BinaryIO]:
    """A draft that becomes the entry once it is whole, if it fits the capacity of its directory."""
    _require_private(folder)
    for directory in (folder.parent, folder, path.parent):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_room(path.parent, capacity)
    with contextlib.suppress(_TooLargeError), replacing(path, 0o600) as file:
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file
        if (size := file.seek(0, os.SEEK_END)) > capacity:
            raise _TooLargeError
        _make_room(path.parent, capacity - size)


def entries(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """The cache's own files under a directory. Other processes may be removing them."""
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names if _ENTRY.fullmatch(name)):
            with contextlib.suppress(OSError):
                yield path, path.lstat()


def _make_room(directory: Path, room: int) -> None:
    """Keep the most recently used entries that fit, and no draft whose writer was killed."""
    for path, status in sorted(entries(directory), key=lambda entry: -entry[1].st_mtime_ns):
        if path.name.startswith(DRAFT):
            with (
                contextlib.suppress(OSError),
                open(path, "rb", opener=_open_without_waiting) as file,
            ):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
        elif (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
