"""From kernels on buffers to the commands that run them, and the source that those launch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensorweld.backends.gpu.attention import emit_attention
from tensorweld.backends.gpu.attention_matching import Formula
from tensorweld.backends.gpu.grid import Grid
from tensorweld.backends.gpu.module import ModuleState, launch_of
from tensorweld.backends.gpu.predication import Predicator, Trip, can_predicate
from tensorweld.backends.gpu.prologues import with_prologue
from tensorweld.backends.gpu.small_loops import SmallLoop, known_trips
from tensorweld.backends.gpu.sorting import Sort
from tensorweld.ir import ops
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.location import located
from tensorweld.ir.ops.gpu import Attention, LibraryProduct, SolverCall
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Call, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, MemorySpace, Swap
from tensorweld.runtime.gpu import abi

_MOST_UNROLLED = 3
_Homes = dict[Buffer, Buffer]


class CommandEmitter:
    """A recorded command keeps its addresses, so buffers swap here, as later commands are emitted.

    A loop is unrolled until its double buffers are back where they started.
    """

    def __init__(
        self, module: ModuleState, program: Bufferized, arguments: Sequence[int] = ()
    ) -> None:
        """An initializer's arguments and result are views that exist already."""
        self._module, self._program, self._arguments = module, program, arguments
        self._predicator = Predicator(module)
        self._views: dict[Buffer, int] = {}
        self._homes: _Homes = {}
        """Whose memory each swapped buffer has now."""

    def main(self) -> abi.Commands:
        return self._predicator.without_switches(self._block(self._program.main))

    def _block(self, block: Block) -> abi.Commands:
        commands: list[abi.Command] = []
        steps = deque(block.steps)
        while steps:
            step = steps.popleft()
            if steps and (launch := self._as_prologue(step, steps[0])):
                step, made = steps.popleft(), tuple[abi.Command, ...]([launch])
            elif isinstance(step, Loop) and (launch := self._as_one_kernel(step)):
                made = (launch,)
            elif isinstance(step, Loop | Branch):
                commands += self._control(step)
                continue
            else:
                made = tuple(self._step(step))
            made = tuple(replace(command, origin=step) for command in made)
            self._module.commands_of.setdefault(step, made)
            commands += self._unless_sorted(step, made)
        return tuple(commands)

    def _view(self, buffer: Buffer) -> int:
        return self._home_view(self._homes.get(buffer, buffer))

    def _home_view(self, buffer: Buffer) -> int:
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
                yield launch_of(emitted, distinct, (), location)
            case Sort() if step.keys[0].size and step.rows.length > 1:
                with located(step.location):
                    launches = list(self._module.sorter.launches(step))
                for emitted, ends, integers in launches:
                    yield launch_of(emitted, self._views_of(*ends), integers, step.location)
            case Copy():
                yield abi.Memcpy(self._view(step.source), self._view(step.destination))
            case Swap():
                pairs = zip(step.destinations, step.sources)
                self._homes |= {to: self._homes.get(source, source) for to, source in pairs}
            case Call(LibraryProduct() as op):
                lhs, rhs, result = self._views_of(*step.arguments)
                given = lhs, rhs, result, self._module.workspace
                names = str(op.lhs.dtype), str(op.result_dtype)
                yield abi.Matmul(given, op.sizes, op.transposed, names, op.allows_tf32)
            case Call(SolverCall() as call):
                views = self._views_of(*step.arguments[: len(call.xs)], *step.outputs[1:])
                yield abi.Solve(call.routine, call.prefix, views, call.sizes, call.flags)
            case Call(Attention(formula=Formula() as formula)):
                with located(location := step.op.location):
                    emitted = emit_attention(self._module.source, formula)
                yield launch_of(emitted, self._views_of(*step.arguments), (), location)
            case Call(ops.HostCall(function)):
                self._module.host_functions.append(function)
                number = len(self._module.host_functions) - 1
                yield abi.HostCallback(number, self._views_of(*step.arguments))

    def _unless_sorted(self, step: Step, commands: abi.Commands) -> abi.Commands:
        if not isinstance(step, Sort) or not step.is_sorted:
            return commands
        return (abi.Switch(self._views_of(step.is_sorted)[0], (commands, ())),)

    def _as_prologue(self, first: Step, second: Step) -> abi.Launch | None:
        if not isinstance(first, Grid) or not isinstance(second, Grid):
            return None
        return with_prologue(self._module, first, second, self._program.buffer_of, self._view)

    def _as_one_kernel(self, loop: Loop) -> abi.Launch | None:
        small = SmallLoop(self._module.source, loop, self._program.buffer_of)
        if not small.fits():
            return None
        with located(location := loop.outputs[0].location):
            return launch_of(small.emit(), [*map(self._view, small.arguments)], (), location)

    def _control(self, step: Loop | Branch) -> abi.Commands:
        if isinstance(step, Branch):
            (index,) = self._views_of(step.index)
            trips = (self._trips(partial(self._block, x), step.outputs, 1) for x in step.arms)
            arms = tuple(trip.commands + trip.epilogue for (trip,) in trips)
            return (abi.Switch(index, arms, origin=step),)
        count = known_trips(step)
        return self._while(step) if count is None else self._for(step, count)

    def _for(self, loop: Loop, count: int) -> abi.Commands:
        trips = self._trips(partial(self._block, loop.body), loop.carried, _MOST_UNROLLED)
        rounds, rest = divmod(count, len(trips))
        body = tuple(x for trip in trips for x in trip.commands) + trips[-1].epilogue
        remainder = (x for _ in range(rest) for x in self._block(loop.body))
        return abi.For(rounds, body, origin=loop), *remainder

    def _while(self, loop: Loop) -> abi.Commands:
        test, (condition,) = self._block(loop.test), self._views_of(*loop.test.results)
        ((body, copies),) = self._trips(partial(self._block, loop.body), loop.carried, 1)
        is_ready = self._module.source.device.can_branch and not copies
        if is_ready or not can_predicate(test + body):
            return (abi.While(test, condition, body + copies, origin=loop),)

        def trip() -> abi.Commands:
            return self._block(loop.body) + self._block(loop.test)

        trips = self._trips(trip, loop.carried, _MOST_UNROLLED)
        if trips[-1].epilogue:
            trips = [Trip(body + copies + test, ())]
        return self._predicator.loop(test, condition, trips)

    def _trips(
        self, emit: Callable[[], abi.Commands], live: Iterable[Tensor], most: int
    ) -> list[Trip]:
        """Up to `most`, until one leaves the live tensors at home. Or else the first."""
        start, trips = dict(self._homes), list[Trip]()
        buffers = [self._program.buffer_of[tensor] for tensor in live]
        while len(trips) < most and (not trips or trips[-1].epilogue):
            trips.append(Trip(emit(), self._copies_back(start, buffers)))
        self._homes = start
        return trips[:1] if trips[-1].epilogue else trips

    def _copies_back(self, homes: _Homes, buffers: Sequence[Buffer]) -> abi.Commands:
        """A parallel move of the buffers' contents, from where they are now to these homes."""
        moved = (x for x in buffers if homes.get(x, x) is not self._homes.get(x, x))
        sources = {self._home_view(homes.get(x, x)): self._view(x) for x in moved}
        copies: list[abi.Command] = []
        while sources:
            to = next((x for x in sources if x not in sources.values()), None)
            if to is None:  # Only cycles are left, and a temporary opens one.
                to = next(iter(sources))
                spare = self._module.new_temporary(self._module.views[to].nbytes)
                copies.append(abi.Memcpy(to, spare))
                sources = {x: spare if source == to else source for x, source in sources.items()}
            copies.append(abi.Memcpy(sources.pop(to), to))
        return tuple(copies)
