"""Tridiagonal solves, by elimination with partial pivoting.

`solve` has the pivots and results of LAPACK's `gtsv`, and takes a batch's systems side by side.
`solve_perturbed` stays finite on a singular matrix, as inverse iteration needs: its pivoting is
scaled, and one that would make the solution overflow is nudged away from zero, as in `lagts`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, where
from tensorweld.ir.types import I32
from tensorweld.legalize.linalg.columnwise import magnitude

_BANDS = 3  # A row of the upper factor is these many entries, followed by its right-hand sides.


def solve(bands: Sequence[Value], b: Value) -> Sequence[Value]:
    """The upper factor's bands (the farthest first, moved down by one), the solution and `info`."""
    axis, n = b.rank - 2, b.shape[-2]

    def by_rows(x: Value) -> Value:
        return ops.transpose(x, (axis, *ops.other_axes(x.rank, (axis,))))

    def by_systems(x: Value) -> Value:
        return ops.transpose(x, (*range(1, axis + 1), 0, *range(axis + 1, x.rank)))

    lower, diagonal, upper, sides = map(by_rows, (*bands, b))
    upper = ops.pad_axis(ops.slice_axis(upper, 0, 0, n - 1), 0, 0, 1)
    rows = lower, diagonal, upper, sides
    first = [ops.index_axis(x, 0, 0) for x in rows[1:]]
    blank = [ops.Undefined(x.type) for x in rows]
    *factor, pivot, near, side = ops.fori_loop(n - 1, [*blank, *first], rows, _pivot_and_eliminate)
    end, last = ops.scalar(n - 1, I32), (pivot, near, ops.splat(0, pivot.type), side)
    factor = [ops.dynamic_update_index(x, end, row) for x, row in zip(factor, last)]
    nothing = ops.splat(0, side.type)
    solution = ops.fori_loop(n, [blank[-1], nothing, nothing], factor, _substitute_back)[0]
    numbers = ops.iota(diagonal.shape, 0) + 1
    singular = ops.reduce(ops.Min, where(factor[0].eq(0), numbers, n + 1), [0])
    far = where(numbers.eq(1), lower, ops.pad_axis(factor[2], 0, 1, -1))
    return *map(by_systems, (far, *factor[:2], solution)), where(singular > n, 0, singular)


def _pivot_and_eliminate(
    at: Value, state: Sequence[Value], rows: Sequence[Value]
) -> Sequence[Value]:
    *factor, pivot, near, side = state
    current = pivot, near, ops.splat(0, pivot.type), side
    below = [ops.dynamic_index(x, at + 1) for x in rows]
    own, other = map(magnitude, (pivot, below[0]))
    keeps = [ops.broadcast_leading(own >= other, x.shape) for x in current]
    top, rest = ([*map(where, keeps, *pair)] for pair in ((current, below), (below, current)))
    ratio = rest[0] / top[0]
    left = (x - ops.broadcast_leading(ratio, x.shape) * y for x, y in zip(rest[1:], top[1:]))
    return *(ops.dynamic_update_index(x, at, row) for x, row in zip(factor, top)), *left


def _substitute_back(i: Value, state: Sequence[Value], factor: Sequence[Value]) -> Sequence[Value]:
    solution, previous, earlier = state
    at = solution.shape[0] - 1 - i
    rows = (ops.broadcast_leading(ops.dynamic_index(x, at), previous.shape) for x in factor)
    pivot, near, far, side = rows
    found = (side - far * earlier - near * previous) / pivot
    return ops.dynamic_update_index(solution, at, found), found, previous


def _column(x: Value) -> Value:
    return ops.reshape(x, (x.size, 1))


def _bands_and_sides(rows: Value) -> tuple[Value, Value]:
    last = rows.rank - 1
    return ops.slice_axis(rows, last, 0, _BANDS), ops.slice_axis(rows, last, _BANDS, rows.shape[-1])


