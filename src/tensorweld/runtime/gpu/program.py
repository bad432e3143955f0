"""A program loaded on a device, ready to be called."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from tensorweld.errors import ArgumentError, Error
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import DeviceArray, allocator, bytes_of
from tensorweld.runtime.gpu.constants import load_constants
from tensorweld.runtime.gpu.device import (
    Allocation,
    Device,
    Lease,
    LoadedModule,
    Memory,
    Pointer,
    Pool,
)
from tensorweld.runtime.gpu.executor import KEPT_GRAPHS, Action, Executor, Stopwatch
from tensorweld.runtime.gpu.graphs import Graph
from tensorweld.runtime.gpu.streams import StreamDevice

Argument = Array | DeviceArray
Addresses = tuple[int | None, ...]


class _Call(NamedTuple):
    executor: Executor
    actions: list[Action]
    graphs: dict[Addresses, Graph]
    """Those that are the whole program, and may be replayed in another library's stream."""


class LoadedDeviceProgram:
    """Takes one array for each parameter and returns one for each result, from any thread.

    A `DeviceArray` is read where it is. If any argument is one, so is every result, and the call
    waits for the device only if it reads memory that is the host's or another library's.
    """

    def __init__(self, device: Device, program: abi.DeviceProgram) -> None:
        self.device, self.program, self.stats = device, program, program.stats
        self._donors = dict(program.aliases)
        self._param_bytes = [type_.nbytes for type_ in program.param_types]
        self._views_of: dict[int, list[int]] = {}
        for at in abi.views_of(program.commands):
            if (view := program.views[at]).storage is abi.Storage.ARGUMENT and view.nbytes:
                self._views_of.setdefault(view.position, []).append(at)
        # The queue runs one call at a time, so a second arena would buy nothing. But a callback
        # may call this program again, or wait for a thread that does.
        self._call_lock = contextlib.nullcontext() if program.host_functions else threading.Lock()
        self._idle: deque[_Call] = device.new_free_list()
        self._free: dict[int, deque[Allocation]] = defaultdict(device.new_free_list)
        """By the position of an argument or a result."""
        self._pool, self._guest = Pool.of(device), 0
        # The solver's workspace is shared by all programs, so its calls stay in our own queue.
        self._needs_queue = any(
            isinstance(x, abi.Solve) for x in abi.all_commands(program.commands)
        )
        with device.active():
            source = program.source
            self._code = (
                LoadedModule(device, source, program.flushes_subnormals) if source else None
            )
            executor = functools.cache(lambda: Executor(device, program, self._code))
            self._constants = load_constants(device, program, executor)
            self._idle.append(self._new_call(executor()))

    def __call__(self, *arguments: Argument) -> tuple[Argument, ...]:
        return self.run(arguments)

    def run(
        self, arguments: Sequence[Argument], stopwatch: Stopwatch | None = None
    ) -> tuple[Argument, ...]:
        self._check(arguments)
        resident = [x.memory for x in arguments if isinstance(x, DeviceArray)]
        count, types = len(arguments), self.program.result_types
        held: dict[int, Memory] = {}
        sent: list[Array] = []
        empty = allocator.get() if resident else None
        with self._calling() as call:
            self._send(arguments, resident, held, sent)
            for at, type_ in enumerate(types):
                if at in self._donors:
                    held[count + at] = held[self._donors[at]]
                elif empty:
                    held[count + at] = empty(type_.shape, type_.dtype.numpy).memory
                else:
                    held[count + at] = self._lease(count + at, type_.nbytes, f"result {at}")
            self._launch(call, {at: x.pointer for at, x in held.items()}, stopwatch)
            if sent or any(memory.is_shared for memory in resident):
                self.device.synchronize()
            results = (
                DeviceArray(held[at], type_.shape, type_.dtype.numpy)
                for at, type_ in enumerate(types, count)
            )
            if resident:
                return tuple(results)
            return tuple(self._fetch(at, x, arguments) for at, x in enumerate(results))

    def enqueue(self, stream: int, addresses: Addresses) -> None:
        """Start as if in another library's stream, which the host does not wait for.

        There is an address for each parameter and then for each result. They are not checked.
        """
        device = cast(StreamDevice, self.device)
        with self._calling() as call:
            if stream != self._guest:
                if call.graphs:  # The last stream may still be using the arena.
                    device.order(self._guest, device.stream)
                    call.graphs.clear()
                self._guest = stream
            if graph := call.graphs.get(addresses):
                graph.replay(stream)
                return
            with device.behind(stream):
                done = self._launch(call, addresses, None)
            if len(done) == 1 and isinstance(done[0], Graph) and not self._needs_queue:
                if len(call.graphs) >= KEPT_GRAPHS:
                    call.graphs.clear()
                call.graphs[addresses] = done[0]

    def run_on(self, buffers: Sequence[DeviceArray]) -> None:
        """On a buffer for each parameter and then for each result, which are not checked."""
        with self._calling() as call:
            self._launch(call, [x.memory.pointer for x in buffers], None)
            self.device.synchronize()

    def wait(self) -> None:
        with self.device.active():
            self.device.synchronize()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[_Call]:
        with self.device.active(), self._call_lock:
            try:
                call = self._idle.pop()
            except IndexError:
                call = self._new_call(Executor(self.device, self.program, self._code))
            try:
                yield call
            except BaseException:
                with contextlib.suppress(Error):  # The queue may still be reading the arguments.
                    self.device.synchronize()
                raise
            finally:
                self._idle.append(call)

    def _new_call(self, executor: Executor) -> _Call:
        for view, (_, memory) in self._constants.items():
            executor.set_buffer(view, memory.pointer)
        return _Call(executor, executor.prepare(self.program.commands, records=True), {})

    def _check(self, arguments: Sequence[Argument]) -> None:
        types = self.program.param_types
        if len(arguments) != len(types):
            raise ArgumentError(f"expected {len(types)} arguments, not {len(arguments)}")
        for at, (x, nbytes) in enumerate(zip(arguments, self._param_bytes)):
            if not isinstance(x, (np.ndarray, DeviceArray)) or x.nbytes != nbytes:
                raise ArgumentError(f"argument {at} must be an array of {types[at]}")
            if isinstance(x, DeviceArray) and x.memory.device is not self.device:
                raise ArgumentError(f"argument {at} is on {x.memory.device}, not on {self.device}")

    def _launch(
        self,
        call: _Call,
        pointers: Sequence[Pointer] | Mapping[int, Pointer],
        stopwatch: Stopwatch | None,
    ) -> list[object]:
        """What each action gave, which for a replay is its graph."""
        executor = call.executor
        for position, views in self._views_of.items():
            for view in views:
                executor.set_buffer(view, pointers[position])
        actions = executor.prepare(self.program.commands, stopwatch) if stopwatch else call.actions
        return [action() for action in actions]

    def _send(
        self,
        arguments: Sequence[Argument],
        resident: Sequence[Memory],
        held: dict[int, Memory],
        sent: list[Array],
    ) -> None:
        """Put the arguments on the device. `sent` gets the bytes that the queue has yet to read."""
        device, donated = self.device, set(self._donors.values())
        overlapping = _overlapping(resident) if donated else set()
        for at, x in enumerate(arguments):
            if not isinstance(x, DeviceArray):
                if at in self._views_of or at in donated:
                    held[at] = self._lease(at, x.nbytes, f"argument {at}")
                    if x.nbytes:
                        sent.append(bytes_of(x))
                        device.upload(held[at].pointer, sent[-1])
            elif at in donated and x.memory in overlapping:
                if empty := allocator.get():
                    held[at] = empty(x.shape, x.dtype).memory
                else:
                    held[at] = self._lease(at, x.nbytes, f"a copy of argument {at}")
                device.copy(held[at].pointer, x.memory.pointer, x.nbytes)
            else:
                held[at] = x.memory

    def _lease(self, position: int, nbytes: int, purpose: str) -> Memory:
        return Lease(self.device, self._free[position], nbytes, purpose)

    def _fetch(self, at: int, result: DeviceArray, arguments: Sequence[Argument]) -> Array:
        shape, dtype = result.shape, result.dtype
        spare = _spare_bytes(arguments, self._donors[at]) if at in self._donors else None
        array = np.empty(shape, dtype) if spare is None else np.ndarray(shape, dtype, spare)
        if array.size:
            self.device.download(bytes_of(array), result.memory.pointer)
        return array


def _overlapping(memories: Sequence[Memory]) -> set[Memory]:
    """Those that share bytes with another. An OpenCL buffer shares them only with itself."""
    spans = (
        (x.pointer, x.nbytes, x) if isinstance(x.pointer, int) else (id(x.pointer), 1, x)
        for x in memories
        if x.nbytes
    )
    found, end, furthest = set[Memory](), 0, None
    for start, nbytes, memory in sorted(spans, key=lambda span: span[0]):
        if furthest and start < end:
            found |= {furthest, memory}
        if start + nbytes > end:
            end, furthest = start + nbytes, memory
    return found


def _spare_bytes(arguments: Sequence[Argument], donor: int) -> Array | None:
    """A donated array takes its result, as on the CPU, unless writing to it would do harm."""
    array = np.asarray(arguments[donor])
    others = (x for at, x in enumerate(arguments) if at != donor and isinstance(x, np.ndarray))
    is_free = array.flags.carray and not any(np.may_share_memory(array, x) for x in others)
    return bytes_of(array) if is_free else None
