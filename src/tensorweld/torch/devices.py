"""Calls on GPU tensors. They use PyTorch's allocator and follow its stream, so nothing waits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.tensors import dense
from tensorweld.ir.types import Shape
from tensorweld.runtime.gpu.abi import ARGUMENT_ALIGNMENT
from tensorweld.runtime.gpu.arrays import DeviceArray, allocator
from tensorweld.runtime.gpu.device import DEVICE_VARIABLE, Memory
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.dialect import Dialect
from tensorweld.runtime.gpu.streams import StreamDevice


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(torch, dtype.name)


class Gpu:
    def __init__(self, place: Any) -> None:
        device = open_device(Dialect.HIP if torch.version.hip else Dialect.CUDA)
        assert isinstance(device, StreamDevice)
        if place.index != device.number:
            raise UnsupportedError(
                f"a tensor is on {place}, and tensorweld uses device {device.number}: "
                f"set {DEVICE_VARIABLE}={place.index}"
            )
        self._device, self._place = device, place

    def array(self, tensor: Any, dtype: np.dtype[Any]) -> DeviceArray:
        """Its memory's owner is the tensor, or a dense and aligned copy."""
        tensor = dense(tensor)
        if tensor.const_data_ptr() % ARGUMENT_ALIGNMENT:
            tensor = tensor.clone()
        memory = Memory(self._device, tensor.const_data_ptr(), tensor.nbytes, tensor)
        return DeviceArray(memory, tuple(tensor.shape), dtype)

    def _empty(self, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
        tensor = torch.empty(shape, dtype=_torch_dtype(dtype), device=self._place)
        return DeviceArray(
            Memory(self._device, tensor.data_ptr(), tensor.nbytes, tensor), shape, dtype
        )

    def call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        stream = torch.cuda.current_stream(self._place).cuda_stream
        token = allocator.set(self._empty)
        try:
            with self._device.behind(stream):
                return function(*arguments)
        finally:
            allocator.reset(token)
