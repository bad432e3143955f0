"""The program's one entry point, which has the runtime's context, and what is outlined from it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from tensorweld.backends.cpu import safepoints, tasks
from tensorweld.backends.cpu.argument_tables import ArgumentTables
from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    ModuleBuilder,
    Register,
    literal,
)
from tensorweld.backends.cpu.polling import EntryPoller, call_or_return
from tensorweld.backends.cpu.steps import SharedCode, StepEmitter
from tensorweld.backends.cpu.touches import count_touches
from tensorweld.ir import ops
from tensorweld.ir.external import blas_thread_controls
from tensorweld.ir.machine import Machine
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Call, Loop, Step
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, MemorySpace
from tensorweld.runtime import abi

if TYPE_CHECKING:
    from tensorweld.backends.cpu.routines.code import Driver

_CONTEXT, _BUFFERS, ARENA = (Register("ptr", 1, f"%{n}") for n in ("context", "buffers", "arena"))
_STEPS_IN_A_FUNCTION = 500
_FEW_BUFFERS, _WORK_FOR_A_LOOKUP = 64, 100


class ProgramEmitter(StepEmitter):
    is_instrumented = False
    """Such code keeps state in the entry function's registers, so no step may move out of it."""
    _context = _CONTEXT

    def __init__(self, program: Bufferized, arena_bytes: int, machine: Machine) -> None:
        super().__init__(SharedCode(program, machine))
        self.linked: dict[Tensor | ops.ForeignFunction, int] = {}
        """Each with its position."""
        self.host_functions: list[ops.HostFunction] = []
        self.arena_bytes = arena_bytes
        self._drivers: dict[object, Driver] = {}
        self._touches = count_touches(program.main.steps, program)
        self._start_with_context(program.buffers)

    def _start_with_context(self, buffers: Iterable[Buffer]) -> None:
        """Of a function that has the entry point's parameters."""
        out = self._out
        self._links = out.load_pointer(_CONTEXT, abi.ContextSlot.LINKED)
        self._tables = ArgumentTables(out, ARENA, _BUFFERS, self._links)
        self._pointers = {buffer: self._locate(buffer) for buffer in buffers}
        self._entry_poller = EntryPoller(out, _CONTEXT)
        self._start_function(_CONTEXT, self._tables.in_arena(self.arena_bytes), self._entry_poller)

    def emit(self, on_partition: Callable[[str], None] | None = None) -> ModuleBuilder:
        out = self._out
        out.module.on_partition = on_partition
        self._block(self.program.main)
        out.add("ret i32 0")
        tasks.define_scratch_bytes(out.module, self.scratch_bytes)
        out.define("i32", [_CONTEXT, _BUFFERS, ARENA], WIDE_VECTORS, f"@{abi.ENTRY}")
        return out.module

    def _link(self, thing: Tensor | ops.ForeignFunction) -> Register:
        return self._tables.loaded(self._links, self.linked.setdefault(thing, len(self.linked)))

    def _address(self, buffer: Buffer) -> Register:
        if buffer.space is MemorySpace.ARGUMENT:
            return self._tables.loaded(_BUFFERS, buffer.position)
        if buffer.space is MemorySpace.CONSTANT:
            return self._link(buffer.tensor)
        return self._tables.in_arena(buffer.position)

    def _prefill(self, array: Register, pointers: Sequence[Register], work: int) -> Iterable[int]:
        has_many = len(self.program.buffers) > _FEW_BUFFERS
        if has_many and work > _WORK_FOR_A_LOOKUP * len(pointers):
            return self._tables.fill(array, pointers)
        return super()._prefill(array, pointers, work)

    def _block(self, block: Block) -> None:
        if self.is_instrumented or len(block.steps) <= 2 * _STEPS_IN_A_FUNCTION:
            return super()._block(block)
        for first in range(0, len(block.steps), _STEPS_IN_A_FUNCTION):
            self._outline(block.steps[first : first + _STEPS_IN_A_FUNCTION])

    def _loop(self, loop: Loop) -> None:
        if not self.is_instrumented and not self._has_room:
            self._outline((loop,))
        elif self.is_instrumented or not self._in_parallel(loop):
            super()._loop(loop)

    def _in_parallel(self, loop: Loop) -> bool:
        from tensorweld.backends.cpu.parallel_loops import TripEmitter, as_parallel, set_counters

        if parallel := as_parallel(loop, self.program):
            function, nbytes = TripEmitter(self._code, parallel).task_function()
            self.scratch_bytes = max(self.scratch_bytes, nbytes)
            self._launch(function, [*map(self._memory, parallel.shared)], is_threaded=True)
            last = literal("i64", parallel.trips)
            set_counters(self._out, [*map(self._memory, parallel.counters)], parallel, last)
        return parallel is not None

    def _outline(self, steps: tuple[Step, ...]) -> None:
        """As a function of their own, which works on copies of what is on its caller's stack."""
        touches, inner = count_touches(steps, self.program), copy.copy(self)
        inner._out = out = FunctionBuilder(self._code.module)
        inner._start_with_context(x for x in touches if not x.is_swapped)
        given = Register("ptr", 1, "%given")
        on_stack = (x for x in touches if x.space is MemorySpace.STACK and x.nbytes)
        copied = [x for x in on_stack if touches[x] < self._touches[x]]
        passed = copied + [x for x in touches if x.is_swapped]
        theirs = {buffer: out.load_pointer(given, at) for at, buffer in enumerate(passed)}
        inner._pointers = theirs | inner._pointers
        for x in copied:
            tasks.emit_copy(out, inner._pointers[x], theirs[x], literal("i64", x.nbytes))
        inner._make_room(self._is_in_loop)
        inner._block(Block(steps, ()))
        for x in copied:
            tasks.emit_copy(out, theirs[x], inner._pointers[x], literal("i64", x.nbytes))
        out.add("ret i32 0")
        self.scratch_bytes = max(self.scratch_bytes, inner.scratch_bytes)
        name = out.define("i32", [_CONTEXT, _BUFFERS, ARENA, given], f"noinline {WIDE_VECTORS}")
        pointers = self._pointer_array([self._pointers[buffer] for buffer in passed])
        self._entry_poller.call(name, [_CONTEXT, _BUFFERS, ARENA, pointers], safepoints.LONG // 16)

    def _call_host(self, function: ops.HostFunction, pointers: Sequence[Register]) -> None:
        out, number = self._out, literal("i64", len(self.host_functions))
        self.host_functions.append(function)
        call_or_return(
            out, _CONTEXT, abi.ContextSlot.HOST_CALL, number, self._pointer_array(pointers)
        )

    def _drive(
        self, call: Call, op: ops.ForeignCall | ops.Routine, pointers: list[Register]
    ) -> None:
        from tensorweld.backends.cpu import routines

        module = self._out.module
        if isinstance(op, ops.ForeignCall):
            pointers += map(self._link, (op.function, *blas_thread_controls()))
            driver = routines.foreign_driver(module, op)
        elif instrument := self._instrument(call, "the tensor", None):
            driver = routines.routine_driver(module, op, instrument)
        elif (known := self._drivers.get(op.signature)) is None:
            driver = self._drivers[op.signature] = routines.routine_driver(module, op, None)
        else:
            driver = known
        self.scratch_bytes = max(self.scratch_bytes, driver.scratch_bytes)
        self._entry_poller.drive(
            driver.name, self._pointer_array([self._scratch, *pointers]), driver.work
        )

    def _call(self, call: Call) -> None:
        if isinstance(op := call.op, ops.ForeignCall | ops.Routine):
            self._drive(call, op, [*map(self._pointer, call.arguments)])
        elif isinstance(op, ops.HostCall):
            self._call_host(op.function, [*map(self._pointer, call.arguments)])
        else:
            super()._call(call)
