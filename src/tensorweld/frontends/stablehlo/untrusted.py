"""Reads what could crash jaxlib in a helper process first.

Its bytecode reader trusts the sizes and indices in a file, and its bindings abort on a name that is
not UTF-8. The helper returns bytecode that it wrote itself, so this process never reads the
damaged bytes. It is started on first use, and ends when its pipe closes.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import sys
import threading
from functools import partial

from tensorweld.errors import Error, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.stablehlo.mlir import MlirModule
from tensorweld.frontends.text import BYTECODE_MAGIC
from tensorweld.processes import Child, ChildDied
from tensorweld.runtime.forks import no_fork

_BYTES_FOR_A_BYTE = 400
_SECONDS_FOR_A_BYTE = 2e-5
_HIGH_ESCAPE = re.compile(rb"\\[89A-Fa-f][0-9A-Fa-f]")

_lock = threading.Lock()
_helpers: dict[int, Child] = {}
"""By process, as a forked child must not talk through its parent's pipe."""


def sanitized(source: bytes, file: str) -> bytes:
    """The same program, in a form that this process can read or refuse unharmed."""
    if source.startswith(BYTECODE_MAGIC):
        return _reserialized(source, file)
    escapes = re.findall(rb"(?:%s)+" % _HIGH_ESCAPE.pattern, source) if b"\\" in source else []
    unescaped = b" ".join(bytes.fromhex(run.decode().replace("\\", "")) for run in escapes)
    if unescaped.decode(errors="ignore").encode() != unescaped:
        _reserialized(source, file)
    return source


def _reserialized(source: bytes, file: str) -> bytes:
    with no_fork(), _lock:
        helper = _idle_helper(file)
        try:
            seconds = 10 + _SECONDS_FOR_A_BYTE * len(source)
            return helper.call(partial(_read_through, source, file), seconds)
        except Error:
            raise
        except BaseException as error:
            _helpers.pop(os.getpid()).kill()
            if not isinstance(error, Exception):
                raise
            is_text = not source.startswith(BYTECODE_MAGIC)
            problem = "a name in it is not UTF-8" if is_text else "the bytecode is damaged"
            raise ParseError(f"{file}: {problem}") from None


def _idle_helper(file: str) -> Child:
    """One that responds, so that only the source can be blamed if it dies."""
    for helper in _helpers.pop(os.getpid(), None), None:
        with contextlib.suppress(OSError, ChildDied):
            (helper := helper or Child()).call(_ping)
            return _helpers.setdefault(os.getpid(), helper)
    problem = f"a helper process must read it first, and {sys.executable!r} cannot start one"
    raise UnsupportedError(f"{file}: {problem}; pass the program as text")


def _ping() -> None:
    """To unpickle this, the helper must import all that it needs."""


def _read_through(source: bytes, file: str) -> bytes:
    """The helper's side. A damaged count may ask for any amount of memory."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY:
        memory = (2 << 30) + _BYTES_FOR_A_BYTE * len(source)
        with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
            resource.setrlimit(resource.RLIMIT_AS, (memory, hard))
    try:
        module = MlirModule(source, file)
        limits.check_op_count(module.raw_op_count(), file)
        module.read_every_name()
        return module.bytecode()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
