"""A tridiagonal solve that stays finite on a singular matrix, as inverse iteration needs.

It is elimination with scaled partial pivoting. In the back substitution, a pivot that would make
the solution overflow is nudged away from zero, by the rule of LAPACK's `lagts`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Abs, where
from tensorweld.ir.types import I32

_BANDS = 3  # A row of the upper factor is these many entries, followed by its right-hand sides.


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
