"""Padded buffers are reused, but never while a view of them lives."""

import numpy as np

from tensorweld.runtime.recycling import recycled_empty

_SHAPE, _DTYPE = (257, 131), np.dtype(np.float32)


def test_memory_is_reused_once_its_last_view_is_dropped():
    first = recycled_empty(_SHAPE, _DTYPE)
    address, views = first.ctypes.data, [first[3:5].T[1], memoryview(first[7])]
    del first
    others = []
    while views:
        others.append(recycled_empty(_SHAPE, _DTYPE))
        assert others[-1].ctypes.data != address
        views.pop(0)
    assert recycled_empty(_SHAPE, _DTYPE).ctypes.data == address
