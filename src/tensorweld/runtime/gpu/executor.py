"""Runs commands on a device. Control flow is the host's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import bytes_of
from tensorweld.runtime.gpu.device import Allocation, Device, LoadedModule, Pointer
from tensorweld.runtime.host_calls import call_on_arrays

Action = Callable[[], object]
Stopwatch = Callable[[abi.Command, float], None]
"""Is told how many seconds each command took, from an empty queue to an empty queue."""

_QUEUED_COMMANDS = 4096
"""A counted loop waits after this many, which bounds the queue and lets an interrupt through."""


class Executor:
    """An arena, and kernels bound to it. It serves one call at a time."""

    def __init__(
        self, device: Device, program: abi.DeviceProgram, code: LoadedModule | None
    ) -> None:
        self._device, self._program, self._code = device, program, code
        self._launcher = device.launcher(code.module if code else None, len(program.views))
        self._pointers: list[Pointer] = [None] * len(program.views)
        self._arena = arena = Allocation(device, program.arena_bytes, "the program's temporaries")
        parts: dict[abi.BufferView, Pointer] = {}
        for at, view in enumerate(program.views):
            if view.storage is abi.Storage.ARENA and view.nbytes:
                if view not in parts:
                    parts[view] = device.sub_buffer(arena.pointer, view.position, view.nbytes)
                self.set_buffer(at, parts[view])
        self._start = list(self._pointers)
        self._moved: set[int] = set()

    def set_buffer(self, view: int, pointer: Pointer) -> None:
        if self._pointers[view] is not pointer:
            self._pointers[view] = pointer
            self._launcher.set_buffer(view, pointer)

    def prepare(self, commands: abi.Commands, stopwatch: Stopwatch | None = None) -> list[Action]:
        """The commands as functions, with all worked out that can be before a call."""
        actions = [self._action(command, stopwatch) for command in commands]
        if not stopwatch:
            return actions
        return [partial(self._timed, *pair, stopwatch) for pair in zip(actions, commands)]

    def run(self, actions: Iterable[Action]) -> None:
        while self._moved:
            view = self._moved.pop()
            self.set_buffer(view, self._start[view])
        _perform(actions)

    def _action(self, command: abi.Command, stopwatch: Stopwatch | None) -> Action:
        inner = partial(self.prepare, stopwatch=stopwatch)
        match command:
            case abi.Launch():
                return self._launcher.bind(command)
            case abi.Memcpy():
                return partial(self._memcpy, command)
            case abi.SwapBuffers():
                return partial(self._swap, command)
            case abi.While(test, condition, body):
                return partial(self._while, inner(test), condition, inner(body))
            case abi.For(trips, body):
                return partial(self._for, trips, inner(body))
            case abi.Switch(index, arms):
                return partial(self._switch, index, [*map(inner, arms)])
            case abi.HostCallback():
                return partial(self._call_host, command)

    def _timed(self, action: Action, command: abi.Command, stopwatch: Stopwatch) -> None:
        self._device.synchronize()
        start = time.perf_counter()
        action()
        self._device.synchronize()
        stopwatch(command, time.perf_counter() - start)

    def _memcpy(self, command: abi.Memcpy) -> None:
        if nbytes := self._program.views[command.source].nbytes:
            pointers = self._pointers
            self._device.copy(pointers[command.destination], pointers[command.source], nbytes)

    def _swap(self, command: abi.SwapBuffers) -> None:
        pointers = [self._pointers[view] for view in command.sources]
        self._moved.update(command.destinations)
        for view, pointer in zip(command.destinations, pointers):
            self.set_buffer(view, pointer)

    def _while(self, test: list[Action], condition: int, body: list[Action]) -> None:
        _perform(test)
        while self._read(condition)[0]:
            _perform(body)
            _perform(test)

    def _for(self, trips: int, body: list[Action]) -> None:
        period = max(1, _QUEUED_COMMANDS // max(1, len(body)))
        for trip in range(1, trips + 1):
            _perform(body)
            if trip % period == 0:
                self._device.synchronize()

    def _switch(self, index: int, arms: list[list[Action]]) -> None:
        chosen = int.from_bytes(self._read(index).tobytes(), "little")
        _perform(arms[min(chosen, len(arms) - 1)])

    def _call_host(self, command: abi.HostCallback) -> None:
        function = self._program.host_functions[command.function]
        count = len(function.operand_types)
        operands = [
            self._read(view).view(type_.dtype.numpy).reshape(type_.shape)
            for view, type_ in zip(command.views, function.operand_types)
        ]
        outputs = [np.empty(type_.shape, type_.dtype.numpy) for type_ in function.result_types]
        call_on_arrays(function, operands, outputs)
        for view, output in zip(command.views[count:], outputs):
            if output.size:
                self._device.upload(self._pointers[view], bytes_of(output))
        self._device.synchronize()

    def _read(self, view: int) -> Array:
        data = np.empty(self._program.views[view].nbytes, np.uint8)
        if data.size:
            self._device.download(data, self._pointers[view])
        return data


def _perform(actions: Iterable[Action]) -> None:
    for action in actions:
        action()
