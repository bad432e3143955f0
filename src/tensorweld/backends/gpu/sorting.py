"""`SortKeys`: a bitonic network sorts tiles in local memory, and then runs are merged in pairs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorweld.backends.gpu.code import EmittedKernel, KernelBuilder
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import ceil_div, power_above, power_below
from tensorweld.backends.gpu.schedules import default_threads, local_budget
from tensorweld.ir import index, ops
from tensorweld.ir.index import Index, within
from tensorweld.ir.location import Location
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Tensor, from_index
from tensorweld.ir.steps import Step, Tensors
from tensorweld.ir.types import I32, I64, DType
from tensorweld.runtime.gpu.abi import DeviceProperties

_LARGEST_TILE = 2048
_MERGED_BY_A_THREAD = 8


class Rows(NamedTuple):
    dtypes: tuple[DType, ...]
    height: int
    length: int
    keep: int
    tile: int

    @property
    def merges(self) -> int:
        return (ceil_div(self.length, self.tile) - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Sort(Step):
    """Sorts the keys in place. Merges go back and forth between them and the spares."""

    rows: Rows
    keys: Tensors
    spares: Tensors
    is_sorted: Tensor | None = None
    """A flag that lets it be skipped."""

    @property
    def uses(self) -> Tensors:
        return (self.is_sorted,) if self.is_sorted else ()

    @property
    def writes(self) -> Tensors:
        return self.keys + self.spares

    @staticmethod
    def of(keys: Tensors, length: int, keep: int, device: DeviceProperties) -> Sort:
        dtypes = tuple(key.dtype for key in keys)
        room = local_budget(device) // sum(dtype.itemsize for dtype in dtypes)
        tile = min(power_above(length), power_below(room), _LARGEST_TILE)
        rows = Rows(dtypes, keys[0].size // length, length, keep, tile)
        spares = (Tensor(key.shape, key.dtype, key.location) for key in keys if rows.merges)
        return Sort(rows, keys, tuple(spares))

    @property
    def location(self) -> Location:
        return self.keys[0].location


class Sorter:
    """Prints the kernels for each shape of rows once."""

    def __init__(self, source: Source) -> None:
        self._tiles = functools.cache(functools.partial(_emit_tile_sort, source))
        self._merge = functools.cache(functools.partial(_emit_merge, source))

    def launches(self, sort: Sort) -> Iterator[tuple[EmittedKernel, Tensors, tuple[int, ...]]]:
        """Each kernel, with its pointers and its integers."""
        rows = sort.rows
        moves = rows.merges % 2 == 1
        yield self._tiles(rows, moves), sort.keys + sort.spares * moves, ()
        for level in range(rows.merges):
            is_home = (rows.merges - level) % 2 == 0
            ends = sort.keys + sort.spares if is_home else sort.spares + sort.keys
            yield self._merge(rows), ends, (level,)


def _pointers(code: KernelBuilder, rows: Rows, is_written: bool) -> list[Tensor]:
    tensors = [Tensor((rows.height * rows.length,), dtype) for dtype in rows.dtypes]
    for tensor in tensors:
        code.pointer([tensor], is_written)
    return tensors


def _is_less(xs: Sequence[Value], ys: Sequence[Value]) -> Value:
    first = xs[0] < ys[0]
    return first | xs[0].eq(ys[0]) & (xs[1] < ys[1]) if len(xs) > 1 else first


def _put(
    code: KernelBuilder, tensors: Sequence[Tensor], offset: Index, values: Sequence[Value]
) -> None:
    code.store([Element(tensor, offset, value) for tensor, value in zip(tensors, values)])


def _network(size: int) -> tuple[list[int], list[int]]:
    """For each step, the distance within which pairs lie and the bits in which partners differ."""
    steps = [(1 << j, j == k) for k in range(size.bit_length() - 1) for j in range(k, -1, -1)]
    return [d for d, _ in steps], [2 * d - 1 if mirrors else d for d, mirrors in steps]


def _emit_tile_sort(source: Source, rows: Rows, moves: bool) -> EmittedKernel:
    """A workgroup takes one tile or several short ones. Missing entries are the greatest."""
    size, per_row = rows.tile, ceil_div(rows.length, rows.tile)
    tiles, most = rows.height * per_row, default_threads(source.device)
    room = local_budget(source.device) // sum(dtype.itemsize for dtype in rows.dtypes)
    held = max(size, min(2 * most, power_above(tiles * size), power_below(room)))
    code = KernelBuilder(source, max(min(held // 2, most), 1))
    given = _pointers(code, rows, is_written=not moves)
    results = _pointers(code, rows, is_written=True) if moves else given
    group = code.workgroup(ceil_div(tiles * size, held))
    local = [code.local(dtype, held) for dtype in rows.dtypes]

    def locate(n: Index, end: int) -> tuple[Value, Index]:
        """Whether an entry exists and is among the first `end` of its tile, and where it is."""
        tile, place = (group * held + n) // size, n % size
        column = tile % per_row * size + place
        exists = within(tile, 0, tiles - 1) & within(column, 0, rows.length - 1)
        return exists & within(place, 0, end - 1), tile // per_row * rows.length + column

    with code.loop(held, code.thread, code.threads) as n:
        exists, offset = locate(n, size)
        _put(code, local, n, [ops.scalar(-1, dtype) for dtype in rows.dtypes])
        with code.when(exists):
            _put(code, local, n, [code.read(tensor, offset) for tensor in given])
    code.barrier()
    tables = [ops.Literal(np.array(x, np.int32)) for x in _network(size)]
    with code.loop(tables[0].array.size) as step:
        distance, differing = (ops.Lookup(table, from_index(step, I32)) for table in tables)
        with code.loop(held // 2, code.thread, code.threads) as n:
            pair = from_index(n, I32)
            low = pair + (pair & -distance)
            places = code.below(low, held), code.below(low ^ differing, held)
            entries = [[code.read(tensor, place) for tensor in local] for place in places]
            with code.when(_is_less(*entries[::-1])):
                for place, entry in zip(places, entries[::-1]):
                    _put(code, local, place, entry)
        code.barrier()
    with code.loop(held, code.thread, code.threads) as n:
        exists, offset = locate(n, rows.keep)
        with code.when(exists):
            _put(code, results, offset, [code.read(tensor, n) for tensor in local])
    return code.finish("sort_tiles")


class _Runs(NamedTuple):
    """Two sorted runs: where each starts, and its length."""

    entry: Callable[[Value], list[Value]]
    left: Value
    lefts: Value
    right: Value
    rights: Value

    def split(self, code: KernelBuilder, rank: Value) -> Value:
        """Merge path: how many of the first `rank` outputs come from the left run, by bisection."""
        low, high = code.private(rank.dtype), code.private(rank.dtype)
        code.write(low, ops.Max(rank - self.rights, ops.scalar(0, rank.dtype)))
        code.write(high, ops.Min(rank, self.lefts))
        with code.forever():
            lo, hi = code.read(low), code.read(high)
            code.leave_unless(lo < hi)
            middle = lo + hi >> 1
            theirs = self.entry(self.right + rank - 1 - middle)
            is_past = _is_less(theirs, self.entry(self.left + middle))
            code.write(low, ops.Select(is_past, lo, middle + 1))
            code.write(high, ops.Select(is_past, middle, hi))
        return code.read(low)


def _emit_merge(source: Source, rows: Rows) -> EmittedKernel:
    """A workgroup makes one tile of the output. It fetches that tile's part of both runs, and
    merges them in local memory. Only the first `keep` entries of a run are read or written."""
    length, size = rows.length, rows.tile
    code = KernelBuilder(source, default_threads(source.device, size / _MERGED_BY_A_THREAD))
    given, results = _pointers(code, rows, False), _pointers(code, rows, True)
    word, per_row = I32 if length < 1 << 29 else I64, ceil_div(length, size)
    level = from_index(code.integer(rows.merges), word)
    row, piece = index.unflatten(code.workgroup(rows.height * per_row), (rows.height, per_row))
    local, splits = tuple(code.local(dtype, size) for dtype in rows.dtypes), code.local(word, 2)

    def least(x: Value, y: Value | int) -> Value:
        return ops.Min(x, ops.scalar(y, word) if isinstance(y, int) else y)

    def offset(column: Value) -> Index:
        return row * length + code.below(least(column, length - 1), length)

    run, first = ops.scalar(size, word) << level, from_index(piece * size, word)
    left, most = first & run * -2, least(run, rows.keep)
    rights = ops.Max(least(most, length - left - run), ops.scalar(0, word))
    lefts = least(most, length - left)
    runs = _Runs(lambda at: [Load(x, offset(at)) for x in given], left, lefts, left + run, rights)
    total = least(lefts + rights, rows.keep)
    done = least(first - left, total)
    count = least(total - done, size)
    with code.loop(2, code.thread, code.threads) as end:
        code.write(splits, runs.split(code, done + count * from_index(end, word)), end)
    code.barrier()
    start = code.read(splits)
    taken = code.read(splits, index.const(1)) - start
    with code.loop(size, code.thread, code.threads, unroll=_MERGED_BY_A_THREAD) as n:
        place = from_index(n, word)
        with code.when(place < count):
            column = ops.Select(place < taken, left + start, runs.right + done - start - taken)
            _put(code, local, n, runs.entry(column + place))
    code.barrier()
    _merge_in_place(code, local, taken, count)
    with code.loop(size, code.thread, code.threads) as n, code.when(from_index(n, word) < count):
        _put(code, results, offset(first + from_index(n, word)), [code.read(x, n) for x in local])
    return code.finish("sort_merge")


def _merge_in_place(code: KernelBuilder, local: Tensors, lefts: Value, count: Value) -> None:
    """The first `count` entries are two runs. Each thread merges a few into its registers."""
    word, size = count.dtype, local[0].size
    items = size // code.threads

    def entry(at: Value) -> list[Value]:
        place = code.below(ops.Min(at, ops.scalar(size - 1, word)), size)
        return [code.read(tensor, place) for tensor in local]

    rank = ops.Min(from_index(code.thread * items, word), count)
    runs = _Runs(entry, ops.scalar(0, word), lefts, lefts, count - lefts)
    code.write(cursor := code.private(word), runs.split(code, rank))
    merged = [code.private(tensor.dtype, items) for tensor in local]
    with code.unrolled(items) as n:
        ours = code.read(cursor)
        theirs = lefts + rank + from_index(n, word) - ours
        xs, ys = entry(ours), entry(theirs)
        from_right = (ours >= lefts) | (theirs < count) & _is_less(ys, xs)
        _put(code, merged, n, [ops.Select(from_right, y, x) for x, y in zip(xs, ys)])
        code.write(cursor, ops.Select(from_right, ours, ours + 1))
    code.barrier()
    with code.unrolled(items) as n:
        _put(code, local, code.thread * items + n, [code.read(x, n) for x in merged])
    code.barrier()
