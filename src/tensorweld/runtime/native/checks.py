"""What checked code calls before each load and store.

Every byte of a temporary has a shadow byte at a fixed distance, which holds `UNWRITTEN` or the tag
of the buffer that wrote it last.
"""

from __future__ import annotations

from ctypes import Structure, c_int8, c_int64

from tensorweld.runtime.native.primitives import Words, compare_exchange, padding, ref, view

UNWRITTEN = 0
MOST_TAGS = 127
WHOLE = -1
LONGEST_ACCESS = 1 << 14

# What can go wrong.
OUTSIDE = 1
NEVER_WRITTEN = 2
OVERWRITTEN = 3


class AccessInfo(Structure):
    """One instruction. Sizes are in bytes, and `used` counts elements from its address."""

    _fields_ = (
        ("tensor_bytes", c_int64),
        ("element_bytes", c_int64),
        ("shadow", c_int64),  # how far away it is, or 0 if the tensor has none
        ("tag", c_int64),
        ("is_store", c_int64),
        ("touched_bytes", c_int64),
        ("count", c_int64),  # of `used`, or WHOLE for all that it touches
        ("used", Words),
    )


class FaultRecord(Structure):
    """One run's first fault. It lies just below the threads' scratch."""

    _fields_ = (
        ("problem", c_int64),
        ("access", c_int64),
        ("element", c_int64),
        ("accesses", c_int64),
        ("check", c_int64),
        ("check_lanes", c_int64),
        ("unused", padding(16)),
        ("sink", padding(LONGEST_ACCESS)),
    )


def fail(record: FaultRecord, problem: int, access: int, element: int) -> None:
    if compare_exchange(ref(record.problem), 0, problem):
        record.access = access
        record.element = element


def check(record: FaultRecord, number: int, base: int, address: int) -> int:
    """The address to use. After a stray one the kernel goes on, but touches nothing."""
    access = view(AccessInfo, record.accesses + 8 * number)
    size = access.element_bytes
    start = address - base
    if start < 0 or start + access.touched_bytes > access.tensor_bytes:
        stray = start if start < 0 else start + access.touched_bytes - size
        fail(record, OUTSIDE, number, stray // size)
        sink: int = ref(record.sink)
        return sink
    if access.shadow:
        shadow = view(c_int8, address + access.shadow)
        for index in range(access.touched_bytes // size if access.count == WHOLE else access.count):
            at = size * (index if access.count == WHOLE else access.used[index])
            if access.is_store:
                for byte in range(size):
                    shadow[at + byte] = access.tag
            elif shadow[at] != access.tag:
                problem = NEVER_WRITTEN if shadow[at] == UNWRITTEN else OVERWRITTEN
                fail(record, problem, number, (start + at) // size)
    return address


def check_lanes(record: FaultRecord, number: int, base: int, addresses: Words, count: int) -> None:
    for lane in range(count):
        addresses[lane] = check(record, number, base, addresses[lane])
