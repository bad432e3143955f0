"""Arrays that stay on a device between calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.gpu.dialect import Dialect

if TYPE_CHECKING:  # Every call asks if it has such an array, even a saved one with only NumPy.
    from tensorweld.runtime.gpu.device import Allocation, Device, Memory

DEVICE_TYPES = {Dialect.CUDA: 2, Dialect.HIP: 10}
"""As DLPack numbers them."""
allocator: ContextVar[Callable[[Shape, np.dtype[Any]], DeviceArray] | None] = ContextVar(
    "allocator", default=None
)
"""A framework that calls us may make the results, from memory of its own."""


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A row-major array on a GPU. `np.asarray` copies it to the host, and DLPack shares it."""

    memory: Memory
    shape: Shape
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"<tensorweld.DeviceArray {self.dtype}{list(self.shape)} on {self.memory.device}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes

    def item(self, *index: int) -> Any:
        return np.asarray(self).item(*index)

    def resized(self, shape: Shape) -> DeviceArray:
        """Padded or cut at the end of each axis. What padding holds is undefined."""
        array = self
        for axis, extent in enumerate(shape):
            array = array if extent == self.shape[axis] else array._with_extent(axis, extent)
        return array

    def _with_extent(self, axis: int, extent: int) -> DeviceArray:
        from tensorweld.runtime.gpu.device import Pool

        device, shape = self.memory.device, (*self.shape[:axis], extent, *self.shape[axis + 1 :])
        pool, empty, itemsize = Pool.of(device), allocator.get(), self.dtype.itemsize
        old, new = (math.prod(x[axis:]) * itemsize for x in (self.shape, shape))
        count = math.prod(shape[:axis])
        with device.active():
            if empty:
                result = empty(shape, self.dtype)
            else:
                result = DeviceArray(pool.lease(count * new), shape, self.dtype)
            if count and min(old, new):
                ends = (result.memory.pointer, new), (self.memory.pointer, old)
                pool.held.add(device.copy_rows(*ends, min(old, new), count))
                if self.memory.is_shared:  # Its owner may change it as soon as we return.
                    device.synchronize()
        return result

    def __dlpack_device__(self) -> tuple[int, int]:
        from tensorweld.runtime.gpu import dlpack

        return dlpack.place_of(self.memory.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        from tensorweld.runtime.gpu import dlpack

        if dl_device and dl_device[0] == dlpack.CPU and copy is not False:
            return np.asarray(self).__dlpack__(max_version=max_version)
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"{self} is shared only where it is, or copied to the host")
        return dlpack.export(self, stream)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device cannot be read without a copy")
        array, device = np.empty(self.shape, self.dtype), self.memory.device
        if array.size:
            with device.active():
                device.download(bytes_of(array), self.memory.pointer)
        return np.asarray(array, dtype)


def is_on_a_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray | DeviceArray):
        return isinstance(value, DeviceArray)
    place = getattr(value, "__dlpack_device__", None)
    return place is not None and place()[0] in DEVICE_TYPES.values()


def bytes_of(array: Array) -> Array:
    """A view if the array is row-major, and otherwise a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def uploaded(device: Device, array: Array, purpose: str) -> Allocation:
    from tensorweld.runtime.gpu.device import Allocation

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
