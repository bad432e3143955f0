"""Reads what could crash jaxlib in a helper process first.

Its bytecode reader trusts the sizes and indices in a file, and its bindings abort on a name that is
not UTF-8. The helper answers with bytecode that it wrote itself, so this process never reads the
damaged bytes. It is started on first use, and ends when its pipe closes.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from typing import IO

from tensorweld import errors
from tensorweld.frontends import limits
from tensorweld.frontends.stablehlo.mlir import MlirModule
from tensorweld.frontends.text import BYTECODE_MAGIC
from tensorweld.runtime.forks import no_fork

_READY = b"ready"
_BYTES_FOR_A_BYTE = 400
_SECONDS_FOR_A_BYTE = 2e-5
_HIGH_ESCAPE = re.compile(rb"\\[89A-Fa-f][0-9A-Fa-f]")

_lock = threading.Lock()
_helpers: dict[int, subprocess.Popen[bytes]] = {}
"""By process, as a forked child must not talk through its parent's pipes."""


def made_safe(source: bytes, file: str) -> bytes:
    """The same program, in a form that this process can read or refuse unharmed."""
    if source.startswith(BYTECODE_MAGIC):
        return _rewritten(source, file)
    escapes = re.findall(rb"(?:%s)+" % _HIGH_ESCAPE.pattern, source) if b"\\" in source else []
    spelled = b" ".join(bytes.fromhex(run.decode().replace("\\", "")) for run in escapes)
    if spelled.decode(errors="ignore").encode() != spelled:
        _rewritten(source, file)
    return source


def _rewritten(source: bytes, file: str) -> bytes:
    with no_fork(), _lock:
        helper = _helpers.pop(os.getpid(), None)
        if helper is None or helper.poll() is not None:
            helper = _start(file)
        assert helper.stdin and helper.stdout
        try:
            _send(helper.stdin, file.encode(), source)
            kind, answer = _receive(helper.stdout), _receive(helper.stdout)
        except BaseException as error:
            _stop(helper)
            if not isinstance(error, EOFError | BrokenPipeError):
                raise
            is_text = not source.startswith(BYTECODE_MAGIC)
            problem = "a name in it is not UTF-8" if is_text else "the bytecode is damaged"
            raise errors.ParseError(f"{file}: {problem}") from None
        _helpers[os.getpid()] = helper
    if kind:
        raise getattr(errors, kind.decode())(answer.decode())
    return answer


def _start(file: str) -> subprocess.Popen[bytes]:
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
    with contextlib.suppress(OSError):
        helper = subprocess.Popen(
            [sys.executable or "", "-c", script, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for this process
        )
        assert helper.stdout
        if any(line.endswith(_READY + b"\n") for line in helper.stdout):
            return helper
        _stop(helper)
    problem = f"a helper process must read it first, and {sys.executable!r} cannot start one"
    raise errors.UnsupportedError(f"{file}: {problem}; pass the program as text")


def _stop(helper: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), helper:
        helper.kill()


@atexit.register
def _stop_own_helper() -> None:
    if helper := _helpers.pop(os.getpid(), None):
        _stop(helper)


def _send(stream: IO[bytes], *messages: bytes) -> None:
    for message in messages:
        stream.writelines([len(message).to_bytes(8), message])
    stream.flush()


def _receive(stream: IO[bytes]) -> bytes:
    header = stream.read(8)
    message = stream.read(size := int.from_bytes(header))
    if len(header) < 8 or len(message) < size:
        raise EOFError
    return message


def serve() -> None:
    """The helper's side. Any failure but one of our errors ends it."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most_memory = resource.getrlimit(resource.RLIMIT_AS)
    answers.write(_READY + b"\n")
    answers.flush()
    while True:
        file, source = _receive(requests).decode(), _receive(requests)
        # A damaged count may ask for any amount of memory or time.
        signal.setitimer(signal.ITIMER_PROF, 10 + _SECONDS_FOR_A_BYTE * len(source))
        memory = (2 << 30) + _BYTES_FOR_A_BYTE * len(source)
        if most_memory[0] == resource.RLIM_INFINITY:
            with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
                resource.setrlimit(resource.RLIMIT_AS, (memory, most_memory[1]))
        try:
            _send(answers, b"", _read_through(source, file))
        except errors.Error as error:
            _send(answers, type(error).__name__.encode(), str(error).encode(errors="replace"))
        resource.setrlimit(resource.RLIMIT_AS, most_memory)


def _read_through(source: bytes, file: str) -> bytes:
    module = MlirModule(source, file)
    limits.check_op_count(module.raw_op_count(), file)
    module.read_every_name()
    return module.bytecode()
