"""`SortKeys`: a bitonic network sorts tiles in local memory, and then runs are merged in pairs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorweld.backends.gpu.accumulators import Team
from tensorweld.backends.gpu.code import EmittedKernel, KernelBuilder
from tensorweld.backends.gpu.expressions import Source
from tensorweld.backends.gpu.grid import ceil_div, power_above, power_below
from tensorweld.backends.gpu.schedules import default_threads, local_budget
from tensorweld.backends.gpu.workgroups import each_row
from tensorweld.ir import index, ops
from tensorweld.ir.index import Index, axes_in, within
from tensorweld.ir.location import Location
from tensorweld.ir.loops import Element
from tensorweld.ir.node import Value
from tensorweld.ir.scalars import Load, Substitution, Tensor, from_index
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


def _emit_merge(source: Source, rows: Rows) -> EmittedKernel:
    """A thread finds by bisection where its few outputs start in both runs, and merges from there.

    Only the first `keep` entries of a run are read or written.
    """
    code, length = KernelBuilder(source, default_threads(source.device)), rows.length
    given, results = _pointers(code, rows, False), _pointers(code, rows, True)
    word, items = I32 if length < 1 << 29 else I64, min(_MERGED_BY_A_THREAD, rows.tile)
    level = from_index(code.integer(rows.merges), word)
    extents = rows.height, ceil_div(length, items)
    row, piece = (index.counter(index.fresh_name(), extent) for extent in extents)

    def least(x: Value, y: Value | int) -> Value:
        return ops.Min(x, ops.scalar(y, word) if isinstance(y, int) else y)

    with each_row(code, axes_in([row, piece]), Team.of(code, 1, 0)) as (point, guards):
        at, zero = Substitution(point), ops.scalar(0, word)

        def offset(column: Value) -> Index:
            start: Index = at(row) * length
            return start + code.below(least(column, length - 1), length)

        def entry(column: Value) -> list[Value]:
            return [Load(tensor, offset(column)) for tensor in given]

        run, first = ops.scalar(rows.tile, word) << level, from_index(at(piece) * items, word)
        left = first & run * -2
        right, done, most = left + run, first - left, least(run, rows.keep)
        lefts, rights = least(most, length - left), ops.Max(least(most, length - right), zero)
        total = least(lefts + rights, rows.keep)
        with code.when(*guards, done < total):
            low, high = code.private(word), code.private(word)
            code.write(low, ops.Max(done - rights, zero))
            code.write(high, least(done, lefts))
            with code.forever():
                lo, hi = code.read(low), code.read(high)
                code.leave_unless(lo < hi)
                middle = lo + hi >> 1
                is_past = _is_less(entry(right + done - 1 - middle), entry(left + middle))
                code.write(low, ops.Select(is_past, lo, middle + 1))
                code.write(high, ops.Select(is_past, middle, hi))
            with code.loop(items) as n, code.when((rank := done + from_index(n, word)) < total):
                taken = code.read(low)
                xs, ys = entry(left + taken), entry(right + rank - taken)
                from_right = (taken >= lefts) | (rank - taken < rights) & _is_less(ys, xs)
                chosen = [ops.Select(from_right, y, x) for x, y in zip(xs, ys)]
                _put(code, results, offset(left + rank), chosen)
                code.write(low, ops.Select(from_right, taken, taken + 1))
    return code.finish("sort_merge")
