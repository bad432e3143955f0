"""Stands in for the thread pool: times a job's tasks on one thread, and deals them out to many."""

from __future__ import annotations

from ctypes import Structure, c_int64
from typing import Any

from tensorweld.runtime.native.entry import (
    CancellableJob,
    ExecutionContext,
    cancellable_task,
    run_cancellable,
)
from tensorweld.runtime.native.pool import nanoseconds
from tensorweld.runtime.native.primitives import Words, stack
from tensorweld.runtime.native.signals import PollState

RANGES_PER_THREAD = 4
HANDOVER_NS = 100
"""For each thread in a job: the caller writes a cache line to it, and later reads one back."""


class TimedContext(Structure):
    _fields_ = (("program", ExecutionContext), ("threads", c_int64), ("saved_ns", c_int64))


def timed_parallel(context: TimedContext, task: Any, arguments: int, count: int) -> None:
    """List scheduling: each range of tasks goes to the thread that is free first."""
    threads = min(context.threads, count)
    ranges = min(count, threads * RANGES_PER_THREAD)
    busy: Words = stack(c_int64, context.threads)
    for thread in range(threads):
        busy[thread] = 0
    began = nanoseconds()
    makespan = 0
    for each in range(ranges):
        free = 0
        for thread in range(threads):
            if busy[thread] < busy[free]:
                free = thread
        start = nanoseconds()
        task(arguments, each * count // ranges, (each + 1) * count // ranges, 0)
        busy[free] += nanoseconds() - start
        if busy[free] > makespan:
            makespan = busy[free]
    context.saved_ns += nanoseconds() - began - makespan - threads * HANDOVER_NS


def timed_cancellable(
    context: TimedContext,
    poll_state: PollState,
    task: int,
    arguments: int,
    count: int,
    is_threaded: int,
) -> int:
    if not is_threaded:
        return run_cancellable(context.program, poll_state, task, arguments, count, 0)
    job = stack(CancellableJob)
    job.program = context
    job.poll_state = poll_state
    job.task = task
    job.arguments = arguments
    job.status = 0
    timed_parallel(context, cancellable_task, job, count)
    status: int = job.status
    return status
