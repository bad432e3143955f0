"""What CUDA and HIP share: their drivers have the same calls under different names."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorweld.errors import DeviceError, LimitError, UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu.abi import DeviceProperties, Launch, Matmul, Solve
from tensorweld.runtime.gpu.device import (
    Device,
    Enqueue,
    Handle,
    Launcher,
    LoadedModule,
    Pointer,
    Rows,
)

if TYPE_CHECKING:
    from tensorweld.runtime.gpu.blas import Blas
    from tensorweld.runtime.gpu.graphs import Recorder
    from tensorweld.runtime.gpu.solver import Cusolver

Function = Callable[..., tuple[Any, ...]]
"""A function of the vendor's bindings. It returns a status, and then what it made."""

MAX_POINTERS = 4096 // 8
"""A kernel's parameters may take 4 KiB."""
_OUT_OF_MEMORY = 2
_EVENT_WITHOUT_TIMING = 2
SUPPORT_THREADS, _MOST_GROUPS, _WIDEST_MOVE = 256, 1 << 16, 8
_COPY_ROWS = """
extern "C" __global__ void copy_rows(
    char *to, long long to_pitch, const char *from, long long from_pitch, long long nbytes,
    long long count, long long unit) {
  const long long step = unit * gridDim.x * blockDim.x;
  long long at = unit * (blockIdx.x * blockDim.x + threadIdx.x);
  for (; at < nbytes * count; at += step) {
    char *y = to + at / nbytes * to_pitch + at % nbytes;
    const char *x = from + at / nbytes * from_pitch + at % nbytes;
    if (unit == 8) *(long long *)y = *(const long long *)x;
    else if (unit == 4) *(int *)y = *(const int *)x;
    else for (int n = 0; n < unit; n++) y[n] = x[n];
  }
}
"""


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
    synchronize_all: Function
    new_event: Function
    record_event: Function
    wait_for_event: Function
    destroy_event: Function
    instantiate: Function
    launch_graph: Function
    destroy_graph: Function
    destroy_instance: Function


