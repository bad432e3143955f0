"""AMD's GPUs, through the HIP runtime and hipRTC."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from hip import hip, hiprtc

from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect
from tensorweld.runtime.gpu.blas import HipblasLt, opened
from tensorweld.runtime.gpu.device import Device, Handle, build_failure, choose_device
from tensorweld.runtime.gpu.graphs import Body, Recorder
from tensorweld.runtime.gpu.streams import MAX_POINTERS, Driver, StreamDevice, checked, needing

_MAX_THREADS = 2**32 - 1
_WITH_BLAS = "gfx90a", "gfx94", "gfx95", "gfx110", "gfx120"
"""On other GPUs hipBLASLt loads, but has no kernels."""


def open_device(wanted: str) -> Device:
    with needing("hip", "an AMD GPU and ROCm 6 or later"):
        count = checked(hip.hipGetDeviceCount)
        names = [checked(hip.hipGetDeviceProperties, at).name for at in range(count)]
        if not names:
            raise RuntimeError("the driver sees no device")
    return _device(choose_device(names, wanted, "HIP"))


@functools.cache
def _device(number: int) -> Device:
    properties = _properties(number)
    with _current(number):
        create = functools.partial(checked, hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking)
        return HipDevice(properties, number, (create(), create()))


def _properties(number: int) -> DeviceProperties:
    with needing("hip", "ROCm's hipRTC"):
        major, minor = checked(hiprtc.hiprtcVersion)
    device = checked(hip.hipGetDeviceProperties, number)
    x, y, z = device.maxThreadsDim
    groups = device.maxGridSize
    return DeviceProperties(
        Dialect.HIP,
        device.name,
        device.gcnArchName,
        f"HIP {checked(hip.hipRuntimeGetVersion)}; hipRTC {major}.{minor}",
        wave_size=device.warpSize,
        max_workgroup=device.maxThreadsPerBlock,
        max_workgroup_extents=(x, y, z),
        max_groups=(groups[0], groups[1], groups[2]),
        max_threads=_MAX_THREADS,
        max_pointers=MAX_POINTERS,
        local_bytes=device.sharedMemPerBlock,
        compute_units=device.multiProcessorCount,
        memory_bytes=device.totalGlobalMem,
        max_allocation=device.totalGlobalMem,
    )


@contextlib.contextmanager
def _current(number: int) -> Iterator[None]:
    """Each thread has a current device, which is left as it was found."""
    before = checked(hip.hipGetDevice)
    checked(hip.hipSetDevice, number)
    try:
        yield
    finally:
        hip.hipSetDevice(before)  # It fails only after a failure that is being reported.


def compiler_options(architecture: str, flushes_subnormals: bool) -> list[str]:
    return [
        f"--offload-arch={architecture}",
        "-O3",
        "-w",
        "-ffp-contract=off",
        "-fhip-fp32-correctly-rounded-divide-sqrt",
        f"-f{'' if flushes_subnormals else 'no-'}gpu-flush-denormals-to-zero",
    ]


def compile_source(source: str, architecture: str, flushes_subnormals: bool) -> bytes:
    options = [*map(str.encode, compiler_options(architecture, flushes_subnormals))]
    program = checked(hiprtc.hiprtcCreateProgram, source.encode(), b"kernels.hip", 0, [], [])

    def fetch(what: str) -> bytearray:
        data = bytearray(checked(getattr(hiprtc, f"hiprtcGet{what}Size"), program))
        if data:
            checked(getattr(hiprtc, f"hiprtcGet{what}"), program, data)
        return data

    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), options)
        if int(status):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise build_failure(architecture, log or status.name)
        return bytes(fetch("Code"))
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


class HipDevice(StreamDevice):
    def __init__(
        self, properties: DeviceProperties, number: int, streams: tuple[Handle, Handle]
    ) -> None:
        calls = Driver(
            allocate=hip.hipMalloc,
            free=hip.hipFree,
            upload=hip.hipMemcpyHtoDAsync,
            download=hip.hipMemcpyDtoHAsync,
            copy=hip.hipMemcpyDtoDAsync,
            synchronize=hip.hipStreamSynchronize,
            load=hip.hipModuleLoadData,
            unload=hip.hipModuleUnload,
            find_kernel=hip.hipModuleGetFunction,
            launch=hip.hipModuleLaunchKernel,
            no_extra=None,
            synchronize_all=hip.hipDeviceSynchronize,
            new_event=hip.hipEventCreateWithFlags,
            record_event=hip.hipEventRecord,
            wait_for_event=hip.hipStreamWaitEvent,
            destroy_event=hip.hipEventDestroy,
            instantiate=hip.hipGraphInstantiateWithFlags,
            launch_graph=hip.hipGraphLaunch,
            destroy_graph=hip.hipGraphDestroy,
            destroy_instance=hip.hipGraphExecDestroy,
        )
        blas = opened(HipblasLt) if properties.architecture.startswith(_WITH_BLAS) else None
        properties = replace(properties, blas=blas.name if blas else "")
        super().__init__(properties, calls, number, streams, blas)

    def recorder(self) -> Recorder:
        return _Recorder(self)

    def _entered(self) -> contextlib.AbstractContextManager[None]:
        return _current(self.number)

    def build(self, source: str, flushes_subnormals: bool) -> tuple[Handle, bytes | None]:
        binary = compile_source(source, self.properties.architecture, flushes_subnormals)
        return self.load(binary), binary


class _Recorder(Recorder):
    def capture(self, body: Body) -> Handle:
        relaxed = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        checked(hip.hipStreamBeginCapture, self.stream, relaxed)
        with self.ending(hip.hipStreamEndCapture) as graphs:
            body()
        return graphs[0]
