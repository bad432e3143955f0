"""Records commands as a CUDA or HIP graph, which one call of the driver replays."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorweld.errors import DeviceError
from tensorweld.runtime.gpu.device import Handle, Pointer
from tensorweld.runtime.gpu.streams import Function, StreamDevice, checked, failure

Body = Callable[[], object]
"""Puts work in the recorder's stream."""


class Recorder(ABC):
    """Makes one graph. Capture is in the relaxed mode, which leaves other threads' calls alone."""

    def __init__(self, device: StreamDevice) -> None:
        self.device, self.stream = device, device.capture_stream
        self.held: list[object] = []
        """What the graph refers to."""

    @abstractmethod
    def capture(self, body: Body) -> Handle: ...

    @contextlib.contextmanager
    def ending(self, end_capture: Function, root: Handle = None) -> Iterator[list[Handle]]:
        """Ends the capture whatever happens, and puts its graph in the list."""
        graphs: list[Handle] = []
        try:
            yield graphs
        except BaseException:
            status, graph = end_capture(self.stream)
            if not int(status):  # The driver has destroyed a graph whose capture it found invalid.
                self.device.driver.destroy_graph(graph if root is None else root)
            raise
        status, graph = end_capture(self.stream)
        if int(status):
            raise failure(end_capture.__name__, status)
        graphs.append(graph)


class BranchingRecorder(Recorder):
    """For a device that `can_branch`."""

    @abstractmethod
    def prepare_to_branch(self) -> None:
        """Before the capture, in which nothing should be compiled."""

    @abstractmethod
    def loop(self, flag: Pointer, body: Body) -> None:
        """While the byte is not 0."""

    @abstractmethod
    def repeat(self, trips: int, body: Body) -> None:
        """At least once."""

    @abstractmethod
    def switch(self, index: Pointer, nbytes: int, arms: Sequence[Body]) -> None:
        """As `abi.Switch`."""


class Graph:
    """It has the addresses that its commands had when they were recorded."""

    def __init__(self, recorder: Recorder, body: Body) -> None:
        self._device, driver = recorder.device, recorder.device.driver
        with self._device.undisturbed():
            graph = recorder.capture(body)
            try:
                self._instance = instance = checked(driver.instantiate, graph, 0)
            except BaseException:
                driver.destroy_graph(graph)
                raise
        self._held = recorder.held

        def release() -> None:  # The graph owns the conditions, so it outlives its instance.
            checked(driver.destroy_instance, instance)
            checked(driver.destroy_graph, graph)

        self._device.release_with(self, release)

    def replay(self, stream: Handle = None) -> None:
        device = self._device
        checked(
            device.driver.launch_graph, self._instance, device.stream if stream is None else stream
        )


def can_record(device: StreamDevice, enqueue: Callable[[Handle], object]) -> bool:
    """Whether a library's call may stand anywhere in a graph. It is recorded, and never run."""
    recorder = device.recorder()
    body: Body = partial(enqueue, recorder.stream)
    if isinstance(recorder, BranchingRecorder) and device.properties.can_branch:
        recorder.prepare_to_branch()
        body = partial(recorder.repeat, 1, body)
    try:
        Graph(recorder, body)
    except DeviceError:
        return False
    return True
