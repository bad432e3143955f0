"""`tensorweld.enable`: a hook in JAX's compile path, which every `jax.jit` of the process takes.

It loads the compiler only for the first program that needs it.
"""

from __future__ import annotations

import atexit
import contextvars
import functools
import inspect
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from tensorweld.errors import ArgumentError, Error
from tensorweld.jax.triage import Request, why_not_native, why_not_worthwhile
from tensorweld.jax.xla_cache import compile_or_load
from tensorweld.jax_compat import compiler, pxla

_PROGRAMS = "worthwhile", "all"
_SETTINGS = {"1": "worthwhile", "true": "worthwhile", "worthwhile": "worthwhile", "all": "all"}


class Mode(NamedTuple):
    programs: str
    numerics: str = "default"
    threads: int | None = None


class Compilation(NamedTuple):
    """One program that JAX asked to have compiled."""

    name: str
    native: bool
    reason: str
    """Why it stayed with XLA. It is empty for native code."""
    seconds: float


class Enabled:
    """The report of an `enable`. As a context manager, it ends by restoring the earlier state."""

    def __init__(self, mode: Mode, previous: Enabled | None) -> None:
        self.programs: list[Compilation] = []
        self._mode, self._previous = mode, previous

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *exception: object) -> None:
        _HOOK.switch(self._previous)

    def __repr__(self) -> str:
        native = [x for x in self.programs if x.native]
        lines = [f"tensorweld compiled {len(native)} of {len(self.programs)} programs"]
        lines += [f"  native: {x.name} ({x.seconds:.2f} s)" for x in native]
        for reason, count in Counter(x.reason for x in self.programs if not x.native).items():
            names = list(dict.fromkeys(x.name for x in self.programs if x.reason == reason))
            listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
            lines.append(f"  XLA: {listed} ({count}): {reason}")
        return "\n".join(lines)


def enable(
    programs: Literal["worthwhile", "all"] = "worthwhile",
    numerics: str = "default",
    threads: int | None = None,
) -> Enabled:
    """Compile the process's JAX programs to native code from now on, in every thread.

    Args:
        programs: "worthwhile" leaves those that are too small to repay a compile with XLA. "all"
            takes even programs of one op, for testing.
        numerics: "default", "strict" or "fast".
        threads: How many native code may use. The default is TENSORWELD_THREADS, or every core.

    Returns a report that grows with each compile, and is also a context manager.
    """
    if programs not in _PROGRAMS:
        raise ArgumentError(f'programs must be "worthwhile" or "all", not {programs!r}')
    if numerics != "default" or threads is not None or "TENSORWELD_THREADS" in os.environ:
        from tensorweld.compiler.options import numerics_named
        from tensorweld.runtime.host import thread_count

        numerics_named(numerics)
        threads = thread_count(threads)
    _HOOK.load_environment()
    _HOOK.switch(enabled := Enabled(Mode(programs, numerics, threads), _HOOK.current))
    return enabled


def disable() -> None:
    """Give compiles back to XLA. What `lower().compile()` has returned stays as it is."""
    _HOOK.load_environment()
    _HOOK.switch(None)


def enable_from_environment() -> None:
    _HOOK.load_environment()


class _Hook:
    def __init__(self) -> None:
        self.current: Enabled | None = None
        self._lock = threading.RLock()
        self._has_read_environment = False
        self._cache_key: Any = None
        self._origin: contextvars.ContextVar[str] = contextvars.ContextVar("origin", default="")

    def load_environment(self) -> None:
        """The variable sets the first state, even if a call comes before JAX's plugins load."""
        with self._lock:
            if self._has_read_environment:
                return
            self._has_read_environment = True
            self._install()
            setting = os.environ.get("TENSORWELD_ENABLE", "").strip().lower()
            if setting in _SETTINGS:
                self.current = _reported(Enabled(Mode(_SETTINGS[setting]), None))
            elif setting not in ("", "0", "false"):
                raise ArgumentError(f"TENSORWELD_ENABLE must be 0, 1 or all, not {setting!r}")

    def switch(self, enabled: Enabled | None) -> None:
        """JAX's caches are keyed by the mode, so a function keeps an executable for each."""
        with self._lock:
            if enabled or self.current:
                self._cache_key = self._cache_key or jax.make_user_context()
                self._cache_key.set_global(enabled._mode if enabled else "xla")
            self.current = enabled

    def _install(self) -> None:
        with_xla, from_hlo = compiler.compile_or_get_cached, pxla.UnloadedMeshExecutable.from_hlo
        signature = inspect.signature(with_xla)  # it differs between releases

        @functools.wraps(from_hlo)
        def noting_origin(*args: Any, **kwargs: Any) -> Any:
            info = kwargs.get("all_args_info")
            token = self._origin.set((info and info.debug_info.func_src_info) or "")
            try:
                return from_hlo(*args, **kwargs)
            finally:
                self._origin.reset(token)

        @functools.wraps(with_xla)
        def compile_or_get_cached(*args: Any, **kwargs: Any) -> Any:
            if (enabled := self.current) is None:
                return with_xla(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            request = Request(
                given["backend"],
                given["computation"],
                given["executable_devices"],
                given["compile_options"],
                tuple(given["host_callbacks"]),
                self._origin.get(),
            )
            return _compile(enabled, request, functools.partial(with_xla, *args, **kwargs))

        pxla.UnloadedMeshExecutable.from_hlo = staticmethod(noting_origin)
        compiler.compile_or_get_cached = compile_or_get_cached


def _compile(enabled: Enabled, request: Request, with_xla: Callable[[], Any]) -> Any:
    mode, start, executable = enabled._mode, time.perf_counter(), None
    reason = why_not_native(request)
    if not reason and mode.programs != "all" and (reason := why_not_worthwhile(request)):
        with_xla = functools.partial(compile_or_load, request, with_xla)
    if not reason:
        try:
            from tensorweld.jax.whole_program import compile_natively

            executable = compile_natively(request, mode.numerics, mode.threads)
        except Error as error:
            reason = str(error)
        except Exception as error:  # The script runs without us, so our fault must not end it.
            reason = f"an internal error of tensorweld: {type(error).__name__}: {error}"
    if reason:
        executable = with_xla()
    seconds = time.perf_counter() - start
    enabled.programs.append(Compilation(request.name, not reason, reason, seconds))
    return executable


def _reported(enabled: Enabled) -> Enabled:
    if os.environ.get("TENSORWELD_REPORT", "").strip() not in ("", "0"):
        atexit.register(print, enabled, file=sys.stderr)
    return enabled


_HOOK = _Hook()
