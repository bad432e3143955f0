"""A program loaded on a device, ready to be called."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.errors import ArgumentError, Error
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import DeviceArray, bytes_of
from tensorweld.runtime.gpu.constants import load_constants
from tensorweld.runtime.gpu.device import Allocation, Device, Lease, LoadedModule, Memory
from tensorweld.runtime.gpu.executor import Action, Executor, Stopwatch, perform

Argument = Array | DeviceArray


class _Call(NamedTuple):
    executor: Executor
    actions: list[Action]


class LoadedDeviceProgram:
    """Takes one array for each parameter and returns one for each result, from any thread.

    A `DeviceArray` is read where it is. If any argument is one, so is every result, and the call
    waits for the device only if it reads memory that is the host's or another library's.
    """

    def __init__(self, device: Device, program: abi.DeviceProgram) -> None:
        self.device, self.program, self.stats = device, program, program.stats
        self._donors = dict(program.aliases)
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
        with self._calling() as call:
            self._send(arguments, resident, held, sent)
            for at, type_ in enumerate(types):
                if at in self._donors:
                    held[count + at] = held[self._donors[at]]
                else:
                    held[count + at] = self._lease(count + at, type_.nbytes, f"result {at}")
            self._launch(call, held, stopwatch)
            if sent or any(memory.is_shared for memory in resident):
                self.device.synchronize()
            results = (
                DeviceArray(held[at], type_.shape, type_.dtype.numpy)
                for at, type_ in enumerate(types, count)
            )
            if resident:
                return tuple(results)
            return tuple(self._fetch(at, x, arguments) for at, x in enumerate(results))

    def enqueue(self, buffers: Sequence[Memory]) -> None:
        """Start on a buffer for each parameter and then for each result, which are not checked."""
        with self._calling() as call:
            self._launch(call, dict(enumerate(buffers)), None)

    def run_on(self, buffers: Sequence[DeviceArray]) -> None:
        """`enqueue`, and wait."""
        self.enqueue([x.memory for x in buffers])
        self.wait()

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
        return _Call(executor, executor.prepare(self.program.commands, records=True))

    def _check(self, arguments: Sequence[Argument]) -> None:
        types = self.program.param_types
        if len(arguments) != len(types):
            raise ArgumentError(f"expected {len(types)} arguments, not {len(arguments)}")
        for at, (x, type_) in enumerate(zip(arguments, types)):
            if not isinstance(x, np.ndarray | DeviceArray) or x.nbytes != type_.nbytes:
                raise ArgumentError(f"argument {at} must be an array of {type_}")
            if isinstance(x, DeviceArray) and x.memory.device is not self.device:
                raise ArgumentError(f"argument {at} is on {x.memory.device}, not on {self.device}")

    def _launch(self, call: _Call, held: dict[int, Memory], stopwatch: Stopwatch | None) -> None:
        executor = call.executor
        for position, views in self._views_of.items():
            for view in views:
                executor.set_buffer(view, held[position].pointer)
        perform(executor.prepare(self.program.commands, stopwatch) if stopwatch else call.actions)

    def _send(
        self,
        arguments: Sequence[Argument],
        resident: Sequence[Memory],
        held: dict[int, Memory],
        sent: list[Array],
    ) -> None:
        """Put the arguments on the device. `sent` gets the bytes that the queue has yet to read."""
        device, donated = self.device, set(self._donors.values())
        for at, x in enumerate(arguments):
            if not isinstance(x, DeviceArray):
                if at in self._views_of or at in donated:
                    held[at] = self._lease(at, x.nbytes, f"argument {at}")
                    if x.nbytes:
                        sent.append(bytes_of(x))
                        device.upload(held[at].pointer, sent[-1])
            elif at in donated and x.nbytes and sum(map(x.memory.overlaps, resident)) > 1:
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


def _spare_bytes(arguments: Sequence[Argument], donor: int) -> Array | None:
    """A donated array takes its result, as on the CPU, unless writing to it would do harm."""
    array = np.asarray(arguments[donor])
    others = (x for at, x in enumerate(arguments) if at != donor and isinstance(x, np.ndarray))
    is_free = array.flags.carray and not any(np.may_share_memory(array, x) for x in others)
    return bytes_of(array) if is_free else None
