"""One run of a program: its arena, its floating-point mode and the context that it is given."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int64, c_void_p
from signal import SIGINT
from typing import Any

from tensorweld.runtime.abi import ContextSlot
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.native.arenas import (
    Arenas,
    acquire_arena,
    prefer_huge_pages,
    release_arena,
)
from tensorweld.runtime.native.pool import Job, Pool, nanoseconds, run_job
from tensorweld.runtime.native.primitives import (
    Words,
    enter_float_mode,
    float_mode_for,
    int32,
    libc,
    stack,
    view,
)
from tensorweld.runtime.native.signals import (
    PollState,
    a_handler_raised,
    count_interrupt,
    grace_is_over,
    is_due,
    signals,
)
from tensorweld.runtime.native.throttling import Throttle, note_trip

# The statuses that stand for no recorded exception.
OUT_OF_MEMORY = -1
INTERRUPTED = -2
STOPPED = -4
"""By a signal, whose exception Python raises by itself."""

ORDINARY_FLOAT_MODE = float_mode_for(host_machine(), flush_subnormals=False)
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA = object.__basicsize__  # NumPy's ABI puts the data pointer first


class ProcessState(Structure):
    """What all programs of a process share."""

    _fields_ = (("pool", Pool), ("arenas", Arenas))


class ExecutionContext(Structure):
    """A program's context. All runs use the same one: they change only `throttle`, a mere hint."""

    _fields_ = (
        *((slot.name.lower(), c_void_p) for slot in sorted(ContextSlot)),
        ("run", c_void_p),
        ("main", c_void_p),
        ("shared", POINTER(ProcessState)),
        ("threads", c_int64),
        ("arena_bytes", c_int64),
        ("float_mode", c_int64),
        ("buffer_count", c_int64),
        ("fresh_bytes", POINTER(c_int64)),  # of each buffer that is a new result, else 0
        ("call_host_function", c_void_p),
        ("host_functions", c_void_p),
        ("throttle", c_void_p),  # of the loop that is running
    )


def run(program: ExecutionContext, buffers: Words) -> int:
    arena = 0
    if program.arena_bytes:
        arena = acquire_arena(program.shared.arenas, program.arena_bytes)
        if not arena:
            return OUT_OF_MEMORY
    for index in range(program.buffer_count):
        if program.fresh_bytes[index]:
            prefer_huge_pages(buffers[index], program.fresh_bytes[index])
    callers_mode = enter_float_mode(program.float_mode)
    status: int = int32(program.main(program, buffers, arena))
    enter_float_mode(callers_mode)
    if status:
        program.throttle = 0
    if arena:
        release_arena(program.shared.arenas, arena)
    return status


def run_on_arrays(program: ExecutionContext, array_tuple: int) -> int:
    """`run` on a tuple of NumPy arrays. Asking Python for their addresses costs far more."""
    buffers = stack(c_int64, program.buffer_count)
    arrays = view(Words, array_tuple + TUPLE_ITEMS)
    for index in range(program.buffer_count):
        buffers[index] = view(Words, arrays[index] + ARRAY_DATA)[0]
    return run(program, buffers)


def parallel(program: ExecutionContext, task: Any, arguments: int, count: int) -> None:
    job = stack(Job)
    job.pool = program.shared.pool
    job.threads = throttled_threads(program)
    job.task = task
    job.arguments = arguments
    job.count = count
    job.while_waiting = 0
    run_job(job)


def throttled_threads(program: ExecutionContext) -> int:
    threads: int = program.threads
    address = program.throttle
    if not address:
        return threads
    throttle = view(Throttle, address)
    throttle.jobs += 1
    fewer: int = threads >> throttle.shift
    # An OpenMP team that changes size is rebuilt.
    return threads if fewer > 1 and program.shared.pool.team_owner else fewer


def start_trip(program: ExecutionContext, address: int) -> None:
    if program.threads < 2:
        return
    if address:
        throttle = view(Throttle, address)
        now = nanoseconds()
        if program.throttle == address:
            note_trip(throttle, now - throttle.began, program.threads)
        throttle.began = now
        throttle.jobs = 0
    program.throttle = address


def poll(program: ExecutionContext, poll_state: PollState) -> int:
    if not is_due(poll_state):
        return 0
    if libc.PyGILState_GetThisThreadState():
        status = handle_signals()
        if not status and signals.watched_runs[0]:
            status = call_python(signals.check_cancelled, signals.owner, 0, 0)
        return status
    if poll_state.polls == 1 and libc.PyOS_getsig(SIGINT) != count_interrupt:
        call_python(signals.start_counting, signals.owner, 0, 0)
    return STOPPED if grace_is_over(poll_state) else 0


def handle_signals() -> int:
    mode = enter_float_mode(ORDINARY_FLOAT_MODE)
    raised = a_handler_raised()
    enter_float_mode(mode)
    return STOPPED if raised else 0


class CancellableJob(Structure):
    """A job whose tasks all return early once a poll has given a status."""

    _fields_ = tuple(
        (name, c_int64) for name in ("program", "poll_state", "task", "arguments", "status")
    )


class CancellationToken(Structure):
    """One thread's part in a cancellable job."""

    _fields_ = (("safepoint", c_void_p), ("job", POINTER(CancellableJob)), ("thread", c_int64))


def run_cancellable(
    program: ExecutionContext,
    poll_state: PollState,
    task: int,
    arguments: int,
    count: int,
    is_threaded: int,
) -> int:
    cancellable = stack(CancellableJob)
    cancellable.program = program
    cancellable.poll_state = poll_state
    cancellable.task = task
    cancellable.arguments = arguments
    cancellable.status = program.poll(program, poll_state)
    job = stack(Job)
    job.pool = program.shared.pool
    job.threads = program.threads if is_threaded else 1
    job.task = cancellable_task
    job.arguments = cancellable
    job.count = count
    job.while_waiting = poll_job
    run_job(job)
    status: int = cancellable.status
    return status


def cancellable_task(job: CancellableJob, begin: int, end: int, thread: int) -> None:
    token = stack(CancellationToken)
    token.safepoint = safepoint
    token.job = job
    token.thread = thread
    if not safepoint(token):
        job.task(job.arguments, begin, end, thread, token)


def safepoint(token: CancellationToken) -> int:
    """Only the caller's thread can run Python's handlers. The others learn the outcome from it."""
    if not token.thread:
        poll_job(token.job)
    status: int = token.job.status
    return status


def poll_job(job: CancellableJob) -> None:
    if not job.status:
        job.status = view(ExecutionContext, job.program).poll(job.program, job.poll_state)


def host_call(program: ExecutionContext, index: int, buffers: int) -> int:
    lock = int32(libc.PyGILState_Ensure())
    status = handle_signals()  # first, because ctypes swallows what is raised on the way in
    if not status:
        status = call_python(program.call_host_function, program.host_functions, index, buffers)
    libc.PyGILState_Release(lock)
    return status


def call_python(callback: Any, first: int, second: int, third: int) -> int:
    """Run a `host_calls.python_callback` with subnormals as Python expects, and give its status."""
    status: Words = stack(c_int64)
    status[0] = INTERRUPTED  # a signal may end a callback before its first statement
    mode = enter_float_mode(ORDINARY_FLOAT_MODE)
    callback(status, first, second, third)
    enter_float_mode(mode)
    outcome: int = status[0]
    return outcome
