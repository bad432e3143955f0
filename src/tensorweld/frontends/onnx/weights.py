"""Where a model's tensors are: in its messages, elsewhere in its file, or in files beside it."""

from __future__ import annotations

import mmap
import os
import stat
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto

from tensorweld.errors import ArgumentError, ParseError
from tensorweld.files import note_input
from tensorweld.frontends.onnx import tensors
from tensorweld.frontends.onnx.contents import stamp
from tensorweld.frontends.onnx.tensors import Stored
from tensorweld.frontends.onnx.wire import check_not_lfs_pointer
from tensorweld.ir.types import Array


class Weights:
    """Reads tensors. Each external file is mapped once, and only from under `folder`."""

    def __init__(self, folder: Path | None, model_file: Path | None = None) -> None:
        self._folder, self._model_file = folder, model_file
        self._files: dict[str, Array] = {}
        self.stamps: list[tuple[int, ...] | None] = []
        self._mapped_as: list[tuple[str, os.stat_result]] = []

    @property
    def paths(self) -> list[Path]:
        """The external files that have been read so far."""
        return [self._folder / location for location in self._files] if self._folder else []

    def check_unchanged(self) -> None:
        """A mapping shows what is written to its file, and faults past the end of a shorter one."""
        for path, then in self._mapped_as:
            try:
                now = os.stat(path)
            except OSError:
                continue  # A file that was removed or replaced lives on in its mapping.
            is_written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
            if is_written and os.path.samestat(now, then):
                raise ArgumentError(
                    f"the weight file {path} has been overwritten: load the model again"
                )

    def read(self, tensor: TensorProto | SparseTensorProto) -> Stored:
        if isinstance(tensor, SparseTensorProto):
            values, indices = (self.read(part).array() for part in (tensor.values, tensor.indices))
            return tensors.from_sparse(tensor, values, indices)
        if tensor.data_location != TensorProto.EXTERNAL:
            return tensors.from_proto(tensor)
        type_ = tensors.declared_type(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        data = self._span(tensor.name, entries, tensors.stored_bytes(type_))
        return tensors.from_bytes(type_, data)

    def _span(self, name: str, entries: Mapping[str, str], size: int) -> Array:
        location = entries.get("location", "")
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (offset.isdecimal() and length.isdecimal() and int(length) == size):
            given = f"offset {offset!r} and length {length!r}"
            raise ParseError(f"tensor {name!r} takes {size} bytes, but has the external {given}")
        if location not in self._files:
            self._files[location], status = _mapped(path := self._path(name, location))
            self._mapped_as.append((str(path), status))
            self.stamps.append(stamp(status))
        file, end = self._files[location], int(offset) + size
        if len(file) < end:
            raise ParseError(
                f"the weight file {location} is too short: it has {len(file):,} bytes, and tensor "
                f"{name!r} ends at byte {end:,}. Its download or copy may have been cut off"
            )
        return file[int(offset) : end]

    def _path(self, name: str, location: str) -> Path:
        if self._folder is None:
            raise ArgumentError(
                f"tensor {name!r} is in the file {location!r}, and a model given as bytes has no "
                "folder to find that in: pass the model's path"
            )
        if not location or "\0" in location:
            raise ParseError(f"tensor {name!r} is external, but {location!r} names no file")
        path = Path(os.path.realpath(self._folder / location))
        is_plain = not os.path.isabs(location) and ".." not in Path(location).parts
        if not is_plain or not any(map(path.is_relative_to, self._roots(self._folder))):
            raise ParseError(
                f"tensor {name!r} is in the file {location!r}, which is outside the model's "
                "folder: weights are read only from under it"
            )
        return path

    def _roots(self, folder: Path) -> list[Path]:
        """A model that is a link has a second folder, as in the Hugging Face cache."""
        linked = [Path(os.path.realpath(self._model_file)).parent] if self._model_file else []
        return [Path(os.path.realpath(folder)), *linked]


def _mapped(path: Path) -> tuple[Array, os.stat_result]:
    note_input(path)
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise ParseError(f"the weight file {path} is not a regular file")
        with open(path, "rb") as stream:
            start = stream.read(256)
            check_not_lfs_pointer(start, f"the weight file {path}")
            data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if start else b""
    except FileNotFoundError:
        raise ArgumentError(f"the weight file {path} is missing") from None
    except OSError as error:
        raise ArgumentError(f"cannot read the weight file {path}: {error.strerror}") from None
    return np.frombuffer(data, np.uint8), status
