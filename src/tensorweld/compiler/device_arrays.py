"""Calls whose arrays are on a GPU already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.frontends.protocol import Binding, SourceProgram
from tensorweld.runtime.gpu import dlpack
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.arrays import DeviceArray, is_on_a_gpu, to_device
from tensorweld.runtime.gpu.device import Device
from tensorweld.runtime.gpu.devices import open_device


def device_put(array: Any, target: str) -> DeviceArray:
    """The array on the device of a GPU target. An executable that gets one keeps its results there.

    Another library's array on that device is shared, and one on the host is copied.
    """
    if target not in list(Dialect):
        raise ArgumentError(f"the target must be one of {[*map(str, Dialect)]}, not {target!r}")
    device = open_device(Dialect(target))
    if is_on_a_gpu(array):
        return to_device(device, _resident(device, array, "the array"))
    if (array := np.asarray(array)).dtype.kind in "OSUmM":
        raise ArgumentError(f"an array of {array.dtype} cannot be put on a device")
    return to_device(device, array.astype(array.dtype.newbyteorder("="), copy=False))


def _resident(device: Device, value: Any, name: str) -> DeviceArray:
    try:
        return value if isinstance(value, DeviceArray) else dlpack.borrow(device, value)
    except (BufferError, RuntimeError) as error:
        raise ArgumentError(f"{name} cannot be used where it is: {error}") from None


def bind_on_device(program: SourceProgram, dialect: Dialect, arguments: Sequence[Any]) -> Binding:
    """The front end checks an untouched host array of the same type in place of each."""
    program.check_count(len(arguments))
    device, given, resident = open_device(dialect), list(arguments), dict[int, Any]()
    for at, value in enumerate(arguments):
        if is_on_a_gpu(value):
            array = _resident(device, value, program.describe_param(at))
            given[at] = np.empty(array.shape, array.dtype)
            resident[id(given[at])] = array
    binding = program.bind(given)
    arrays = [resident.pop(id(x), x) for x in binding.arrays]
    if resident:
        raise ArgumentError(f"@{program.main.name} takes only dense tensors from a device")
    return binding._replace(arrays=arrays)
