"""Polls for signals such as Ctrl-C: on back edges, and between steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tensorweld.backends.cpu import safepoints
from tensorweld.backends.cpu.builder import FunctionBuilder, Register, joined, literal
from tensorweld.backends.cpu.tasks import TaskFunction
from tensorweld.ir.steps import Block, Call, Kernel, Loop, Step
from tensorweld.memory.buffers import Copy
from tensorweld.runtime import abi

_POINTS_BETWEEN_POLLS = 1 << 22
_POINTS_IN_A_TRIP = 64
_POINTS_IN_A_CALLS_ELEMENT = 64


class Poller(ABC):
    """Loops count their work down in one register, so a trip costs a subtraction and no load."""

    def __init__(self, out: FunctionBuilder) -> None:
        self._out = out
        self._budget = out.alloca("i64")
        self._refill()
        self._unpolled_work = 0

    def count_trip(self, loop: Loop) -> None:
        out = self._out
        left = self.spend(loop.blocks, _POINTS_IN_A_TRIP)
        spent, done = out.fresh("b"), out.fresh("b")
        is_spent = out.binary("icmp slt", left, 0)
        out.add(f"br {is_spent}, label %{spent}, label %{done}, {safepoints.SELDOM}")
        out.add(f"{spent}:")
        self._refill()
        self._poll()
        out.begin_block(done)

    def spend(self, blocks: Sequence[Block], more: int = 0) -> Register:
        """What is left after their own steps. Inner loops and arms count for themselves."""
        out, steps = self._out, (step for block in blocks for step in block.steps)
        points = min(more + sum(map(points_of, steps)), _POINTS_BETWEEN_POLLS)
        left = out.binary("sub", out.compute("i64", 1, f"load i64, {self._budget}"), points)
        out.add(f"store {left}, {self._budget}")
        return left

    def count_work(self, work: int) -> None:
        """Poll after a long run of steps, none of which is long enough to poll for itself."""
        self._unpolled_work += work
        if self._unpolled_work > safepoints.LONG:
            self._unpolled_work = 0
            self._poll()

    @abstractmethod
    def launch(
        self, function: TaskFunction, arguments: Register, count: Register, is_threaded: bool
    ) -> None:
        """Run a cancellable function."""

    @abstractmethod
    def _poll(self) -> None: ...

    def _refill(self) -> None:
        self._out.add(f"store i64 {_POINTS_BETWEEN_POLLS}, {self._budget}")


class TaskPoller(Poller):
    """For a task function that has loops of steps."""

    def launch(
        self, function: TaskFunction, arguments: Register, count: Register, is_threaded: bool
    ) -> None:
        token = safepoints.CANCELLATION_TOKEN
        self._out.add(f"call void {function.name}({arguments}, i64 0, {count}, i64 0, {token})")
        self._poll()

    def _poll(self) -> None:
        safepoints.safepoint(self._out, "icmp eq i64 0, 0")


class EntryPoller(Poller):
    def __init__(self, out: FunctionBuilder, context: Register) -> None:
        super().__init__(out)
        self._context = context
        self._poll_state = out.alloca(words := f"[{abi.POLL_STATE_WORDS} x i64]")
        out.add(f"store {words} zeroinitializer, {self._poll_state}")

    def launch(
        self, function: TaskFunction, arguments: Register, count: Register, is_threaded: bool
    ) -> None:
        numbers = count, literal("i64", int(is_threaded))
        job = self._poll_state, literal("ptr", function.name), arguments, *numbers
        call_or_return(self._out, self._context, abi.ContextSlot.RUN_CANCELLABLE, *job)

    def drive(self, name: str, arguments: Register, work: int) -> None:
        """Call a routine's driver, which starts its own jobs."""
        self.call(name, [self._context, self._poll_state, arguments], work)

    def call(self, name: str, arguments: Sequence[Register], work: int) -> None:
        """Of a function that returns a status, and may do this much work after its last poll."""
        _return_unless_zero(self._out, f"call i32 {self._out.use(name)}({joined(arguments)})")
        self.count_work(work)

    def _poll(self) -> None:
        out, params = self._out, [self._context, literal("ptr", "%poll_state")]
        safepoints.define_cold_call(out, "@poll_signals", params, abi.ContextSlot.POLL)
        call = f"@poll_signals({joined([self._context, self._poll_state])})"
        _return_unless_zero(out, f"call {safepoints.cold_convention(out)} i32 {call}")


def call_or_return(
    out: FunctionBuilder, context: Register, slot: abi.ContextSlot, *arguments: Register
) -> None:
    """Call the runtime, and end the program with its status unless that is 0."""
    function = out.load_pointer(context, slot).name
    _return_unless_zero(out, f"call i32 {function}({joined([context, *arguments])})")


def _return_unless_zero(out: FunctionBuilder, call: str) -> None:
    status = out.compute("i32", 1, call)
    failed, fine = out.fresh("b"), out.fresh("b")
    out.branch(out.binary("icmp ne", status, 0), failed, fine, then=failed)
    out.lines += [f"ret {status}", f"{fine}:"]


def points_of(step: Step) -> int:
    if isinstance(step, Kernel):
        return sum(stage.points for stage in step.stages)
    if isinstance(step, Call):
        return _POINTS_IN_A_CALLS_ELEMENT * sum(tensor.size for tensor in step.arguments)
    return step.source.tensor.size if isinstance(step, Copy) else 0