class StreamDevice(Device):
    """Its queue is a stream of its own, and a pointer is an address."""

    solver: Cusolver | None = None

    def __init__(
        self,
        properties: DeviceProperties,
        driver: Driver,
        number: int,
        streams: tuple[Handle, Handle],
        blas: Blas | None,
    ) -> None:
        super().__init__(properties)
        self.driver, self.number, self.blas = driver, number, blas
        self.stream, self.capture_stream = streams

    @abstractmethod
    def recorder(self) -> Recorder: ...

    def order(self, first: Handle, then: Handle) -> None:
        """What one stream is given from now on waits for what the other has been given."""
        event = checked(self.driver.new_event, _EVENT_WITHOUT_TIMING)
        try:
            checked(self.driver.record_event, event, first)
            checked(self.driver.wait_for_event, then, event, 0)
        finally:
            self.driver.destroy_event(event)  # The driver keeps it until it has happened.

    @contextlib.contextmanager
    def behind(self, stream: Handle) -> Iterator[None]:
        """What is enqueued meanwhile is ordered as if it were in another library's stream."""
        with self.active():
            self.order(stream, self.stream)
            try:
                yield
            finally:
                self.order(self.stream, stream)

    def copy_rows(self, destination: Rows, source: Rows, nbytes: int, count: int) -> object:
        unit = math.gcd(_WIDEST_MOVE, nbytes, *destination, *source)
        code, size = self.support_code(_COPY_ROWS), nbytes // unit * count
        sizes = min(-(-size // SUPPORT_THREADS), _MOST_GROUPS), SUPPORT_THREADS
        self.launch(
            code, "copy_rows", sizes, self.stream, *destination, *source, nbytes, count, unit
        )
        return code

    def support_code(self, source: str) -> LoadedModule:
        """Kernels of the runtime's own, which are loaded for as long as something holds them."""
        with self.loading:
            code: LoadedModule = self.shared.get(source) or LoadedModule(self, source, True)
            self.shared[source] = code
        return code

    def launch(
        self, code: LoadedModule, name: str, sizes: tuple[int, int], stream: Handle, *words: int
    ) -> None:
        """A support kernel on so many workgroups and threads. Each argument has 64 bits."""
        kernel = checked(self.driver.find_kernel, code.module, name.encode())
        values = (ctypes.c_uint64 * len(words))(*words)
        addresses = [ctypes.addressof(values) + 8 * at for at in range(len(words))]
        parameters = (ctypes.c_uint64 * len(words))(*addresses)
        where = 0, stream, ctypes.addressof(parameters), self.driver.no_extra
        checked(self.driver.launch, kernel, sizes[0], 1, 1, sizes[1], 1, 1, *where)

    def allocate(self, nbytes: int) -> Pointer:
        return int(checked(self.driver.allocate, nbytes))

    def free(self, pointer: Pointer) -> None:
        checked(self.driver.free, pointer)

    def sub_buffer(self, pointer: Pointer, offset: int, nbytes: int) -> Pointer:
        return pointer + offset

    def upload(self, destination: Pointer, source: Array) -> None:
        checked(self.driver.upload, destination, source.ctypes.data, source.size, self.stream)

    def download(self, destination: Array, source: Pointer) -> None:
        address, nbytes = destination.ctypes.data, destination.size
        try:
            checked(self.driver.download, address, source, nbytes, self.stream)
        finally:  # Even an interrupt must not leave the device writing to memory that is freed.
            self.synchronize()

    def copy(
        self, destination: Pointer, source: Pointer, nbytes: int, stream: Handle = None
    ) -> None:
        stream = self.stream if stream is None else stream
        checked(self.driver.copy, destination, source, nbytes, stream)

    def synchronize(self) -> None:
        checked(self.driver.synchronize, self.stream)

    def synchronize_all(self) -> None:
        checked(self.driver.synchronize_all)

    def load(self, binary: bytes) -> Handle:
        return checked(self.driver.load, binary)

    def unload(self, module: Handle) -> None:
        checked(self.driver.unload, module)

    def launcher(self, module: Handle, views: int) -> Launcher:
        return _Launcher(self, module, views)


class _Launcher(Launcher):
    """A launch takes the address of each argument's value, which for a view is in one table.

    So nothing is packed again when a view gets other memory.
    """

    def __init__(self, device: StreamDevice, module: Handle, views: int) -> None:
        self._device, driver = device, device.driver
        self._table = (ctypes.c_uint64 * views)()
        self._kernel = functools.cache(lambda name: checked(driver.find_kernel, module, name))
        self._packed: dict[Launch, tuple[Any, Any]] = {}

    def set_buffer(self, view: int, pointer: Pointer) -> None:
        self._table[view] = pointer or 0

    def bind(self, launch: Launch) -> Enqueue:
        if launch not in self._packed:
            integers = (ctypes.c_int32 * len(launch.integers))(*launch.integers)
            addresses = [ctypes.addressof(self._table) + 8 * view for view in launch.views]
            addresses += [ctypes.addressof(integers) + 4 * at for at in range(len(integers))]
            self._packed[launch] = (ctypes.c_uint64 * len(addresses))(*addresses), integers
        kernel, parameters = self._kernel(launch.kernel.encode()), self._packed[launch][0]
        driver, queue = self._device.driver, self._device.stream
        before = kernel, *launch.groups, *launch.workgroup, 0
        after = ctypes.addressof(parameters), driver.no_extra

        def enqueue(stream: Handle) -> None:
            if int(
                status := driver.launch(*before, queue if stream is None else stream, *after)[0]
            ):
                raise failure(f"the launch of {launch.label or launch.kernel}", status)

        return enqueue

    def bind_matmul(self, matmul: Matmul, workspace_bytes: int) -> Enqueue:
        if not self._device.blas:
            return super().bind_matmul(matmul, workspace_bytes)
        multiply, table = self._device.blas.plan(matmul, workspace_bytes), self._table
        queue = self._device.stream
        return lambda stream: multiply(
            [table[view] for view in matmul.views], int(queue if stream is None else stream)
        )

    def bind_solve(self, solve: Solve, nbytes: Sequence[int]) -> tuple[Enqueue, bool]:
        if not self._device.solver:
            return super().bind_solve(solve, nbytes)
        plan, table = self._device.solver.plan(self._device, solve, nbytes), self._table
        queue = self._device.stream

        def enqueue(stream: Handle) -> None:
            plan.enqueue([table[view] for view in solve.views], queue if stream is None else stream)

        return enqueue, plan.can_record
