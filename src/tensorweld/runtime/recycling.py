"""Memory for results, and for padded tensors, which a call touches only in part.

Fresh memory would have the kernel zero each page that is touched, in every call. So large arrays
are reused once the last view of them is dropped. A padded one has small pages.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque

import numpy as np

from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.abi import ALIGNMENT

ALIGNED_FROM_BYTES = 1 << 15
"""Aligning a smaller result takes longer than its split cache lines would."""
RECYCLED_FROM_BYTES = 1 << 17
"""The C library recycles what is smaller."""
_HUGE_FROM_BYTES = 1 << 22
_MOST_IDLE_BYTES = 1 << 29

_IDLE: dict[int, deque[mmap.mmap]] = {}


def aligned_empty(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, dtype, memory, -address % ALIGNMENT)


def recycled_empty(shape: Shape, dtype: np.dtype[np.generic], is_padded: bool = True) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size < RECYCLED_FROM_BYTES:
        return np.empty(shape, dtype)
    if (idle := _IDLE.get(size)) is None:
        idle = _IDLE[size] = deque(maxlen=_MOST_IDLE_BYTES // size)
    try:
        memory = idle.pop()
    except IndexError:
        memory = _mapped(size)
        if size >= _HUGE_FROM_BYTES and not is_padded:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
    owner = np.frombuffer(memory, np.uint8)  # It is the base of every view.
    weakref.finalize(owner, idle.append, memory).atexit = False
    return np.ndarray(shape, dtype, owner)


def _mapped(size: int) -> mmap.mmap:
    pools = list(_IDLE.items())
    if sum(each * len(idle) for each, idle in pools) > _MOST_IDLE_BYTES:
        for _, idle in pools:
            idle.clear()
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
