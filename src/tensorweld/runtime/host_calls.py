"""Calls from native code into Python, and the exceptions that have to get back across it."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import CheckError, HostCallError, LimitError
from tensorweld.ir.external import HostFunction
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.native.entry import INTERRUPTED, OUT_OF_MEMORY, STOPPED

_MAX_STATUS = 2**31 - 1
_failures: dict[int, BaseException] = {}
_failure_numbers = itertools.count()


def _record_failure(error: BaseException) -> int:
    """A status that native code can carry in place of this exception."""
    status = next(_failure_numbers) % _MAX_STATUS + 1
    _failures[status] = error
    return status


def take_failure(status: int) -> BaseException:
    if status == OUT_OF_MEMORY:
        return LimitError("out of memory for the program's temporaries")
    return KeyboardInterrupt() if status in (INTERRUPTED, STOPPED) else _failures.pop(status)


def array_at(address: int, type_: TensorType) -> Array:
    """A view of memory that native code owns."""
    if not type_.size:
        return np.empty(type_.shape, type_.dtype.numpy)
    memory = (ctypes.c_char * type_.nbytes).from_address(address)
    return np.frombuffer(memoryview(memory), type_.dtype.numpy).reshape(type_.shape)


def python_callback(function: Callable[[Any, int, Any], None]) -> int:
    """An address for `entry.call_python`. It passes an object, a number and an array of words."""

    def guarded(status: Any, owner: object, number: int, words: Any) -> None:
        try:
            function(owner, number, words)
            status[0] = 0
        except BaseException as error:  # an interrupt too: ctypes would print it and carry on
            status[0] = _record_failure(error)

    words = ctypes.POINTER(ctypes.c_int64)
    callback = ctypes.CFUNCTYPE(None, words, ctypes.py_object, ctypes.c_int64, words)(guarded)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # native code keeps only its address
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


@python_callback
def call_host_function(functions: Sequence[HostFunction], index: int, buffers: Any) -> None:
    function = functions[index]
    types = (*function.operand_types, *function.result_types)
    arrays = [array_at(buffers[at], type_) for at, type_ in enumerate(types)]
    operands, outputs = arrays[: len(function.operand_types)], arrays[len(function.operand_types) :]
    # Copies, because the function may keep its arguments or write to them.
    call_on_arrays(function, [x.copy() for x in operands], outputs)


def call_on_arrays(
    function: HostFunction, operands: Sequence[Array], outputs: Sequence[Array]
) -> None:
    try:
        results = function.call(*operands)
        for result, output in zip(results, outputs, strict=True):
            np.copyto(output, np.reshape(result, output.shape), casting="no")
    except (HostCallError, CheckError):
        raise
    except Exception as error:
        raise HostCallError(f"{function.name} raised {type(error).__name__}: {error}") from error
