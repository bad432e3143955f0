"""The thread pool.

A job is cut into units, and each thread is dealt a contiguous share of them. A share is one cache
line, on which its owner spins. Anyone takes units from it by a compare-and-swap, the owner from
the front and thieves from the back, and reads the rest of the line only afterwards: the job cannot
end while taken units are unfinished, so what it reads belongs to them, however late it came. The
caller therefore waits only for units that have been taken, never for a thread.
"""

from __future__ import annotations

import time
from ctypes import POINTER, Structure, c_int64, c_void_p

from tensorweld.runtime.host import MAX_THREADS
from tensorweld.runtime.native.cores import current_core, leave_core
from tensorweld.runtime.native.primitives import (
    compare_exchange,
    enter_float_mode,
    fence,
    fetch_add,
    float_mode,
    int32,
    libc,
    padding,
    ref,
    relax,
    stack,
    view,
)

UNITS_PER_SHARE = 16
STACK_BYTES = 16 << 20
LINE_BYTES = 128  # processors fetch 64-byte lines in pairs
PTHREAD_OBJECT_BYTES = 64  # the largest mutex, condition or attribute set of Linux and macOS

# A waiting thread spins, then offers its core to others, then sleeps.
SPINS_PER_CHECK = 32
SPIN_NS = 50_000
YIELD_NS = 1_000_000
NAP_US = 50
MOVE_NS = 10_000_000

# A share's state packs the job's number of threads, and the first and the end of the units left.
FIELD_BITS = 16
FIELD = (1 << FIELD_BITS) - 1


class Share(Structure):
    _fields_ = (
        ("state", c_int64),
        ("unfinished", c_int64),
        ("task", c_void_p),
        ("arguments", c_void_p),
        ("count", c_int64),
        ("units", c_int64),
        ("float_mode", c_int64),
        ("caller_core", c_int64),
        ("_", padding(LINE_BYTES - 8 * 8)),
    )


class Worker(Structure):
    _fields_ = (
        ("asleep", c_int64),
        ("pool", c_void_p),
        ("thread", c_int64),
        ("mutex", padding(PTHREAD_OBJECT_BYTES)),
        ("woken", padding(PTHREAD_OBJECT_BYTES)),
    )


class Pool(Structure):
    """All zeros is a pool that has started no thread. Thread 0 is whoever holds `busy`."""

    _fields_ = (
        ("busy", c_int64),
        ("started", c_int64),
        ("_", padding(LINE_BYTES - 2 * 8)),
        ("shares", Share * MAX_THREADS),
        ("workers", Worker * MAX_THREADS),
    )


class Job(Structure):
    _fields_ = (
        ("pool", POINTER(Pool)),
        ("threads", c_int64),
        ("task", c_void_p),
        ("arguments", c_void_p),
        ("count", c_int64),
        ("while_waiting", c_void_p),  # if set, the caller runs it on `arguments` between its naps
    )


def run_job(job: Job) -> None:
    pool: Pool = job.pool
    threads = min(job.threads, job.count)
    if threads < 2 or not compare_exchange(ref(pool.busy), 0, 1):
        if job.count > 0:
            job.task(job.arguments, 0, job.count, 0)
        return
    while pool.started + 1 < threads and start_worker(pool, pool.started + 1):
        pool.started += 1
    threads = min(threads, pool.started + 1)
    deal(job, threads)
    wake_children(pool, 0, threads)
    for owner in range(threads):
        drain(pool, owner, 0)
    for owner in range(threads):
        await_share(job, pool.shares[owner])
    pool.busy = 0


def deal(job: Job, threads: int) -> None:
    units = min(job.count, threads * UNITS_PER_SHARE)
    mode = float_mode()
    core = current_core()
    end = units
    for dealt in range(threads):
        owner = threads - 1 - dealt  # backwards, so that a thread finds its children's shares dealt
        first = owner * units // threads
        share = job.pool.shares[owner]
        share.unfinished = end - first
        share.task = job.task
        share.arguments = job.arguments
        share.count = job.count
        share.units = units
        share.float_mode = mode
        share.caller_core = core
        share.state = (threads << FIELD_BITS | first) << FIELD_BITS | end
        end = first


def units_left(state: int) -> int:
    return (state & FIELD) - (state >> FIELD_BITS & FIELD)


def thread_count(state: int) -> int:
    return state >> 2 * FIELD_BITS


