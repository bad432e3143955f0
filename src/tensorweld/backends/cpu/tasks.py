"""Functions that do a range of a step's tasks, in the form that the thread pool calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorweld.backends.cpu import safepoints
from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    ModuleBuilder,
    Register,
    literal,
)
from tensorweld.backends.cpu.nests import NestEmitter
from tensorweld.ir.loops import Tasks
from tensorweld.ir.scalars import Tensor

ARGUMENTS = Register("ptr", 1, "%arguments")
_BEGIN, _END, _THREAD = (Register("i64", 1, name) for name in ("%begin", "%end", "%thread"))
_SCRATCH_BYTES = "@scratch_bytes"
COPIED_BY_A_TASK = 1 << 16
_COPIED_BETWEEN_SAFEPOINTS = 1 << 26
"""Enough for memcpy to choose non-temporal stores."""

Nests = Callable[[FunctionBuilder, Callable[[Tensor], Register]], NestEmitter]
Instrument = Callable[[FunctionBuilder, Sequence[Register], int], None]
"""Has a function check its accesses, given its buffers and the bytes of the last: its scratch."""


class TaskFunction(NamedTuple):
    """Its arguments are a pointer to thread 0's scratch, and then its buffers."""

    name: str
    tasks: int
    work: int
    """The instructions that all its tasks execute."""

    @property
    def is_cancellable(self) -> bool:
        """If so, it has safepoints and a last parameter for them."""
        return self.work > safepoints.LONG


def define(out: FunctionBuilder, count: int) -> TaskFunction:
    out.add("ret void")
    function, params = TaskFunction("", count, out.work), [ARGUMENTS, _BEGIN, _END, _THREAD]
    if function.is_cancellable:
        params.append(safepoints.make_cancellable(out))
    # LLVM would leave the stack aligned to 16 bytes, where spilled vectors straddle cache lines.
    attributes = f"noinline nounwind alignstack({out.module.machine.vector_bytes}) {WIDE_VECTORS}"
    return function._replace(name=out.define("void", params, attributes))


def buffers_of(out: FunctionBuilder, count: int) -> list[Register]:
    return [out.load_pointer(ARGUMENTS, n + 1) for n in range(count)]


@contextmanager
def counted_loop(out: FunctionBuilder, trips: int, over_tasks: bool = False) -> Iterator[Register]:
    """A loop that runs at least once: from 0, or over this call's range of `trips` tasks."""
    begin, end = (_BEGIN, _END) if over_tasks else (literal("i64", 0), literal("i64", trips))
    before, each, latch, done = (out.fresh("b") for _ in range(4))
    following = Register("i64", 1, out.fresh())
    out.begin_block(before)
    out.begin_block(each)
    count = out.compute(
        "i64", 1, f"phi i64 [{begin.name}, %{before}], [{following.name}, %{latch}]"
    )
    start = out.work
    yield count
    safepoints.end_trip(out, count, trips, out.work - start)
    out.begin_block(latch)
    out.add(f"{following.name} = add {count}, 1")
    out.branch(out.binary("icmp eq", following, end), done, each, then=done)


def first_scratch(out: FunctionBuilder) -> Register:
    return out.load_pointer(ARGUMENTS)


def define_scratch_bytes(module: ModuleBuilder, nbytes: int) -> None:
    """How far apart the threads' scratch lies. Its users may be compiled before that is known."""
    out = FunctionBuilder(module)
    out.add(f"ret i64 {nbytes}")
    out.define("i64", [], "alwaysinline nounwind", _SCRATCH_BYTES)


def own_scratch(out: FunctionBuilder) -> Register:
    name = out.use(_SCRATCH_BYTES, f"declare i64 {_SCRATCH_BYTES}() nounwind")
    spacing = out.compute("i64", 1, f"call i64 {name}()")
    return out.address(first_scratch(out), "i8", out.binary("mul", spacing, _THREAD))


def kernel_function(
    module: ModuleBuilder,
    tasks: Tasks,
    buffers: Sequence[Tensor],
    scratch: dict[Tensor, int],
    nests: Nests,
) -> TaskFunction:
    out = FunctionBuilder(module)
    pointers = dict(zip(buffers, buffers_of(out, len(buffers))))
    if scratch:
        own = own_scratch(out)
        pointers.update({tensor: out.address(own, "i8", at) for tensor, at in scratch.items()})
    nests(out, pointers.__getitem__).run_tasks(tasks, _BEGIN, _END)
    return define(out, tasks.task.hi + 1)


def emit_copy(
    out: FunctionBuilder, destination: Register, source: Register, nbytes: Register
) -> None:
    not_volatile = Register("i1", 1, "false")
    out.call("void", 1, "llvm.memcpy.p0.p0.i64", [destination, source, nbytes, not_volatile])


def copy_function(module: ModuleBuilder, nbytes: int) -> TaskFunction:
    out, work = FunctionBuilder(module), nbytes // safepoints.BYTES_IN_AN_INSTRUCTION
    chunk = COPIED_BY_A_TASK if work <= safepoints.LONG else _COPIED_BETWEEN_SAFEPOINTS
    count = -(-nbytes // chunk)

    def copy(begin: Register, end: Register, chunks: int) -> None:
        first, last = (out.binary("mul", bound, chunk) for bound in (begin, end))
        last = out.intrinsic("umin", last, literal("i64", nbytes))
        destination, source = (
            out.address(out.load_pointer(ARGUMENTS, n), "i8", first) for n in (1, 2)
        )
        emit_copy(out, destination, source, out.binary("sub", last, first))
        out.extra_work += work * chunks // count

    if work <= safepoints.LONG:
        copy(_BEGIN, _END, count)
    else:
        with counted_loop(out, count, over_tasks=True) as task:
            copy(task, out.binary("add", task, 1), 1)
    return define(out, count)
