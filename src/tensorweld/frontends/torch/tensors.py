"""PyTorch's element types and layouts, and its memory as arrays."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import BY_NUMPY_NAME, Array, DType, Shape


def element_type(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in BY_NUMPY_NAME or BY_NUMPY_NAME[name].bits in (2, 4):
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return BY_NUMPY_NAME[name]


def is_symbolic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def memory_order(tensor: Any) -> Shape:
    """Its axes, from the greatest stride to the least. It installs no guard of PyTorch's."""
    sizes, strides = (
        [n if isinstance(n, int) else n.node.hint for n in x]
        for x in (tensor.shape, tensor.stride())
    )
    order = list(range(len(sizes)))
    if None not in strides:
        moving = [axis for axis in order if sizes[axis] != 1 and strides[axis]]
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis])):
            order[place] = axis
    return tuple(order)


def borrowed(tensor: Any, dtype: np.dtype[Any]) -> Array:
    """A contiguous tensor's memory, which the array does not keep alive.

    Unlike `numpy()`, it takes any element type, and leaves the tensor's storage as it was.
    """
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.const_data_ptr())
    return np.ndarray(tensor.shape, dtype, memory)


def dense(tensor: Any) -> Any:
    return tensor.resolve_conj().resolve_neg().contiguous()


def copied(tensor: Any) -> Array:
    tensor = dense(tensor.detach().cpu())
    return borrowed(tensor, element_type(tensor.dtype).numpy).copy()
