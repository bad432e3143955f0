"""Keeps `fork` away from other threads' compiles, whose locks the child could never get back.

Those include the lock of any module that a compile is importing for the first time.
"""

from __future__ import annotations

# These two take locks before a fork, which a compile may need. Imported first, they do so last.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT = 120
"""In seconds. Some other library's preparation for the fork may be what holds a compile up."""

_changed = threading.Condition()
_working: set[int] = set()
_forking: set[int] = set()


@contextmanager
def no_fork() -> Iterator[None]:
    """Another thread's `fork` waits until this block has ended. Any number may run at once."""
    thread = threading.get_ident()
    if thread in _working or thread in _forking:
        yield
        return
    try:
        with _changed:
            # One at work may be waiting for this thread, so a fork holds it back only briefly.
            _changed.wait_for(lambda: not _forking, timeout=1)
            _working.add(thread)
        yield
    finally:
        with _changed:
            _working.discard(thread)
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _forking.add(thread := threading.get_ident())
    _changed.wait_for(lambda: _working <= {thread}, _LONGEST_WAIT)


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _working.intersection_update({threading.get_ident()})


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
