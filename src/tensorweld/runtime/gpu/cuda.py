"""NVIDIA's GPUs, through the CUDA driver API and NVRTC."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cuda.bindings import driver, nvrtc

from tensorweld.errors import UnsupportedError
from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect
from tensorweld.runtime.gpu.blas import CublasLt, opened
from tensorweld.runtime.gpu.device import (
    Allocation,
    Device,
    Handle,
    LoadedModule,
    Pointer,
    build_failure,
    choose_device,
)
from tensorweld.runtime.gpu.graphs import Body, BranchingRecorder, Recorder
from tensorweld.runtime.gpu.solver import Cusolver
from tensorweld.runtime.gpu.streams import MAX_POINTERS, Driver, StreamDevice, checked, needing

_NAME_BYTES = 256
_FIRST_WITH_CACHE = [12, 9]
_WITH_FUSED_CLAMPS, _FIRST_WITH_SOUND_CLAMPS = 90, [13, 4]
_FIRST_WITH_BF16 = 80
_FIRST_WITH_SWITCH_NODES = 12_080
_CONDITIONS = """
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned int);

extern "C" __global__ void choose(
    unsigned long long handle, const unsigned char *index, long long nbytes, long long last) {
  unsigned long long chosen = 0;
  while (nbytes--) chosen = chosen << 8 | index[nbytes];
  cudaGraphSetConditional(handle, chosen < last ? chosen : last);
}

