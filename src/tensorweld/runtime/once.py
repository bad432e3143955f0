"""Things that a process must have only one of."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from tensorweld.runtime.forks import no_fork

T = TypeVar("T")


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but threads that ask at the same time get the same object."""
    lock = threading.Lock()
    made: list[T] = []

    def get() -> T:
        if not made:
            with no_fork(), lock:
                made[:] = made or [make()]
        return made[0]

    return get
