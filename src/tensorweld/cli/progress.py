"""Shows a long compile's phase and time on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld.ir import progress

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


@contextmanager
def showing_compiles() -> Iterator[None]:
    token = progress.listener.set(_status if sys.stderr and sys.stderr.isatty() else None)
    try:
        yield
    finally:
        progress.listener.reset(token)


@contextmanager
def _status() -> Iterator[progress.Show]:
    phases, start, ended = ["importing"], time.monotonic(), threading.Event()

    def draw() -> None:
        if ended.wait(QUIET_SECONDS):
            return
        from rich.console import Console

        def line() -> str:
            return f"compiling: {phases[-1]}, {time.monotonic() - start:.0f} s"

        with Console(stderr=True).status(line(), refresh_per_second=1 / _REDRAW_SECONDS) as status:
            while not ended.wait(_REDRAW_SECONDS):
                status.update(line())

    (drawer := threading.Thread(target=draw, daemon=True)).start()
    try:
        yield phases.append
    finally:
        ended.set()
        drawer.join()
