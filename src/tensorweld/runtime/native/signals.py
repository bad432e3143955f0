"""Signals that arrive while a program runs.

Python only notes a signal, and runs its handler later on the main thread. A long call on that
thread therefore lets it do so now and then, and stops if a handler raises. No handler is replaced.

XLA may run a call on a thread of its own, where no exception of the main thread ever arrives. Such
a call counts presses of Ctrl-C instead, for as long as they mean KeyboardInterrupt.
"""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int64, c_void_p

from tensorweld.runtime.native.pool import nanoseconds
from tensorweld.runtime.native.primitives import Words, int32, libc, ref, variable, view

HANDLERS_NS = 100_000_000
"""Seldom, because taking the GIL from a busy thread takes 5 ms."""
GRACE_NS = 2_000_000_000
"""A step that XLA runs behind an interrupted Python loop may finish, so that its state survives."""


class Signals(Structure):
    _fields_ = (
        ("main_thread", c_int64),
        ("interrupts", c_int64),
        ("python_handler", c_void_p),
        ("start_counting", c_void_p),
        ("owner", c_void_p),
        ("watched_runs", POINTER(c_int64)),
        ("check_cancelled", c_void_p),
    )


signals = variable("signals", Signals)


class PollState(Structure):
    """One run's state: `abi.POLL_STATE_WORDS` words that start as zeros."""

    _fields_ = (
        ("due", c_int64),
        ("interrupts", c_int64),
        ("deadline", c_int64),
        ("polls", c_int64),
    )


def is_due(poll_state: PollState) -> bool:
    now = nanoseconds()
    if not poll_state.due:
        poll_state.due = now + HANDLERS_NS
        poll_state.interrupts = signals.interrupts
    if now < poll_state.due:
        return False
    poll_state.due = now + HANDLERS_NS
    poll_state.polls += 1
    return True


def grace_is_over(poll_state: PollState) -> bool:
    if not poll_state.deadline and poll_state.interrupts != signals.interrupts:
        poll_state.deadline = poll_state.due + GRACE_NS
    is_over: bool = poll_state.deadline and poll_state.due > poll_state.deadline
    return is_over


def count_interrupt(number: int) -> None:
    signals.interrupts += 1
    signals.python_handler(number)


def a_handler_raised() -> bool:
    """Run the handlers of waiting signals. An exception is raised when Python code next runs."""
    if libc.pthread_self() != signals.main_thread:
        return False
    lock = int32(libc.PyGILState_Ensure())
    raised: bool = int32(libc.PyErr_CheckSignals()) != 0
    if raised:
        error = view(Words, libc.malloc(3 * 8))
        libc.PyErr_Fetch(ref(error[0]), ref(error[1]), ref(error[2]))
        libc.Py_AddPendingCall(raise_again, error)
    libc.PyGILState_Release(lock)
    return raised


def raise_again(error: Words) -> int:
    libc.PyErr_Restore(error[0], error[1], error[2])
    libc.free(error)
    return -1
