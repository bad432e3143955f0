"""Control flow for routines: `for i in code.range(n)` runs its body once, to emit a loop."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorweld.backends.cpu import safepoints, tasks
from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    ModuleBuilder,
    Register,
    joined,
    literal,
)
from tensorweld.backends.cpu.routines.values import Counter, Int, Number, Operand
from tensorweld.runtime import abi

CONTEXT, POLL_STATE, SCRATCH = (
    Register("ptr", 1, f"%{x}") for x in ("context", "polls", "scratch")
)
_THREADED_WORK = 12_000
"""The instructions from which a parallel loop repays waking the threads and waiting for them."""
_IN_TASK = ".task"


class Driver(NamedTuple):
    """`i32 (ptr context, ptr poll_state, ptr arguments)`, with the arguments of a task function."""

    name: str
    scratch_bytes: int
    work: int


class _TaskBuilder(FunctionBuilder):
    """Its names differ from the driver's, so what it captures can keep its name."""

    def fresh(self, prefix: str = "%v") -> str:
        return super().fresh(prefix) + _IN_TASK


class Variable:
    """A stack slot, which LLVM turns into phis."""

    def __init__(self, initial: Number) -> None:
        self._like = initial
        self._slots = [initial.code.out.alloca(x.type, 64) for x in initial.parts]
        self.value = initial

    @property
    def value(self) -> Number:
        code, x = self._like.code, self._like.re
        loads = (f"load {x.type}, {slot}" for slot in self._slots)
        return Number(code, *(code.out.compute(x.element, x.width, load) for load in loads))

    @value.setter
    def value(self, new: Operand) -> None:
        new = self._like.like(new).widened(self._like.re.width)
        for part, slot in zip((new.re, new.imag.re), self._slots):
            new.code.out.add(f"store {part}, {slot}")


