"""The program's one entry point: its control flow, its small kernels, and calls to the rest."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorweld.backends.cpu import safepoints, tasks
from tensorweld.backends.cpu.argument_tables import ArgumentTables
from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    ModuleBuilder,
    Register,
    literal,
    memory_type,
)
from tensorweld.backends.cpu.nests import NestEmitter
from tensorweld.backends.cpu.polling import EntryPoller, Poller, call_or_return
from tensorweld.backends.cpu.touches import count_touches
from tensorweld.ir import ops
from tensorweld.ir.external import blas_thread_controls
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import is_bisecting
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Call, Kernel, Loop, Step
from tensorweld.memory.arena import place_scratch
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, MemorySpace, Swap
from tensorweld.runtime import abi
from tensorweld.schedule.tasks import SharedStages, task_count, to_tasks

if TYPE_CHECKING:
    from tensorweld.backends.cpu.routines.code import Driver

_CONTEXT, _BUFFERS, ARENA = (Register("ptr", 1, f"%{n}") for n in ("context", "buffers", "arena"))
_INLINED_POINTS = 512
_INLINED_LINES = 10_000
"""In one loop's body. Further kernels are called, since LLVM is quadratic in a function's size."""
_INLINED_OUTSIDE_LOOPS = 2000
_LONGEST_ENTRY = 3 * _INLINED_LINES
_LINES_IN_A_BLOCK, _STEPS_IN_A_FUNCTION = 2000, 500
_FEW_BUFFERS, _WORK_FOR_A_LOOKUP = 64, 100
_LARGEST_LENT = 32
_THREADED_FFT = 4096
_THREADED_SORT = 2048
# A tight loop that straddles two lines of the instruction cache can take twice as long.
_ALIGNED_LOOP = '!0 = distinct !{!0, !{!"llvm.loop.align", i32 64}}'


def _is_large(kernel: Kernel) -> bool:
    return bool(kernel.tile_counts) or any(x.points > _INLINED_POINTS for x in kernel.stages)


class ProgramEmitter:
    runs_loops_in_parallel = True

    def __init__(self, program: Bufferized, arena_bytes: int, machine: Machine) -> None:
        self.linked: dict[Tensor | ops.ForeignFunction, int] = {}
        """Each with its position."""
        self.host_functions: list[ops.HostFunction] = []
        self.program, self.arena_bytes, self.machine = program, arena_bytes, machine
        self._functions: dict[tuple[str, tasks.Nests], tasks.TaskFunction] = {}
        self._drivers: dict[object, Driver] = {}
        kernels = (step for step in program.main.all_steps() if isinstance(step, Kernel))
        emitted = {fingerprint(x).key if _is_large(x) else x: x for x in kernels}
        self._shared = None if is_bisecting() else SharedStages(emitted.values())
        self._touches = count_touches(program.main.steps, program)
        self._start_with_context(ModuleBuilder(machine), program.buffers)

    def _start_with_context(self, module: ModuleBuilder, buffers: Iterable[Buffer]) -> None:
        """Of a function that has the entry point's parameters."""
        self._out = out = FunctionBuilder(module)
        self._links = out.load_pointer(_CONTEXT, abi.ContextSlot.LINKED)
        self._tables = ArgumentTables(out, ARENA, _BUFFERS, self._links)
        self._pointers = {buffer: self._locate(buffer) for buffer in buffers}
        self._entry_poller = EntryPoller(out, _CONTEXT)
        self._start_function(_CONTEXT, self._tables.in_arena(self.arena_bytes), self._entry_poller)

    def _start_function(self, parameter: Register, scratch: Register, poller: Poller) -> None:
        out = self._out
        self._parameter, self._scratch, self._poller = parameter, scratch, poller
        self.scratch_bytes, self._is_in_loop = 0, False
        self._argument_lists: dict[int, Register] = {}
        self._inlines_until = len(out.lines) + _INLINED_OUTSIDE_LOOPS
        self._longest = len(out.lines) + _LONGEST_ENTRY
        self._sizes = NestEmitter(out, self._pointer)
        """For task counts, so that each is computed once in a block."""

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

    def _locate(self, buffer: Buffer) -> Register:
        """The buffer's memory or, if that changes, a cell that points to it."""
        out, contents = self._out, buffer.tensor.folded
        if not buffer.nbytes:
            return literal("ptr", "null")
        if buffer.space is MemorySpace.ARGUMENT:
            return self._tables.loaded(_BUFFERS, buffer.position)
        if buffer.space is MemorySpace.STACK:
            alignment = min(1 << (buffer.nbytes - 1).bit_length(), abi.ALIGNMENT)
            return out.alloca(
                f"[{buffer.tensor.size} x {memory_type(buffer.tensor.dtype)}]", alignment
            )
        if buffer.space is MemorySpace.CONSTANT:
            return self._link(buffer.tensor) if contents is None else out.table(contents)
        memory = self._temporary(buffer)
        if not buffer.is_swapped:
            return memory
        out.add(f"store {memory}, {(cell := out.alloca('ptr'))}")
        return cell

    def _temporary(self, buffer: Buffer) -> Register:
        return self._tables.in_arena(buffer.position)

    def _memory(self, buffer: Buffer) -> Register:
        pointer = self._pointers[buffer]
        return self._out.load_pointer(pointer) if buffer.is_swapped else pointer

    def _pointer(self, tensor: Tensor) -> Register:
        return self._memory(self.program.buffer_of[tensor])

    def _scalar(self, tensor: Tensor) -> Register:
        element = memory_type(tensor.dtype)
        x = self._out.compute(element, 1, f"load {element}, {self._pointer(tensor)}")
        return self._out.binary("icmp ne", x, 0) if tensor.dtype.is_bool else x

    def _block(self, block: Block) -> None:
        is_plain = type(self) is ProgramEmitter  # The others keep state in registers.
        if is_plain and len(block.steps) > 2 * _STEPS_IN_A_FUNCTION:
            for first in range(0, len(block.steps), _STEPS_IN_A_FUNCTION):
                self._outline(block.steps[first : first + _STEPS_IN_A_FUNCTION])
            return
        out = self._out
        block_start = len(out.lines)
        outer, self._sizes = self._sizes, NestEmitter(out, self._pointer)
        for step in block.steps:
            if len(out.lines) > block_start + _LINES_IN_A_BLOCK:
                block_start = self._split_block()
            if isinstance(step, Kernel):
                self._kernel(step)
            elif isinstance(step, Loop) and is_plain and not self._has_room:
                self._outline((step,))
            elif isinstance(step, Loop):
                self._loop(step)
            elif isinstance(step, Branch):
                self._branch(step)
            elif isinstance(step, Call):
                self._call(step)
            elif isinstance(step, Copy):
                self._copy(step)
            elif isinstance(step, Swap):
                moved = zip([*map(self._memory, step.sources)], step.destinations)
                out.lines += [
                    f"store {memory}, {self._pointers[buffer]}" for memory, buffer in moved
                ]
        self._sizes = outer

    def _split_block(self) -> int:
        """LLVM's schedulers are quadratic in a block's length. It cannot remove this branch."""
        out, never, after = self._out, self._out.fresh("b"), self._out.fresh("b")
        load = f"load volatile ptr, {self._parameter}"
        is_null = out.binary("icmp eq", out.compute("ptr", 1, load), literal("ptr", "null"))
        out.branch(is_null, never, after, then=never)
        out.compute("ptr", 1, load)
        out.begin_block(after)
        self._argument_lists.clear()  # instcombine is quadratic in the uses of one stack slot
        return len(out.lines)

    @property
    def _has_room(self) -> bool:
        return len(self._out.lines) < min(self._inlines_until, self._longest)

    def _kernel(self, kernel: Kernel) -> None:
        nests = self._nests(kernel)
        shared = self._shared if nests is NestEmitter else None
        if self._has_room and not _is_large(kernel):
            emitter, code = nests(self._out, self._pointer), to_tasks(kernel, self.machine, shared)
            emitter.is_cold = not self._is_in_loop
            emitter.run_tasks(code, literal("i64", 0), literal("i64", 1))
            return
        key, tensors, _ = fingerprint(kernel)
        buffers = [tensor for tensor in tensors if tensor not in kernel.scratch]
        if not (function := self._functions.get((key, nests))):
            scratch, nbytes = place_scratch(kernel)
            self.scratch_bytes = max(self.scratch_bytes, nbytes)
            code = to_tasks(kernel, self.machine, shared)
            function = tasks.kernel_function(self._out.module, code, buffers, scratch, nests)
            self._functions[key, nests] = function
        count = self._sizes.evaluate(task_count(kernel))
        with self._lent(buffers, kernel.writes) as pointers:
            self._launch(function, pointers, kernel.is_threaded, count)

    @contextmanager
    def _lent(
        self, tensors: Sequence[Tensor], written: Sequence[Tensor]
    ) -> Iterator[list[Register]]:
        """A call gets a copy of a small carry, which stays in memory once its address escapes."""
        out, buffer_of = self._out, self.program.buffer_of
        copies = {
            x: out.alloca(f"[{x.nbytes} x i8]", _LARGEST_LENT)
            for x in dict.fromkeys(buffer_of[tensor] for tensor in tensors)
            if x.wants_registers and x.nbytes <= _LARGEST_LENT
            if self._memory(x).name in out.promotable
        }
        for x, copy_ in copies.items():
            tasks.emit_copy(out, copy_, self._memory(x), literal("i64", x.nbytes))
        yield [copies.get(buffer_of[tensor]) or self._pointer(tensor) for tensor in tensors]
        for x in dict.fromkeys(buffer_of[tensor] for tensor in written if tensor in tensors):
            if x in copies:
                tasks.emit_copy(out, self._memory(x), copies[x], literal("i64", x.nbytes))

    def _nests(self, kernel: Kernel) -> tasks.Nests:
        return NestEmitter

    def _instrument(self, call: Call, what: str, length: int | None) -> tasks.Instrument | None:
        """For a routine that may access so many elements of each argument, or else all."""
        return None

    def _pointer_array(self, pointers: Sequence[Register], work: int = 0) -> Register:
        """`work` is that of the function that takes it."""
        out, count = self._out, len(pointers)
        if count not in self._argument_lists:
            self._argument_lists[count] = out.alloca(f"[{count} x ptr]")
        array = self._argument_lists[count]
        has_many = len(self.program.buffers) > _FEW_BUFFERS
        is_listed = has_many and work > _WORK_FOR_A_LOOKUP * count
        for position in self._tables.fill(array, pointers) if is_listed else range(count):
            out.add(f"store {pointers[position]}, {out.address(array, 'ptr', position)}")
        return array

    def _launch(
        self,
        function: tasks.TaskFunction,
        buffers: Sequence[Register],
        is_threaded: bool,
        count: Register | None = None,
    ) -> None:
        """`count` is how many of its tasks run, if not all."""
        out, arguments = self._out, self._pointer_array([self._scratch, *buffers], function.work)
        count = count or literal("i64", function.tasks)
        out.use(function.name)
        if function.is_cancellable:
            self._poller.launch(function, arguments, count, is_threaded)
            return
        if is_threaded and function.tasks > 1:
            pool = out.load_pointer(_CONTEXT, abi.ContextSlot.PARALLEL).name
            out.add(f"call void {pool}({_CONTEXT}, ptr {function.name}, {arguments}, {count})")
        else:
            out.add(f"call void {function.name}({arguments}, i64 0, {count}, i64 0)")
        self._poller.count_work(function.work)

    def _copy(self, step: Copy) -> None:
        nbytes, ends = (
            step.source.nbytes,
            [self._memory(step.destination), self._memory(step.source)],
        )
        if nbytes < 2 * tasks.COPIED_BY_A_TASK:
            tasks.emit_copy(self._out, ends[0], ends[1], literal("i64", nbytes))
        else:
            self._launch(tasks.copy_function(self._out.module, nbytes), ends, is_threaded=True)

    def _in_parallel(self, loop: Loop) -> bool:
        from tensorweld.backends.cpu.parallel_loops import TripEmitter, as_parallel, set_counters

        if parallel := as_parallel(loop, self.program):
            function, nbytes = TripEmitter(self, parallel).task_function()
            self.scratch_bytes = max(self.scratch_bytes, nbytes)
            self._launch(function, [*map(self._memory, parallel.shared)], is_threaded=True)
            last = literal("i64", parallel.trips)
            set_counters(self._out, [*map(self._memory, parallel.counters)], parallel, last)
        return parallel is not None

    def _trip(self, loop: Loop) -> None:
        self._poller.count_trip(loop)
        self._block(loop.body)

    @contextmanager
    def _inlining(self) -> Iterator[None]:
        outer = self._inlines_until, self._is_in_loop
        self._inlines_until, self._is_in_loop = len(self._out.lines) + _INLINED_LINES, True
        yield
        self._inlines_until, self._is_in_loop = outer

    def _loop(self, loop: Loop) -> None:
        if self.runs_loops_in_parallel and self._in_parallel(loop):
            return
        out = self._out
        test, body, done = (out.fresh("b") for _ in range(3))
        with self._inlining():
            out.begin_block(test)
            self._block(loop.test)
            out.branch(self._scalar(loop.test.results[0]), body, done, then=body)
            self._trip(loop)
        out.lines += [f"br label %{test}, !llvm.loop {out.use('!0', _ALIGNED_LOOP)}", f"{done}:"]

    def _outline(self, steps: tuple[Step, ...]) -> None:
        """As a function of their own, which works on copies of what is on its caller's stack."""
        touches, inner = count_touches(steps, self.program), copy.copy(self)
        inner._start_with_context(self._out.module, (x for x in touches if not x.is_swapped))
        out, given = inner._out, Register("ptr", 1, "%given")
        on_stack = (x for x in touches if x.space is MemorySpace.STACK and x.nbytes)
        copied = [x for x in on_stack if touches[x] < self._touches[x]]
        passed = copied + [x for x in touches if x.is_swapped]
        theirs = {buffer: out.load_pointer(given, at) for at, buffer in enumerate(passed)}
        inner._pointers = theirs | inner._pointers
        for x in copied:
            tasks.emit_copy(out, inner._pointers[x], theirs[x], literal("i64", x.nbytes))
        room = _INLINED_LINES if self._is_in_loop else max(_INLINED_OUTSIDE_LOOPS, 1)
        inner._is_in_loop, inner._inlines_until = self._is_in_loop, len(out.lines) + room
        inner._block(Block(steps, ()))
        for x in copied:
            tasks.emit_copy(out, theirs[x], inner._pointers[x], literal("i64", x.nbytes))
        out.add("ret i32 0")
        self.scratch_bytes = max(self.scratch_bytes, inner.scratch_bytes)
        name = out.define("i32", [_CONTEXT, _BUFFERS, ARENA, given], f"noinline {WIDE_VECTORS}")
        pointers = self._pointer_array([self._pointers[buffer] for buffer in passed])
        self._entry_poller.call(name, [_CONTEXT, _BUFFERS, ARENA, pointers], safepoints.LONG // 16)

    def _branch(self, branch: Branch) -> None:
        out = self._out
        done, *labels = (out.fresh("b") for _ in range(len(branch.arms) + 1))
        index = out.int_cast(self._scalar(branch.index), "i32", is_signed=False)
        cases = " ".join(f"i32 {n}, label %{label}" for n, label in enumerate(labels[:-1]))
        out.add(f"switch {index}, label %{labels[-1]} [{cases}]")
        for label, arm in zip(labels, branch.arms):
            out.add(f"{label}:")
            self._block(arm)
            out.add(f"br label %{done}")
        out.add(f"{done}:")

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
        out, op, pointers = self._out, call.op, [*map(self._pointer, call.arguments)]
        if isinstance(op, ops.ForeignCall | ops.Routine):
            self._drive(call, op, pointers)
        elif isinstance(op, ops.HostCall):
            self._call_host(op.function, pointers)
        elif isinstance(op, ops.FftColumns):
            from tensorweld.backends.cpu.fourier import fft_function

            instrument = self._instrument(call, "the tensor", op.re.size)
            function, nbytes = fft_function(out.module, op.re.type, instrument)
            self.scratch_bytes = max(self.scratch_bytes, nbytes + -nbytes % abi.ALIGNMENT)
            self._launch(function, pointers, is_threaded=op.re.size >= _THREADED_FFT)
        elif size := op.keys[0].size:
            from tensorweld.backends.cpu.sorting import sort_function

            dtypes, length = [key.dtype for key in op.keys], op.keys[0].shape[-1]
            instrument = self._instrument(call, "a row of the tensor", length)
            function, nbytes = sort_function(
                out.module, dtypes, size // length, length, op.keep, instrument
            )
            self.scratch_bytes = max(self.scratch_bytes, nbytes + -nbytes % abi.ALIGNMENT)
            self._launch(function, pointers, is_threaded=size >= _THREADED_SORT)
