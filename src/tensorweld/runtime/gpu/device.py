"""What the executor needs from a driver, and the memory and code that it holds on a device."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from tensorweld.errors import ArgumentError, DeviceError, LimitError
from tensorweld.ir.types import Array
from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.cache_keys import cache_key, cache_put
from tensorweld.runtime.gpu.abi import DeviceProperties, Launch, Matmul, Solve

DEVICE_VARIABLE = "TENSORWELD_DEVICE"
_MOST_FREE = 4

Pointer = Any
"""Device memory as the driver names it; None for none."""
Handle = Any
Rows = tuple[Pointer, int]
"""Memory, and the bytes from one row's start to the next."""
Enqueue = Callable[[Handle], object]
"""Puts some work in a recorder's stream or, given None, in the device's queue."""


class Launcher(ABC):
    """Kernels whose arguments are packed once. They follow each view's memory from call to call."""

    @abstractmethod
    def set_buffer(self, view: int, pointer: Pointer) -> None: ...

    @abstractmethod
    def bind(self, launch: Launch) -> Enqueue: ...

    def bind_matmul(self, matmul: Matmul, workspace_bytes: int) -> Enqueue:
        raise DeviceError("the device has no library for matrix products")

    def bind_solve(self, solve: Solve, nbytes: Sequence[int]) -> tuple[Enqueue, bool]:
        """Given the size of each view. It says too whether the call can be recorded."""
        raise DeviceError("the device has no library for factorizations")


