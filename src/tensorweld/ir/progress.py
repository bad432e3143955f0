"""Tells a listener, such as the command, that a compile is running and in which phase."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Show = Callable[[str], None]
Listener = Callable[[], AbstractContextManager[Show]]
"""It is entered for each compile."""

listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)
_show: ContextVar[Show | None] = ContextVar("progress", default=None)


@contextmanager
def compiling() -> Iterator[None]:
    """Compiles inside this block count as part of it."""
    if _show.get() or not (listen := listener.get()):
        yield
        return
    with listen() as show:
        token = _show.set(show)
        try:
            yield
        finally:
            _show.reset(token)


def enter_phase(name: str) -> None:
    if show := _show.get():
        show(name)
