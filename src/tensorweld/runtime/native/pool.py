"""The work-stealing thread pool.

A job is cut into chunks, and each thread's queue gets a contiguous range of them. A queue is one
cache line, on which its owner spins. Anyone takes chunks from it by a compare-and-swap, the owner
from the front and thieves from the back, and reads the rest of the line only afterwards: the job
cannot end while taken chunks are unfinished, so what it reads belongs to them, however late it
came. The caller therefore waits only for chunks that have been taken, never for a thread.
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

CHUNKS_PER_QUEUE = 16
STACK_BYTES = 16 << 20
LINE_BYTES = 128  # processors fetch 64-byte lines in pairs
PTHREAD_OBJECT_BYTES = 64  # the largest mutex, condition or attribute set of Linux and macOS

# A waiting thread spins, then offers its core to others, then sleeps.
SPINS_PER_CHECK = 32
SPIN_NS = 50_000
YIELD_NS = 1_000_000
NAP_US = 50
MOVE_NS = 10_000_000
# Before it steals, which moves the work away from its data, a thread gives the owner this long.
PATIENCE_NS = 4_000

# A queue's state packs the job's number of threads, and the first and the end of the chunks left.
FIELD_BITS = 16
FIELD = (1 << FIELD_BITS) - 1
# It also says if the job is an OpenMP team's. A worker that still spins must leave that alone,
# since it has the number, and so the scratch, of one of the team's threads.
FOR_TEAM = 1 << 3 * FIELD_BITS


class WorkQueue(Structure):
    _fields_ = (
        ("state", c_int64),
        ("unfinished", c_int64),
        ("task", c_void_p),
        ("arguments", c_void_p),
        ("count", c_int64),
        ("chunks", c_int64),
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
        ("team_owner", c_int64),  # a thread whose jobs run on its OpenMP team, and on no worker
        ("gomp_parallel", c_void_p),
        ("omp_get_thread_num", c_void_p),
        ("_", padding(LINE_BYTES - 5 * 8)),
        ("queues", WorkQueue * MAX_THREADS),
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
    if pool.team_owner and pool.team_owner == libc.pthread_self():
        distribute(job, threads, FOR_TEAM)
        pool.gomp_parallel(help_with, job, job.threads, 0)  # A team that changes size is rebuilt.
        pool.busy = 0
        return
    while pool.started + 1 < threads and start_worker(pool, pool.started + 1):
        pool.started += 1
    threads = min(threads, pool.started + 1)
    distribute(job, threads, 0)
    wake_children(pool, 0, threads)
    drain(pool, 0, 0, 0)
    finished = nanoseconds()
    for owner in range(threads):
        while pool.queues[owner].unfinished and nanoseconds() - finished < PATIENCE_NS:
            relax()
        drain(pool, owner, 0, 0)
    for owner in range(threads):
        await_queue(job, pool.queues[owner])
    pool.busy = 0


def help_with(job: Job) -> None:
    """One thread's part in a job that runs as an OpenMP parallel region."""
    pool: Pool = job.pool
    thread = int32(pool.omp_get_thread_num())
    threads = min(job.threads, job.count)
    mode = float_mode()
    for step in range(threads):
        drain(pool, (thread + step) % threads, thread, FOR_TEAM)
    enter_float_mode(mode)
    if job.while_waiting and not thread:
        for owner in range(threads):
            await_queue(job, pool.queues[owner])


def distribute(job: Job, threads: int, team: int) -> None:
    chunks = min(job.count, threads * CHUNKS_PER_QUEUE)
    mode = float_mode()
    core = current_core()
    end = chunks
    for filled in range(threads):
        owner = (
            threads - 1 - filled
        )  # backwards, so that a thread finds its children's queues filled
        first = owner * chunks // threads
        queue = job.pool.queues[owner]
        queue.unfinished = end - first
        queue.task = job.task
        queue.arguments = job.arguments
        queue.count = job.count
        queue.chunks = chunks
        queue.float_mode = mode
        queue.caller_core = core
        queue.state = team | (threads << FIELD_BITS | first) << FIELD_BITS | end
        end = first


def chunks_left(state: int, team: int) -> int:
    """For a thread of the team, if that is `FOR_TEAM`, or else for one of the pool."""
    if state & FOR_TEAM != team:
        return 0
    return (state & FIELD) - (state >> FIELD_BITS & FIELD)


def thread_count(state: int) -> int:
    return state >> 2 * FIELD_BITS & FIELD


def drain(pool: Pool, owner: int, thread: int, team: int) -> None:
    """Run what is left of a queue, half of it at a time so that others can take the rest."""
    queue = pool.queues[owner]
    finished = 0
    state = queue.state
    while chunks_left(state, team) and thread < thread_count(state):
        taken = (chunks_left(state, team) + 1) >> 1
        first = state >> FIELD_BITS & FIELD if thread == owner else (state & FIELD) - taken
        rest = state + (taken << FIELD_BITS) if thread == owner else state - taken
        if compare_exchange(ref(queue.state), state, rest):
            if thread and not finished:
                enter_float_mode(queue.float_mode)
            begin = first * queue.count // queue.chunks
            end = (first + taken) * queue.count // queue.chunks
            queue.task(queue.arguments, begin, end, thread)
            finished += taken
        state = queue.state
    if finished:
        fetch_add(ref(queue.unfinished), -finished)


def await_queue(job: Job, queue: WorkQueue) -> None:
    waiting = stack(Waiting)
    waiting.spins = 0
    while queue.unfinished:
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
    queue = pool.queues[thread]
    waiting = stack(Waiting)
    waiting.spins = 0
    threads = 0
    victim = thread
    moved = 0
    finished = 0
    while True:
        if not waiting.spins % SPINS_PER_CHECK:
            moved = avoid_core(queue.caller_core, moved)
        state = queue.state
        if chunks_left(state, 0):
            threads = thread_count(state)
            wake_children(pool, thread, threads)
            drain(pool, thread, thread, 0)
            victim = (thread + 1) % threads
            waiting.spins = 0
            finished = nanoseconds()
        elif victim != thread and nanoseconds() - finished < PATIENCE_NS:
            relax()
        elif victim != thread:  # one at a time, as a new queue comes before stealing
            drain(pool, victim, thread, 0)
            victim = (victim + 1) % threads
        elif not keep_waiting(waiting):
            sleep_until_woken(worker, queue)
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


def sleep_until_woken(worker: Worker, queue: WorkQueue) -> None:
    libc.pthread_mutex_lock(worker.mutex)
    worker.asleep = True
    fence()
    while worker.asleep and not chunks_left(queue.state, 0):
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
