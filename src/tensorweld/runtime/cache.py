"""Entries on disk, found by keys of any text.

Whatever goes wrong with the disk costs the time to make an entry again, and nothing more.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import mmap
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.ir.opt_bisect import is_bisecting
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.cache_folder import Section, reading, writing

_SHARD_DIGITS = 2
_DIGEST_BYTES = hashlib.sha256().digest_size
_FOOTER = struct.Struct("<QI")
"""Where the index of the arrays starts, and the checksum of the key and all before the footer."""


@dataclass(frozen=True)
class ObjectCache:
    """Many small entries, which are read whole.

    They are spread over shards that each hold an equal part of the capacity, so that making room
    lists one small folder. The least recently used go first.
    """

    folder: Path
    capacity: int

    @staticmethod
    def default(section: Section = Section.OBJECTS) -> ObjectCache:
        is_off = section is Section.OBJECTS and is_bisecting()
        return ObjectCache(section.folder, 0 if is_off else section.capacity)

    @property
    def shard_bytes(self) -> int:
        return int(self.capacity // 16**_SHARD_DIGITS)

    def get(self, key: str) -> bytes | None:
        if not self.capacity:
            return None
        try:
            with reading(self.folder, self._path(key)) as file:
                checksum, data = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        return data if checksum == _checksum(key, data) else None

    def put(self, key: str, data: bytes) -> None:
        if not self.capacity:
            return
        path = self._path(key)
        with contextlib.suppress(OSError), writing(self.folder, path, self.shard_bytes) as file:
            file.write(_checksum(key, data) + data)

    def _path(self, key: str) -> Path:
        name = _file_name(key)
        return self.folder / name[:_SHARD_DIGITS] / name[_SHARD_DIGITS:]


def _file_name(key: str) -> str:
    return hashlib.sha256(_encoded(key)).hexdigest()


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(_encoded(key) + data).digest()


@dataclass(frozen=True)
class ArrayCache:
    """A few large entries of named arrays, which are mapped. The least recently used go first."""

    folder: Path
    capacity: int

    @staticmethod
    def default() -> ArrayCache:
        return ArrayCache(Section.ARRAYS.folder, Section.ARRAYS.capacity)

    def mapped(self, key: str, make: Callable[[], Iterable[tuple[str, Array]]]) -> dict[str, Array]:
        """What `make` yields, as read-only arrays that outlive their entry.

        Each is written as it comes, so only one is in memory at a time. If the disk fails, `make`
        is called again and its arrays are returned as they are.
        """
        path = self.folder / _file_name(key)
        with contextlib.suppress(OSError, ValueError), reading(self.folder, path) as file:
            return _map_arrays(file, key)
        with contextlib.suppress(OSError), writing(self.folder, path, self.capacity) as file:
            _write_arrays(file, key, make())
            return _map_arrays(file, key)
        return dict(make())


def _write_arrays(file: BinaryIO, key: str, arrays: Iterable[tuple[str, Array]]) -> None:
    checksum, index = zlib.crc32(_encoded(key)), {}

    def write(data: bytes | memoryview) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        file.write(data)

    for name, array in arrays:
        write(bytes(-file.tell() % ALIGNMENT))
        index[name] = array.shape, array.dtype.name, file.tell()
        native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        write(native.reshape(-1).view(np.uint8).data)
    start = file.tell()
    write(json.dumps(index).encode())
    file.write(_FOOTER.pack(start, checksum))
    file.flush()


def _map_arrays(file: BinaryIO, key: str) -> dict[str, Array]:
    memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    body, footer = memory[: -_FOOTER.size], bytes(memory[-_FOOTER.size :])
    start, checksum = _FOOTER.unpack(footer.rjust(_FOOTER.size))
    if checksum != zlib.crc32(body, zlib.crc32(_encoded(key))):
        raise ValueError("the entry is damaged")
    index = json.loads(bytes(body[start:]))
    return {name: np.ndarray(shape, dtype, body, at) for name, (shape, dtype, at) in index.items()}
