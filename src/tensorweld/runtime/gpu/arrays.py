"""Arrays that stay on a device between calls."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.gpu.device import Allocation, Device


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """`np.asarray` copies it to the host."""

    memory: Allocation
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device cannot be read without a copy")
        array, device = np.empty(self.shape, self.dtype), self.memory.device
        if array.size:
            with device.active():
                device.download(bytes_of(array), self.memory.pointer)
        return np.asarray(array, dtype)


def bytes_of(array: Array) -> Array:
    """A view if the array is row-major, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def uploaded(device: Device, array: Array, purpose: str) -> Allocation:
    with device.active():
        memory, data = Allocation(device, array.nbytes, purpose), bytes_of(array)
        if array.size:
            device.upload(memory.pointer, data)
            device.synchronize()
    return memory


def to_device(device: Device, array: Array | DeviceArray) -> DeviceArray:
    if isinstance(array, DeviceArray) and array.memory.device is device:
        return array
    array = np.asarray(array)
    return DeviceArray(uploaded(device, array, "an array"), array.shape, array.dtype)
