"""Runs that another thread may stop. Native code asks where it polls for signals."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator

from tensorweld.errors import CancelledError

watched_runs = ctypes.c_int64()
"""While there is none, a poll does not take the GIL."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(watched_runs))  # native code keeps only its address

_lock = threading.Lock()
_thread = threading.local()


@contextlib.contextmanager
def cancelled_when(is_requested: Callable[[], bool]) -> Iterator[None]:
    """What this thread runs meanwhile raises `CancelledError` soon after the test holds."""
    outer, _thread.is_requested = getattr(_thread, "is_requested", bool), is_requested
    with _lock:
        watched_runs.value += 1
    try:
        check()
        yield
    finally:
        _thread.is_requested = outer
        with _lock:
            watched_runs.value -= 1


def is_requested() -> bool:
    return bool(getattr(_thread, "is_requested", bool)())


def check() -> None:
    if is_requested():
        raise error()


def error() -> CancelledError:
    return CancelledError("the run was stopped, since `terminate` is set in its options")
