"""Steps as the body of an LLVM function: control flow, small kernels, and calls to the rest."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensorweld.backends.cpu import tasks
from tensorweld.backends.cpu.builder import (
    FunctionBuilder,
    ModuleBuilder,
    Register,
    literal,
    memory_type,
)
from tensorweld.backends.cpu.nests import NestEmitter
from tensorweld.backends.cpu.polling import Poller
from tensorweld.ir import ops
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.machine import Machine
from tensorweld.ir.opt_bisect import is_bisecting
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Call, Kernel, Loop, Step
from tensorweld.memory.arena import place_scratch
from tensorweld.memory.bufferize import Bufferized
from tensorweld.memory.buffers import Buffer, Copy, MemorySpace, Swap
from tensorweld.memory.in_place import skipping_unchanged
from tensorweld.runtime import abi
from tensorweld.schedule.tasks import SharedStages, task_count, to_tasks

_INLINED_POINTS, _IN_REGISTERS, _INLINED_WORK = 512, 64, 8192
_INLINED_LINES = 10_000
"""In one loop's body. Further kernels are called, since LLVM is quadratic in a function's size."""
_INLINED_OUTSIDE_LOOPS = 2000
_LONGEST_FUNCTION = 3 * _INLINED_LINES
_LINES_IN_A_BLOCK = 2000
_LARGEST_LENT = 32
_THREADED_FFT = 4096
_THREADED_SORT = 2048
# A tight loop that straddles two lines of the instruction cache can take twice as long.
_ALIGNED_LOOP = '!0 = distinct !{!0, !{!"llvm.loop.align", i32 64}}'


def _is_large(kernel: Kernel) -> bool:
    """A function is shared by equal kernels, and compiled while the rest is emitted."""
    points = max(stage.points for stage in kernel.stages)
    hides_a_call = points > _IN_REGISTERS and sum(x.work for x in kernel.stages) > _INLINED_WORK
    return bool(kernel.tile_counts) or points > _INLINED_POINTS or hides_a_call


def _is_threaded(step: Step) -> bool:
    return isinstance(step, Kernel) and step.is_threaded


def _launches_alike(loop: Loop) -> bool:
    """Whether every trip has the same threaded kernels, so that the times of trips compare."""
    steps = loop.test.steps + loop.body.steps
    nested = (x for step in steps for block in step.blocks for x in block.all_steps())
    return any(map(_is_threaded, steps)) and not any(map(_is_threaded, nested))


class SharedCode:
    """What the functions of one program have in common, so that equal code is emitted once."""

    def __init__(self, program: Bufferized, machine: Machine) -> None:
        self.program, self.machine, self.module = program, machine, ModuleBuilder(machine)
        self.functions: dict[tuple[str, tasks.Nests], tasks.TaskFunction] = {}
        self.throttles = itertools.count()
        kernels = (step for step in program.main.all_steps() if isinstance(step, Kernel))
        emitted = {fingerprint(x).key if _is_large(x) else x: x for x in kernels}
        self.stages = None if is_bisecting() else SharedStages(emitted.values())


class StepEmitter(ABC):
    """Emits one function. A subclass locates its buffers, and then calls `_start_function`."""

    _context: Register | None = None
    """The runtime's, which has the thread pool. A task has none, and runs its kernels itself."""

    def __init__(self, code: SharedCode) -> None:
        self._code, self.program, self.machine = code, code.program, code.machine
        self._out = FunctionBuilder(code.module)
        self._pointers: dict[Buffer, Register] = {}

    def _start_function(self, parameter: Register, scratch: Register, poller: Poller) -> None:
        """`parameter` is any pointer that is not null."""
        out = self._out
        self._parameter, self._scratch, self._poller = parameter, scratch, poller
        self.scratch_bytes = 0
        self._argument_lists: dict[int, Register] = {}
        self._make_room(is_in_loop=False)
        self._longest = len(out.lines) + _LONGEST_FUNCTION
        self._sizes = NestEmitter(out, self._pointer)
        """For task counts, so that each is computed once in a block."""

    def _locate(self, buffer: Buffer) -> Register:
        """The buffer's memory or, if that changes, a cell that points to it."""
        out, contents = self._out, buffer.tensor.folded
        if not buffer.nbytes:
            return literal("ptr", "null")
        if buffer.space is MemorySpace.STACK:
            alignment = min(1 << (buffer.nbytes - 1).bit_length(), abi.ALIGNMENT)
            return out.alloca(
                f"[{buffer.tensor.size} x {memory_type(buffer.tensor.dtype)}]", alignment
            )
        if buffer.space is MemorySpace.CONSTANT and contents is not None:
            return out.table(contents)
        memory = self._address(buffer)
        if buffer.space is not MemorySpace.ARENA or not buffer.is_swapped:
            return memory
        out.add(f"store {memory}, {(cell := out.alloca('ptr'))}")
        return cell

    @abstractmethod
    def _address(self, buffer: Buffer) -> Register:
        """Of memory that is neither on the stack nor in the code."""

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
        out = self._out
        block_start = len(out.lines)
        outer, self._sizes = self._sizes, NestEmitter(out, self._pointer)
        for step in block.steps:
            if len(out.lines) > block_start + _LINES_IN_A_BLOCK:
                block_start = self._split_block()
            if isinstance(step, Kernel):
                self._kernel(step)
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

    def _make_room(self, is_in_loop: bool) -> None:
        """For kernels in line, from here on."""
        room = _INLINED_LINES if is_in_loop else _INLINED_OUTSIDE_LOOPS
        self._inlines_until, self._is_in_loop = len(self._out.lines) + room, is_in_loop

    @property
    def _has_room(self) -> bool:
        return len(self._out.lines) < min(self._inlines_until, self._longest)

    def _kernel(self, kernel: Kernel) -> None:
        nests, kernel = self._nests(kernel), skipping_unchanged(kernel, self.program.buffer_of)
        shared = self._code.stages if nests is NestEmitter else None
        if self._has_room and not _is_large(kernel):
            emitter, code = nests(self._out, self._pointer), to_tasks(kernel, self.machine, shared)
            emitter.is_cold = not self._is_in_loop
            emitter.run_tasks(code, literal("i64", 0), literal("i64", 1))
            return
        key, tensors, _ = fingerprint(kernel)
        buffers = [tensor for tensor in tensors if tensor not in kernel.scratch]
        if not (function := self._code.functions.get((key, nests))):
            scratch, nbytes = place_scratch(kernel)
            self.scratch_bytes = max(self.scratch_bytes, nbytes)
            code = to_tasks(kernel, self.machine, shared)
            function = tasks.kernel_function(self._out.module, code, buffers, scratch, nests)
            self._code.functions[key, nests] = function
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
        for position in self._prefill(array, pointers, work):
            out.add(f"store {pointers[position]}, {out.address(array, 'ptr', position)}")
        return array

    def _prefill(self, array: Register, pointers: Sequence[Register], work: int) -> Iterable[int]:
        """May fill some of the array in bulk. Gives the positions that are left."""
        return range(len(pointers))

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
        context = self._context
        if function.is_cancellable:
            self._poller.launch(function, arguments, count, is_threaded and context is not None)
            return
        if context and is_threaded and function.tasks > 1:
            pool = out.load_pointer(context, abi.ContextSlot.PARALLEL).name
            out.add(f"call void {pool}({context}, ptr {function.name}, {arguments}, {count})")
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

    def _trip(self, loop: Loop) -> None:
        self._poller.count_trip(loop)
        self._block(loop.body)

    @contextmanager
    def _inlining(self) -> Iterator[None]:
        outer = self._inlines_until, self._is_in_loop
        self._make_room(is_in_loop=True)
        yield
        self._inlines_until, self._is_in_loop = outer

    def _loop(self, loop: Loop) -> None:
        out, is_throttled = self._out, self._context and _launches_alike(loop)
        test, body, done = (out.fresh("b") for _ in range(3))
        with self._inlining():
            out.begin_block(test)
            if is_throttled:
                name = f"@throttle.{next(self._code.throttles)}"
                state = f"internal global [{abi.THROTTLE_WORDS} x i64] zeroinitializer"
                self._start_trip(out.use(name, f"{name} = {state}"))
            self._block(loop.test)
            out.branch(self._scalar(loop.test.results[0]), body, done, then=body)
            self._trip(loop)
        out.lines += [f"br label %{test}, !llvm.loop {out.use('!0', _ALIGNED_LOOP)}", f"{done}:"]
        if is_throttled:
            self._start_trip("null")

    def _start_trip(self, throttle: str) -> None:
        assert self._context
        start = self._out.load_pointer(self._context, abi.ContextSlot.START_TRIP).name
        self._out.add(f"call void {start}({self._context}, ptr {throttle})")

    def _branch(self, branch: Branch) -> None:
        out = self._out
        done, *labels = (out.fresh("b") for _ in range(len(branch.arms) + 1))
        index = out.int_cast(self._scalar(branch.index), "i32", is_signed=False)
        cases = " ".join(f"i32 {n}, label %{label}" for n, label in enumerate(labels[:-1]))
        out.add(f"switch {index}, label %{labels[-1]} [{cases}]")
        for label, arm in zip(labels, branch.arms):
            out.add(f"{label}:")
            self._poller.spend([arm])
            self._block(arm)
            out.add(f"br label %{done}")
        out.add(f"{done}:")

    def _call(self, call: Call) -> None:
        out, op, pointers = self._out, call.op, [*map(self._pointer, call.arguments)]
        assert isinstance(op, ops.FftColumns | ops.SortKeys)
        if isinstance(op, ops.FftColumns):
            from tensorweld.backends.cpu.fourier import fft_function

            instrument = self._instrument(call, "the tensor", op.matrices.size)
            function, nbytes = fft_function(out.module, op, instrument)
            self.scratch_bytes = max(self.scratch_bytes, nbytes + -nbytes % abi.ALIGNMENT)
            self._launch(function, pointers, is_threaded=op.matrices.size >= _THREADED_FFT)
        elif size := op.keys[0].size:
            from tensorweld.backends.cpu.sorting import sort_function

            dtypes, length = [key.dtype for key in op.keys], op.keys[0].shape[-1]
            instrument = self._instrument(call, "a row of the tensor", length)
            function, nbytes = sort_function(
                out.module, dtypes, size // length, length, op.keep, op.spans, instrument
            )
            self.scratch_bytes = max(self.scratch_bytes, nbytes + -nbytes % abi.ALIGNMENT)
            self._launch(function, pointers, is_threaded=size >= _THREADED_SORT)
