"""Copies arguments to the strides of their capacities."""

from __future__ import annotations

import math

import numpy as np

from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.recycling import recycled_empty

_COPIED_BYTES = 1 << 13
"""Up to this size, a copy takes less time than finding out that none is needed."""


def padded(x: Array, shape: Shape, poisons: bool) -> Array:
    """With `poisons`, the padding is NaN, -1 or true."""
    if x.shape == shape:
        return x
    if not isinstance(x, np.ndarray):  # It is on a GPU.
        return x.resized(shape)
    is_quickly_copied = x.nbytes <= _COPIED_BYTES and x.flags.c_contiguous
    may_be_cut = x.base is not None and not is_quickly_copied and not poisons
    if may_be_cut and (whole := _uncut(x, shape)) is not None:
        return whole
    result = recycled_empty(shape, x.dtype)
    if poisons:
        result.view(np.uint8)[...] = 1 if x.dtype == bool else 0xFF
    result[tuple(map(slice, x.shape))] = x
    return result


def _uncut(part: Array, shape: Shape) -> Array | None:
    """The array that this is the start of, as a result that comes back as an argument may be."""
    owner = part.base
    if not isinstance(owner, np.ndarray) or not owner.flags.c_contiguous:
        return None
    if owner.nbytes < math.prod(shape) * part.itemsize:
        return None
    try:
        whole: Array = np.ndarray(shape, part.dtype, owner, part.ctypes.data - owner.ctypes.data)
    except (TypeError, ValueError):  # There is no such room.
        return None
    fits = all(n == 1 or a == b for n, a, b in zip(part.shape, whole.strides, part.strides))
    return whole if fits and whole.flags.aligned else None
