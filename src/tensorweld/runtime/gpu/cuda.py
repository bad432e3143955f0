"""NVIDIA's GPUs, through the CUDA driver API and NVRTC."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from cuda.bindings import driver, nvrtc

from tensorweld.errors import UnsupportedError
from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect
from tensorweld.runtime.gpu.device import Device, Handle, build_failure, choose_device
from tensorweld.runtime.gpu.streams import MAX_POINTERS, Driver, StreamDevice, checked, needing

_NAME_BYTES = 256
_FIRST_WITH_CACHE = [12, 9]


def open_device(wanted: str) -> Device:
    with needing("cuda", "an NVIDIA GPU and its driver"):
        checked(driver.cuInit, 0)
        count = checked(driver.cuDeviceGetCount)
        names = [_name(checked(driver.cuDeviceGet, at)) for at in range(count)]
        if not names:
            raise RuntimeError("the driver sees no device")
    return _device(choose_device(names, wanted, "CUDA"))


def _name(device: Handle) -> str:
    name: bytes = checked(driver.cuDeviceGetName, _NAME_BYTES, device)
    return name.partition(b"\0")[0].decode(errors="replace")


@functools.cache
def _device(number: int) -> Device:
    device = checked(driver.cuDeviceGet, number)
    properties = _properties(device)
    # The primary context is the one that other libraries in this process use too.
    context = checked(driver.cuDevicePrimaryCtxRetain, device)
    with _current(context):
        stream = checked(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return CudaDevice(properties, context, stream)


def _properties(device: Handle) -> DeviceProperties:
    def ask(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver.cuDeviceGetAttribute, attribute, device))

    with needing("cuda", "NVRTC, which pip install '.[cuda]' brings"):
        major, minor = checked(nvrtc.nvrtcVersion)
    version, memory = checked(driver.cuDriverGetVersion), checked(driver.cuDeviceTotalMem, device)
    if version // 1000 < major:
        raise UnsupportedError(
            f"the NVIDIA driver is for CUDA {version // 1000}, and cannot load what NVRTC {major} "
            "compiles: update the driver, or install cuda-bindings and NVRTC for its version"
        )
    capability = 10 * ask("COMPUTE_CAPABILITY_MAJOR") + ask("COMPUTE_CAPABILITY_MINOR")
    if capability < (oldest := min(checked(nvrtc.nvrtcGetSupportedArchs))):
        raise UnsupportedError(
            f"{_name(device)} is sm_{capability}, and NVRTC {major}.{minor} needs sm_{oldest}"
        )
    return DeviceProperties(
        Dialect.CUDA,
        _name(device),
        f"sm_{capability}",
        f"CUDA {version}; NVRTC {major}.{minor}",
        wave_size=ask("WARP_SIZE"),
        max_workgroup=ask("MAX_THREADS_PER_BLOCK"),
        max_workgroup_extents=(
            ask("MAX_BLOCK_DIM_X"),
            ask("MAX_BLOCK_DIM_Y"),
            ask("MAX_BLOCK_DIM_Z"),
        ),
        max_groups=(ask("MAX_GRID_DIM_X"), ask("MAX_GRID_DIM_Y"), ask("MAX_GRID_DIM_Z")),
        max_pointers=MAX_POINTERS,
        local_bytes=ask("MAX_SHARED_MEMORY_PER_BLOCK"),
        compute_units=ask("MULTIPROCESSOR_COUNT"),
        memory_bytes=memory,
        max_allocation=memory,
    )


@contextlib.contextmanager
def _current(context: Handle) -> Iterator[None]:
    """Each thread has a stack of contexts, which is left as it was found."""
    checked(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()  # It fails only after a failure that is being reported.


def compile_source(source: str, architecture: str, flushes_subnormals: bool) -> bytes:
    """A cubin; or, for a GPU that is newer than NVRTC, PTX for the driver to finish."""
    wanted = int(architecture.removeprefix("sm_"))
    known = max(x for x in checked(nvrtc.nvrtcGetSupportedArchs) if x <= wanted)
    options = [
        f"--gpu-architecture={'sm' if known == wanted else 'compute'}_{known}",
        "--fmad=false",
        f"--ftz={str(flushes_subnormals).lower()}",
        "--disable-warnings",
    ]
    if checked(nvrtc.nvrtcVersion) >= _FIRST_WITH_CACHE:
        options.append("--no-cache")  # The binary goes in ours.
    program = checked(nvrtc.nvrtcCreateProgram, source.encode(), b"kernels.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        data = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        checked(getattr(nvrtc, f"nvrtcGet{what}"), program, data)
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        if int(status):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise build_failure(architecture, log or status.name)
        return fetch("CUBIN" if known == wanted else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class CudaDevice(StreamDevice):
    def __init__(self, properties: DeviceProperties, context: Handle, stream: Handle) -> None:
        calls = Driver(
            allocate=driver.cuMemAlloc,
            free=driver.cuMemFree,
            upload=driver.cuMemcpyHtoDAsync,
            download=driver.cuMemcpyDtoHAsync,
            copy=driver.cuMemcpyDtoDAsync,
            synchronize=driver.cuStreamSynchronize,
            load=driver.cuModuleLoadData,
            unload=driver.cuModuleUnload,
            find_kernel=driver.cuModuleGetFunction,
            launch=driver.cuLaunchKernel,
            no_extra=0,
        )
        super().__init__(properties, calls, stream)
        self._context = context

    def _entered(self) -> contextlib.AbstractContextManager[None]:
        return _current(self._context)

    def build(self, source: str, flushes_subnormals: bool) -> tuple[Handle, bytes | None]:
        binary = compile_source(source, self.properties.architecture, flushes_subnormals)
        return self.load(binary), binary
