"""The contract between generated code and the runtime.

A program is one function, which returns 0 or else the status that the runtime gave it:

    i32 @tensorweld_main(ptr context, ptr buffers, ptr arena)

`buffers` holds a pointer for each parameter and then for each result. Each is row-major, aligned
to its element, and overlaps no buffer that is written. Pointers to empty tensors are never
followed. `arena` is aligned to `ALIGNMENT`; it holds `arena_bytes`, then `scratch_bytes` for each
thread. `context` starts with the pointers in `ContextSlot`, and the runtime owns the rest of it.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.ir.external import ForeignFunction, HostFunction
from tensorweld.ir.types import Array, TensorType

ENTRY = "tensorweld_main"
QUICKLY = "; compile quickly\n"
"""Starts a module that is so seldom run that LLVM should not optimize it."""
ALIGNMENT = 64
POLL_STATE_WORDS = 4
THROTTLE_WORDS = 10


class ContextSlot(IntEnum):
    PARALLEL = 0
    """`void (ptr context, ptr task, ptr arguments, i64 count)` returns once calls of
    `void task(ptr arguments, i64 begin, i64 end, i64 thread)` have covered [0, count).
    The caller is thread 0, and no two running calls have the same thread."""
    HOST_CALL = 1
    """`i32 (ptr context, i64 index, ptr buffers)` runs `host_functions[index]` on its operands'
    and results' buffers, and returns 0 unless it failed."""
    LINKED = 2
    """An array with the address of each of `linked`."""
    POLL = 3
    """`i32 (ptr context, ptr poll_state)` returns 0 unless a signal stops the run. `poll_state`
    points to `POLL_STATE_WORDS` words of this run's own, which start as zeros."""
    RUN_CANCELLABLE = 4
    """`i32 (ptr context, ptr poll_state, ptr task, ptr arguments, i64 count, i64 is_threaded)` is
    `PARALLEL` with the status of a `POLL`. The task takes a last argument, `ptr token`, whose
    first word is `i32 (ptr token)`. It calls that often, and returns unless that gives 0."""
    START_TRIP = 5
    """`void (ptr context, ptr throttle)` comes before each trip of a loop of threaded kernels, and
    with null after it. `throttle` is the loop's `THROTTLE_WORDS` words, which start as zeros."""


@dataclass(frozen=True)
class Stats:
    """Static counts for one compiled program."""

    kernels: int = 0
    allocs: int = 0
    copies: int = 0
    temp_bytes: int = 0
    host_calls: int = 0
    library_calls: int = 0
    """Products and factorizations that a GPU vendor's libraries compute."""


class Literal(NamedTuple):
    array: Array
    name: str | None = None
    """Set for a weight, which is found again by its name and never stored with the code."""


class Prepacked(NamedTuple):
    """The result of one of a program's `initializers` on earlier items of its `data`."""

    initializer: int
    arguments: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class NativeProgram:
    """Generated code and all that is needed to call it. It holds for any number of threads."""

    llvm: str
    param_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    arena_bytes: int = 0
    scratch_bytes: int = 0
    linked: tuple[int | ForeignFunction, ...] = ()
    """A number is a position in `data`."""
    host_functions: tuple[HostFunction, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the donated parameter whose buffer the caller must pass for it."""
    flushes_subnormals: bool = True
    stats: Stats = Stats()
    """`temp_bytes` here leaves out the threads' scratch."""
    partitions: tuple[str, ...] = ()
    """`llvm` as modules that can be compiled apart."""
    objects: tuple[bytes, ...] = ()
    """`llvm` as machine code, once that is made. A program from the disk cache has only this."""
    data: tuple[Literal | Prepacked, ...] = ()
    initializers: tuple[NativeProgram, ...] = ()
    """Programs with one result each, which are run when this one is loaded."""
    source: str | None = None
    """The hash of its graph, if the disk cache finds it by that."""
