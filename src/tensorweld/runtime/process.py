"""The native runtime of this process, built on first use and kept until the process ends."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tensorweld.runtime import cancellation
from tensorweld.runtime.abi import QUICKLY
from tensorweld.runtime.cache_keys import cache_key, cached_bytes
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.host_calls import python_callback
from tensorweld.runtime.llvm import Library, compile_object
from tensorweld.runtime.native import entry
from tensorweld.runtime.native.arenas import unmap_idle_arenas
from tensorweld.runtime.native.pool import LINE_BYTES, Pool
from tensorweld.runtime.native.primitives import Variable
from tensorweld.runtime.native.signals import Signals, count_interrupt, signals
from tensorweld.runtime.once import once

_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("calloc", ctypes.CDLL(None))
)
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def immortal(record: Any) -> Any:
    """A zeroed record that is never freed: threads may read it while the interpreter shuts down."""
    address = _calloc(1, ctypes.sizeof(record) + LINE_BYTES)
    if not address:
        raise MemoryError
    return record.from_address(address + -address % LINE_BYTES)


_unlinked: list[Callable[[], Library]] = []


def link(
    *functions: Callable[..., object], variables: Sequence[Variable] = ()
) -> Callable[[], Library]:
    """Gives these functions of ours and all that they use, which are compiled on first use."""
    _unlinked.append(library := once(lambda: _link(functions, variables)))
    return library


def link_in_background() -> None:
    """LLVM needs no GIL, so it builds the runtime on another core during the first compile."""

    def link_all(libraries: Sequence[Callable[[], Library]]) -> None:
        with contextlib.suppress(Exception):  # Its first use will fail likewise.
            for library in libraries:
                library()

    if libraries := _unlinked[:]:
        del _unlinked[: len(libraries)]
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is ending
            threading.Thread(target=link_all, args=[libraries], name="tensorweld").start()


def _link(functions: Sequence[Callable[..., object]], variables: Sequence[Variable]) -> Library:
    def compile_() -> bytes:
        from tensorweld.runtime.native.translate import translate

        # This code waits on memory and on the kernel. Optimizing it would slow the first compile.
        return compile_object(QUICKLY + translate(functions, host_machine()))

    exports = [f.__name__ for f in functions] + [variable.name for variable in variables]
    library = Library([cached_bytes(cache_key("runtime", *exports), compile_)], exports)
    library.pin()
    return library


_SERVICES = (
    entry.run,
    entry.parallel,
    entry.host_call,
    entry.poll,
    entry.run_cancellable,
    entry.start_trip,
)
_library = link(
    *_SERVICES, entry.run_on_arrays, unmap_idle_arenas, count_interrupt, variables=[signals]
)


class Runtime:
    def __init__(self) -> None:
        self.library = _library()
        self.services = {f.__name__: self.library.address(f.__name__) for f in _SERVICES}
        """The fields of an `entry.ExecutionContext` that are the same in all."""
        self.shared = immortal(entry.ProcessState)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)
        self.run_on_arrays = signature(self.library.address("run_on_arrays"))
        self._signals = Signals.from_address(self.library.address(signals.name))
        self._signals.main_thread = threading.main_thread().ident
        self._signals.start_counting, self._signals.owner = _start_counting, id(self)
        self._signals.watched_runs = ctypes.pointer(cancellation.watched_runs)
        self._signals.check_cancelled = _check_cancelled
        os.register_at_fork(after_in_child=self._forget_threads)

    def free_idle_arenas(self) -> None:
        unmap = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.library.address("unmap_idle_arenas"))
        unmap(ctypes.addressof(self.shared.arenas))

    def count_interrupts(self) -> None:
        """Chain `count_interrupt` before Python's SIGINT handler. `signal.signal` undoes that."""
        current, known = _get_handler(signal.SIGINT) or 0, self._signals.python_handler
        is_pythons = current == known if known else current > signal.SIG_IGN
        if is_pythons and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._signals.python_handler = current
            _set_handler(signal.SIGINT, self.library.address(count_interrupt.__name__))

    def _forget_threads(self) -> None:
        """A child process has none of its parent's threads. It starts its own as needed."""
        ctypes.memset(ctypes.addressof(self.shared.pool), 0, ctypes.sizeof(Pool))
        self._signals.main_thread = threading.get_ident()


@python_callback
def _start_counting(process: Runtime, *_: object) -> None:
    process.count_interrupts()


@python_callback
def _check_cancelled(*_: object) -> None:
    cancellation.check()


runtime = once(Runtime)
