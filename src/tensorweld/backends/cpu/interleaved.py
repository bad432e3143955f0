"""Interleaved accesses: adjacent strided vectors become wide loads or stores, and shuffles.

Most processors shuffle quickly only within each 16-byte segment of a register. So all segments are
transposed side by side, and it is the loads and stores that move elements between segments.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from tensorweld.backends.cpu.access import MemRef, split_offset
from tensorweld.backends.cpu.builder import FunctionBuilder, Register, pad_lanes
from tensorweld.dataclass import dataclass
from tensorweld.ir.index import Index
from tensorweld.ir.loops import Element, lanes, padded, width_of
from tensorweld.ir.scalars import Load, Tensor

Access = TypeVar("Access", Load, Element)
_SEGMENT_BYTES = 16


@dataclass(frozen=True)
class InterleaveGroup(Generic[Access]):
    """Member n has `width` lanes, at `shared + first + n + stride * lane`."""

    members: list[Access]
    shared: Index
    first: int
    stride: int
    width: int


def find_interleave_groups(accesses: Iterable[Access]) -> Iterator[InterleaveGroup[Access]]:
    groups: dict[tuple[Tensor, Index, int, int], dict[int, Access]] = {}
    for access in accesses:
        width = width_of(access.offset)
        if width > 1 and abs(stride := access.offset.stride(lanes(width)) or 0) > 1:
            shared, rest = split_offset(access.offset)
            groups.setdefault((access.tensor, shared, stride, width), {})[rest.parts[1]] = access
    for (_, shared, stride, width), columns in groups.items():
        left = sorted(columns)
        while left:
            count = 1
            while count < min(len(left), abs(stride), width) and left[count] == left[0] + count:
                count += 1
            count = count if count == stride else padded(count + 1) // 2
            if count > 1:
                yield InterleaveGroup(
                    [columns[n] for n in left[:count]], shared, left[0], stride, width
                )
            left = left[count:]


def _shuffle(out: FunctionBuilder, x: Register, y: Register, positions: Sequence[int]) -> Register:
    return out.shuffle(x, pad_lanes(positions), y)


def _concatenate(out: FunctionBuilder, xs: Sequence[Register]) -> Register:
    xs = [*xs, *[xs[-1]] * (padded(len(xs)) - len(xs))]
    while len(xs) > 1:
        xs = [_shuffle(out, x, y, range(2 * x.width)) for x, y in zip(xs[::2], xs[1::2])]
    return xs[0]


def _segment(out: FunctionBuilder, width: int, itemsize: int) -> int:
    """Its elements. AVX-512 permutes any but bytes across two whole registers."""
    is_whole = out.module.machine.has_masks and itemsize > 1
    return width if is_whole else min(width, _SEGMENT_BYTES // itemsize)


def _by_segment(out: FunctionBuilder, x: Register, y: Register, pattern: Sequence[int]) -> Register:
    """The pattern counts through a segment of x, and on through the same one of y."""
    segment = len(pattern)
    places = [n % segment + n // segment * x.width for n in pattern]
    return _shuffle(out, x, y, [start + n for start in range(0, x.width, segment) for n in places])


def _zipped(
    out: FunctionBuilder, xs: Sequence[Register], segment: int, ways: int
) -> list[Register]:
    """Perfect shuffles, which interleave so many equal parts of the vectors."""
    low = [n // 2 + n % 2 * segment for n in range(segment)]
    halves = low, [n + segment // 2 for n in low]
    for _ in range(ways.bit_length() - 1):
        pairs = zip(xs[: len(xs) // 2], xs[len(xs) // 2 :])
        xs = [_by_segment(out, x, y, half) for x, y in pairs for half in halves]
    return [*xs]


def _unzipped(out: FunctionBuilder, xs: Sequence[Register], segment: int) -> list[Register]:
    """The inverse, by as many ways as there are vectors."""
    for _ in range(len(xs).bit_length() - 1):
        pairs, parities = [*zip(xs[::2], xs[1::2])], (range(n, 2 * segment, 2) for n in (0, 1))
        xs = [_by_segment(out, x, y, parity) for parity in parities for x, y in pairs]
    return [*xs]


def load_group(memory: MemRef, group: InterleaveGroup[Load]) -> list[Register]:
    out, count = memory.out, len(group.members)
    first, stride, width = group.first, group.stride, group.width
    if count == stride and (count != padded(count) or width != padded(width)):
        run = memory.load(range(first, first + count * width))
        return [out.extract_lanes(run, range(n, count * width, count)) for n in range(count)]
    starts, itemsize = (
        pad_lanes(range(first, first + stride * width, stride)),
        memory.dtype.itemsize,
    )
    segment = _segment(out, len(starts), itemsize)
    side = min(count, segment)
    rows, length = segment // side, segment if count == stride else side

    def vector(number: int, column: int) -> Register:
        own = (at for n, at in enumerate(starts) if n % segment // rows == number)
        runs = [range(at + column, at + column + length) for at in own][:: length // side]
        return _concatenate(out, [memory.load(run) for run in runs])

    # x86 takes several instructions to pick the even or the odd ones of narrow elements.
    zips = side > 2 and itemsize < 4 and segment * itemsize <= _SEGMENT_BYTES
    columns: list[Register] = []
    for column in range(0, count, side):
        xs = [vector(number, column) for number in range(side)]
        columns += _zipped(out, xs, segment, segment) if zips else _unzipped(out, xs, segment)
    return columns


def interleave(out: FunctionBuilder, xs: Sequence[Register], itemsize: int) -> list[Register]:
    """The first lane of each of a power of two of vectors, then the second, and so on."""
    count, width = len(xs), xs[0].width
    segment = _segment(out, width, itemsize)
    side = min(count, segment)
    squares = [_zipped(out, xs[n : n + side], segment, side) for n in range(0, count, side)]
    places = itertools.product(range(0, width, segment), range(side), squares)
    parts = [out.extract_lanes(square[row], range(at, at + segment)) for at, row, square in places]
    each = width // segment
    return [_concatenate(out, parts[n : n + each]) for n in range(0, len(parts), each)]


def store_group(memory: MemRef, group: InterleaveGroup[Element], xs: Sequence[Register]) -> None:
    out, count, full = memory.out, len(xs), padded(group.width)
    first, stride, width = group.first, group.stride, group.width
    if count == padded(count):
        xs = interleave(out, xs, memory.dtype.itemsize)
    else:
        whole, order = _concatenate(out, xs), range(count * full)
        places = [n % count * full + n // count for n in order]
        xs = [out.extract_lanes(whole, places[n : n + full]) for n in order[::full]]
    run = full if count == stride else count
    for n in range(0, count * width, run):
        size, start = min(run, count * width - n), first + n // count * stride + n % count
        x = xs[n // full]
        part = x if size == full else out.extract_lanes(x, range(n % full, n % full + size))
        memory.store(range(start, start + size), part)
