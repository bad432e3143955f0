"""What CUDA and HIP share: their drivers have the same calls under different names."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorweld.errors import DeviceError, LimitError, UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu.abi import DeviceProperties, Launch
from tensorweld.runtime.gpu.device import Device, Handle, Launcher, Pointer

Function = Callable[..., tuple[Any, ...]]
"""A function of the vendor's bindings. It returns a status, and then what it made."""

MAX_POINTERS = 4096 // 8
"""A kernel's parameters may take 4 KiB."""
_OUT_OF_MEMORY = 2


def checked(function: Function, *arguments: Any) -> Any:
    """What the function made: nothing, one thing or a list."""
    status, *made = function(*arguments)
    if int(status):
        raise failure(function.__name__, status)
    return made[0] if len(made) == 1 else made


def failure(doing: str, status: Any) -> DeviceError | LimitError:
    message = f"{doing} failed with {status.name}"
    if int(status) == _OUT_OF_MEMORY:
        return LimitError(f"the device is out of memory: {message}")
    return DeviceError(message)


@contextlib.contextmanager
def needing(target: str, what: str) -> Iterator[None]:
    """The bindings load a library at its first call, and raise `RuntimeError` if they cannot."""
    try:
        yield
    except (RuntimeError, DeviceError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"the target '{target}' needs {what}: {cause}") from None


@dataclass(frozen=True)
class Driver:
    allocate: Function
    free: Function
    upload: Function
    download: Function
    copy: Function
    synchronize: Function
    load: Function
    unload: Function
    find_kernel: Function
    launch: Function
    no_extra: object
    """How the bindings spell a null `extra` for a launch."""


class StreamDevice(Device):
    """Its queue is a stream of its own, and a pointer is an address."""

    def __init__(self, properties: DeviceProperties, driver: Driver, stream: Handle) -> None:
        super().__init__(properties)
        self._driver, self._stream = driver, stream

    def allocate(self, nbytes: int) -> Pointer:
        return int(checked(self._driver.allocate, nbytes))

    def free(self, pointer: Pointer) -> None:
        checked(self._driver.free, pointer)

    def sub_buffer(self, pointer: Pointer, offset: int, nbytes: int) -> Pointer:
        return pointer + offset

    def upload(self, destination: Pointer, source: Array) -> None:
        checked(self._driver.upload, destination, source.ctypes.data, source.size, self._stream)

    def download(self, destination: Array, source: Pointer) -> None:
        address, nbytes = destination.ctypes.data, destination.size
        try:
            checked(self._driver.download, address, source, nbytes, self._stream)
        finally:  # Even an interrupt must not leave the device writing to memory that is freed.
            self.synchronize()

    def copy(self, destination: Pointer, source: Pointer, nbytes: int) -> None:
        checked(self._driver.copy, destination, source, nbytes, self._stream)

    def synchronize(self) -> None:
        checked(self._driver.synchronize, self._stream)

    def load(self, binary: bytes) -> Handle:
        return checked(self._driver.load, binary)

    def unload(self, module: Handle) -> None:
        checked(self._driver.unload, module)

    def launcher(self, module: Handle, views: int) -> Launcher:
        return _Launcher(self._driver, self._stream, module, views)


class _Launcher(Launcher):
    """A launch takes the address of each argument's value, which for a view is in one table.

    So nothing is packed again when a view gets other memory.
    """

    def __init__(self, driver: Driver, stream: Handle, module: Handle, views: int) -> None:
        self._driver, self._stream = driver, stream
        self._table = (ctypes.c_uint64 * views)()
        self._kernel = functools.cache(lambda name: checked(driver.find_kernel, module, name))
        self._packed: dict[Launch, tuple[Any, Any]] = {}

    def set_buffer(self, view: int, pointer: Pointer) -> None:
        self._table[view] = pointer or 0

    def bind(self, launch: Launch) -> Callable[[], object]:
        if launch not in self._packed:
            integers = (ctypes.c_int32 * len(launch.integers))(*launch.integers)
            addresses = [ctypes.addressof(self._table) + 8 * view for view in launch.views]
            addresses += [ctypes.addressof(integers) + 4 * at for at in range(len(integers))]
            self._packed[launch] = (ctypes.c_uint64 * len(addresses))(*addresses), integers
        kernel, parameters = self._kernel(launch.kernel.encode()), self._packed[launch][0]
        where = 0, self._stream, ctypes.addressof(parameters), self._driver.no_extra
        start, arguments = self._driver.launch, (kernel, *launch.groups, *launch.workgroup, *where)

        def enqueue() -> None:
            if int(status := start(*arguments)[0]):
                raise failure(f"the launch of {launch.label or launch.kernel}", status)

        return enqueue
