"""`tw_open` and `tw_close`: a saved executable tests its processor, and maps its weights."""

from __future__ import annotations

import mmap
import os
from ctypes import POINTER, Structure, c_char, c_int64

from tensorweld.runtime.host import MAX_THREADS
from tensorweld.runtime.native import c_api
from tensorweld.runtime.native.arenas import MAP_FAILED, unmap_idle_arenas
from tensorweld.runtime.native.c_api import Status
from tensorweld.runtime.native.cores import MASK_WORDS
from tensorweld.runtime.native.entry import ProcessState
from tensorweld.runtime.native.plan import Feature, Plan
from tensorweld.runtime.native.pool import Job, Pool, run_job
from tensorweld.runtime.native.primitives import (
    Intrinsic,
    Words,
    exchange,
    fetch_add,
    int32,
    libc,
    ref,
    stack,
    variable,
    view,
)

PLAN = "@tw.plan"
CHECKED_WORDS = 1 << 17
"""The checksum is a sum over blocks of this many words, so that threads can share it."""
MULTIPLIER = 0x2545F4914F6CDD1D
PATH_BYTES = 8192
POOL_BYTES = ProcessState.pool.size
READING = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
OSXSAVE = 27
EXTENDED_LEAVES = 0x80000000

the_plan = Intrinsic("the_plan", 0, f"ret i64 ptrtoint (ptr {PLAN} to i64)")
is_x86 = Intrinsic("is_x86", 0, "ret i64 1", "ret i64 0")
cpuid = Intrinsic(
    "cpuid",
    3,
    """%leaf = trunc i64 %a to i32
    %subleaf = trunc i64 %b to i32
    %all = call {i32, i32, i32, i32} asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"
        (i32 %leaf, i32 %subleaf)
    %memory = alloca {i32, i32, i32, i32}
    store {i32, i32, i32, i32} %all, ptr %memory
    %p = getelementptr i32, ptr %memory, i64 %c
    %register = load i32, ptr %p
    %r = zext i32 %register to i64
    ret i64 %r""",
    "ret i64 0",
)
saved_state = Intrinsic(
    "saved_state",
    0,
    """%pair = call {i32, i32} asm sideeffect "xgetbv", "={ax},={dx},{cx}"(i32 0)
    %low = extractvalue {i32, i32} %pair, 0
    %r = zext i32 %low to i64
    ret i64 %r""",
    "ret i64 0",
)


class Library(Structure):
    _fields_ = (("state", ProcessState), ("process", c_int64))


library = variable("library", Library)


class Model(Structure):
    _fields_ = (
        ("threads", c_int64),
        ("file", c_int64),
        ("weights", c_int64),
        ("calls", c_int64),
        ("links", POINTER(c_int64)),
        ("idle", POINTER(c_int64)),
    )


class Checksum(Structure):
    _fields_ = (("words", POINTER(c_int64)), ("count", c_int64), ("total", c_int64))


def report(status: Status, code: int, format: int, first: int, second: int) -> int:
    if status:
        libc.snprintf(status.message, c_api.MESSAGE_BYTES, format, first, second)
    return code


def shared_state() -> int:
    """A child process has none of its parent's threads. It starts its own as needed."""
    process = int32(libc.getpid())
    if library.process != process:
        libc.memset(library.state.pool, 0, POOL_BYTES)
        library.process = process
    state: int = library.state
    return state


def bit_of(word: int, bit: int) -> int:
    return word >> bit & 1


def has_feature(feature: Feature) -> int:
    if not is_x86():
        return bit_of(libc.getauxval(feature.leaf), feature.bit)
    if cpuid(feature.leaf & EXTENDED_LEAVES, 0, 0) < feature.leaf:
        return False
    if feature.subleaf and cpuid(feature.leaf, 0, 0) < feature.subleaf:
        return False
    if feature.state and not bit_of(cpuid(1, 0, 2), OSXSAVE):
        return False
    if feature.state and saved_state() & feature.state != feature.state:
        return False
    return bit_of(cpuid(feature.leaf, feature.subleaf, feature.register), feature.bit)


def allowed_cores() -> int:
    mask = stack(c_int64, MASK_WORDS)
    if int32(libc.sched_getaffinity(0, 8 * MASK_WORDS, mask)):
        return 1
    count = 0
    for core in range(64 * MASK_WORDS):
        count += bit_of(mask[core >> 6], core & 63)
    return count


