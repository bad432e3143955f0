"""A loop whose trips are independent runs as tasks of the thread pool, one for each trip.

Each thread has its own copy of the buffers that the body writes, but for the carries that it
updates in place, of which each trip writes its own blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorweld.analysis.dependence import accesses, may_depend
from tensorweld.analysis.loops import loop_info
from tensorweld.analysis.scalar_evolution import AddRec
from tensorweld.backends.cpu import safepoints, tasks
from tensorweld.backends.cpu.builder import FunctionBuilder, Register, memory_type
from tensorweld.backends.cpu.polling import TaskPoller, points_of
from tensorweld.backends.cpu.steps import SharedCode, StepEmitter
from tensorweld.backends.cpu.touches import touched_by
from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.steps import Call, Kernel, Loop
from tensorweld.memory.arena import place_private
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, MemorySpace
from tensorweld.rewrites.costs import work

_LEAST_WORK = 1 << 16
_TRIPS_FOR_ALL_THREADS = 32
_LARGE_KERNEL = 1 << 18
"""Points. Its own tasks keep more threads busy than fewer trips would."""
_MOST_PRIVATE_BYTES = 48 << 20


@dataclass(frozen=True)
class ParallelLoop:
    loop: Loop
    trips: int
    counters: dict[Buffer, AddRec]
    shared: Sequence[Buffer]
    private: Sequence[Buffer]


def _is_written_apart(op: ops.While, index: int, trips: int) -> bool:
    found = accesses(op, index)
    pairs = itertools.product(found.writes, repeat=2) if found else ()
    return bool(found and not found.reads) and not any(may_depend(x, y, trips) for x, y in pairs)


def as_parallel(loop: Loop, program: Bufferized) -> ParallelLoop | None:
    if not (op := loop.op) or (trips := (info := loop_info(op)).trip_count or 0) < 2:
        return None
    carried = [program.buffer_of[x] for x in loop.carried]
    counters = {carried[at]: x for at, x in info.inductions.items() if not op.inits[at].rank}
    stacked = {at: x for at, x in enumerate(carried) if x not in counters}
    if (
        not all(_is_written_apart(op, at, trips) for at in stacked)
        or work(op, in_place=True) < _LEAST_WORK
    ):
        return None
    outputs, touched, written = set(stacked.values()), dict[Buffer, None](), set(counters)
    for step in loop.body.all_steps():
        if isinstance(step, Call) and not isinstance(step.op, ops.SortKeys | ops.FftColumns):
            return None
        if (
            isinstance(step, Kernel)
            and points_of(step) >= _LARGE_KERNEL
            and trips < _TRIPS_FOR_ALL_THREADS
        ):
            return None
        own = list(touched_by(step, program))
        if not outputs.isdisjoint(x for x, _ in own):
            updated = (x for x in step.writes if program.buffer_of[x] in outputs)
            if not isinstance(step, Kernel) or not all(x.base for x in updated):
                return None
        touched |= dict.fromkeys(x for x, _ in own)
        written |= {x for x, is_written in own if is_written} - outputs
    private = [x for x in touched | counters if x in written]
    if sum(x.nbytes for x in private) > _MOST_PRIVATE_BYTES:
        return None
    return ParallelLoop(loop, trips, counters, [x for x in touched if x not in written], private)


def set_counters(
    out: FunctionBuilder, pointers: Sequence[Register], loop: ParallelLoop, trip: Register
) -> None:
    for pointer, (buffer, counter) in zip(pointers, loop.counters.items()):
        value = out.binary("add", out.binary("mul", trip, counter.step), counter.start)
        out.add(f"store {out.int_cast(value, memory_type(buffer.tensor.dtype))}, {pointer}")


class TripEmitter(StepEmitter):
    """Emits the body as a task function, whose kernels run on the thread that calls them."""

    def __init__(self, code: SharedCode, parallel: ParallelLoop) -> None:
        super().__init__(code)
        out, self._parallel = self._out, parallel
        self._offsets, self._private_bytes = place_private(parallel.private)
        self._own = tasks.own_scratch(out)
        self._given = dict(zip(parallel.shared, tasks.buffers_of(out, len(parallel.shared))))
        self._pointers = self._given | {x: self._locate(x) for x in parallel.private}
        scratch = out.address(self._own, "i8", self._private_bytes)
        self._start_function(tasks.ARGUMENTS, scratch, TaskPoller(out))
        tables = (x for x in parallel.shared if x.space is MemorySpace.CONSTANT)
        self._pointers |= {x: self._locate(x) for x in tables if x.tensor.folded is not None}

    def task_function(self) -> tuple[tasks.TaskFunction, int]:
        """And the bytes of scratch that it needs."""
        out, parallel = self._out, self._parallel
        with tasks.counted_loop(out, parallel.trips, over_tasks=True) as trip:
            set_counters(out, [*map(self._memory, parallel.counters)], parallel, trip)
            with self._inlining():
                self._trip(parallel.loop)
        out.extra_work += safepoints.LONG  # its inner loops may run for any time
        return tasks.define(out, parallel.trips), self._private_bytes + self.scratch_bytes

    def _address(self, buffer: Buffer) -> Register:
        return self._out.address(self._own, "i8", self._offsets[buffer])

    def _memory(self, buffer: Buffer) -> Register:
        return self._pointers[buffer] if buffer in self._given else super()._memory(buffer)
