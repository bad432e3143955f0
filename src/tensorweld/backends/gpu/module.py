"""What a program's commands share: source, views, constants and the end of the arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from tensorweld.backends.gpu.code import EmittedKernel, KernelBuilder
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import Algorithm, Grid
from tensorweld.backends.gpu.matmul import emit_matmul
from tensorweld.backends.gpu.scatters import emit_matched_scatter, emit_sorted_scatter
from tensorweld.backends.gpu.sorting import Sorter
from tensorweld.backends.gpu.transposes import emit_transpose
from tensorweld.backends.gpu.workgroups import emit_fused, emit_single_stage
from tensorweld.cached import cached_property
from tensorweld.ir import ops
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.location import Location
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Step
from tensorweld.runtime.gpu import abi

_WORKSPACE_BYTES = 32 << 20
"""What both vendors advise for their newest GPUs."""
_EMITTERS: dict[str, Callable[[KernelBuilder, Grid], None]] = {
    Algorithm.FUSED: emit_fused,
    Algorithm.TILED: emit_matmul,
    Algorithm.TRANSPOSE: emit_transpose,
    Algorithm.MATCHED: emit_matched_scatter,
    Algorithm.SORTED: emit_sorted_scatter,
}


class ModuleState:
    """The source, constants and views that a program shares with its initializers."""

    def __init__(self, device: abi.DeviceProperties) -> None:
        self.source = Source(device)
        self.sorter = Sorter(self.source)
        self.views: list[abi.BufferView] = []
        self.constants: list[abi.Constant] = []
        self.host_functions: list[ops.HostFunction] = []
        self.constant_views: dict[Tensor, int] = {}
        self.commands_of: dict[Step, abi.Commands] = defaultdict(tuple)
        """As each step was first emitted. A loop's body may be emitted several times."""
        self.arena_bytes = 0
        self._emitted: dict[tuple[str, tuple[int, ...]], EmittedKernel] = {}

    def new_view(self, storage: abi.Storage, position: int, nbytes: int) -> int:
        self.views.append(abi.BufferView(storage, position, nbytes))
        return len(self.views) - 1

    def new_temporary(self, nbytes: int) -> int:
        """A view of its own, after the program's buffers."""
        start = self.arena_bytes + -self.arena_bytes % self.source.device.alignment
        self.arena_bytes = start + nbytes
        return self.new_view(abi.Storage.ARENA, start, nbytes)

    @cached_property
    def workspace(self) -> int:
        """For the vendor's library."""
        return self.new_temporary(_WORKSPACE_BYTES)

    def constant_view(self, tensor: Tensor) -> int:
        if tensor not in self.constant_views:
            storage = abi.Storage.PREPACKED if tensor.contents is None else abi.Storage.CONSTANT
            self.constant_views[tensor] = self.new_view(storage, len(self.constants), tensor.nbytes)
            if tensor.contents is not None:
                self.constants.append(abi.Constant(tensor.contents, tensor.name))
        return self.constant_views[tensor]

    def kernel(
        self, grid: Grid, tensors: Sequence[Tensor], pointers: tuple[int, ...]
    ) -> EmittedKernel:
        """`pointers` has the argument through which each tensor is reached."""
        key = fingerprint(grid).key, pointers
        if key not in self._emitted:
            code = KernelBuilder(self.source, grid.plans[0].threads)
            for pointer in dict.fromkeys(pointers):
                own = [tensor for tensor, at in zip(tensors, pointers) if at == pointer]
                own.sort(key=lambda tensor: tensor not in grid.writes)
                code.pointer(own, is_written=own[0] in grid.writes)
            self._emitted[key] = emit_grid(code, grid)
        return self._emitted[key]


def emit_grid(code: KernelBuilder, grid: Grid) -> EmittedKernel:
    is_fused = len(grid.stages) > 1 or grid.loop_threads
    algorithm = Algorithm.FUSED if is_fused else grid.plans[0].algorithm
    _EMITTERS.get(algorithm, emit_single_stage)(code, grid)
    return code.finish(algorithm)


def launch_of(
    emitted: EmittedKernel,
    views: Sequence[int],
    integers: tuple[int, ...] = (),
    location: Location | None = None,
) -> abi.Launch:
    name, groups, threads = emitted
    label = name.rpartition("_")[0] + (f" from {location}" if location else "")
    return abi.Launch(name, (groups, 1, 1), (threads, 1, 1), tuple(views), integers, label)
