"""Functions that do a range of a step's tasks, in the form that the thread pool calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorweld.backends.cpu import safepoints
from tensorweld.backends.cpu.nests import NestEmitter
from tensorweld.backends.cpu.sorting import Routine
from tensorweld.backends.cpu.text import FunctionText, ModuleText, Register, joined, literal
from tensorweld.ir.loops import Tasks
from tensorweld.ir.scalars import Tensor

_ARGUMENTS = Register("ptr", 1, "%arguments")
_BEGIN, _END, _THREAD = (Register("i64", 1, name) for name in ("%begin", "%end", "%thread"))
SCRATCH_BYTES = "@scratch_bytes"
"""A constant: how far apart the threads' scratch areas lie."""
COPIED_BY_A_TASK = 1 << 16
_COPIED_BETWEEN_SAFEPOINTS = 1 << 26
"""Enough for memcpy to choose non-temporal stores."""

Nests = Callable[[FunctionText, Callable[[Tensor], Register]], NestEmitter]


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


def define(out: FunctionText, count: int) -> TaskFunction:
    out.add("ret void")
    function, params = TaskFunction("", count, out.work), [_ARGUMENTS, _BEGIN, _END, _THREAD]
    if function.is_cancellable:
        out.module.include(safepoints.IS_CANCELLED)
        params.append(safepoints.RUNNER)
    signature = f'({joined(params)}) noinline nounwind "min-legal-vector-width"="512" '
    text = signature + out.body(function.is_cancellable)
    return function._replace(name=out.module.name_for("define internal void ", text))


def buffers_of(out: FunctionText, count: int) -> list[Register]:
    return [out.load_pointer(_ARGUMENTS, n + 1) for n in range(count)]


@contextmanager
def counting(out: FunctionText, trips: int, over_tasks: bool = False) -> Iterator[Register]:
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


def first_scratch(out: FunctionText) -> Register:
    return out.load_pointer(_ARGUMENTS)


def own_scratch(out: FunctionText) -> Register:
    spacing = out.compute("i64", 1, f"load i64, ptr {SCRATCH_BYTES}")
    return out.address(first_scratch(out), "i8", out.binary("mul", spacing, _THREAD))


def kernel_function(
    module: ModuleText,
    tasks: Tasks,
    buffers: Sequence[Tensor],
    scratch: dict[Tensor, int],
    nests: Nests,
) -> TaskFunction:
    out = FunctionText(module)
    pointers = dict(zip(buffers, buffers_of(out, len(buffers))))
    if scratch:
        own = own_scratch(out)
        pointers.update({tensor: out.address(own, "i8", at) for tensor, at in scratch.items()})
    nests(out, pointers.__getitem__).run_tasks(tasks, _BEGIN, _END)
    return define(out, tasks.task.hi + 1)


def emit_copy(out: FunctionText, destination: Register, source: Register, nbytes: Register) -> None:
    not_volatile = Register("i1", 1, "false")
    out.call("void", 1, "llvm.memcpy.p0.p0.i64", [destination, source, nbytes, not_volatile])


def copy_function(module: ModuleText, nbytes: int) -> TaskFunction:
    out, work = FunctionText(module), nbytes // safepoints.BYTES_IN_AN_INSTRUCTION
    chunk = COPIED_BY_A_TASK if work <= safepoints.LONG else _COPIED_BETWEEN_SAFEPOINTS
    count = -(-nbytes // chunk)

    def copy(begin: Register, end: Register, chunks: int) -> None:
        first, last = (out.binary("mul", bound, chunk) for bound in (begin, end))
        last = out.intrinsic("umin", last, literal("i64", nbytes))
        destination, source = (
            out.address(out.load_pointer(_ARGUMENTS, n), "i8", first) for n in (1, 2)
        )
        emit_copy(out, destination, source, out.binary("sub", last, first))
        out.extra_work += work * chunks // count

    if work <= safepoints.LONG:
        copy(_BEGIN, _END, count)
    else:
        with counting(out, count, over_tasks=True) as task:
            copy(task, out.binary("add", task, 1), 1)
    return define(out, count)


def row_function(
    module: ModuleText, routine: Routine, row_bytes: Sequence[int], rows: int, is_checked: bool
) -> TaskFunction:
    """Calls a routine with a row of each buffer, then scratch and, if it is checked, thread 0's."""
    out = FunctionText(module)
    buffers, scratch = buffers_of(out, len(row_bytes)), own_scratch(out)
    with counting(out, rows, over_tasks=True) as row:
        offsets = [out.binary("mul", row, nbytes) for nbytes in row_bytes]
        starts = [out.address(buffer, "i8", offset) for buffer, offset in zip(buffers, offsets)]
        arguments = [*starts, scratch]
        arguments += [safepoints.RUNNER] if routine.work > safepoints.LONG else []
        arguments += [first_scratch(out)] if is_checked else []
        out.add(f"call void @{routine.name}({joined(arguments)})")
        out.extra_work += routine.work
    return define(out, rows)
