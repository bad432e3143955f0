"""From kernels on buffers to the commands that the host runs, and the source that they launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tensorweld.analysis.loops import loop_info
from tensorweld.backends.gpu.code import EmittedKernel, KernelBuilder
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import Algorithm, Grid
from tensorweld.backends.gpu.matmul import emit_matmul
from tensorweld.backends.gpu.scatters import emit_sorted_scatter
from tensorweld.backends.gpu.sorting import Sort, Sorter
from tensorweld.backends.gpu.transposes import emit_transpose
from tensorweld.backends.gpu.workgroups import emit_fused, emit_single_stage
from tensorweld.ir import ops
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.location import Location, located
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Call, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, MemorySpace, Swap
from tensorweld.runtime.gpu import abi

_EMITTERS: dict[str, Callable[[KernelBuilder, Grid], None]] = {
    Algorithm.FUSED: emit_fused,
    Algorithm.TILED: emit_matmul,
    Algorithm.TRANSPOSE: emit_transpose,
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
        self._emitted: dict[tuple[str, tuple[int, ...]], EmittedKernel] = {}

    def new_view(self, storage: abi.Storage, position: int, nbytes: int) -> int:
        self.views.append(abi.BufferView(storage, position, nbytes))
        return len(self.views) - 1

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
            plan = grid.plans[0]
            code = KernelBuilder(self.source, plan.threads)
            for pointer in dict.fromkeys(pointers):
                own = [tensor for tensor, at in zip(tensors, pointers) if at == pointer]
                own.sort(key=lambda tensor: tensor not in grid.writes)
                code.pointer(own, is_written=own[0] in grid.writes)
            algorithm = Algorithm.FUSED if len(grid.stages) > 1 else plan.algorithm
            _EMITTERS.get(algorithm, emit_single_stage)(code, grid)
            self._emitted[key] = code.finish(algorithm)
        return self._emitted[key]


class CommandEmitter:
    def __init__(
        self, module: ModuleState, program: Bufferized, arguments: Sequence[int] = ()
    ) -> None:
        """An initializer's arguments and result are views that exist already."""
        self._module, self._program, self._arguments = module, program, arguments
        self._views: dict[Buffer, int] = {}

    def commands(self, block: Block) -> abi.Commands:
        made = {step: tuple(self._step(step)) for step in block.steps}
        self._module.commands_of.update(made)
        return tuple(command for step in block.steps for command in made[step])

    def _view(self, buffer: Buffer) -> int:
        if buffer not in self._views:
            if buffer.space is MemorySpace.CONSTANT and buffer.nbytes:
                self._views[buffer] = self._module.constant_view(buffer.tensor)
            elif buffer.is_argument and self._arguments:
                self._views[buffer] = self._arguments[buffer.position]
            else:
                storage = abi.Storage.ARGUMENT if buffer.is_argument else abi.Storage.ARENA
                view = self._module.new_view(storage, buffer.position, buffer.nbytes)
                self._views[buffer] = view
        return self._views[buffer]

    def _views_of(self, *tensors: Tensor) -> tuple[int, ...]:
        return tuple(self._view(self._program.buffer_of[tensor]) for tensor in tensors)

    def _step(self, step: Step) -> Iterator[abi.Command]:
        match step:
            case Grid():
                touched = {*step.uses, *step.writes}
                tensors = [x for x in fingerprint(step).tensors if x in touched]
                views = self._views_of(*tensors)
                distinct, location = tuple(dict.fromkeys(views)), step.stages[-1].location
                with located(location):
                    emitted = self._module.kernel(step, tensors, tuple(map(distinct.index, views)))
                yield _launch(emitted, distinct, (), location)
            case Sort() if step.keys[0].size and step.rows.length > 1:
                with located(step.location):
                    launches = list(self._module.sorter.launches(step))
                for emitted, ends, integers in launches:
                    yield _launch(emitted, self._views_of(*ends), integers, step.location)
            case Copy():
                yield abi.Memcpy(self._view(step.source), self._view(step.destination))
            case Swap():
                dims = step.sources, step.destinations
                yield abi.SwapBuffers(*(tuple(map(self._view, buffers)) for buffers in dims))
            case Loop() if (trips := _known_trips(step)) is not None:
                yield abi.For(trips, self.commands(step.body))
            case Loop():
                (condition,) = self._views_of(step.test.results[0])
                yield abi.While(self.commands(step.test), condition, self.commands(step.body))
            case Branch():
                arms = tuple(map(self.commands, step.arms))
                yield abi.Switch(self._views_of(step.index)[0], arms)
            case Call(ops.HostCall(function)):
                self._module.host_functions.append(function)
                number = len(self._module.host_functions) - 1
                yield abi.HostCallback(number, self._views_of(*step.arguments))


def _known_trips(loop: Loop) -> int | None:
    """A counted loop never runs its condition, so that must have no side effect."""
    is_pure = not any(isinstance(step, Call) for step in loop.test.all_steps())
    return loop_info(loop.op).trip_count if is_pure and loop.op else None


def _launch(
    emitted: EmittedKernel, views: tuple[int, ...], integers: tuple[int, ...], location: Location
) -> abi.Launch:
    name, groups, threads = emitted
    label = f"{name.rpartition('_')[0]} from {location}"
    return abi.Launch(name, (groups, 1, 1), (threads, 1, 1), views, integers, label)
