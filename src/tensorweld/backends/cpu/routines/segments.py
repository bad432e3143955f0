"""Segmented sums, and their inspector. One thread sums a segment, in one order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorweld.backends.cpu.routines.code import Code, Variable
from tensorweld.backends.cpu.routines.dispatch import Buffers, emits
from tensorweld.backends.cpu.routines.values import Counter, Int, Number
from tensorweld.backends.cpu.routines.views import View
from tensorweld.ir import ops
from tensorweld.ir.ops.segments import LONG_SEGMENT, SORTED_TOGETHER
from tensorweld.ir.types import F32

_TASK_WORK = 8192
_SHARED_WORK = 1 << 17
"""With less, threads lose more than they gain: each reads all over what the others have written."""
_WORK_IN_AN_ENTRY = 8
_ACCUMULATORS = 8
_INTERLEAVED, _WORTH_INTERLEAVING = 4, 24
"""From this mean length, a narrow segment has so many accumulators, to hide their latency."""
_LONGEST_CHAIN = 512
"""Longer segments in single precision are summed in blocks, and the blocks in double precision."""


def _clamped(x: Counter, low: int, high: int) -> Int:
    return x.code.min(x.code.max(x, low), high)


@emits
def _plan(op: ops.SegmentPlan, code: Code, buffers: Buffers) -> None:
    """Counting sorts: of each window's segments by length, and then of the entries by segment."""
    ids, order, starts, targets, places, totals = buffers.split(*[1] * 6)
    entries, (slabs, count), (windows,) = op.ids.size, op.types[3].shape, op.types[4].shape
    slab_work = _WORK_IN_AN_ENTRY * entries // slabs
    window_work = _WORK_IN_AN_ENTRY * (slabs + 2) * SORTED_TOGETHER

    def each_inside(slab: Int) -> Iterator[tuple[Int, Counter]]:
        for entry in code.range(slab * entries // slabs, (slab + 1) * entries // slabs):
            for _ in code.when((own := ids[entry].counter).below(count)):
                yield entry, own

    def segments(window: Int) -> Iterator[Int]:
        first = window * SORTED_TOGETHER
        return code.range(first, code.min(first + SORTED_TOGETHER, count))

    for slab in code.parallel(slabs, slabs, slab_work):
        for segment in code.range(count):
            places[slab, segment] = 0
        for _, own in each_inside(slab):
            places[slab, own] += 1
    for window in code.parallel(windows, windows, window_work):
        slots, total = starts.temporary(LONG_SEGMENT + 2), Variable(starts.zero)
        for length in code.range(LONG_SEGMENT + 2):
            slots[length] = 0
        slots[0] = window * SORTED_TOGETHER
        for segment in segments(window):  # Until the next step, `starts` has the capped lengths.
            size = Variable(starts.zero)
            for slab in code.range(slabs):
                size.value += places[slab, segment]
            total.value += size.value
            starts[segment] = length = code.min(size.value.counter, LONG_SEGMENT)
            slots[length + 1] += 1
        totals[window] = total.value
        for length in code.range(LONG_SEGMENT):
            slots[length + 1] += slots[length]
        for segment in segments(window):
            slot = slots[length := starts[segment].counter]
            targets[slot.counter], slots[length] = segment, slot + 1
    total = Variable(starts.zero)
    for window in code.range(windows):
        totals[window], total.value = total.value, total.value + totals[window]
    starts[count] = total.value
    for rest in code.range(total.value.counter, entries):
        order[rest] = 0
    for window in code.parallel(windows, windows, window_work):
        place = Variable(totals[window])
        for position in segments(window):
            starts[position], own = place.value, targets[position].counter
            for slab in code.range(slabs):
                places[slab, own], place.value = place.value, place.value + places[slab, own]
    for slab in code.parallel(slabs, slabs, slab_work):
        for entry, own in each_inside(slab):
            order[(slot := places[slab, own]).counter] = entry
            places[slab, own] = slot + 1


@emits
def _sum(op: ops.SegmentSum, code: Code, buffers: Buffers) -> None:
    fields = op.x, [op.starts], op.targets, op.weights, op.columns, [op.table], op.types
    views = iter(buffers.split(*[1] * sum(map(len, fields))))
    x, (starts,), targets, weights, columns, (table,), (result,) = (
        [next(views) for _ in field] for field in fields
    )
    (count, width), lanes = op.types[0].shape, code.machine.vector_bytes // result.dtype.itemsize
    is_long = op.entries >= _WORTH_INTERLEAVING * count

    def add(entry: Int, first: Int, sums: Sequence[Variable]) -> None:
        row = columns[0][entry].counter if columns else entry

        def add_row(source: View | None) -> None:
            at, weight = first, weights[0][entry] if weights else None
            for total in sums:
                vectors = replace(table, strides=(1,), width=total.value.re.width)
                term = replace(vectors, offset=source.offset)[at] if source else vectors.zero
                old = total.value
                total.value = old.plus_product(weight, term) if weight else old + term
                at += vectors.width

        if not (columns and isinstance(row, Counter)):
            return add_row(table.at(row))
        rows = op.table.shape[0]
        for is_inside in code.usually(row.below(rows)):
            if is_inside:
                add_row(table.at(row))
            else:
                add_row(None if op.fills else table.at(_clamped(row, 0, rows - 1)))

    def accumulate(start: Int, stop: Int, first: Int, initial: Sequence[Number]) -> list[Number]:
        sums = [*map(Variable, initial)]
        if is_long and len(sums) <= 2:
            others = [[Variable(y.like(-0.0)) for y in initial] for _ in range(_INTERLEAVED - 1)]
            whole = start + code.max(stop - start, 0) // _INTERLEAVED * _INTERLEAVED
            for entry in code.range(start, whole, _INTERLEAVED):
                for n, each in enumerate([sums, *others]):
                    add(entry + n, first, each)
            for total, *parts in zip(sums, *others):
                total.value = sum((part.value for part in parts), total.value)
            start = whole
        for entry in code.range(start, stop):
            add(entry, first, sums)
        return [total.value for total in sums]

    def in_blocks(start: Int, stop: Int, first: Int, initial: Sequence[Number]) -> list[Number]:
        totals = [Variable(y.cast("fpext", "double")) for y in initial]
        for begin in code.range(start, stop, _LONGEST_CHAIN):
            end, zeros = code.min(begin + _LONGEST_CHAIN, stop), [y.like(-0.0) for y in initial]
            for total, part in zip(totals, accumulate(begin, end, first, zeros)):
                total.value += part.cast("fpext", "double")
        return [total.value.cast("fptrunc", "float") for total in totals]

    def sum_block(row: Int, start: Int, stop: Int, first: Int, widths: Sequence[int]) -> None:
        places = [(result.vectors(n), first + sum(widths[:at])) for at, n in enumerate(widths)]
        may_stall = result.dtype is F32 and op.entries > _LONGEST_CHAIN
        is_short = code.number(stop - start) <= _LONGEST_CHAIN
        for usual in code.usually(is_short) if may_stall else [True]:
            initial = [view[row, at] if x else view.zero for view, at in places]
            totals = (accumulate if usual else in_blocks)(start, stop, first, initial)
            for (view, at), total in zip(places, totals):
                view[row, at] = total

    block = _ACCUMULATORS * lanes
    rest = width % block
    last = [lanes] * (rest // lanes) + [n for n in (8, 4, 2, 1) if rest % lanes & n]
    work = (op.entries + 2 * count) * (_WORK_IN_AN_ENTRY + 2 * width // lanes)
    size = -(-count * _TASK_WORK // work) if work >= _SHARED_WORK else count
    tasks = -(-count // size)
    for task in code.parallel(tasks, tasks, work // tasks):
        for segment in code.range(task * size, code.min(task * size + size, count)):
            row = targets[0][segment].counter if targets else segment
            start = code.max(starts[segment].counter, 0)
            stop = code.min(starts[segment + 1].counter, op.entries)
            for column in code.range(0, width - rest, block):
                sum_block(row, start, stop, column, [lanes] * _ACCUMULATORS)
            if last:
                sum_block(row, start, stop, width - rest, last)
