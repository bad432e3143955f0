"""OpenCL devices, through PyOpenCL."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from tensorweld.errors import DeviceError, LimitError, UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect, Launch
from tensorweld.runtime.gpu.device import (
    Device,
    Enqueue,
    Handle,
    Launcher,
    Pointer,
    Rows,
    build_failure,
    choose_device,
)

_NO_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY
_POCL = "Portable Computing Language"
"""It keeps binaries on disk itself. Asking it for one compiles every kernel a second time."""
_MAX_GROUPS = 2**31 - 1, 65535, 65535
"""OpenCL states no limit. These are NVIDIA's, the tightest."""


def open_device(wanted: str) -> Device:
    devices = []
    with contextlib.suppress(cl.Error):  # The loader's way of saying that there is no platform.
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += [x for x in platform.get_devices() if x.compiler_available]
    if not devices:
        raise UnsupportedError(
            "the target 'opencl' found no OpenCL device: install your GPU's OpenCL driver, "
            "or PoCL (pocl-opencl-icd) to run on the CPU"
        )
    devices.sort(key=lambda device: not device.type & cl.device_type.GPU)
    names = [f"{device.name.strip()}, {device.platform.name}" for device in devices]
    return _device(devices[choose_device(names, wanted, "OpenCL")])


@functools.cache
def _device(device: Any) -> Device:
    try:
        return OpenCLDevice(device)
    except cl.Error as error:
        raise DeviceError(f"the OpenCL device {device.name!r} does not open: {error}") from None


def _properties(device: Any) -> DeviceProperties:
    extensions, floats = device.extensions.split(), device.single_fp_config
    x, y, z = device.max_work_item_sizes[:3]
    return DeviceProperties(
        Dialect.OPENCL,
        device.name.strip(),
        device.opencl_c_version.strip(),
        f"{device.platform.version.strip()}; {device.driver_version.strip()}",
        wave_size=None,  # The size of a sub-group is the compiler's choice, kernel by kernel.
        max_workgroup=device.max_work_group_size,
        max_workgroup_extents=(x, y, z),
        max_groups=_MAX_GROUPS,
        max_pointers=device.max_parameter_size // 8,
        local_bytes=device.local_mem_size,
        compute_units=device.max_compute_units,
        is_cpu=not device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR),
        has_f64="cl_khr_fp64" in extensions,
        rounds_correctly=bool(floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        keeps_subnormals=bool(floats & cl.device_fp_config.DENORM),
        memory_bytes=device.global_mem_size,
        max_allocation=device.max_mem_alloc_size,
        alignment=max(device.mem_base_addr_align // 8, 128),
    )


class OpenCLDevice(Device):
    def __init__(self, device: Any) -> None:
        super().__init__(_properties(device))
        self._device = device
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            if error.code in _NO_MEMORY:
                raise LimitError(f"{self} is out of memory: {error}") from None
            raise DeviceError(f"{self} failed: {error}") from None

    def allocate(self, nbytes: int) -> Pointer:
        with self._entered():
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def free(self, pointer: Pointer) -> None:
        pointer.release()

    def sub_buffer(self, pointer: Pointer, offset: int, nbytes: int) -> Pointer:
        return pointer.get_sub_region(offset, nbytes)

    def upload(self, destination: Pointer, source: Array) -> None:
        cl.enqueue_copy(self._queue, destination, source)

    def download(self, destination: Array, source: Pointer) -> None:
        cl.enqueue_copy(self._queue, destination, source)

    def copy(
        self, destination: Pointer, source: Pointer, nbytes: int, stream: Handle = None
    ) -> None:
        cl.enqueue_copy(self._queue, destination, source, byte_count=nbytes)

    def copy_rows(self, destination: Rows, source: Rows, nbytes: int, count: int) -> None:
        cl.enqueue_copy(
            self._queue, destination[0], source[0], src_origin=(0, 0), dst_origin=(0, 0),
            region=(nbytes, count), src_pitches=(source[1],), dst_pitches=(destination[1],),
        )  # fmt: skip

    def synchronize(self) -> None:
        self._queue.finish()

    def build(self, source: str, flushes_subnormals: bool) -> tuple[Handle, bytes | None]:
        options = ["-w"]
        options += ["-cl-fp32-correctly-rounded-divide-sqrt"] * self.properties.rounds_correctly
        options += ["-cl-denorms-are-zero"] * flushes_subnormals
        try:
            program = _built(cl.Program(self._context, source), options)
        except cl.Error as error:
            if error.code in _NO_MEMORY:
                raise
            raise build_failure(self, str(error)) from None
        if self._device.platform.name == _POCL:
            return program, None
        return program, bytes(program.get_info(cl.program_info.BINARIES)[0])

    def load(self, binary: bytes) -> Handle:
        with self._entered():
            return _built(cl.Program(self._context, [self._device], [binary]), [])

    def unload(self, module: Handle) -> None:
        """PyOpenCL releases a program with its last reference."""

    def launcher(self, module: Handle, views: int) -> Launcher:
        return _Launcher(self._queue, module, views)


def _built(program: Any, options: list[str]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return program.build(options, cache_dir=False)


class _Launcher(Launcher):
    """Each launch has a kernel object of its own, which remembers its arguments."""

    def __init__(self, queue: Any, program: Any, views: int) -> None:
        self._queue, self._program = queue, program
        self._buffers: list[Pointer] = [None] * views
        self._uses: list[list[tuple[Any, int]]] = [[] for _ in range(views)]
        self._bound: dict[Launch, Enqueue] = {}

    def set_buffer(self, view: int, pointer: Pointer) -> None:
        self._buffers[view] = pointer
        for kernel, position in self._uses[view]:
            kernel.set_arg(position, pointer)

    def bind(self, launch: Launch) -> Enqueue:
        if launch not in self._bound:
            kernel = cl.Kernel(self._program, launch.kernel)
            for position, view in enumerate(launch.views):
                self._uses[view].append((kernel, position))
                kernel.set_arg(position, self._buffers[view])
            for position, integer in enumerate(launch.integers, len(launch.views)):
                kernel.set_arg(position, np.int32(integer))
            threads = tuple(n * size for n, size in zip(launch.groups, launch.workgroup))
            arguments = self._queue, kernel, threads, launch.workgroup
            self._bound[launch] = lambda _: cl.enqueue_nd_range_kernel(*arguments)
        return self._bound[launch]
