"""A loop over small tensors as one kernel: a single workgroup, with its carries in local memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tensorweld.analysis.loops import loop_info
from tensorweld.backends.gpu.accumulators import cross_lane_bytes
from tensorweld.backends.gpu.code import EmittedKernel, KernelBuilder
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import Algorithm, Grid
from tensorweld.backends.gpu.schedules import local_budget
from tensorweld.backends.gpu.workgroups import emit_fused
from tensorweld.ir import ops
from tensorweld.ir.index import Index
from tensorweld.ir.loops import Element
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Allocate, Block, Branch, Call, Loop, Step
from tensorweld.ir.types import U64
from tensorweld.memory.arena import place_scratch
from tensorweld.memory.buffers import Buffer, Copy, Swap

_LARGEST_MOVE = 1 << 14
_MOST_POINTERS = 128
_LOCAL_ALIGNMENT = 16


def known_trips(loop: Loop) -> int | None:
    """A counted loop never runs its condition, so that must have no side effect."""
    is_pure = not any(isinstance(step, Call) for step in loop.test.all_steps())
    return loop_info(loop.op).trip_count if is_pure and loop.op else None


def _moves(step: Step) -> list[tuple[Buffer, Buffer]]:
    """Pairs of a source and a destination. Local memory has no pointers to swap."""
    if isinstance(step, Swap):
        return [*zip(step.sources, step.destinations)]
    return [(step.source, step.destination)] if isinstance(step, Copy) else []


class SmallLoop:
    """A bufferized loop, which is one kernel if the planner gave each of its own one workgroup."""

    def __init__(self, source: Source, loop: Loop, buffer_of: Mapping[Tensor, Buffer]) -> None:
        self._source, self._loop, self._buffer_of = source, loop, buffer_of
        self._steps = list(Block((loop,), ()).all_steps())
        self._grids = [step for step in self._steps if isinstance(step, Grid)]
        self._carried = {buffer_of[tensor] for tensor in loop.carried}
        self._tensors: dict[Buffer, list[Tensor]] = defaultdict(list)
        self._whole: dict[Buffer, Tensor] = {}
        """One for each buffer. Their own may be shared by a copy and its source."""
        self._written: dict[Buffer, None] = {}
        self._local: list[Buffer] = []
        self.arguments: list[Buffer] = []

    def fits(self) -> bool:
        threads = {grid.loop_threads for grid in self._grids}
        kinds = Grid | Loop | Branch | Copy | Swap | Allocate
        if len(threads) != 1 or 0 in threads or not all(isinstance(x, kinds) for x in self._steps):
            return False
        self._find_buffers()
        moved = [to for step in self._steps for _, to in _moves(step)]
        device, (count,) = self._source.device, threads
        room = local_budget(device) - max(
            place_scratch(grid)[1] + count * max(map(cross_lane_bytes, grid.stages))
            for grid in self._grids
        )
        # Temporaries share the arena's memory, which a compiler could not know, so they go first.
        for buffer in sorted(self._written, key=lambda x: (x in self._carried, x.nbytes)):
            if (size := buffer.nbytes + -buffer.nbytes % _LOCAL_ALIGNMENT) <= room:
                self._local.append(buffer)
                room -= size
            elif buffer not in self._carried:
                return False
        self.arguments = [x for x in self._tensors if x in self._carried or x not in self._written]
        has_room = len(self.arguments) <= min(_MOST_POINTERS, device.max_pointers // 2)
        return has_room and all(x.tensor.size <= _LARGEST_MOVE for x in moved)

    def _find_buffers(self) -> None:
        for step in self._steps:
            for source, to in _moves(step):
                self._add(source, None, False)
                self._add(to, None, True)
            if isinstance(step, Grid):
                for tensor in step.uses + step.writes:
                    self._add(self._buffer_of[tensor], tensor, tensor in step.writes)
            elif isinstance(step, Loop | Branch):
                tensor = step.index if isinstance(step, Branch) else step.test.results[0]
                self._add(self._buffer_of[tensor], tensor, False)

    def _add(self, buffer: Buffer, tensor: Tensor | None, is_written: bool) -> None:
        if buffer.nbytes:
            whole = self._whole.setdefault(buffer, Tensor(buffer.tensor.shape, buffer.tensor.dtype))
            self._tensors[buffer] += whole, tensor or whole
            if is_written:
                self._written[buffer] = None

    def emit(self) -> EmittedKernel:
        self._code = code = KernelBuilder(self._source, self._grids[0].loop_threads)
        homes: list[tuple[Tensor, Tensor]] = []
        for buffer in self.arguments:
            tensors = self._tensors[buffer]
            if buffer in self._local:
                tensors = [Tensor(buffer.tensor.shape, buffer.tensor.dtype)]
                homes.append((tensors[0], self._whole[buffer]))
            code.pointer(tensors, is_written=buffer in self._written)
        for buffer in self._local:
            code.share(code.local(buffer.tensor.dtype, buffer.tensor.size), self._tensors[buffer])
        self._move(homes)
        self._step(self._loop)
        self._move([pair[::-1] for pair in homes])
        return code.finish(Algorithm.LOOP)

    def _move(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """All at once. Tensors that take each other's place have one size."""
        code, by_size = self._code, defaultdict(list)
        for source, to in pairs:
            by_size[to.size].append((source, to))
        for size, moves in by_size.items():
            with self._each(size) as at:
                read = [(to, ops.bitcast(code.read(source, at), to.dtype)) for source, to in moves]
                code.store([Element(to, at, value) for to, value in read])
        code.barrier()

    @contextmanager
    def _each(self, size: int) -> Iterator[Index]:
        with self._code.scope(), self._code.loop(size, self._code.thread, self._code.threads) as at:
            yield at

    def _block(self, block: Block) -> None:
        for step in block.steps:
            self._step(step)

    def _step(self, step: Step) -> None:
        """It ends with a barrier. So does the read of a condition, before it can change."""
        code = self._code
        match step:
            case Grid():
                floor = code.local_used
                with code.scope():
                    emit_fused(code, step)
                code.local_used = floor
                code.barrier()
            case Copy() | Swap():
                self._move([(self._whole[x], self._whole[y]) for x, y in _moves(step) if y.nbytes])
            case Loop() if (trips := known_trips(step)) is not None:
                if trips:
                    with code.scope(), code.loop(trips):
                        self._block(step.body)
            case Loop():
                with code.forever():
                    self._block(step.test)
                    goes_on = code.read(step.test.results[0])
                    code.barrier()
                    code.leave_unless(goes_on)
                    self._block(step.body)
            case Branch():
                index, last = ops.convert(code.read(step.index), U64), len(step.arms) - 1
                code.barrier()
                for number, arm in enumerate(step.arms):
                    with code.when(index.eq(number) if number < last else index >= last):
                        self._block(arm)
