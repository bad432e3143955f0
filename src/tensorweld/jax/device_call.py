"""A `jit` on JAX's own GPU arrays: an FFI call that replays our program behind XLA's stream."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from typing import Any

import jax

from tensorweld.compiler.gpu_cache import compile_for_device
from tensorweld.compiler.options import Options
from tensorweld.errors import DeviceError, UnsupportedError
from tensorweld.jax import failures, ffi
from tensorweld.jax.handler import ERROR_ARGUMENT_BYTES
from tensorweld.jax.native_source import NativeSource
from tensorweld.jax.settings import Settings
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.device import DEVICE_VARIABLE
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.program import LoadedDeviceProgram
from tensorweld.runtime.gpu.streams import StreamDevice
from tensorweld.runtime.once import once

_SITES: weakref.WeakValueDictionary[int, DeviceSite] = weakref.WeakValueDictionary()
_FAILURE_NUMBERS = itertools.count(-(1 << 32), -1)
"""Apart from the statuses of native code."""
_Query = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class DeviceSite:
    """It has no guards, since reading a value would mean waiting for the device."""

    target = "tensorweld_device"

    def __init__(self, source: NativeSource, options: Options, settings: Settings, key: int):
        self.source, self.key, self._settings = source, key, settings
        device = open_device(Dialect(settings.target))
        assert isinstance(device, StreamDevice)
        program = compile_for_device(source.graph({}), options, device.properties)
        self._device, self._program = device, LoadedDeviceProgram(device, program)
        self.aliases, self._stats_number = program.aliases, settings.log.add(program.stats)
        self._stream: int | None = None
        source.release_graph()
        _register()
        _SITES[key] = self

    def __call__(self) -> None:
        """Only a callable can be tied to an executable's lifetime. No op refers to this one."""

    def run(self, frame: ffi.CallFrame) -> None:
        api, number = frame.api.contents, self._device.number
        if (stream := _ask(api.get_stream, frame)) != self._stream:
            if (ordinal := _ask(api.get_device_ordinal, frame)) != number:
                raise UnsupportedError(
                    f"{self._settings.name} was compiled for device {number}, and its arrays "
                    f"are on device {ordinal}: set {DEVICE_VARIABLE}={ordinal}"
                )
            self._stream = stream
        operands = _addresses(frame.operands)
        token = [None] * (len(self.source.param_types) - len(operands))  # It has no buffer.
        self._settings.log.latest_number.value = self._stats_number
        self._program.enqueue(stream, (*operands, *token, *_addresses(frame.results), *token))


def _addresses(buffers: ffi.Buffers) -> list[int | None]:
    return [item[0].data for item in buffers.items[: buffers.size]]


def _ask(function: int, frame: ffi.CallFrame) -> int:
    query = ffi.ContextQuery(ctypes.sizeof(ffi.ContextQuery), None, frame.context)
    if _Query(function)(ctypes.addressof(query)):
        raise DeviceError("XLA gave this call no stream or no device")
    return int(query.answer)


def _handle(address: int) -> Any:
    frame = ffi.CallFrame.from_address(address)
    extension = frame.extension and ffi.MetadataExtension.from_address(frame.extension)
    if extension and extension.type == ffi.METADATA_EXTENSION:
        metadata = extension.metadata.contents
        metadata.version.major, metadata.version.minor = ffi.API_MAJOR, ffi.API_MINOR
        metadata.traits = 0
        return None
    try:
        if not (site := _SITES.get(frame.attributes.items[0].contents.value[0])):
            raise failures.unknown_site()
        site.run(frame)
    except BaseException as error:
        message = ctypes.create_string_buffer(failures.remember(error, next(_FAILURE_NUMBERS)))
        arguments = ffi.ErrorArguments(
            ERROR_ARGUMENT_BYTES, None, ctypes.addressof(message), ffi.UNKNOWN_ERROR
        )
        return _Query(frame.api.contents.create_error)(ctypes.addressof(arguments))
    return None


handle = _Query(_handle)


@once
def _register() -> None:
    """JAX holds back a platform's targets until its plugin is loaded."""
    for platform in "CUDA", "ROCM":
        jax.ffi.register_ffi_target(DeviceSite.target, jax.ffi.pycapsule(handle), platform=platform)
