"""An exact fused multiply-add on arrays, which NumPy lacks.

Error-free transformations settle nearly every element at NumPy's speed. The C library does the few
for which they might round twice, overflow or underflow.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld.ir.types import Array

_FEW = 32  # elements, for which calling the C library on each is the quicker way


def fused_multiply_add(x: Array, y: Array, z: Array, single: bool) -> Array:
    """x * y + z, rounded once to single or double precision."""
    x, y, z = np.broadcast_arrays(*(np.asarray(a, np.float64) for a in (x, y, z)))
    if x.size <= _FEW:
        return np.asarray(_from_c(single)(x, y, z), np.float64)
    result, doubtful = (_singles if single else _doubles)(x, y, z)
    result[doubtful] = _from_c(single)(x[doubtful], y[doubtful], z[doubtful])
    return result


@functools.cache
def _from_c(single: bool) -> Callable[..., Any]:
    number = ctypes.c_float if single else ctypes.c_double
    signature = ctypes.CFUNCTYPE(number, number, number, number)
    function = signature(("fmaf" if single else "fma", ctypes.CDLL(ctypes.util.find_library("m"))))
    return np.frompyfunc(function, 3, 1)


def _singles(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
    """The product is exact, so only a sum that was rounded onto a tie can go wrong."""
    total, lost = _two_sum(x * y, z)
    return total, _is_short(total, 28) & (np.abs(lost) > 0)


def _doubles(x: Array, y: Array, z: Array) -> tuple[Array, Array]:
    product = x * y
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    product_lost = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, total_lost = _two_sum(product, z)
    rest, rest_lost = _two_sum(product_lost, total_lost)
    result = np.where(rest == 0, total, total + rest)
    underflows = (np.abs(product) < 1e-280) & (x != 0) & (y != 0)
    return result, ~np.isfinite(result) | underflows | _is_short(rest, 32) & (rest_lost != 0)


def _is_short(x: Array, zeros: int) -> Array:
    return np.asarray(x.view(np.uint64) & np.uint64(2**zeros - 1) == 0)


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    y_taken = total - x
    return total, (x - (total - y_taken)) + (y - y_taken)


def _halves(x: Array) -> tuple[Array, Array]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high