extern "C" __global__ void count_down(unsigned long long handle, long long *left, long long start) {
  *left = start ? start : *left - 1;
  cudaGraphSetConditional(handle, *left != 0);
}
"""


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
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        streams = checked(driver.cuStreamCreate, flags), checked(driver.cuStreamCreate, flags)
        return CudaDevice(properties, number, context, streams)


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
        can_branch=version >= _FIRST_WITH_SWITCH_NODES,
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
    """A cubin; or PTX for the driver to finish, if the GPU is newer than NVRTC or PTX is mended."""
    wanted = int(architecture.removeprefix("sm_"))
    known = max(x for x in checked(nvrtc.nvrtcGetSupportedArchs) if x <= wanted)
    version = checked(nvrtc.nvrtcVersion)
    mends = wanted == _WITH_FUSED_CLAMPS and version < _FIRST_WITH_SOUND_CLAMPS
    is_final = known == wanted and not mends
    options = [
        f"--gpu-architecture={'sm' if is_final else 'compute'}_{known}",
        "--fmad=false",
        f"--ftz={str(flushes_subnormals).lower()}",
        "--disable-warnings",
    ]
    if version >= _FIRST_WITH_CACHE:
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
        binary = fetch("CUBIN" if is_final else "PTX")
        return _without_clamps(binary) if mends else binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _without_clamps(ptx: bytes) -> bytes:
    """Spells `max(x, 0)` as a mask. Some releases of ptxas fuse it with a `min` and a comparison
    of the result into one instruction, whose predicate is wrong."""
    mask = rb"{ .reg .b\1 sign; shr.s\1 sign, \3, 31; not.b\1 sign, sign; and.b\1 \2, \3, sign; }"
    ptx = re.sub(rb"\bmax\.s(16|32)\s+(%\w+), (%\w+), 0;", mask, ptx)
    # Any driver of this major release must take it.
    return re.sub(rb"\.version (\d+)\.\d+", rb".version \1.0", ptx, count=1)


class CudaDevice(StreamDevice):
    def __init__(
        self,
        properties: DeviceProperties,
        number: int,
        context: Handle,
        streams: tuple[Handle, Handle],
    ) -> None:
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
            synchronize_all=driver.cuCtxSynchronize,
            new_event=driver.cuEventCreate,
            record_event=driver.cuEventRecord,
            wait_for_event=driver.cuStreamWaitEvent,
            destroy_event=driver.cuEventDestroy,
            instantiate=driver.cuGraphInstantiate,
            launch_graph=driver.cuGraphLaunch,
            destroy_graph=driver.cuGraphDestroy,
            destroy_instance=driver.cuGraphExecDestroy,
        )
        has_bf16 = int(properties.architecture.removeprefix("sm_")) >= _FIRST_WITH_BF16
        blas = opened(CublasLt) if has_bf16 else None
        self.solver = solver = opened(Cusolver)
        properties = replace(
            properties, blas=blas.name if blas else "", solver=solver.name if solver else ""
        )
        super().__init__(properties, calls, number, streams, blas)
        self.context = context

    def recorder(self) -> Recorder:
        return _Recorder(self)

    def _entered(self) -> contextlib.AbstractContextManager[None]:
        return _current(self.context)

    def build(self, source: str, flushes_subnormals: bool) -> tuple[Handle, bytes | None]:
        binary = compile_source(source, self.properties.architecture, flushes_subnormals)
        return self.load(binary), binary


class _Recorder(BranchingRecorder):
    """A loop or a branch is a conditional node, after a kernel that sets its condition."""

    device: CudaDevice

    def __init__(self, device: CudaDevice) -> None:
        super().__init__(device)
        self._pending: deque[tuple[Handle, Body]] = deque()
        self._conditions: LoadedModule | None = None

    def prepare_to_branch(self) -> None:
        self._conditions = self.device.support_code(_CONDITIONS)
        self.held.append(self._conditions)

    def capture(self, body: Body) -> Handle:
        """A conditional node's graphs are captured after its parent, so one stream is enough."""
        root = checked(driver.cuGraphCreate, 0)
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._pending.append((root, body))
        while self._pending:
            graph, fill = self._pending.popleft()
            checked(driver.cuStreamBeginCaptureToGraph, self.stream, graph, None, None, 0, relaxed)
            with self.ending(driver.cuStreamEndCapture, root):
                fill()
        return root

    def _position(self) -> tuple[Handle, list[Handle]]:
        """The graph that is being captured, and the nodes that the next one follows."""
        _, _, graph, last, *_ = checked(driver.cuStreamGetCaptureInfo, self.stream)
        return graph, last

    def _new_condition(self) -> Handle:
        graph, context = self._position()[0], self.device.context
        return checked(driver.cuGraphConditionalHandleCreate, graph, context, 0, 0)

    def _setter(self, kernel: str, condition: Handle, *words: int) -> Body:
        assert self._conditions
        launch = functools.partial(
            self.device.launch, self._conditions, kernel, (1, 1), self.stream
        )
        return functools.partial(launch, int(condition), *words)

    def _add_node(self, kind: str, condition: Handle, bodies: Sequence[Body]) -> None:
        node = driver.CUgraphNodeParams()
        node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.ctx = condition, self.device.context
        node.conditional.type = getattr(
            driver.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}"
        )
        node.conditional.size = len(bodies)
        graph, last = self._position()
        added = checked(driver.cuGraphAddNode, graph, last, None, len(last), node)
        flags = int(
            driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        )
        checked(driver.cuStreamUpdateCaptureDependencies, self.stream, [added], None, 1, flags)
        self._pending += zip(node.conditional.phGraph_out, bodies, strict=True)

    def _loop(self, condition: Handle, first: Body, body: Body, again: Body) -> None:
        first()
        self._add_node("WHILE", condition, [lambda: (body(), again())])

    def loop(self, flag: Pointer, body: Body) -> None:
        test = self._setter("choose", condition := self._new_condition(), flag, 1, 1)
        self._loop(condition, test, body, test)

    def repeat(self, trips: int, body: Body) -> None:
        self.held.append(left := Allocation(self.device, 8, "a loop's counter"))
        condition = self._new_condition()
        start, step = (self._setter("count_down", condition, left.pointer, n) for n in (trips, 0))
        self._loop(condition, start, body, step)

    def switch(self, index: Pointer, nbytes: int, arms: Sequence[Body]) -> None:
        self._setter("choose", condition := self._new_condition(), index, nbytes, len(arms) - 1)()
        self._add_node("SWITCH", condition, arms)
