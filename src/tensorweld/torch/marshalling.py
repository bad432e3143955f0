"""Tensors as a program's arguments, and its results as tensors, with no copy of a dense one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tensorweld.frontends.declared import is_static
from tensorweld.frontends.torch.program import Port
from tensorweld.frontends.torch.tensors import borrowed, dense
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu.arrays import DeviceArray
from tensorweld.torch.devices import Gpu

Reader = Callable[[Any, list[Any]], Array | DeviceArray]
"""Gives an input's array. If it has to copy the tensor, the list keeps the copy alive."""


def is_on_gpu(node: Any) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    example = node.meta["val"]
    return isinstance(example, torch.Tensor) and example.device.type == "cuda"


def address_of(result: Array | DeviceArray) -> int:
    return result.memory.pointer if isinstance(result, DeviceArray) else result.ctypes.data


def is_in_order(port: Port) -> bool:
    return port.order == tuple(range(len(port.order)))


def reader(port: Port) -> Reader:
    dtype, order = port.type.dtype.numpy, port.order
    example = port.node.meta["val"]
    if not isinstance(example, torch.Tensor):
        return lambda number, _: np.array(number, dtype)
    if port.type.shape == (0,):  # An effect's token is traced as one, and then given as None.
        return lambda *_: np.empty(0, dtype)
    is_permuted = not is_in_order(port)
    if is_on_gpu(port.node):
        on_device = Gpu(example.device).array
        return lambda tensor, _: on_device(tensor.permute(order) if is_permuted else tensor, dtype)

    def read(tensor: Any, kept: list[Any]) -> Array:
        tensor = tensor.permute(order) if is_permuted else tensor
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            kept.append(tensor := dense(tensor))
        return borrowed(tensor, dtype)

    if not is_static(port.type):
        return read
    latest: tuple[Any, Any, Any] = None, None, None

    def read_again(tensor: Any, kept: list[Any]) -> Array:
        """Parameters stay where they are, and the allocator soon repeats itself for the rest."""
        nonlocal latest
        address, strides, array = latest
        if address != tensor.const_data_ptr() or strides != tensor.stride():
            count, array = len(kept), read(tensor, kept)
            if len(kept) == count:
                latest = tensor.const_data_ptr(), tensor.stride(), array
        return array  # type: ignore[no-any-return]

    return read if port.type.dtype.is_complex else read_again


def writer(port: Port, has_gpu: bool) -> Callable[[Array], Any]:
    """Gives a result's tensor, in the layout that eager mode would."""
    dtype, torch_dtype = port.type.dtype, port.node.meta["val"].dtype

    def reinterpreted(array: Array) -> Any:
        return torch.from_numpy(array.view(dtype.signed.numpy)).view(torch_dtype)

    wrap: Callable[[Array], Any] = (
        torch.from_numpy if hasattr(np, dtype.numpy_name) else reinterpreted
    )
    inverse, device = port.inverse, port.node.meta["val"].device
    is_permuted = not is_in_order(port)

    def write(array: Array | DeviceArray) -> Any:
        if isinstance(array, DeviceArray) and device.type != "cpu":
            tensor: Any = array.memory.owner
            return tensor.permute(inverse) if is_permuted else tensor
        return wrap(np.asarray(array, order="C").transpose(inverse)).to(device)

    if has_gpu or not is_static(port.type):  # One that extends an argument has gaps.
        return write
    return (lambda array: wrap(array.transpose(inverse))) if is_permuted else wrap
