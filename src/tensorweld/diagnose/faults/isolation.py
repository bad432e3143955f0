"""Runs code that may crash or never end, in a child process."""

from __future__ import annotations

import faulthandler
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeVar

T = TypeVar("T")

_WAITING_FACTOR = 30
"""A busy machine is no hang, so the limit is on processor time. Only a deadlock meets this one."""
_TIMERS = signal.SIGPROF, signal.SIGALRM


class Stopped(Exception):
    """The code did not return."""


class Crashed(Stopped):
    pass


class Hung(Stopped):
    pass


def isolated(function: Callable[[], T], seconds: float) -> T:
    """What the function returns or raises. Nothing else that it does reaches this process."""
    readable, writable = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the child enters none of the libraries that have threads
        child = os.fork()
    if not child:
        _answer(function, seconds, writable)
    os.close(writable)
    try:
        with open(readable, "rb") as stream:
            answer = stream.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -status in _TIMERS:
        raise Hung(f"it was still running after {seconds:.0f} s")
    if status:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise Crashed(f"it crashed ({cause})")
    result: T
    result, error = pickle.loads(answer)
    if error:
        raise error
    return result


def _answer(function: Callable[[], object], seconds: float, pipe: int) -> NoReturn:
    status = 1
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in _TIMERS:
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, _WAITING_FACTOR * seconds)
        answer: tuple[object, Exception | None]
        try:
            answer = function(), None
        except Exception as error:
            answer = None, error
        with open(pipe, "wb") as stream:
            pickle.dump(answer, stream, pickle.HIGHEST_PROTOCOL)
        status = 0
    finally:
        os._exit(status)
