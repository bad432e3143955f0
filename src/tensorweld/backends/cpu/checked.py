"""Checked mode: the same kernels, with bounds checks and shadow memory as in a sanitizer.

The arena is followed by the buffers that would be on the stack or in results, then by a shadow of
all that, then by a `checks.FaultRecord`. A kernel's scratch is followed by its shadow too.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tensorweld.backends.cpu import tasks
from tensorweld.backends.cpu.builder import FunctionBuilder, Register, literal
from tensorweld.backends.cpu.instrumenting import (
    AccessTable,
    CheckedBuffer,
    Instrumenter,
    checkers,
    field_of,
    named,
)
from tensorweld.backends.cpu.nests import NestEmitter
from tensorweld.backends.cpu.program import ARENA, ProgramEmitter
from tensorweld.ir import ops
from tensorweld.ir.location import Location
from tensorweld.ir.loops import Statement, Tasks
from tensorweld.ir.machine import Machine
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Allocate, Block, Call, Kernel, Step
from tensorweld.ir.types import I64, Array, TensorType
from tensorweld.memory.arena import place_scratch
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, MemorySpace
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.native import checks

_POISON = -1
"""Bytes of all ones, which are NaN in the usual float types."""
_RECORD_BYTES = ctypes.sizeof(checks.FaultRecord)
_SWAPPED_TAG = 1
_FAULT = TensorType((3,), I64)
"""The first fields of the fault record."""


def _tag(number: int) -> int:
    return _SWAPPED_TAG + 1 + number % (checks.MOST_TAGS - _SWAPPED_TAG)


def _fill(out: FunctionBuilder, start: Register, byte: int, nbytes: int) -> None:
    arguments = [start, literal("i8", byte), literal("i64", nbytes), literal("i1", "false")]
    out.call("void", 1, "llvm.memset.p0.i64", arguments)


def _mark(out: FunctionBuilder, start: Register, checked: CheckedBuffer, tag: int) -> None:
    if checked.shadow:
        _fill(out, out.address(start, "i8", checked.shadow), tag, checked.nbytes)


def _poison(out: FunctionBuilder, start: Register, checked: CheckedBuffer) -> None:
    _fill(out, start, _POISON, checked.nbytes)
    _mark(out, start, checked, checks.UNWRITTEN)


def _dynamically_bounded(step: Step) -> set[Tensor]:
    """Tensors written only up to a dynamic bound. A vector may load, and drop, poison past it."""
    stages = step.stages if isinstance(step, Kernel) else ()
    return {write.tensor for stage in stages if stage.bounds for write in stage.writes}


class CheckedEmitter(ProgramEmitter):
    is_instrumented = True

    def __init__(self, program: Bufferized, arena_bytes: int, machine: Machine) -> None:
        self._params, self._moved = program.param_count, dict[Buffer, int]()
        for buffer in program.buffers:
            if buffer.nbytes and (buffer.space is MemorySpace.STACK or self._is_result(buffer)):
                self._moved[buffer] = arena_bytes
                arena_bytes += buffer.nbytes + -buffer.nbytes % ALIGNMENT
        self._shadow = arena_bytes
        super().__init__(program, 2 * arena_bytes + _RECORD_BYTES, machine)
        self._tags = {buffer: _tag(n) for n, buffer in enumerate(program.buffers)}
        self._accesses, self._poisoned = AccessTable(), set[Tensor]()
        self._record = self._out.address(ARENA, "i8", 2 * arena_bytes)

    def _is_result(self, buffer: Buffer) -> bool:
        return buffer.space is MemorySpace.ARGUMENT and buffer.position >= self._params

    def _locate(self, buffer: Buffer) -> Register:
        if buffer in self._moved:
            return self._out.address(ARENA, "i8", self._moved[buffer])
        return super()._locate(buffer)

    def _checked_buffer(self, buffer: Buffer, tensor: Tensor) -> CheckedBuffer:
        if not buffer.nbytes or not (buffer.space is MemorySpace.ARENA or buffer in self._moved):
            what = (
                "the constant"
                if buffer.space is MemorySpace.CONSTANT
                else f"argument {buffer.position},"
            )
            return CheckedBuffer(tensor, named(tensor, what), buffer.nbytes)
        tag = _SWAPPED_TAG if buffer.is_swapped else self._tags[buffer]
        return CheckedBuffer(tensor, named(tensor, "the tensor"), buffer.nbytes, self._shadow, tag)

    def _block(self, block: Block) -> None:
        is_main = block is self.program.main
        if is_main:
            self._begin()
        for step in block.steps:
            self._before(step)
            super()._block(Block((step,), ()))
            for buffer in self._filled_by(step):
                checked = self._checked_buffer(buffer, buffer.tensor)
                _mark(self._out, self._memory(buffer), checked, checked.tag)
        results = [buffer for buffer in self._moved if self._is_result(buffer)] if is_main else []
        for buffer in results:
            self._check_whole(buffer, buffer.tensor.location)
            size = literal("i64", buffer.nbytes)
            tasks.emit_copy(self._out, super()._locate(buffer), self._memory(buffer), size)
        self._stop_if_failed()
        if is_main:
            self._table.contents = self._accesses.table()

    def _begin(self) -> None:
        out, self._table = self._out, Tensor((), I64)  # its contents are known only at the end
        _poison(out, ARENA, CheckedBuffer(Tensor((), I64), "", self._shadow, self._shadow))
        _fill(out, self._record, 0, _FAULT.nbytes)
        links: dict[str, Tensor | ops.ForeignFunction] = {x.name: x for x in checkers()}
        links["accesses"] = self._table
        for name, thing in links.items():
            out.add(f"store {self._link(thing)}, {field_of(out, self._record, name)}")
        self._instrumenter = Instrumenter(out, self._record, self._accesses)

    def _before(self, step: Step) -> None:
        buffer_of = self.program.buffer_of
        if isinstance(step, Copy):
            self._check_whole(step.source, step.location)
        elif isinstance(step, Call):
            for tensor in step.arguments:
                if tensor.base or tensor not in step.outputs:
                    self._check_whole(buffer_of[tensor], step.op.location)
            self._stop_if_failed()
        if isinstance(step, Kernel | Call | Allocate):
            for tensor in (tensor for tensor in step.writes if tensor not in self._poisoned):
                buffer = buffer_of[tensor]
                is_in_place = any(buffer_of[x] is buffer for x in step.uses if x is not tensor)
                if buffer.nbytes and not tensor.base and not is_in_place:
                    _poison(self._out, self._memory(buffer), self._checked_buffer(buffer, tensor))
            self._poisoned.update(step.writes)
        for tensor in _dynamically_bounded(step):
            if tensor in step.writes:
                checked = self._checked_buffer(buffer_of[tensor], tensor)
                _mark(self._out, self._memory(buffer_of[tensor]), checked, checked.tag)

    def _filled_by(self, step: Step) -> list[Buffer]:
        """What counts as written without a checked store. An undefined tensor keeps its poison."""
        if isinstance(step, Call | Allocate):
            return [self.program.buffer_of[tensor] for tensor in step.writes]
        return [step.destination] if isinstance(step, Copy) else []

    def _check_whole(self, buffer: Buffer, location: Location) -> None:
        checked, start = self._checked_buffer(buffer, buffer.tensor), self._memory(buffer)
        if checked.shadow:
            size, count = buffer.tensor.dtype.itemsize, buffer.tensor.size
            access_id = self._accesses.add(checked, location, size, count, None, is_store=False)
            self._instrumenter.check(access_id, start, start)

    def _stop_if_failed(self) -> None:
        out, accesses = self._out, self._accesses

        def report(fault: Array) -> NoReturn:
            raise accesses.error(*fault.tolist())

        failed, fine = out.fresh("b"), out.fresh("b")
        problem = out.compute("i64", 1, f"load i64, {self._record}")
        out.branch(out.binary("icmp ne", problem, 0), failed, fine, then=failed)
        self._call_host(ops.HostFunction("checked mode", report, (_FAULT,), ()), [self._record])
        out.begin_block(fine)

    def _nests(self, kernel: Kernel) -> tasks.Nests:
        shadow, buffer_of = place_scratch(kernel)[1], self.program.buffer_of
        self.scratch_bytes = max(self.scratch_bytes, 2 * shadow)
        checked_buffers = {
            t: self._checked_buffer(buffer_of[t], t) for t in kernel.uses + kernel.writes
        }
        for n, (tensor, size) in enumerate(kernel.scratch.items()):
            name, nbytes = named(tensor, "a tile of the tensor"), size * tensor.dtype.itemsize
            is_tracked = tensor not in _dynamically_bounded(kernel)
            checked_buffers[tensor] = CheckedBuffer(
                tensor, name, nbytes, shadow * is_tracked, _tag(n)
            )

        def nests(out: FunctionBuilder, pointer: Callable[[Tensor], Register]) -> NestEmitter:
            instrumenter = self._instrumenter if out is self._out else self._instrumenter_in(out)
            return _CheckedNests(out, pointer, kernel, checked_buffers, instrumenter)

        return nests

    def _instrumenter_in(self, out: FunctionBuilder) -> Instrumenter:
        record = out.address(tasks.first_scratch(out), "i8", -_RECORD_BYTES)
        return Instrumenter(out, record, self._accesses)

    def _instrument(self, call: Call, what: str, length: int | None) -> tasks.Instrument:
        parts = [
            CheckedBuffer(x, named(x, what), (length or x.size) * x.dtype.itemsize)
            for x in call.arguments
        ]
        widest = max(call.arguments, key=lambda x: x.dtype.itemsize)

        def instrument(out: FunctionBuilder, buffers: Sequence[Register], nbytes: int) -> None:
            scratch = CheckedBuffer(widest, named(widest, "the scratch for"), nbytes)
            out.instrumenter = instrumenter = self._instrumenter_in(out)
            instrumenter.bases = {x.name: y for x, y in zip(buffers, [*parts, scratch])}
            instrumenter.location_of = lambda *_: call.op.location

        return instrument


class _CheckedNests(NestEmitter):
    def __init__(
        self,
        out: FunctionBuilder,
        pointer: Callable[[Tensor], Register],
        kernel: Kernel,
        checked_buffers: Mapping[Tensor, CheckedBuffer],
        instrumenter: Instrumenter,
    ) -> None:
        self._kernel, self._checked_buffers, self._instrumenter = (
            kernel,
            checked_buffers,
            instrumenter,
        )
        instrumenter.bases, instrumenter.location_of = {}, self._location_of
        # Tensors that share a buffer get a register each, by which their accesses are told apart.
        self._starts = {tensor: out.address(pointer(tensor), "i8", 0) for tensor in checked_buffers}
        super().__init__(out, self._starts.__getitem__)

    def run_tasks(self, tasks: Tasks, begin: Register, end: Register) -> None:
        out, self._body = self._out, tasks.body
        for tensor in self._kernel.scratch:
            _poison(out, self._starts[tensor], self._checked_buffers[tensor])
        out.instrumenter = self._instrumenter
        super().run_tasks(tasks, begin, end)
        out.instrumenter = None

    def run(self, statements: Sequence[Statement]) -> None:
        kernel = self._kernel
        for tensor in kernel.scratch if statements is self._body else ():
            if len(kernel.tiled_axes_of(kernel.writer_of[tensor])) == len(
                kernel.tile_counts
            ):  # else it is kept
                _poison(self._out, self._starts[tensor], self._checked_buffers[tensor])
        super().run(statements)

    def _define(self, key: Any, register: Register, depth: int | None = None) -> None:
        if isinstance(key, Tensor):
            own = CheckedBuffer(key, named(key, "the accumulators"), key.nbytes)
            self._instrumenter.bases[register.name] = self._checked_buffers.get(key, own)
        super()._define(key, register, depth)

    def _location_of(self, tensor: Tensor, is_store: bool) -> Location:
        for stage in self._kernel.stages:
            if any(x.tensor is tensor for x in (stage.writes if is_store else stage.loads)):
                return stage.location
        return self._kernel.stages[-1].location
