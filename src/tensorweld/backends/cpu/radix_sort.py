"""A stable radix sort of one row, the least significant digit first.

Its time is linear in the row's length, and it passes over the bits that hold positions, so it beats
the bitonic sort on long rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from tensorweld.backends.cpu.access import MemRef
from tensorweld.backends.cpu.builder import FunctionBuilder, Register, literal, memory_type
from tensorweld.ir.machine import Machine
from tensorweld.ir.types import U32, U64, DType

_WIDEST_DIGIT, _ENTRIES_IN_A_BUCKET = 11, 8
_PASS_COST = 2
"""To count and move an entry, beside 1 for each key, in steps of a network on 64-bit vectors."""

Loop = Callable[[int], AbstractContextManager[Register]]


class Digit(NamedTuple):
    key: int
    shift: int
    bits: int


def radix_digits(
    machine: Machine, dtypes: Sequence[DType], spans: Sequence[tuple[int, int]], length: int
) -> list[Digit]:
    """In the order of their passes. There are none if a sorting network costs less."""
    widest = min((length // _ENTRIES_IN_A_BUCKET).bit_length(), _WIDEST_DIGIT)
    if not widest or length > U32.limits[1]:
        return []
    digits = []
    for key, (low, high) in reversed([*enumerate(spans)]):
        count = -(-(high - low) // widest)
        edges = [low + (high - low) * n // max(count, 1) for n in range(count + 1)]
        digits += [Digit(key, start, end - start) for start, end in itertools.pairwise(edges)]
    itemsize = max(dtype.itemsize for dtype in dtypes)
    steps = math.log2(length) ** 2 / 2 * len(dtypes) * itemsize / machine.vector_bytes
    has_minimum = len(dtypes) == 1 and (U64 not in dtypes or machine.has_masks)
    network = steps * (0.4 if has_minimum else 1)
    return digits if len(digits) * (_PASS_COST + len(dtypes)) < network else []


def scratch_offsets(dtypes: Sequence[DType], length: int, digits: Sequence[Digit]) -> list[int]:
    """Of a second row for each key, of each digit's counters, and of the end."""
    sizes = [length * x.itemsize for x in dtypes] + [U32.itemsize << x.bits for x in digits]
    return [0, *itertools.accumulate(size + -size % 64 for size in sizes)]


def emit_radix_sort(
    out: FunctionBuilder,
    rows: Sequence[MemRef],
    scratch: Register,
    length: int,
    digits: Sequence[Digit],
    loop: Loop,
) -> None:
    dtypes = [row.dtype for row in rows]
    offsets = scratch_offsets(dtypes, length, digits)
    areas = [
        MemRef(out, out.address(scratch, "i8", offset), dtype)
        for offset, dtype in zip(offsets, [*dtypes, *[U32] * len(digits)])
    ]
    spare, counters = areas[: len(rows)], areas[len(rows) :]

    def at(memory: MemRef, index: Register) -> MemRef:
        return memory._replace(first=out.address(memory.first, memory_type(memory.dtype), index))

    def take_number(counts: MemRef, digit: Digit, entry: Sequence[Register]) -> Register:
        bucket = out.binary("lshr", entry[digit.key], digit.shift)
        cell = at(counts, out.int_cast(out.binary("and", bucket, (1 << digit.bits) - 1), "i64"))
        cell.store([0], out.binary("add", number := cell.load([0]), 1))
        return out.int_cast(number, "i64", is_signed=False)

    def put(targets: Sequence[MemRef], index: Register, entry: Sequence[Register]) -> None:
        for target, word in zip(targets, entry):
            at(target, index).store([0], word)

    for counts, digit in zip(counters, digits):
        with loop(1 << digit.bits) as bucket:
            at(counts, bucket).store([0], literal("i32", 0))
    source, target = (spare, rows) if len(digits) % 2 else (rows, spare)  # to end in the rows
    with loop(length) as index:
        entry = [at(row, index).load([0]) for row in rows]
        for counts, digit in zip(counters, digits):
            take_number(counts, digit, entry)
        if source is spare:
            put(spare, index, entry)
    total = out.alloca("i32")
    for counts, digit in zip(counters, digits):
        out.add(f"store i32 0, {total}")
        with loop(1 << digit.bits) as bucket:
            before, cell = out.compute("i32", 1, f"load i32, {total}"), at(counts, bucket)
            out.add(f"store {out.binary('add', before, cell.load([0]))}, {total}")
            cell.store([0], before)
        with loop(length) as index:
            entry = [at(row, index).load([0]) for row in source]
            put(target, take_number(counts, digit, entry), entry)
        source, target = target, source
