"""Python's cycle collector, kept out of passes over large graphs."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 20
_MANY_OBJECTS = 50_000


@contextmanager
def gc_paused() -> Iterator[None]:
    """Graphs have no cycles, so scanning their nodes again and again finds nothing to free."""
    was_running, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            if len(sys.modules) > modules + _MANY_MODULES and not gc.get_freeze_count():
                # New modules never die. This makes them old at once, and not by two collections.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextmanager
def gc_deferred() -> Iterator[None]:
    """For tracing, whose objects mostly live on. It runs a user's code, so garbage is bounded."""
    usual, *older = gc.get_threshold()
    if is_raised := 0 < usual < _MANY_OBJECTS:
        gc.set_threshold(_MANY_OBJECTS, *older)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(usual, *older)
