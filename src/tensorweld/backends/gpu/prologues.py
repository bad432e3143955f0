"""Runs a small kernel again in each workgroup of its only consumer, which saves its launch.

A norm before a matrix-vector product is the usual case.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import Grid
from tensorweld.backends.gpu.launch_fusion import Fuser
from tensorweld.backends.gpu.module import ModuleState, emit_grid, launch_of
from tensorweld.backends.gpu.workgroups import emit_fused
from tensorweld.errors import LimitError
from tensorweld.ir.location import located
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.memory.buffers import Buffer, MemorySpace
from tensorweld.runtime.gpu import abi

_LEAST_THREADS = 64
_RESIDENT_WORKGROUPS = 8
"""So many run at once on a compute unit. Further ones would each add the prologue's latency."""


def with_prologue(
    module: ModuleState,
    first: Grid,
    second: Grid,
    buffer_of: Mapping[Tensor, Buffer],
    view_of: Callable[[Buffer], int],
) -> abi.Launch | None:
    """One launch for two adjacent steps, if they suit."""
    device, threads = module.source.device, second.plans[0].threads
    if device.is_cpu or len(first.stages) == 1 or first.fused_axes or threads < _LEAST_THREADS:
        return None
    passed, written = ({buffer_of[x] for x in grid.writes} for grid in (first, second))
    if not passed or not all(map(_dies_in_the_next_step, passed)) or not passed.isdisjoint(written):
        return None
    # A workgroup may start its prologue after another has finished, and written its results.
    read = [module.views[view_of(buffer_of[x])] for x in first.uses if buffer_of[x] not in passed]
    if any(_overlap(module.views[view_of(x)], y) for x in written for y in read):
        return None
    code, shared = KernelBuilder(module.source, threads), dict[Buffer, list[Tensor]]()
    for tensor in second.writes + second.uses + first.writes + first.uses:
        shared.setdefault(buffer_of[tensor], []).append(tensor)
    arguments = [buffer for buffer in shared if buffer not in passed]
    for buffer in arguments:
        code.pointer(shared[buffer], is_written=buffer in written)
    for buffer in (x for x in shared if x in passed):
        code.share(code.local(buffer.tensor.dtype, buffer.tensor.size), shared[buffer])
    floor, whole = code.local_used, Kernel(first.stages, scratch=first.scratch)
    with located(location := second.stages[-1].location):
        with code.scope():
            emit_fused(code, Fuser(device).in_one_workgroup(whole, threads))
        code.local_used = floor
        code.barrier()
        try:
            emitted = emit_grid(code, second)
        except LimitError:
            return None
    is_resident = emitted.groups <= _RESIDENT_WORKGROUPS * device.compute_units
    if not is_resident or not should_run(OptKind.TILE_AND_FUSE, first, second):
        return None
    return launch_of(emitted, [*map(view_of, arguments)], (), location)


def _dies_in_the_next_step(buffer: Buffer) -> bool:
    return buffer.space is MemorySpace.ARENA and buffer.last - buffer.first <= 1


def _overlap(x: abi.BufferView, y: abi.BufferView) -> bool:
    if x.storage is y.storage is abi.Storage.ARENA:
        return -x.nbytes < x.position - y.position < y.nbytes
    return x == y
