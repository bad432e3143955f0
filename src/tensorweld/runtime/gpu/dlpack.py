"""Shares arrays on a GPU with other libraries, by DLPack."""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from tensorweld.ir.types import row_major_strides
from tensorweld.runtime.gpu.abi import ARGUMENT_ALIGNMENT, Dialect
from tensorweld.runtime.gpu.arrays import DEVICE_TYPES, DeviceArray, uploaded
from tensorweld.runtime.gpu.device import Allocation, Device, Memory
from tensorweld.runtime.gpu.streams import SUPPORT_THREADS, StreamDevice

CPU = 1
_DEFAULT_STREAMS = {Dialect.CUDA: 1, Dialect.HIP: 0}
_UNORDERED = -1
_CODES = {
    **{f"int{bits}": 0 for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 1 for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 2 for bits in (16, 32, 64)},
    **{"bfloat16": 4, "complex64": 5, "complex128": 5, "bool": 6},
    **{"float8_e3m4": 7, "float8_e4m3": 8, "float8_e4m3b11fnuz": 9, "float8_e4m3fn": 10},
    **{"float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13, "float8_e8m0fnu": 14},
}
_DTYPES = {
    (code, 8 * (dtype := np.dtype(getattr(ml_dtypes, name, name))).itemsize, 1): dtype
    for name, code in _CODES.items()
}

_GATHER = """
extern "C" __global__ void gather(
    const char *from, char *to, const long long *axes, long long rank, long long size,
    long long width) {
  const long long element = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (element >= size) return;
  for (long long rest = element; rank--; rest /= axes[2 * rank])
    from += rest % axes[2 * rank] * axes[2 * rank + 1] * width;
  for (long long at = 0; at < width; at++) to[element * width + at] = from[at];
}
"""


class Tensor(ctypes.Structure):
    """`DLTensor`, which a capsule's `DLManagedTensor` starts with."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> Tensor:
    return Tensor.from_address(_pointer_in(capsule, b"dltensor"))


def place_of(device: Device) -> tuple[int, int]:
    if not isinstance(device, StreamDevice):
        raise BufferError(f"memory of {device} cannot be shared by DLPack")
    return DEVICE_TYPES[device.properties.dialect], device.number


def export(array: DeviceArray, stream: int | None) -> Any:
    """NumPy makes the capsule, as if of host memory, so that its deleter is native code."""
    device, memory, dtype = array.memory.device, array.memory, array.dtype
    place = place_of(device)
    assert isinstance(device, StreamDevice)
    if dtype.name not in _CODES:
        raise BufferError(f"DLPack has no type that holds {dtype} as tensorweld does")
    if stream != _UNORDERED:
        waiting = _DEFAULT_STREAMS[device.properties.dialect] if stream is None else stream
        with device.active():
            device.order(device.stream, waiting)
    memory.is_shared = True
    word = "c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}"
    interface = {"version": 3, "shape": array.shape, "typestr": f"={word}"}
    interface["data"] = memory.pointer or ARGUMENT_ALIGNMENT, False
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=memory)).__dlpack__()
    tensor = tensor_in(capsule)
    tensor.data, tensor.code = memory.pointer or 0, _CODES[dtype.name]
    tensor.device_type, tensor.device_id = place
    return capsule


def borrow(device: Device, value: Any) -> DeviceArray:
    """Another library's array, as the device's queue will see it. A strided one is copied."""
    if (place := tuple(map(int, value.__dlpack_device__()))) != place_of(device):
        raise BufferError(f"it is on the DLPack device {place}, not on {device}")
    assert isinstance(device, StreamDevice)
    # The capsule stays unconsumed, so its own destructor gives the memory back.
    capsule = value.__dlpack__(stream=int(device.stream))
    tensor = tensor_in(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise BufferError(f"its DLPack type has the code {tensor.code} and {tensor.bits} bits")
    shape = tuple(tensor.shape[at] for at in range(tensor.rank))
    dense, size = row_major_strides(shape), math.prod(shape)
    strides = [tensor.strides[at] for at in range(tensor.rank)] if tensor.strides else dense
    memory = Memory(device, tensor.data + tensor.byte_offset, size * dtype.itemsize, capsule)
    memory.is_shared = True
    is_dense = all(n == 1 or x == y for n, x, y in zip(shape, strides, dense))
    if size and (not is_dense or memory.pointer % ARGUMENT_ALIGNMENT):
        axes = uploaded(device, np.array([*zip(shape, strides)], np.int64), "an array's strides")
        with device.active():
            copy, code = Allocation(device, memory.nbytes, "an array"), device.support_code(_GATHER)
            words = (
                memory.pointer,
                copy.pointer,
                axes.pointer or 0,
                len(shape),
                size,
                dtype.itemsize,
            )
            device.launch(
                code,
                "gather",
                (-(-size // SUPPORT_THREADS), SUPPORT_THREADS),
                device.stream,
                *words,
            )
            device.synchronize()
        memory = copy
    return DeviceArray(memory, shape, dtype)