def mixed(state: int, word: int) -> int:
    """A bijection of either argument, so that a change to any one word always shows."""
    product = (state ^ word) * MULTIPLIER
    return product ^ product >> 32 & 0xFFFFFFFF


def sum_blocks(checksum: Checksum, begin: int, end: int, thread: int) -> None:
    for block in range(end - begin):
        first = (begin + block) * CHECKED_WORDS
        words = view(Words, ref(checksum.words[first]))
        a = first + 1
        b = 2
        c = 3
        d = 4
        quads = min(CHECKED_WORDS, checksum.count - first) >> 2
        for quad in range(quads):
            a = mixed(a, words[4 * quad])
            b = mixed(b, words[4 * quad + 1])
            c = mixed(c, words[4 * quad + 2])
            d = mixed(d, words[4 * quad + 3])
        fetch_add(ref(checksum.total), mixed(mixed(mixed(mixed(0, a), b), c), d))


def checksum_of(address: int, size: int, pool: Pool, threads: int) -> int:
    """The size is a multiple of 32."""
    checksum = stack(Checksum)
    checksum.words = address
    checksum.count = size >> 3
    checksum.total = 0
    job = stack(Job)
    job.pool = pool
    job.threads = threads
    job.task = sum_blocks
    job.arguments = checksum
    job.count = (checksum.count + CHECKED_WORDS - 1) // CHECKED_WORDS
    job.while_waiting = 0
    run_job(job)
    total: int = checksum.total
    return total


def check_size(model: Model, status: Status) -> int:
    """A mapping faults past the end of a file that has become shorter."""
    plan = view(Plan, the_plan())
    size = libc.lseek(model.file, 0, os.SEEK_END)
    if size == plan.weight_bytes:
        return c_api.OK
    return report(status, c_api.BAD_FILE, plan.texts.resized, size, 0)


def map_weights(model: Model, folder: int, status: Status) -> int:
    plan = view(Plan, the_plan())
    path = stack(c_char, PATH_BYTES)
    libc.snprintf(path, PATH_BYTES, plan.texts.path, folder)
    model.file = int32(libc.open(path, READING))
    if model.file < 0:
        return report(status, c_api.BAD_FILE, plan.texts.unreadable, path, 0)
    if check_size(model, status):
        return c_api.BAD_FILE
    weights = libc.mmap(0, plan.weight_bytes, mmap.PROT_READ, mmap.MAP_PRIVATE, model.file, 0)
    if weights == MAP_FAILED:
        return report(status, c_api.NO_MEMORY, plan.texts.no_memory, 0, 0)
    model.weights = weights
    pool = view(ProcessState, shared_state()).pool
    if checksum_of(weights, plan.weight_bytes, pool, model.threads) != plan.checksum:
        return report(status, c_api.BAD_FILE, plan.texts.changed, 0, 0)
    for link in range(plan.link_count):
        model.links[link] = weights + plan.links[link]
    return c_api.OK


def tw_open(folder: int, threads: int, opened: Words, status: Status) -> int:
    plan = view(Plan, the_plan())
    opened[0] = 0
    for at in range(plan.feature_count):
        if not has_feature(plan.features[at]):
            return report(status, c_api.BAD_PROCESSOR, plan.features[at].message, 0, 0)
    model = view(Model, libc.calloc(8, MODEL_WORDS + plan.link_count + plan.recycled_count))
    if not model:
        return report(status, c_api.NO_MEMORY, plan.texts.no_memory, 0, 0)
    model.threads = min(threads if threads > 0 else allowed_cores(), MAX_THREADS)
    model.links = model + 8 * MODEL_WORDS
    model.idle = ref(model.links[plan.link_count])
    code = map_weights(model, folder, status)
    if code:
        tw_close(model)
    else:
        opened[0] = model
    return code


def tw_close(model: Model) -> None:
    plan = view(Plan, the_plan())
    if not model:
        return
    for at in range(plan.recycled_count):
        memory = exchange(ref(model.idle[at]), 0)
        if memory:
            libc.munmap(memory, plan.recycled_bytes[at])
    if model.weights:
        libc.munmap(model.weights, plan.weight_bytes)
    if model.file >= 0:
        libc.close(model.file)
    libc.free(model)
    unmap_idle_arenas(library.state.arenas)


MODEL_WORDS = len(Model._fields_)
