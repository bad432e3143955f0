"""A program loaded on a device, ready to be called."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from tensorweld.errors import ArgumentError, Error
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import DeviceArray, bytes_of
from tensorweld.runtime.gpu.constants import load_constants
from tensorweld.runtime.gpu.device import Allocation, Device, LoadedModule
from tensorweld.runtime.gpu.executor import Action, Executor, Stopwatch

Argument = Array | DeviceArray


class _Call:
    """An executor, with memory for the arguments that come from the host and for the results."""

    def __init__(self, executor: Executor, actions: list[Action]) -> None:
        self.executor, self.actions = executor, actions
        self.staged: dict[int, Allocation] = {}


class LoadedDeviceProgram:
    """Takes one array for each parameter and returns one for each result, from any thread.

    A `DeviceArray` is read where it is. If it is donated, the result that takes its view is a
    `DeviceArray` too; all other results are copied to the host.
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
        self,
        arguments: Sequence[Argument],
        stopwatch: Stopwatch | None = None,
        fetches: bool = True,
    ) -> tuple[Argument, ...]:
        """Unless it `fetches` them it returns no results, so only the device's work takes time."""
        self._check(arguments)
        held: dict[int, Allocation] = {}
        with self._calling() as call:
            self._run(call, arguments, held, stopwatch)
            fetched = range(len(self.program.result_types) if fetches else 0)
            return tuple(self._receive(at, held, arguments) for at in fetched)

    def run_on(self, buffers: Sequence[DeviceArray]) -> None:
        """Run on a buffer for each parameter and then for each result, which are not checked."""
        with self._calling() as call:
            self._launch(call, dict(enumerate(x.memory for x in buffers)), None)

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
                with contextlib.suppress(Error):  # Nothing may be freed while kernels use it.
                    self.device.synchronize()
                raise
            finally:
                self._idle.append(call)

    def _new_call(self, executor: Executor) -> _Call:
        for view, (_, memory) in self._constants.items():
            executor.set_buffer(view, memory.pointer)
        return _Call(executor, executor.prepare(self.program.commands))

    def _check(self, arguments: Sequence[Argument]) -> None:
        types = self.program.param_types
        if len(arguments) != len(types):
            raise ArgumentError(f"expected {len(types)} arguments, not {len(arguments)}")
        for at, (x, type_) in enumerate(zip(arguments, types)):
            if not isinstance(x, np.ndarray | DeviceArray) or x.nbytes != type_.nbytes:
                raise ArgumentError(f"argument {at} must be an array of {type_}")
            if isinstance(x, DeviceArray) and x.memory.device is not self.device:
                raise ArgumentError(f"argument {at} is on {x.memory.device}, not on {self.device}")

    def _run(
        self,
        call: _Call,
        arguments: Sequence[Argument],
        held: dict[int, Allocation],
        stopwatch: Stopwatch | None,
    ) -> None:
        """`held` gets the memory of each argument and result, and outlives the queue's work."""
        count = len(arguments)
        sent = self._send(call, arguments, held)
        for at, type_ in enumerate(self.program.result_types):
            if at in self._donors:
                held[count + at] = held[self._donors[at]]
            else:
                held[count + at] = self._staged(call, count + at, type_.nbytes, f"result {at}")
        self._launch(call, held, stopwatch)
        sent.clear()

    def _launch(
        self, call: _Call, held: dict[int, Allocation], stopwatch: Stopwatch | None
    ) -> None:
        executor = call.executor
        for position, views in self._views_of.items():
            for view in views:
                executor.set_buffer(view, held[position].pointer)
        executor.run(
            executor.prepare(self.program.commands, stopwatch) if stopwatch else call.actions
        )
        self.device.synchronize()

    def _send(
        self, call: _Call, arguments: Sequence[Argument], held: dict[int, Allocation]
    ) -> list[Array]:
        """Put the arguments on the device. Returns the bytes that the queue has yet to read."""
        device, donated, sent = self.device, set(self._donors.values()), []
        resident = [x.memory for x in arguments if isinstance(x, DeviceArray)]
        has_repeats = len(set(resident)) < len(resident)
        for at, x in enumerate(arguments):
            if not isinstance(x, DeviceArray):
                if at in self._views_of or at in donated:
                    held[at] = self._staged(call, at, x.nbytes, f"argument {at}")
                    if x.nbytes:
                        sent.append(bytes_of(x))
                        device.upload(held[at].pointer, sent[-1])
            elif at in donated and has_repeats and x.nbytes and resident.count(x.memory) > 1:
                held[at] = Allocation(device, x.nbytes, f"a copy of argument {at}")
                device.copy(held[at].pointer, x.memory.pointer, x.nbytes)
            else:
                held[at] = x.memory
        return sent

    def _staged(self, call: _Call, position: int, nbytes: int, purpose: str) -> Allocation:
        if position not in call.staged:
            call.staged[position] = Allocation(self.device, nbytes, purpose)
        return call.staged[position]

    def _receive(
        self, result: int, held: dict[int, Allocation], arguments: Sequence[Argument]
    ) -> Argument:
        type_, donor = self.program.result_types[result], self._donors.get(result)
        memory, shape, dtype = held[len(arguments) + result], type_.shape, type_.dtype.numpy
        if donor is not None and isinstance(arguments[donor], DeviceArray):
            return DeviceArray(memory, shape, dtype)
        spare = None if donor is None else _spare_bytes(arguments, donor)
        array = np.empty(shape, dtype) if spare is None else np.ndarray(shape, dtype, spare)
        if array.size:
            self.device.download(bytes_of(array), memory.pointer)
        return array


def _spare_bytes(arguments: Sequence[Argument], donor: int) -> Array | None:
    """A donated array takes its result, as on the CPU, unless writing to it would do harm."""
    array = np.asarray(arguments[donor])
    others = (x for at, x in enumerate(arguments) if at != donor and isinstance(x, np.ndarray))
    is_free = array.flags.carray and not any(np.may_share_memory(array, x) for x in others)
    return bytes_of(array) if is_free else None
