"""Factorizations and solves as straight-line graph code, for a whole batch at once.

Each step peels a row or a column off what is left of the matrix, so no work is masked away. Pivots
are chosen by selects: there is no branch and no computed address to stop vectorization.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32


def _rows(a: Value, start: int, limit: int | None = None) -> Value:
    return ops.slice_axis(a, a.rank - 2, start, a.shape[-2] if limit is None else limit)


def _columns(a: Value, start: int, limit: int | None = None) -> Value:
    return ops.slice_axis(a, a.rank - 1, start, a.shape[-1] if limit is None else limit)


def _outer(column: Value, row: Value) -> Value:
    shape = (*column.shape[:-1], row.shape[-1])
    return ops.broadcast_leading(column, shape) * ops.broadcast_leading(row, shape)


def _divided(x: Value, pivot: Value) -> Value:
    """A complex division is long, so it is done once. A real one is exact where rows repeat."""
    return (
        x * ops.broadcast_leading(1 / pivot, x.shape)
        if x.dtype.is_complex
        else x / ops.broadcast_leading(pivot, x.shape)
    )


def _join(parts: Sequence[Value], axis: int) -> Value:
    axis += parts[0].rank
    return ops.concat([part for part in parts if part.shape[axis]], axis)


def _first_failure(failures: Sequence[Value]) -> Value:
    """LAPACK's `info`: the number of the first step that failed, or 0."""
    info: Value = ops.full(failures[0].shape, 0, I32)
    for step, failed in reversed(list(enumerate(failures, 1))):
        info = ops.where(failed, step, info)
    return ops.reshape(info, info.shape[:-2])


def _pivot(rows: Value, column: int) -> tuple[Value, Value]:
    """The first row that is largest in this column, and its number. Sizes are |re| + |im|."""
    sizes, *others = map(ops.Abs, ops.complex_parts(_columns(rows, column, column + 1)))
    total = sum(others, sizes)
    best, row = _rows(total, 0, 1), _rows(rows, 0, 1)
    number: Value = ops.full(best.shape, 0, I32)
    for at in range(1, rows.shape[-2]):
        size = _rows(total, at, at + 1)
        larger = ~(size <= best) & best.eq(best)  # A NaN wins, so that no zero hides it.
        best, number = ops.where(larger, size, best), ops.where(larger, at, number)
        row = ops.where(ops.broadcast_leading(larger, row.shape), _rows(rows, at, at + 1), row)
    return row, number


def lu(a: Value) -> tuple[Value, Value, Value]:
    """What `getrf` returns: both factors in one matrix, pivots counted from 1, and info."""
    rest, done, pivots, failures = a, [], [], []
    for step in range(min(a.shape[-2:])):
        row, number = _pivot(rest, step)
        pivot = _columns(row, step, step + 1)
        done.append(row)
        pivots.append(number + (step + 1))
        failures.append(pivot.eq(0))
        first, rest = _rows(rest, 0, 1), _rows(rest, 1)
        swapped = (ops.iota(rest.shape, -2) + 1).eq(ops.broadcast_leading(number, rest.shape))
        rest = ops.where(swapped, ops.broadcast_leading(first, rest.shape), rest)
        factors = _divided(_columns(rest, step, step + 1), ops.where(failures[-1], 1, pivot))
        across = ops.iota(rest.shape, -1)
        kept = ops.where(across.eq(step), ops.broadcast_leading(factors, rest.shape), rest)
        rest = ops.where(across > step, rest - _outer(factors, row), kept)
    numbers = ops.reshape(_join(pivots, -1), (*a.shape[:-2], len(pivots)))
    return _join([*done, rest], -2), numbers, _first_failure(failures)


def cholesky(a: Value, lower: bool) -> tuple[Value, Value]:
    """What `potrf` returns: the matrix with one triangle replaced by its factor, and info."""
    if not lower:
        factor, info = cholesky(ops.matrix_transpose(a), True)
        return ops.matrix_transpose(factor), info
    rest, columns, failures = a, [], []
    for step in range(a.shape[-1]):
        first = _columns(rest, 0, 1)
        diagonal = ops.complex_parts(_rows(first, 0, 1))[0]
        failures.append(~(diagonal > 0))
        root = ops.Sqrt(diagonal)
        below = _rows(first, 1)
        parts = [
            part / ops.broadcast_leading(root, below.shape) for part in ops.complex_parts(below)
        ]
        below = ops.Complex(*parts) if a.dtype.is_complex else parts[0]
        above = _rows(_columns(a, step, step + 1), 0, step)
        columns.append(_join([above, ops.convert(root, a.dtype), below], -2))
        rest = _rows(_columns(rest, 1), 1) - _outer(
            below, ops.matrix_transpose(ops.conjugate(below))
        )
    return _join(columns, -1), _first_failure(failures)


def substitute(a: Value, b: Value, lower: bool, unit_diagonal: bool) -> Value:
    """Solve a x = b, reading one triangle of a."""
    order, rest, solved = a.shape[-1], b, []
    for step in range(order) if lower else reversed(range(order)):
        column = _columns(a, step, step + 1)
        if lower:
            row, rest, factors = _rows(rest, 0, 1), _rows(rest, 1), _rows(column, step + 1)
        else:
            row, rest, factors = _rows(rest, step), _rows(rest, 0, step), _rows(column, 0, step)
        if not unit_diagonal:
            row = _divided(row, _rows(column, step, step + 1))
        solved.append(row)
        rest -= _outer(factors, row)
    return _join(solved if lower else solved[::-1], -2)