def drain(pool: Pool, owner: int, thread: int) -> None:
    """Run what is left of a share, half of it at a time so that others can take the rest."""
    share = pool.shares[owner]
    finished = 0
    state = share.state
    while units_left(state) and thread < thread_count(state):
        taken = (units_left(state) + 1) >> 1
        first = state >> FIELD_BITS & FIELD if thread == owner else (state & FIELD) - taken
        rest = state + (taken << FIELD_BITS) if thread == owner else state - taken
        if compare_exchange(ref(share.state), state, rest):
            if thread and not finished:
                enter_float_mode(share.float_mode)
            begin = first * share.count // share.units
            end = (first + taken) * share.count // share.units
            share.task(share.arguments, begin, end, thread)
            finished += taken
        state = share.state
    if finished:
        fetch_add(ref(share.unfinished), -finished)


def await_share(job: Job, share: Share) -> None:
    waiting = stack(Waiting)
    waiting.spins = 0
    while share.unfinished:
        if not keep_waiting(waiting):
            libc.usleep(NAP_US)
            if job.while_waiting:
                job.while_waiting(job.arguments)


def start_worker(pool: Pool, thread: int) -> bool:
    worker = pool.workers[thread]
    worker.pool = pool
    worker.thread = thread
    libc.pthread_mutex_init(worker.mutex, 0)
    libc.pthread_cond_init(worker.woken, 0)
    attributes = stack(c_int64, PTHREAD_OBJECT_BYTES // 8)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, STACK_BYTES)
    failed = int32(libc.pthread_create(stack(c_void_p), attributes, work, worker))
    libc.pthread_attr_destroy(attributes)
    return not failed


def work(worker: Worker) -> None:
    pool = view(Pool, worker.pool)
    thread = worker.thread
    share = pool.shares[thread]
    waiting = stack(Waiting)
    waiting.spins = 0
    threads = 0
    victim = thread
    moved = 0
    while True:
        if not waiting.spins % SPINS_PER_CHECK:
            moved = avoid_core(share.caller_core, moved)
        state = share.state
        if units_left(state):
            threads = thread_count(state)
            wake_children(pool, thread, threads)
            drain(pool, thread, thread)
            victim = (thread + 1) % threads
            waiting.spins = 0
        elif victim != thread:  # one at a time, as a new share comes before stealing
            drain(pool, victim, thread)
            victim = (victim + 1) % threads
        elif not keep_waiting(waiting):
            sleep_until_woken(worker, share)
            waiting.spins = 0


def avoid_core(core: int, moved: int) -> int:
    """Returns when the thread last moved: seldom, as on a full machine moving gains nothing."""
    if core < 0 or current_core() != core or nanoseconds() - moved < MOVE_NS:
        return moved
    leave_core(core)
    return nanoseconds()


def nanoseconds() -> int:
    clock = stack(c_int64, 2)
    libc.clock_gettime(time.CLOCK_MONOTONIC, clock)
    now: int = clock[0] * 1_000_000_000 + clock[1]
    return now


def sleep_until_woken(worker: Worker, share: Share) -> None:
    libc.pthread_mutex_lock(worker.mutex)
    worker.asleep = True
    fence()
    while worker.asleep and not units_left(share.state):
        libc.pthread_cond_wait(worker.woken, worker.mutex)
    worker.asleep = False
    libc.pthread_mutex_unlock(worker.mutex)


def wake_children(pool: Pool, thread: int, threads: int) -> None:
    """Threads wake each other along a binary tree, so that none makes many system calls."""
    for branch in range(min(2, threads - 2 * thread - 1)):
        worker = pool.workers[2 * thread + 1 + branch]
        fence()
        if worker.asleep:
            libc.pthread_mutex_lock(worker.mutex)
            worker.asleep = False
            libc.pthread_mutex_unlock(worker.mutex)
            libc.pthread_cond_signal(worker.woken)


class Waiting(Structure):
    _fields_ = (("spins", c_int64), ("since", c_int64))


def keep_waiting(waiting: Waiting) -> bool:
    """Pass a moment. False means that the wait has been so long that it is better to sleep."""
    relax()
    waiting.spins += 1
    if waiting.spins % SPINS_PER_CHECK:
        return True
    now = nanoseconds()
    if waiting.spins == SPINS_PER_CHECK:
        waiting.since = now
    waited: int = now - waiting.since
    if waited > SPIN_NS:
        libc.sched_yield()
    return waited < YIELD_NS
