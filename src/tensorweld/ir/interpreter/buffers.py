"""The memory of tensors. Every access is checked, since compiled code would not notice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tensorweld.errors import CheckError
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.types import Array

_NO_TASK, _SEVERAL_TASKS = -1, -2


def poison(tensor: Tensor, size: int) -> Array:
    """All bits set, which is NaN. Reading it is no error, as a select may discard the value."""
    if tensor.dtype.is_bool:
        return np.ones(size, bool)
    return np.full(size * tensor.dtype.itemsize, 0xFF, np.uint8).view(tensor.dtype.numpy)


def fail(tensor: Tensor, problem: str) -> NoReturn:
    raise CheckError(f"the tensor {tensor.type} from {tensor.location} {problem}")


class Buffer:
    def __init__(self, tensor: Tensor, data: Array) -> None:
        self.tensor, self.data = tensor, data.reshape(-1)

    def load(self, offsets: Array) -> Array:
        return np.asarray(self.data[self._addresses(offsets)])

    def store(self, offsets: Array, values: Array) -> None:
        self.data[self._addresses(offsets)] = values

    def _addresses(self, offsets: Array) -> Array:
        if offsets.size and (offsets.min() < 0 or offsets.max() >= self.data.size):
            fail(self.tensor, "is accessed out of bounds")
        return offsets


class TiledDimension(NamedTuple):
    """One dimension of a tensor, and the range of it that the current tile has."""

    stride: int
    extent: int
    start: int
    tile_size: int


class TileBuffer(Buffer):
    """Scratch, which holds one tile of a tensor and is addressed by offsets in the whole."""

    def __init__(self, tensor: Tensor, size: int, dimensions: Sequence[TiledDimension]) -> None:
        super().__init__(tensor, poison(tensor, size))
        self._dimensions = sorted(dimensions, reverse=True)
        whole = math.prod(x.extent for x in dimensions)
        if not all(x.stride > 0 and tensor.size % whole == 0 for x in dimensions):
            fail(tensor, "is in scratch, but its tiles are not slices of it")

    def _addresses(self, offsets: Array) -> Array:
        for stride, extent, start, tile_size in self._dimensions:
            outer, position = np.divmod(offsets // stride, extent)
            position = position - start
            if np.any((position < 0) | (position >= tile_size)):
                fail(self.tensor, "is accessed outside the tile that scratch holds")
            offsets = (outer * tile_size + position) * stride + offsets % stride
        return super()._addresses(np.asarray(offsets))


class SharedBuffer(Buffer):
    """Detects data races: tasks run in any order, so none may read what another writes."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(buffer.tensor, buffer.data)
        self.task = 0
        self._reader, self._writer = np.full((2, self.data.size), _NO_TASK, np.int32)

    def load(self, offsets: Array) -> Array:
        values = super().load(offsets)
        self._forbid(self._writer[offsets])
        self._record(self._reader, offsets)
        return values

    def store(self, offsets: Array, values: Array) -> None:
        super().store(offsets, values)
        self._forbid(self._reader[offsets])
        self._record(self._writer, offsets)

    def _are_others(self, tasks: Array) -> Array:
        return np.asarray((tasks != _NO_TASK) & (tasks != self.task))

    def _forbid(self, tasks: Array) -> None:
        if self._are_others(tasks).any():
            fail(self.tensor, "has an element that one task writes and another reads")

    def _record(self, tasks: Array, offsets: Array) -> None:
        tasks[offsets] = np.where(self._are_others(tasks[offsets]), _SEVERAL_TASKS, self.task)
