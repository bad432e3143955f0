"""A checkpoint's tensors, read a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.ir.types import Array, Shape
from tensorweld.llm.files import library, read_bytes

_ELEMENTS_AT_ONCE = 1 << 20
_FLOATS = "BF16", "F16", "F32", "F64"


class TensorFiles:
    """Files are opened for each read, so that what was read does not stay mapped."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._folder = paths[0].parent
        self._homes: dict[str, Path] = {}
        for path in paths:
            read_bytes(path, 64)
            with _opened(path) as file:
                self._homes |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def read(self, name: str, shape: Shape, rows: slice = slice(None)) -> Array:
        if name not in self._homes:
            raise ParseError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        with _opened(path := self._homes[name]) as file:
            tensor = file.get_slice(name)
            if (found := tuple(tensor.get_shape())) != shape:
                raise ParseError(f"{path}: {name} is {found}, but config.json makes it {shape}")
            if (kind := tensor.get_dtype()) not in _FLOATS:
                raise UnsupportedError(f"{path}: {name} is {kind}, not one of {', '.join(_FLOATS)}")
            return np.asarray(tensor[rows])

    def are_equal(self, first: str, second: str, shape: Shape) -> bool:
        return all(map(np.array_equal, self._pieces(first, shape), self._pieces(second, shape)))

    def _pieces(self, name: str, shape: Shape) -> Iterator[Array]:
        step = max(_ELEMENTS_AT_ONCE // shape[1], 1)
        for first in range(0, shape[0], step):
            yield self.read(name, shape, slice(first, min(first + step, shape[0])))

    def rows(self, name: str, shape: Shape) -> Iterator[Array]:
        """A matrix in pieces, each of which is checked."""
        for piece in self._pieces(name, shape):
            with np.errstate(over="ignore"):
                if not np.isfinite(piece.astype(np.float32, copy=False)).all():
                    raise ParseError(f"{self._homes[name]}: {name} holds an infinity or a NaN")
            yield piece


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = library("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise ParseError(f"{path} is cut short or is no safetensors file: {error}") from None