def _moved_left(row: Value) -> Value:
    """The row as seen from the next column, once its first entry is zero."""
    bands, sides = _bands_and_sides(row)
    return ops.concat([ops.pad_axis(bands, 0, -1, 1), sides], 0)


def _weight(row: Value) -> Value:
    return ops.reduce(ops.Add, Abs(_bands_and_sides(row)[0]), [0])


def _eliminate(at: Value, state: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
    factor, current, weight = state
    below = ops.dynamic_index(captures[0], at + 1)
    own, other = ops.index_axis(current, 0, 0), ops.index_axis(below, 0, 0)
    swap = other.ne(0) & (own.eq(0) | (Abs(other) / _weight(below) > Abs(own) / weight))
    swapped = ops.broadcast(swap, current.shape)
    top, rest = where(swapped, below, current), where(swapped, current, below)
    ratio = where(other.eq(0), 0, ops.index_axis(rest, 0, 0) / ops.index_axis(top, 0, 0))
    rest = _moved_left(rest - ops.broadcast(ratio, top.shape) * top)
    return ops.dynamic_update_index(factor, at, top), rest, _weight(where(swapped, rest, below))


def _safe_pivot(pivot: Value, largest: Value, nudge: Value) -> Value:
    tiny = float(np.finfo(nudge.dtype.numpy).tiny)
    nudge = ops.Max(nudge, ops.splat(tiny, nudge.type))

    def overflows(pivot: Value, nudge: Value, largest: Value) -> Value:
        return (Abs(pivot) < 1) & ((Abs(pivot) < tiny) | (largest * tiny > Abs(pivot)))

    def push(pivot: Value, nudge: Value, largest: Value) -> Sequence[Value]:
        return pivot + ops.convert(nudge, pivot.dtype), nudge * 2

    outward = where(ops.complex_parts(pivot)[0] < 0, -nudge, nudge)
    return ops.While.of((pivot, outward), (largest,), overflows, push).results[0]


def _substitute(i: Value, state: Sequence[Value], captures: Sequence[Value]) -> Sequence[Value]:
    (solution, near, far), (factor, nudge) = state, captures
    at = factor.shape[0] - 1 - i
    bands, sides = _bands_and_sides(ops.dynamic_index(factor, at))
    for band, known in ((1, near), (2, far)):
        sides -= ops.broadcast(ops.index_axis(bands, 0, band), sides.shape) * known
    pivot = _safe_pivot(
        ops.index_axis(bands, 0, 0), ops.reduce(ops.Max, Abs(sides), [0], init=0), nudge
    )
    found = sides / ops.broadcast(pivot, sides.shape)
    return ops.dynamic_update_index(solution, at, found), found, near


def solve_perturbed(lower: Value, diagonal: Value, upper: Value, b: Value) -> Sequence[Value]:
    """The first element of `lower` and the last of `upper` lie outside the matrix."""
    n = diagonal.size
    upper = ops.pad_axis(ops.slice_axis(upper, 0, 0, n - 1), 0, 0, 1)
    rows = ops.concat([_column(lower), _column(diagonal), _column(upper), b], 1)
    first = _moved_left(ops.dynamic_index(rows, ops.scalar(0, I32)))
    start = ops.splat(0, rows.type), first, _weight(first)
    factor, last, _ = ops.fori_loop(n - 1, start, [rows], _eliminate)
    factor = ops.dynamic_update_index(factor, ops.scalar(n - 1, I32), last)
    largest = ops.reduce(ops.Max, Abs(_bands_and_sides(factor)[0]), [0, 1], init=0)
    nudge = largest * float(np.finfo(b.dtype.numpy).eps)
    nothing = ops.full(b.shape[1:], 0, b.dtype)
    return ops.fori_loop(n, [ops.splat(0, b.type), nothing, nothing], [factor, nudge], _substitute)[
        :1
    ]
