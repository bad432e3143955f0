"""Interleaved accesses: adjacent strided vectors become wide loads or stores, and shuffles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from tensorweld.backends.cpu.access import MemRef, split_offset
from tensorweld.backends.cpu.builder import FunctionBuilder, Register, pad_lanes
from tensorweld.dataclass import dataclass
from tensorweld.ir.index import Index
from tensorweld.ir.loops import Element, lanes, padded, width_of
from tensorweld.ir.scalars import Load, Tensor

Access = TypeVar("Access", Load, Element)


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
        if width > 1 and (stride := access.offset.stride(lanes(width)) or 0) > 1:
            shared, rest = split_offset(access.offset)
            groups.setdefault((access.tensor, shared, stride, width), {})[rest.lo] = access
    for (_, shared, stride, width), columns in groups.items():
        left = sorted(columns)
        while left:
            count = 1
            while count < min(len(left), stride, width) and left[count] == left[0] + count:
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


def load_group(memory: MemRef, group: InterleaveGroup[Load]) -> list[Register]:
    out, count = memory.out, len(group.members)
    first, stride, width = group.first, group.stride, group.width
    if count == stride and (count != padded(count) or width != padded(width)):
        run = memory.load(range(first, first + count * width))
        return [out.extract_lanes(run, range(n, count * width, count)) for n in range(count)]
    starts, width = pad_lanes(range(first, first + stride * width, stride)), padded(width)
    if count == stride:
        xs = [memory.load(range(start, start + width)) for start in starts[:: width // count]]
    else:
        rows, each = [memory.load(range(start, start + count)) for start in starts], width // count
        xs = [_concatenate(out, rows[n : n + each]) for n in range(0, width, each)]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(xs[::2], xs[1::2]))
        xs = [_shuffle(out, x, y, range(odd, 2 * width, 2)) for odd in (0, 1) for x, y in pairs]
    return xs


def store_group(memory: MemRef, group: InterleaveGroup[Element], xs: Sequence[Register]) -> None:
    out, count, full = memory.out, len(xs), padded(group.width)
    first, stride, width = group.first, group.stride, group.width
    if count == padded(count):
        halves = [[n // 2 + n % 2 * full + half for n in range(full)] for half in (0, full // 2)]
        for _ in range(count.bit_length() - 1):
            pairs = zip(xs[: count // 2], xs[count // 2 :])
            xs = [_shuffle(out, x, y, half) for x, y in pairs for half in halves]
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