class Code:
    """Emits a routine's driver, which runs on the calling thread, and the tasks that it starts."""

    def __init__(
        self, module: ModuleBuilder, pointers: int, instrument: tasks.Instrument | None
    ) -> None:
        self.machine, self.out = module.machine, FunctionBuilder(module)
        self.pointers = [Register("ptr", 1, f"%pointer{n}") for n in range(pointers)]
        self.unrolled = 1
        """Loops of up to so many trips are unrolled."""
        self._instrument = instrument
        self._known: ChainMap[object, Register] = ChainMap()
        self._captured: dict[Register, None] | None = None
        self._is_serial = False
        self._scratch_used = self._scratch_bytes = self._work = 0
        self._enter(tasks.first_scratch(self.out))
        self._status = Variable(self.number(0, "i32"))
        """Once a job is cancelled, the driver starts no other long one, and runs on to its end."""

    def _enter(self, scratch: Register) -> None:
        out = self.out
        sources = *tasks.buffers_of(out, len(self.pointers)), scratch
        for pointer, source in zip((*self.pointers, SCRATCH), sources):
            out.add(f"{pointer.name} = getelementptr i8, {source}, i64 0")
        self.allocate(0)

    def finish(self) -> Driver:
        self.out.add(f"ret {self._status.value.re}")
        params = CONTEXT, POLL_STATE, tasks.ARGUMENTS
        name = self.out.define("i32", params, f"noinline nounwind {WIDE_VECTORS}")
        return Driver(name, self._scratch_bytes, self._work)

    def allocate(self, nbytes: int) -> int:
        """The offset of so many bytes in the running thread's scratch."""
        offset = self._scratch_used
        self._scratch_used += nbytes + -nbytes % abi.ALIGNMENT
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_used)
        if self._instrument:
            self._instrument(self.out, [*self.pointers, SCRATCH], self._scratch_used)
        return offset

    # Values

    def register(self, x: Int) -> Register:
        if isinstance(x, int):
            return literal("i64", x)
        if x.constant:
            return self.pure("add nsw", x.variable_part, x.constant)
        if self._captured is not None and not x.base.name.endswith(_IN_TASK):
            self._captured[x.base] = None
        return x.base

    def once(self, key: object, emit: Callable[[], Register]) -> Register:
        """Value numbering: what has been emitted in this or an enclosing scope is used again."""
        if key not in self._known:
            self._known[key] = emit()
        return self._known[key]

    def pure(self, opcode: str, x: Int, y: Int) -> Register:
        operands = self.register(x), self.register(y)
        return self.once((opcode, operands), lambda: self.out.binary(opcode, *operands))

    def aligned(self, *xs: Register) -> list[Register]:
        width = max(x.width for x in xs)
        return [self.once((x, width), lambda: self.out.splat(x, width)) for x in xs]  # noqa: B023

    def number(self, x: Int, element: str = "i64") -> Number:
        return Number(self, literal(element, 0)).like(x)

    def min(self, x: Int, y: Int) -> Int:
        if isinstance(x, int) and isinstance(y, int):
            return min(x, y)
        return Counter(self, self.out.intrinsic("smin", self.register(x), self.register(y)))

    def max(self, x: Int, y: Int) -> Int:
        if isinstance(x, int) and isinstance(y, int):
            return max(x, y)
        return Counter(self, self.out.intrinsic("smax", self.register(x), self.register(y)))

    # Control flow

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def when(self, condition: Number | bool) -> Iterator[None]:
        """`for _ in code.when(condition)` is an `if`."""
        if isinstance(condition, bool):
            yield from [None] * condition
            return
        inside, after = self.out.fresh("b"), self.out.fresh("b")
        self.out.branch(condition.re, inside, after, then=inside)
        with self._scope():
            yield None
        self.out.begin_block(after)

    def usually(self, condition: Number) -> Iterator[bool]:
        """An `if` and its `else`, which seldom runs."""
        out = self.out
        usual, seldom, after = (out.fresh("b") for _ in range(3))
        out.add(f"br {(~condition).re}, label %{seldom}, label %{usual}, {safepoints.SELDOM}")
        for label in usual, seldom:
            out.add(f"{label}:")
            with self._scope():
                yield label is usual
            out.add(f"br label %{after}")
        out.add(f"{after}:")

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Number], None]]:
        """A do-while loop. Its body ends by calling what this gives, with the condition."""
        head, after = self.out.fresh("b"), self.out.fresh("b")
        self.out.begin_block(head)
        with self._scope():
            yield lambda goes_on: self.out.branch(goes_on.re, head, after, then=after)

    def range(self, start: Int, stop: Int | None = None, step: int = 1) -> Iterator[Int]:
        start, stop = (0, start) if stop is None else (start, stop)
        is_static = isinstance(start, int) and isinstance(stop, int)
        if is_static and len(trips := range(start, stop, step)) <= self.unrolled:  # type: ignore[arg-type]
            yield from trips
            return
        for _ in self.when(start < stop if step > 0 else start > stop):
            position = Variable(self.number(start))
            with self.repeat() as again_if:
                yield (i := position.value.counter)
                position.value = i + step
                again_if(i + step < stop if step > 0 else i + step > stop)

    def parallel(self, count: Int, most: int, work: int) -> Iterator[Int]:
        """A loop of up to `most` independent trips, each of about `work` instructions.

        The outermost one that is worth it runs on the threads. Its body may use the counters of
        the driver, but not its other values or its scratch.
        """
        if self._is_serial or most < 2 or most * work < _THREADED_WORK:
            self._work += most * work
            used = self._scratch_used
            yield from self.range(count)
            self._scratch_used = used
            return
        driver, known, used = self.out, self._known, self._scratch_used
        self.out, self._known = _TaskBuilder(driver.module), ChainMap()
        self._captured, self._is_serial = {}, True
        self._enter(tasks.own_scratch(out := self.out))
        with tasks.counted_loop(out, most, over_tasks=True) as task:
            yield Counter(self, task)
            out.extra_work += work
        captured = list(self._captured)
        for position, x in enumerate(captured, len(self.pointers) + 1):
            out.entry.append(f"{x.name}.at = getelementptr ptr, {tasks.ARGUMENTS}, i64 {position}")
            out.entry.append(f"{x.name} = load i64, ptr {x.name}.at")
        function = tasks.define(out, most)
        self.out, self._known, self._scratch_used = driver, known, used
        self._captured, self._is_serial = None, False
        self.allocate(0)
        self._launch(function, captured, count)

    def safepoint(self) -> None:
        """Here a long task may return, if its job is cancelled. It also may between trips."""
        if self._captured is not None:
            safepoints.safepoint(self.out, "icmp eq i1 0, 0")

    def serial_tasks(self, count: int, work: int) -> Iterator[Int]:
        """A parallel loop whose trips each stay on one thread, and so can work in its scratch."""
        for task in self.parallel(count, count, work):
            was_serial, self._is_serial = self._is_serial, True
            yield task
            self._is_serial = was_serial

    def _launch(
        self, function: tasks.TaskFunction, captured: Sequence[Register], count: Int
    ) -> None:
        out = self.out
        words = [SCRATCH, *self.pointers, *captured]
        arguments = out.alloca(f"[{len(words)} x ptr]")
        for position, word in enumerate(words):
            out.add(f"store {word}, {out.address(arguments, 'ptr', position)}")
        job = literal("ptr", out.use(function.name)), arguments, self.register(count)
        if function.is_cancellable:
            slot, threaded = abi.ContextSlot.RUN_CANCELLABLE, literal("i64", 1)
            for _ in self.when(self._status.value.eq(0)):
                run = out.load_pointer(CONTEXT, slot).name
                call = f"call i32 {run}({joined([CONTEXT, POLL_STATE, *job, threaded])})"
                self._status.value = Number(self, out.compute("i32", 1, call))
        else:
            pool = out.load_pointer(CONTEXT, abi.ContextSlot.PARALLEL).name
            out.add(f"call void {pool}({joined([CONTEXT, *job])})")
        self._work = min(self._work + function.work, safepoints.LONG)
