"""`IOBinding` and `OrtValue`, for tensors in the host's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.ir.types import Array

if TYPE_CHECKING:
    from tensorweld.onnx.session import InferenceSession


def check_on_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UnsupportedError(f"only 'cpu' memory can be bound, not {device_type!r}")


def _dtype(element_type: Any) -> np.dtype[Any]:
    """NumPy's type, or ONNX's number for one."""
    if not isinstance(element_type, int):
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    from tensorweld.frontends.onnx import tensors

    return tensors.element_type(element_type).numpy


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype, shape = _dtype(element_type), tuple(shape)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address or min(shape, default=0) < 0:
        raise ArgumentError(f"there is no buffer of the shape {list(shape)} at address {address}")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))


def store(name: str, result: Array, buffer: Array) -> None:
    if (result.shape, result.dtype) != (buffer.shape, buffer.dtype):
        made, bound = (f"{x.dtype}{list(x.shape)}" for x in (result, buffer))
        raise ArgumentError(f"output {name!r} is {made}, but a buffer of {bound} is bound to it")
    buffer[...] = result


class OrtValue:
    """An array, which it shares with whoever made it."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        check_on_host(device_type)
        return cls(array)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.empty(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def update_inplace(self, array: Array) -> None:
        store("of the update", array, self._array)

    def data_ptr(self) -> int:
        if not self._array.flags.c_contiguous:  # as a present that extends its past is not
            self._array = self._array.copy()
        return self._array.ctypes.data

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True


def view_of(value: Any) -> Array:
    """The memory of our `OrtValue` or of ONNX Runtime's."""
    if isinstance(value, OrtValue):
        return value.numpy()
    check_on_host(value.device_name())
    return array_at(value.data_ptr(), value.element_type(), value.shape())


class IOBinding:
    """The inputs and outputs of runs. An input is read where it is, at the time of each run."""

    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}
        """None for an output that each run allocates."""
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_on_host(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_on_host(device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise ArgumentError(f"the buffer of output {name!r} needs an element_type and a shape")
        else:
            self._buffers[name] = OrtValue(array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._buffers[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """The host's memory needs no wait."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        """Those of the latest run, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [view_of(value).copy() for value in self._results]

    def run_in(self, session: InferenceSession, run_options: Any) -> None:
        if not self._buffers:
            raise ArgumentError("no output is bound")
        feed = {name: view_of(value) for name, value in self._inputs.items()}
        results = session.run(list(self._buffers), feed, run_options)
        self._results = []
        for (name, buffer), result in zip(self._buffers.items(), results):
            if buffer is not None:
                store(name, result, view_of(buffer))
            self._results.append(OrtValue(result) if buffer is None else buffer)
