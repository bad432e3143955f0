"""Runs commands on a device. Control flow is the host's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import bytes_of
from tensorweld.runtime.gpu.device import Allocation, Code, Device, Pointer
from tensorweld.runtime.host_calls import call_on_arrays

Action = Callable[[], object]
Stopwatch = Callable[[abi.Command, float], None]
"""Is told how many seconds each command took, from an empty queue to an empty queue."""

_QUEUED_COMMANDS = 4096
"""A counted loop waits after this many, which bounds the queue and lets an interrupt through."""


class Frame:
    """An arena, and kernels bound to it. It serves one call at a time."""

    def __init__(self, device: Device, program: abi.DeviceProgram, code: Code | None) -> None:
        self._device, self._program, self._code = device, program, code
        self._launcher = device.launcher(code.module if code else None, len(program.places))
        self._pointers: list[Pointer] = [None] * len(program.places)
        self._arena = arena = Allocation(device, program.arena_bytes, "the program's temporaries")
        parts: dict[abi.Place, Pointer] = {}
        for at, place in enumerate(program.places):
            if place.storage is abi.Storage.ARENA and place.nbytes:
                if place not in parts:
                    parts[place] = device.part(arena.pointer, place.position, place.nbytes)
                self.point(at, parts[place])
        self._start = list(self._pointers)
        self._moved: set[int] = set()

    def point(self, place: int, pointer: Pointer) -> None:
        if self._pointers[place] is not pointer:
            self._pointers[place] = pointer
            self._launcher.point(place, pointer)

    def prepare(self, commands: abi.Commands, stopwatch: Stopwatch | None = None) -> list[Action]:
        """The commands as functions, with all worked out that can be before a call."""
        actions = [self._action(command, stopwatch) for command in commands]
        if not stopwatch:
            return actions
        return [partial(self._timed, *pair, stopwatch) for pair in zip(actions, commands)]

    def run(self, actions: Iterable[Action]) -> None:
        while self._moved:
            place = self._moved.pop()
            self.point(place, self._start[place])
        _perform(actions)

    def _action(self, command: abi.Command, stopwatch: Stopwatch | None) -> Action:
        inner = partial(self.prepare, stopwatch=stopwatch)
        match command:
            case abi.Launch():
                return self._launcher.bind(command)
            case abi.Transfer():
                return partial(self._transfer, command)
            case abi.Exchange():
                return partial(self._exchange, command)
            case abi.While(test, condition, body):
                return partial(self._while, inner(test), condition, inner(body))
            case abi.Repeat(trips, body):
                return partial(self._repeat, trips, inner(body))
            case abi.Switch(index, arms):
                return partial(self._switch, index, [*map(inner, arms)])
            case abi.CallHost():
                return partial(self._call_host, command)

    def _timed(self, action: Action, command: abi.Command, stopwatch: Stopwatch) -> None:
        self._device.synchronize()
        start = time.perf_counter()
        action()
        self._device.synchronize()
        stopwatch(command, time.perf_counter() - start)

    def _transfer(self, command: abi.Transfer) -> None:
        if nbytes := self._program.places[command.source].nbytes:
            pointers = self._pointers
            self._device.copy(pointers[command.destination], pointers[command.source], nbytes)

    def _exchange(self, command: abi.Exchange) -> None:
        pointers = [self._pointers[place] for place in command.sources]
        self._moved.update(command.destinations)
        for place, pointer in zip(command.destinations, pointers):
            self.point(place, pointer)

    def _while(self, test: list[Action], condition: int, body: list[Action]) -> None:
        _perform(test)
        while self._read(condition)[0]:
            _perform(body)
            _perform(test)

    def _repeat(self, trips: int, body: list[Action]) -> None:
        period = max(1, _QUEUED_COMMANDS // max(1, len(body)))
        for trip in range(1, trips + 1):
            _perform(body)
            if trip % period == 0:
                self._device.synchronize()

    def _switch(self, index: int, arms: list[list[Action]]) -> None:
        chosen = int.from_bytes(self._read(index).tobytes(), "little")
        _perform(arms[min(chosen, len(arms) - 1)])

    def _call_host(self, command: abi.CallHost) -> None:
        function = self._program.host_functions[command.function]
        count = len(function.operand_types)
        operands = [
            self._read(place).view(type_.dtype.numpy).reshape(type_.shape)
            for place, type_ in zip(command.places, function.operand_types)
        ]
        outputs = [np.empty(type_.shape, type_.dtype.numpy) for type_ in function.result_types]
        call_on_arrays(function, operands, outputs)
        for place, output in zip(command.places[count:], outputs):
            if output.size:
                self._device.upload(self._pointers[place], bytes_of(output))
        self._device.synchronize()

    def _read(self, place: int) -> Array:
        data = np.empty(self._program.places[place].nbytes, np.uint8)
        if data.size:
            self._device.download(data, self._pointers[place])
        return data


def _perform(actions: Iterable[Action]) -> None:
    for action in actions:
        action()
