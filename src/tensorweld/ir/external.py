"""External functions: Python functions, and SciPy's LAPACK."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.errors import HostCallError, UnsupportedError
from tensorweld.ir.types import ORDER, Array, TensorType


@dataclass(frozen=True, eq=False)
class HostFunction:
    """Python code that a program calls: one array for each operand and result, tokens too."""

    name: str
    call: Callable[..., Sequence[Array]]
    operand_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    callback: int | None = None
    """Its place among the graph's callbacks, by which a stored program finds it again."""


def checked_function(
    name: str,
    function: Callable[..., Any],
    operand_types: tuple[TensorType, ...],
    result_types: tuple[TensorType, ...],
    callback: int | None = None,
) -> HostFunction:
    """The function sees None for the program's tokens, and nothing for the order token."""
    expected = [type_ for type_ in result_types if type_ != ORDER]

    def call(*arrays: Array) -> Sequence[Array]:
        given = [None if t.is_token else x for x, t in zip(arrays, operand_types) if t != ORDER]
        try:
            returned = list(function(*given))
        except Exception as error:
            raise HostCallError(f"{name} raised {type(error).__name__}: {error}") from error
        if len(returned) != len(expected):
            raise HostCallError(f"{name} returned {len(returned)} results, not {len(expected)}")
        results = []
        for at, (value, type_) in enumerate(zip([*returned, None], result_types)):
            result = np.zeros(0, bool) if type_.is_token else np.asarray(value)
            if (result.dtype, result.shape) != (type_.dtype.numpy, type_.shape):
                found = f"{result.dtype}{list(result.shape)}"
                raise HostCallError(f"result {at} of {name} is {found}, not {type_}")
            results.append(result)
        return results

    return HostFunction(name, call, operand_types, result_types, callback)


@dataclass(frozen=True)
class ForeignFunction:
    """A C function. LAPACK's take only pointers and return nothing."""

    name: str
    address: int


_THREAD_CONTROLS = "openblas_get_num_threads", "openblas_set_num_threads"


def blas_thread_controls() -> list[ForeignFunction]:
    """`int get()` and `void set(int)`. Their addresses are 0 unless SciPy's BLAS is OpenBLAS."""
    return list(map(lapack_routine, _THREAD_CONTROLS))


@functools.cache
def lapack_routine(name: str) -> ForeignFunction:
    from scipy.linalg import cython_blas, cython_lapack  # slow to import, and seldom needed

    if name in _THREAD_CONTROLS:
        library = ctypes.CDLL(cython_blas.__file__)  # A lookup searches what it is linked with.
        found = getattr(library, f"scipy_{name}", None) or getattr(library, name, None)
        return ForeignFunction(name, ctypes.cast(found or 0, ctypes.c_void_p).value or 0)
    capsule = cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if b" int *" not in signature.replace(b"(", b" "):
        raise UnsupportedError(f"this SciPy's {name} does not take 32-bit integers")
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ForeignFunction(name, address)
