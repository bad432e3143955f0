"""Runs commands on a device: as recorded graphs where its driver has them, or else one by one."""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import cast

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import bytes_of
from tensorweld.runtime.gpu.device import Allocation, Device, Enqueue, Handle, LoadedModule, Pointer
from tensorweld.runtime.gpu.graphs import BranchingRecorder, Graph, Recorder
from tensorweld.runtime.gpu.streams import StreamDevice
from tensorweld.runtime.host_calls import call_on_arrays

Action = Callable[[], object]
Stopwatch = Callable[[abi.Command, float], None]
"""Is told how many seconds each command took, from an empty queue to an empty queue."""
Work = abi.Launch | abi.Memcpy | abi.Matmul | abi.Solve

_QUEUED_COMMANDS = 1 << 14
"""A counted loop waits after this many, which bounds the queue and lets an interrupt through."""
_UNROLLED_COMMANDS = 256
_PREDICATED_RUNS = 16
"""The host reads a predicated loop's condition after so many runs, and then after twice as many."""
KEPT_GRAPHS = 16


class Executor:
    """An arena, and kernels bound to it. It serves one call at a time."""

    def __init__(
        self, device: Device, program: abi.DeviceProgram, code: LoadedModule | None
    ) -> None:
        self._device, self._program, self._code = device, program, code
        self._launcher = device.launcher(code.module if code else None, len(program.views))
        self._pointers: list[Pointer] = [None] * len(program.views)
        self._bound: dict[Work, Enqueue] = {}
        self._unrecordable: set[Work] = set()
        self._arena = arena = Allocation(device, program.arena_bytes, "the program's temporaries")
        parts: dict[abi.BufferView, Pointer] = {}
        for at, view in enumerate(program.views):
            if view.storage is abi.Storage.ARENA and view.nbytes:
                if view not in parts:
                    parts[view] = device.sub_buffer(arena.pointer, view.position, view.nbytes)
                self.set_buffer(at, parts[view])

    def set_buffer(self, view: int, pointer: Pointer) -> None:
        if self._pointers[view] is not pointer:
            self._pointers[view] = pointer
            self._launcher.set_buffer(view, pointer)

    def prepare(
        self, commands: abi.Commands, stopwatch: Stopwatch | None = None, records: bool = False
    ) -> list[Action]:
        """The commands as functions, with all worked out that can be before a call."""
        if stopwatch:
            return [
                partial(self._timed, self._action(x, stopwatch, False), x, stopwatch)
                for x in commands
            ]
        if not records or not isinstance(self._device, StreamDevice):
            return [self._action(command, None, False) for command in commands]
        actions: list[Action] = []
        for is_recordable, run in itertools.groupby(_strip_mined(commands), self._is_recordable):
            if is_recordable:
                actions.append(self._replayer(tuple(run)))
            else:
                actions += (self._action(command, None, True) for command in run)
        return actions

    def _action(self, command: abi.Command, stopwatch: Stopwatch | None, records: bool) -> Action:
        inner = partial(self.prepare, stopwatch=stopwatch, records=records)
        match command:
            case abi.While(_, condition, body, is_predicated=True) if not stopwatch:
                return partial(self._overrun, condition, inner((abi.For(_PREDICATED_RUNS, body),)))
            case abi.While(test, condition, body):
                return partial(self._while, inner(test), condition, inner(body + test))
            case abi.For(trips, body):
                return partial(self._for, trips, inner(body), abi.unrolled_size(body))
            case abi.Switch(index, arms):
                return partial(self._switch, index, [*map(inner, arms)])
            case abi.HostCallback():
                return partial(self._call_host, command)
        return partial(self._enqueuer(command), None)

    def _enqueuer(self, work: Work) -> Enqueue:
        if isinstance(work, abi.Memcpy):
            return partial(self._memcpy, work)
        if work not in self._bound and isinstance(work, abi.Launch):
            self._bound[work] = self._launcher.bind(work)
        elif work not in self._bound and isinstance(work, abi.Matmul):
            workspace = self._program.views[work.views[-1]]
            self._bound[work] = self._launcher.bind_matmul(work, workspace.nbytes)
        elif work not in self._bound and isinstance(work, abi.Solve):
            nbytes = [self._program.views[view].nbytes for view in work.views]
            self._bound[work], can_record = self._launcher.bind_solve(work, nbytes)
            self._unrecordable |= set() if can_record else {work}
        return self._bound[work]

    def _timed(self, action: Action, command: abi.Command, stopwatch: Stopwatch) -> None:
        self._device.synchronize()
        start = time.perf_counter()
        action()
        self._device.synchronize()
        stopwatch(command, time.perf_counter() - start)

    def _memcpy(self, command: abi.Memcpy, stream: Handle) -> None:
        if nbytes := self._program.views[command.source].nbytes:
            pointers = self._pointers
            self._device.copy(
                pointers[command.destination], pointers[command.source], nbytes, stream
            )

    # Recording

    def _is_recordable(self, command: abi.Command) -> bool:
        commands = list(abi.all_commands([command]))
        for each in commands:
            if isinstance(each, abi.Solve):
                self._enqueuer(each)
                if each in self._unrecordable:
                    return False
            elif isinstance(each, abi.HostCallback):
                return False
        return self._device.properties.can_branch or not any(map(_branches, commands))

    def _replayer(self, commands: abi.Commands) -> Action:
        """There is a graph for each set of addresses that arguments and results come to have."""
        views, flat = self._program.views, list(abi.all_commands(commands))
        varying = [x for x in abi.views_of(commands) if views[x].storage is abi.Storage.ARGUMENT]
        branches = any(map(_branches, flat))
        direct = self.prepare(commands)
        graphs: OrderedDict[tuple[Pointer, ...], Graph | None] = OrderedDict()

        def replay() -> Graph | None:
            addresses = tuple([self._pointers[view] for view in varying])
            # Addresses that never come back would not repay their recording.
            is_worth_it = branches or not graphs or addresses in graphs
            graph = graphs.pop(addresses, None)
            if not graph and is_worth_it:
                graph = self._recorded(commands, branches)
            graphs[addresses] = graph
            if len(graphs) > KEPT_GRAPHS:
                graphs.popitem(last=False)
            graph.replay() if graph else perform(direct)
            return graph

        return replay

    def _recorded(self, commands: abi.Commands, branches: bool) -> Graph:
        recorder = cast(StreamDevice, self._device).recorder()
        recorder.held.append(self._code)
        if branches:
            cast(BranchingRecorder, recorder).prepare_to_branch()
        return Graph(recorder, partial(self._record, recorder, commands))

    def _record(self, recorder: Recorder, commands: abi.Commands) -> None:
        branching, record = cast(BranchingRecorder, recorder), partial(self._record, recorder)
        for command in _strip_mined(commands):
            match command:
                case abi.While(test, condition, body):
                    record(test)
                    branching.loop(self._pointers[condition], partial(record, body + test))
                case abi.For(trips, body) if _branches(command):
                    branching.repeat(trips, partial(record, body))
                case abi.For(trips, body):
                    record(body * trips)
                case abi.Switch(index, arms):
                    nbytes, bodies = (
                        self._program.views[index].nbytes,
                        [partial(record, x) for x in arms],
                    )
                    branching.switch(self._pointers[index], nbytes, bodies)
                case _:
                    self._enqueuer(cast(Work, command))(recorder.stream)

    # Control flow on the host

    def _while(self, test: list[Action], condition: int, trip: list[Action]) -> None:
        perform(test)
        while self._read(condition)[0]:
            perform(trip)

    def _overrun(self, condition: int, runs: list[Action]) -> None:
        perform(runs)
        while self._read(condition)[0]:
            perform(runs * 2)

    def _for(self, trips: int, body: list[Action], size: int) -> None:
        period = max(1, _QUEUED_COMMANDS // max(1, size))
        for trip in range(1, trips + 1):
            perform(body)
            if trip % period == 0:
                self._device.synchronize()

    def _switch(self, index: int, arms: list[list[Action]]) -> None:
        chosen = int.from_bytes(self._read(index).tobytes(), "little")
        perform(arms[min(chosen, len(arms) - 1)])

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


def _branches(command: abi.Command) -> bool:
    """Whether it needs a conditional node, as a counted loop does that is too long to unroll."""
    if isinstance(command, abi.For):
        return command.trips > 1 and abi.unrolled_size([command]) > _UNROLLED_COMMANDS
    return isinstance(command, abi.While | abi.Switch)


def _strip_mined(commands: abi.Commands) -> Iterator[abi.Command]:
    """A long counted loop becomes a loop over strips that can be unrolled, and a remainder."""
    for command in commands:
        if isinstance(command, abi.For) and _branches(command):
            strip = _UNROLLED_COMMANDS // abi.unrolled_size(command.body)
            if strip > 1:
                strips, rest = divmod(command.trips, strip)
                yield abi.For(strips, (abi.For(strip, command.body),))
                command = abi.For(rest, command.body)
        if abi.unrolled_size([command]):
            yield command


def perform(actions: Iterable[Action]) -> None:
    for action in actions:
        action()
