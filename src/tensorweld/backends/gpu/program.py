"""From kernels on slots to the commands that the host runs, and the source that they launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from tensorweld.analysis.loops import loop_info
from tensorweld.backends.gpu.code import Code, Printed
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import Algorithm, Grid
from tensorweld.backends.gpu.products import print_product
from tensorweld.backends.gpu.scatters import print_runs
from tensorweld.backends.gpu.sorting import Sort, Sorter
from tensorweld.backends.gpu.transposes import print_transposing
from tensorweld.backends.gpu.workgroups import print_fused, print_lone
from tensorweld.ir import ops
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.location import Location, located
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Call, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.slots import Copy, Home, Slot, Swap
from tensorweld.runtime.gpu import abi

_PRINTERS: dict[str, Callable[[Code, Grid], None]] = {
    Algorithm.FUSED: print_fused,
    Algorithm.TILED: print_product,
    Algorithm.TRANSPOSE: print_transposing,
    Algorithm.SORTED: print_runs,
}


class Shared:
    """What a program and its setups have in common."""

    def __init__(self, device: abi.DeviceProperties) -> None:
        self.source = Source(device)
        self.sorter = Sorter(self.source)
        self.places: list[abi.Place] = []
        self.constants: list[abi.Constant] = []
        self.host_functions: list[ops.HostFunction] = []
        self.fixed: dict[Tensor, int] = {}
        self.commands_of: dict[Step, abi.Commands] = defaultdict(tuple)
        self._printed: dict[tuple[str, tuple[int, ...]], Printed] = {}

    def new_place(self, storage: abi.Storage, position: int, nbytes: int) -> int:
        self.places.append(abi.Place(storage, position, nbytes))
        return len(self.places) - 1

    def fixed_place(self, tensor: Tensor) -> int:
        if tensor not in self.fixed:
            storage = abi.Storage.PREPARED if tensor.contents is None else abi.Storage.CONSTANT
            self.fixed[tensor] = self.new_place(storage, len(self.constants), tensor.nbytes)
            if tensor.contents is not None:
                self.constants.append(abi.Constant(tensor.contents, tensor.name))
        return self.fixed[tensor]

    def kernel(self, grid: Grid, tensors: Sequence[Tensor], pointers: tuple[int, ...]) -> Printed:
        """`pointers` has the argument through which each tensor is reached."""
        key = fingerprint(grid).key, pointers
        if key not in self._printed:
            plan = grid.plans[0]
            code = Code(self.source, plan.threads)
            for pointer in dict.fromkeys(pointers):
                own = [tensor for tensor, at in zip(tensors, pointers) if at == pointer]
                own.sort(key=lambda tensor: tensor not in grid.writes)
                code.pointer(own, is_written=own[0] in grid.writes)
            algorithm = Algorithm.FUSED if len(grid.stages) > 1 else plan.algorithm
            _PRINTERS.get(algorithm, print_lone)(code, grid)
            self._printed[key] = code.finish(algorithm)
        return self._printed[key]


class CommandEmitter:
    def __init__(self, shared: Shared, program: Bufferized, arguments: Sequence[int] = ()) -> None:
        """A setup's arguments and result are places that exist already."""
        self._shared, self._program, self._arguments = shared, program, arguments
        self._places: dict[Slot, int] = {}

    def commands(self, block: Block) -> abi.Commands:
        made = {step: tuple(self._step(step)) for step in block.steps}
        self._shared.commands_of.update(made)
        return tuple(command for step in block.steps for command in made[step])

    def _place(self, slot: Slot) -> int:
        if slot not in self._places:
            if slot.home is Home.CONSTANT and slot.nbytes:
                self._places[slot] = self._shared.fixed_place(slot.tensor)
            elif slot.home is Home.ARGUMENT and self._arguments:
                self._places[slot] = self._arguments[slot.position]
            else:
                storage = abi.Storage.ARGUMENT if slot.home is Home.ARGUMENT else abi.Storage.ARENA
                self._places[slot] = self._shared.new_place(storage, slot.position, slot.nbytes)
        return self._places[slot]

    def _places_of(self, *tensors: Tensor) -> tuple[int, ...]:
        return tuple(self._place(self._program.slot_of[tensor]) for tensor in tensors)

    def _step(self, step: Step) -> Iterator[abi.Command]:
        match step:
            case Grid():
                touched = {*step.uses, *step.writes}
                tensors = [x for x in fingerprint(step).tensors if x in touched]
                places = self._places_of(*tensors)
                distinct, location = tuple(dict.fromkeys(places)), step.stages[-1].location
                with located(location):
                    printed = self._shared.kernel(step, tensors, tuple(map(distinct.index, places)))
                yield _launch(printed, distinct, (), location)
            case Sort() if step.keys[0].size and step.rows.length > 1:
                with located(step.location):
                    launches = list(self._shared.sorter.launches(step))
                for printed, ends, integers in launches:
                    yield _launch(printed, self._places_of(*ends), integers, step.location)
            case Copy():
                yield abi.Transfer(self._place(step.source), self._place(step.destination))
            case Swap():
                sides = step.sources, step.destinations
                yield abi.Exchange(*(tuple(map(self._place, slots)) for slots in sides))
            case Loop() if (trips := _known_trips(step)) is not None:
                yield abi.Repeat(trips, self.commands(step.body))
            case Loop():
                (condition,) = self._places_of(step.test.results[0])
                yield abi.While(self.commands(step.test), condition, self.commands(step.body))
            case Branch():
                arms = tuple(map(self.commands, step.arms))
                yield abi.Switch(self._places_of(step.index)[0], arms)
            case Call(ops.HostCall(function)):
                self._shared.host_functions.append(function)
                number = len(self._shared.host_functions) - 1
                yield abi.CallHost(number, self._places_of(*step.arguments))


def _known_trips(loop: Loop) -> int | None:
    """Only if the test has no effect, since it is then never run."""
    is_pure = not any(isinstance(step, Call) for step in loop.test.all_steps())
    return loop_info(loop.op).trip_count if is_pure and loop.op else None


def _launch(
    printed: Printed, places: tuple[int, ...], integers: tuple[int, ...], location: Location
) -> abi.Launch:
    name, groups, threads = printed
    label = f"{name.rpartition('_')[0]} from {location}"
    return abi.Launch(name, (groups, 1, 1), (threads, 1, 1), places, integers, label)
