"""Estimates a program's speed-up on more threads than this machine may have."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorweld.ir.types import Array
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.native.task_timing import TimedContext, timed_cancellable, timed_parallel
from tensorweld.runtime.process import link
from tensorweld.runtime.program import LoadedProgram

_THREADS = 8, 64
_MOST_ROUNDS = 100
timing_library = link(timed_parallel, timed_cancellable)


@dataclass(frozen=True)
class Estimate:
    threads: int
    speedup: float
    """Over one thread, if cores shared no cache and no bandwidth."""


def estimate_speedups(
    native: NativeProgram, arrays: Sequence[Array], seconds: float, restore: Callable[[], None]
) -> list[Estimate]:
    program, library = LoadedProgram(native, 1), timing_library()
    context, plain = TimedContext(program.record), program.address
    context.program.parallel = library.address(timed_parallel.__name__)
    context.program.run_cancellable = library.address(timed_cancellable.__name__)

    def nanoseconds(threads: int) -> int:
        restore()
        context.threads, context.saved_ns = threads, 0
        program.address = plain if threads == 1 else ctypes.addressof(context)
        start = time.perf_counter_ns()
        program(*arrays)
        return time.perf_counter_ns() - start - int(context.saved_ns)

    nanoseconds(1)
    rounds: list[list[int]] = []
    end = time.perf_counter() + seconds
    while not rounds or (time.perf_counter() < end and len(rounds) < _MOST_ROUNDS):
        rounds.append([nanoseconds(threads) for threads in (1, *_THREADS)])
    alone, *shared = map(statistics.median, zip(*rounds))
    return [Estimate(n, min(alone / each, n)) for n, each in zip(_THREADS, shared)]
