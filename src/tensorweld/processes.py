"""Calls in a child process: those that may crash or hang, and those that need a second core."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import resource
import signal
import socket
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_WALL_TIME_FACTOR = 30
"""A busy machine is no hang, so the limit is on CPU time. Only a deadlock meets this one."""
_TIMERS = signal.SIGPROF, signal.SIGALRM
_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as p; p._serve(0, None)"


class ChildDied(Exception):
    """The child crashed or ran out of time."""


class TimedOut(ChildDied):
    pass


class Child:
    """Runs one call at a time, until it is killed or dropped.

    It is a new interpreter, unless it is to `inherit` a function that cannot be pickled. Then it
    is a fork, in which that function must enter no library that has threads.
    """

    def __init__(self, inherit: Callable[[], object] | None = None) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever the process's default timeout
        with theirs:
            pid = self._fork(theirs.fileno(), inherit) if inherit else _spawn(theirs.fileno())
        self.kill = weakref.finalize(self, _kill, os.getpid(), pid, self._socket)

    def _fork(self, descriptor: int, function: Callable[[], object]) -> int:
        with warnings.catch_warnings(action="ignore"):  # of those threads
            if pid := os.fork():
                return pid
        self._socket.close()
        _serve(descriptor, function)

    def submit(self, function: Callable[[], object] | None, seconds: float = 0) -> None:
        """None is the inherited function. `seconds` limits its CPU time, unless that is 0."""
        self._seconds = seconds
        with contextlib.suppress(ConnectionError):  # `result` will say why
            self._socket.sendall(pickle.dumps((function, seconds)))

    def result(self) -> Any:
        """What the submitted function returned or raised."""
        try:
            value, error = _receive(self._socket)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            status = self.kill() or 0
            if -status in _TIMERS:
                raise TimedOut(f"it was still running after {self._seconds:.0f} s") from None
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ChildDied(f"it crashed ({cause})") from None
        if error:
            raise error
        return value

    def call(self, function: Callable[[], T] | None, seconds: float = 0) -> T:
        self.submit(function, seconds)
        value: T = self.result()
        return value


def isolated(function: Callable[[], T], seconds: float) -> T:
    """What the function returns or raises. Nothing else that it does reaches this process."""
    child = Child(inherit=function)
    try:
        return child.call(None, seconds)
    finally:
        child.kill()


@contextlib.contextmanager
def in_background(work: Callable[[], object]) -> Iterator[None]:
    """Run picklable work beside the block, and wait for it at the end. Its failure is ignored."""
    with contextlib.ExitStack() as stack:
        child = None
        with contextlib.suppress(OSError):
            stack.callback((child := Child()).kill)
            child.submit(work)
        yield
        if child:
            with contextlib.suppress(Exception):
                child.result()


def _receive(source: socket.socket) -> Any:
    with source.makefile("rb") as stream:
        return pickle.load(stream)


def _spawn(descriptor: int) -> int:
    streams: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, descriptor, 0)]
    streams += [(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_WRONLY, 0) for n in (1, 2)]
    command = [sys.executable or "python", "-c", _SCRIPT, *map(str, sys.path)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    # In a process group of its own, it does not get this process's Ctrl-C.
    return os.posix_spawn(command[0], command, environment, file_actions=streams, setpgroup=0)


def _kill(parent: int, child: int, ours: socket.socket) -> int | None:
    """The child's exit status. A fork of its parent leaves it alone."""
    ours.close()
    with contextlib.suppress(ChildProcessError, ProcessLookupError):  # if SIGCHLD is ignored
        if os.getpid() == parent:
            os.kill(child, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return None


def _serve(descriptor: int, inherited: Any) -> NoReturn:
    try:
        parent = socket.socket(fileno=descriptor)
        parent.setblocking(True)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in _TIMERS:
            signal.signal(number, signal.SIG_DFL)
        while True:
            function, seconds = _receive(parent)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, _WALL_TIME_FACTOR * seconds)
            try:
                parent.sendall(pickle.dumps(((function or inherited)(), None)))
            except Exception as error:
                parent.sendall(pickle.dumps((None, error)))
            signal.alarm(0)
    finally:
        os._exit(1)
