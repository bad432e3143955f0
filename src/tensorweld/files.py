"""Writing files with nothing lost: each is replaced atomically, and never if it is an input."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from tensorweld.errors import ArgumentError

DRAFT = "draft-"
_DESCRIPTORS = re.compile(r"/dev/fd|/proc/.*/fd")
_inputs: ContextVar[list[tuple[str, os.stat_result]]] = ContextVar("inputs")


@contextlib.contextmanager
def keeping_inputs() -> Iterator[None]:
    """Within it, `write_files` refuses each file that was given to `note_input`, by any name."""
    token = _inputs.set(list(_inputs.get([])))
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(file: str | os.PathLike[str] | int) -> None:
    """A path or a descriptor. If it cannot be read, that is for its reader to report."""
    if (inputs := _inputs.get(None)) is not None:
        with contextlib.suppress(OSError, ValueError):
            inputs.append(("<stdin>" if isinstance(file, int) else os.fspath(file), os.stat(file)))


@contextlib.contextmanager
def replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A draft beside the path, which takes its place unless the block raises."""
    draft = path.with_name(DRAFT + os.urandom(4).hex())
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "w+b") as file:
            yield file
            file.flush()
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(
    path: Path, names: Collection[str], is_ours: Callable[[Path], bool]
) -> Iterator[Path]:
    """A draft beside the folder, which takes its place in one step unless the block raises.

    An older folder must be empty, or else pass `is_ours` and hold only files of these names.
    """

    def check_replaceable() -> None:
        if present := sorted(os.listdir(real)) if real.exists() else []:
            others = [x for x in present if x not in names or (real / x).is_dir()]
            if others or not is_ours(real):
                problem = f"it holds {(others or present)[0]}, which would be lost"
                raise ArgumentError(f"cannot write {path}: {problem}. Choose a new or empty folder")

    try:
        real = path.resolve()
        check_replaceable()
        real.parent.mkdir(parents=True, exist_ok=True)
        (draft := real.with_name(DRAFT + os.urandom(4).hex())).mkdir()
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
    try:
        yield draft
        for written in (*draft.iterdir(), draft):
            os.fsync(descriptor := os.open(written, os.O_RDONLY))
            os.close(descriptor)
        check_replaceable()
        if real.exists():
            shutil.copymode(real, draft)
        _exchange(draft, real)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(new: Path, old: Path) -> None:
    """Where the system cannot swap two folders, there is a moment with neither in place."""
    if not old.exists() or not os.listdir(old):
        return os.rename(new, old)
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None or rename(here, os.fsencode(new), here, os.fsencode(old), swap):
        os.rename(old, aside := new.with_name(f"{new.name}-old"))
        try:
            os.rename(new, old)
        except OSError:
            os.rename(aside, old)
            raise
        os.rename(aside, new)


def write_files(contents: Mapping[Path, bytes], *, makes_folders: bool = False) -> None:
    """No older file is replaced until all the new ones are whole."""
    try:
        with contextlib.ExitStack() as drafts:
            for path, data in contents.items():
                if makes_folders:
                    path.parent.mkdir(parents=True, exist_ok=True)
                _write(path, data, drafts)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def _write(path: Path, data: bytes, drafts: contextlib.ExitStack) -> None:
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and stat.S_ISREG(old.st_mode):
        _check_replaceable(path, old)
    if old and (not stat.S_ISREG(old.st_mode) or _is_descriptor(path)):
        with path.open("ab") as stream:  # Truncating would undo a shell's `>>`.
            stream.write(data)
        return
    try:
        file = drafts.enter_context(replacing(path.resolve(), 0o600 if old else 0o666))
    except PermissionError:
        raise OSError(errno.EACCES, "there is no permission to write in its folder") from None
    if old:
        for owner in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.fchown(file.fileno(), *owner)
        with contextlib.suppress(OSError):  # Not every file system has modes.
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _check_replaceable(path: Path, status: os.stat_result) -> None:
    for name, read in _inputs.get([]):
        if os.path.samestat(status, read):
            raise ArgumentError(f"cannot write {path}: that would replace the input {name}")
    if not os.access(path, os.W_OK):  # A rename asks only the folder.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _is_descriptor(path: Path) -> bool:
    """Whether it names a file that is open already, as /dev/stdout does."""
    if _DESCRIPTORS.fullmatch(str(path.parent.resolve())):
        return True
    return path.is_symlink() and _is_descriptor(path.parent / path.readlink())
