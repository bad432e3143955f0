"""Exceptions on their way through XLA, which carries only a message."""

from __future__ import annotations

import ctypes
import re
import traceback
from typing import Any

import jax

from tensorweld.errors import Error, HostCallError, UnsupportedError
from tensorweld.jax.handler import MESSAGE_BYTES, UNKNOWN_SITE
from tensorweld.runtime.host_calls import python_callback, take_failure

_REMEMBERED = 16
_TAG = re.compile(r"tensorweld failure (-?\d+): ")

recent: dict[int, BaseException] = {}


class CallbackError(HostCallError, jax.errors.JaxRuntimeError):  # type: ignore[misc]
    """Code that was written for `jax.jit` catches this too."""


@python_callback
def describe_failure(_: object, status: int, message: Any) -> None:
    data = remember(unknown_site() if status == UNKNOWN_SITE else take_failure(status), status)
    ctypes.memmove(message, data + b"\0", len(data) + 1)


def unknown_site() -> UnsupportedError:
    problem = "this executable calls code that another process compiled, or that is gone"
    return UnsupportedError(f"{problem}; lower the function again")


def remember(error: BaseException, status: int) -> bytes:
    """The message by which `original` finds it."""
    recent[status] = error
    for old in list(recent)[:-_REMEMBERED]:
        recent.pop(old, None)
    cause = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
    text = f"tensorweld failure {status}: {type(error).__name__}: {error}\n{cause}"
    whole_characters = text.encode(errors="replace")[: MESSAGE_BYTES - 1].decode(errors="ignore")
    return whole_characters.encode()


def original(error: Exception) -> BaseException | None:
    """The exception that XLA's error stands for, if it is one of ours."""
    tag = None if isinstance(error, Error) else _TAG.search(str(error))
    found = recent.pop(int(tag[1]), None) if tag else None
    if not isinstance(found, HostCallError):
        return found
    both = CallbackError(*found.args)
    both.__cause__ = found.__cause__
    return both