class Device(ABC):
    """One device with one queue, which runs commands in order. Any thread may use it.

    The abstract methods are called only inside `with device.active()`.
    """

    def __init__(self, properties: DeviceProperties) -> None:
        self.properties = properties
        self.used_bytes = 0
        self.shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        """Read-only memory by what it holds, for as long as a program uses it."""
        self.loading = threading.RLock()
        """Held while `shared` is filled."""
        self._free_lists: weakref.WeakValueDictionary[int, deque[Any]] = (
            weakref.WeakValueDictionary()
        )
        self._accounts = threading.RLock()
        self._process = os.getpid()
        self._releases: deque[Callable[[], None]] = deque()
        self._undisturbed = threading.Lock()

    def __str__(self) -> str:
        return f"the {self.properties.dialect} device {self.properties.name!r}"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Directs this thread's calls to the device, and turns the driver's errors into ours."""
        if os.getpid() != self._process:
            raise DeviceError(f"{self} was opened before a fork: start processes with 'spawn'")
        with self._entered():
            yield

    def account(self, nbytes: int) -> None:
        with self._accounts:
            self.used_bytes += nbytes

    def new_free_list(self) -> deque[Any]:
        """A list of idle objects, kept only to save time. It is emptied if memory runs out."""
        free_list: deque[Any] = deque()
        with self._accounts:
            self._free_lists[id(free_list)] = free_list
        return free_list

    def make_room(self) -> None:
        with self._accounts:
            kept = list(self._free_lists.values())
        for free_list in kept:
            free_list.clear()
        gc.collect()  # Programs that were dropped may still hold memory through cycles.

    def release_with(self, owner: object, release: Callable[[], None]) -> None:
        """Call `release` when the owner has been dropped and the queue is empty."""

        def finalize() -> None:
            self._releases.append(release)
            self._release_pending()

        weakref.finalize(owner, finalize).atexit = False

    def _release_pending(self) -> None:
        while self._releases and self._undisturbed.acquire(blocking=False):
            # A device that has failed, or is another process's, has nothing left to give back.
            try:
                with contextlib.suppress(DeviceError, IndexError):
                    release = self._releases.popleft()
                    with self.active():
                        self.synchronize()
                        release()
            finally:
                self._undisturbed.release()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Puts off releases, which wait for the whole device and so would spoil a recording."""
        try:
            with self._undisturbed:
                yield
        finally:
            self._release_pending()

    @abstractmethod
    def _entered(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> Pointer:
        """Raises `LimitError` if there is no room."""

    @abstractmethod
    def free(self, pointer: Pointer) -> None: ...

    @abstractmethod
    def sub_buffer(self, pointer: Pointer, offset: int, nbytes: int) -> Pointer:
        """A range of an allocation, valid for as long as that is."""

    @abstractmethod
    def upload(self, destination: Pointer, source: Array) -> None:
        """The array is contiguous bytes, which must not change until the queue has been awaited."""

    @abstractmethod
    def download(self, destination: Array, source: Pointer) -> None:
        """Fills the array, which is contiguous bytes, after all that is in the queue."""

    @abstractmethod
    def copy(
        self, destination: Pointer, source: Pointer, nbytes: int, stream: Handle = None
    ) -> None: ...

    @abstractmethod
    def copy_rows(self, destination: Rows, source: Rows, nbytes: int, count: int) -> object:
        """So many bytes of each row. It gives whatever is worth keeping for the next time."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the queue is empty."""

    def synchronize_all(self) -> None:  # noqa: B027
        """Wait for other libraries' work too, if memory can be shared with them."""

    @abstractmethod
    def build(self, source: str, flushes_subnormals: bool) -> tuple[Handle, bytes | None]:
        """A loaded module, and the binary that `load` makes it from, if that is worth keeping."""

    @abstractmethod
    def load(self, binary: bytes) -> Handle: ...

    @abstractmethod
    def unload(self, module: Handle) -> None: ...

    @abstractmethod
    def launcher(self, module: Handle, views: int) -> Launcher: ...


def sized(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 1 << 30 else f"{nbytes / 2**20:.1f} MiB"


class Memory:
    """Bytes on a device, which stay valid while this holds their owner."""

    def __init__(self, device: Device, pointer: Pointer, nbytes: int, owner: object = None) -> None:
        self.device, self.pointer, self.nbytes, self.owner = device, pointer, nbytes, owner
        self.is_shared = False
        """Another library has it too, and may use it in a stream of its own."""


class Allocation(Memory):
    """Device memory, which is freed when this is dropped."""

    def __init__(self, device: Device, nbytes: int, purpose: str) -> None:
        super().__init__(device, None, nbytes)
        if not nbytes:
            return
        try:
            self.pointer = pointer = self._allocate(purpose)
        except LimitError:
            device.make_room()
            self.pointer = pointer = self._allocate(purpose)
        device.account(nbytes)

        def release() -> None:
            device.account(-nbytes)
            device.synchronize_all()
            device.free(pointer)

        device.release_with(self, release)

    def _allocate(self, purpose: str) -> Pointer:
        device, limits = self.device, self.device.properties
        cause = f"{sized(device.used_bytes)} of its {sized(limits.memory_bytes)} are ours already"
        if self.nbytes > limits.max_allocation:
            cause = f"it allocates at most {sized(limits.max_allocation)} at once"
        # OpenCL drivers hand out memory that they do not have, and fail when it is first used.
        elif device.used_bytes + self.nbytes <= limits.memory_bytes:
            with contextlib.suppress(LimitError):
                return device.allocate(self.nbytes)
        raise LimitError(f"{device} is out of memory for {purpose} ({sized(self.nbytes)}): {cause}")


class Lease(Memory):
    """An allocation that goes back to its free list when this is dropped.

    So a repeated call allocates nothing, and sees addresses that it has a recording for. One queue
    runs everything, so the memory may be reused while work on it is still pending.
    """

    def __init__(
        self,
        device: Device,
        free_list: deque[Allocation],
        nbytes: int,
        purpose: str,
        spare: int = 0,
    ) -> None:
        try:
            allocation = free_list.pop()
        except IndexError:
            allocation = Allocation(device, nbytes + spare, purpose)
        if allocation.is_shared:
            with device.undisturbed():
                device.synchronize_all()
        super().__init__(device, allocation.pointer, nbytes, allocation)
        self._allocation, self._free_list = allocation, weakref.ref(free_list)

    def __del__(self) -> None:
        free_list = self._free_list() if hasattr(self, "_free_list") else None
        if free_list is not None and len(free_list) < _MOST_FREE:
            self._allocation.is_shared = self.is_shared
            free_list.append(self._allocation)


class Pool:
    """Memory for arrays whose sizes vary, in powers of two. Programs keep their device's alive."""

    def __init__(self, device: Device) -> None:
        self._device, self.held = device, set[object]()
        self._free: dict[int, deque[Allocation]] = defaultdict(device.new_free_list)

    @staticmethod
    def of(device: Device) -> Pool:
        with device.loading:
            pool: Pool = device.shared.get(Pool) or device.shared.setdefault(Pool, Pool(device))
        return pool

    def lease(self, nbytes: int) -> Memory:
        size = 1 << max(nbytes - 1, 0).bit_length()
        return Lease(self._device, self._free[size], nbytes, "an array", size - nbytes)


class LoadedModule:
    """Source as a loaded module, which is unloaded when this is dropped."""

    def __init__(self, device: Device, source: str, flushes_subnormals: bool) -> None:
        key = cache_key("device code", repr((device.properties, flushes_subnormals)), source)
        module = None
        if binary := ObjectCache.default().get(key):
            with contextlib.suppress(DeviceError):  # A driver may refuse what it once made.
                module = device.load(binary)
        if module is None:
            module, binary = device.build(source, flushes_subnormals)
            if binary:
                cache_put(key, binary)
        self.module = module
        device.release_with(self, lambda: device.unload(module))


def choose_device(names: Sequence[str], wanted: str, kind: str) -> int:
    """`wanted` is a number or a part of a name. If it is empty, the first device is taken."""
    if wanted.isdecimal():
        matches = [at for at in range(len(names)) if str(at) == wanted]
    else:
        matches = [at for at, name in enumerate(names) if wanted.casefold() in name.casefold()]
    if not matches:
        listed = ", ".join(f"{at} ({name})" for at, name in enumerate(names))
        raise ArgumentError(
            f"{DEVICE_VARIABLE}={wanted} names none of the {kind} devices: {listed}"
        )
    return matches[0]


def build_failure(device: object, log: str) -> DeviceError:
    lines = [line for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()] or lines
    return DeviceError("\n".join([f"the kernels do not compile for {device}:", *errors[:10]]))
