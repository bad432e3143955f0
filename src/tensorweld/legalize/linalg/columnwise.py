"""Factorizations and solves as loops over columns, for a GPU, on batches of shape [B, M, N].

Each trip updates every matrix whole, under a mask, so it is a few parallel kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32

Values = Sequence[Value]


def whole(parts: Values) -> Value:
    return ops.Complex(*parts) if len(parts) == 2 else parts[0]


def spread(x: Value, like: Value) -> Value:
    """Along the axes on which it has one element, or all if it is a scalar."""
    return ops.broadcast_leading(x, like.shape)


def along(monoid: type[ops.Binary], x: Value, axis: int) -> Value:
    """A reduction that keeps its axis."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return ops.reshape(ops.reduce(monoid, x, (axis,)), shape)


def adjoint(a: Value) -> Value:
    return ops.conjugate(ops.matrix_transpose(a))


def real_part(x: Value) -> Value:
    return ops.complex_parts(x)[0]


def squared(x: Value) -> Value:
    first, *rest = (part * part for part in ops.complex_parts(x))
    return sum(rest, first)


def magnitude(x: Value) -> Value:
    """|re| + |im|, as LAPACK measures pivots."""
    first, *rest = map(ops.Abs, ops.complex_parts(x))
    return sum(rest, first)


def divided(x: Value, by: Value) -> Value:
    """By a real, or by 1 in place of 0."""
    parts = [part / spread(ops.where(by.eq(0), 1, by), x) for part in ops.complex_parts(x)]
    return ops.Complex(*parts) if x.dtype.is_complex else parts[0]


def product(a: Value, b: Value) -> Value:
    return ops.Dot(a, b, ops.DotDims((2,), (1,), (0,), (0,)), a.dtype)


def _line(a: Value, axis: int, k: Value) -> Value:
    """Row or column k."""
    starts = tuple(k if at == axis else ops.scalar(0, k.dtype) for at in range(3))
    return ops.DynamicSlice(a, starts, tuple(1 if at == axis else a.shape[at] for at in range(3)))


def _past(a: Value, axis: int, k: Value) -> Value:
    """How far each element is past row or column k."""
    return ops.iota(a.shape, axis, I32) - spread(k, a)


def _outer(column: Value, row: Value, like: Value) -> Value:
    return spread(column, like) * spread(row, like)


def _noting(info: Value, fails: Value, k: Value) -> Value:
    return ops.where(ops.reshape(fails, info.shape) & info.eq(0), spread(k + 1, info), info)


def lu(a: Value) -> Values:
    batch, m, n = a.shape

    def step(k: Value, carries: Values, _: Values) -> Values:
        a, pivots, info = carries
        sizes = magnitude(column := _line(a, 2, k))
        sizes = ops.where(_past(sizes, 1, k) >= 0, sizes, -1)
        is_best = sizes.eq(spread(along(ops.Max, sizes, 1), sizes)) | sizes.ne(sizes)
        best = along(ops.Min, ops.where(is_best, ops.iota(column.shape, 1, I32), m), 1)
        is_pivot, down, across = _past(a, 1, best).eq(0), _past(a, 1, k), _past(a, 2, k)
        row = along(ops.Add, ops.where(is_pivot, a, 0), 1)
        a = ops.where(down.eq(0), spread(row, a), ops.where(is_pivot, spread(_line(a, 1, k), a), a))
        pivot = _line(row, 2, k)
        factors = _line(a, 2, k) / spread(ops.where(pivot.eq(0), 1, pivot), column)
        below = ops.where(across.eq(0), spread(factors, a), a - _outer(factors, row, a))
        chosen = spread(ops.reshape(best + 1, (batch, 1)), pivots)
        return (
            ops.where((down > 0) & (across >= 0), below, a),
            ops.where(_past(pivots, 1, k).eq(0), chosen, pivots),
            _noting(info, pivot.eq(0), k),
        )

    starts = a, ops.full((batch, min(m, n)), 0, I32), ops.full((batch,), 0, I32)
    return ops.fori_loop(min(m, n), starts, (), step)


def cholesky(a: Value, lower: bool) -> Values:
    def step(k: Value, carries: Values, _: Values) -> Values:
        a, info = carries
        column, across = _line(a, 2, k), _past(a, 2, k)
        root, down = ops.Sqrt(pivot := real_part(_line(column, 1, k))), _past(column, 1, k)
        diagonal = ops.where(down.eq(0), spread(ops.convert(root, a.dtype), column), 0)
        column = ops.where(down > 0, divided(column, root), diagonal)
        later = ops.where(across > 0, a - _outer(column, adjoint(column), a), a)
        return ops.where(across.eq(0), spread(column, a), later), _noting(info, ~(pivot > 0), k)

    starts = a if lower else ops.matrix_transpose(a), ops.full(a.shape[:1], 0, I32)
    factor, info = ops.fori_loop(a.shape[1], starts, (), step)
    factor = spoiled_if_failed(factor, info)
    return factor if lower else ops.matrix_transpose(factor), info


def spoiled_if_failed(factor: Value, info: Value) -> Value:
    """NaN in the lower triangle."""
    nan = complex(math.nan, math.nan) if factor.dtype.is_complex else math.nan
    is_spoiled = spread(info > 0, factor) & (ops.iota(factor.shape, 1) >= ops.iota(factor.shape, 2))
    return ops.where(is_spoiled, ops.splat(nan, factor.type), factor)


def substitute(a: Value, b: Value, lower: bool, unit_diagonal: bool) -> Value:
    """The x for which `a @ x` is b, where a is triangular."""
    n = a.shape[1]

    def step(trip: Value, carries: Values, captures: Values) -> Values:
        (b,), k = carries, trip if lower else n - 1 - trip
        column, known, down = _line(captures[0], 2, k), _line(b, 1, k), _past(b, 1, k)
        known = known if unit_diagonal else known / spread(_line(column, 1, k), known)
        rest = ops.where(down > 0 if lower else down < 0, b - _outer(column, known, b), b)
        return [ops.where(down.eq(0), spread(known, b), rest)]

    return ops.fori_loop(n, [b], [a], step)[0]


def cholesky_pullback(
    a: Value, b: Value, solve: Callable[[Value, Value, bool, bool], Value]
) -> Value:
    """`a.T @ x @ a` is symmetric, and has the lower triangle of `a.T @ b`."""
    is_lower = ops.iota(a.shape, 1) >= ops.iota(a.shape, 2)
    upper = ops.matrix_transpose(ops.where(is_lower, a, 0))
    half = product(upper, ops.where(is_lower, b, 0))
    x = ops.where(is_lower, half, ops.matrix_transpose(half))
    for _ in range(2):
        x = ops.matrix_transpose(solve(upper, x, False, False))
    return x


def _reflected(a: Value, column: Value, tau: Value, k: Value) -> Value:
    """By `1 - tau v v'`, where v is 1 in row k and has the column's elements below."""
    down = _past(column, 1, k)
    v = ops.where(down > 0, column, ops.convert(down.eq(0), a.dtype))
    terms = ops.where(_past(a, 1, k) >= 0, spread(ops.conjugate(v), a) * a, 0)
    sums = along(ops.Add, terms, 1)
    return ops.where(_past(a, 1, k) >= 0, a - _outer(v, spread(tau, sums) * sums, a), a)


def reflectors(a: Value) -> Values:
    """With the signs of LAPACK's `larfg`."""

    def step(k: Value, carries: Values, _: Values) -> Values:
        a, taus = carries
        column, across = _line(a, 2, k), _past(a, 2, k)
        down, first = _past(column, 1, k), _line(column, 1, k)
        tail = along(ops.Max, ops.where(down > 0, magnitude(column), 0), 1)
        scale = ops.Max(tail, magnitude(first))
        squares = ops.where(down >= 0, squared(divided(column, scale)), 0)
        norm = scale * ops.Sqrt(along(ops.Add, squares, 1))
        is_done = tail.eq(0) & first.eq(ops.convert(real_part(first), a.dtype))
        beta = ops.convert(ops.where(real_part(first) < 0, norm, -norm), a.dtype)
        tau = ops.where(is_done, 0, (beta - first) / beta)
        v = column / spread(ops.where(is_done, 1, first - beta), column)
        top = ops.where(down.eq(0), spread(ops.where(is_done, first, beta), column), column)
        later = ops.where(across > 0, _reflected(a, v, ops.conjugate(tau), k), a)
        return (
            ops.where(across.eq(0), spread(ops.where(down > 0, v, top), a), later),
            ops.where(_past(taus, 2, k).eq(0), spread(tau, taus), taus),
        )

    batch, count = a.shape[0], min(a.shape[1:])
    a, taus = ops.fori_loop(count, [a, ops.full((batch, 1, count), 0, a.dtype)], (), step)
    return a, ops.reshape(taus, (batch, count))


def identity(like: Value, rows: int, columns: int) -> Value:
    shape = like.shape[0], rows, columns
    return ops.convert(ops.iota(shape, 1).eq(ops.iota(shape, 2)), like.dtype)


def reflector_product(a: Value, taus: Value, columns: int) -> Value:
    batch, count = taus.shape

    def step(trip: Value, carries: Values, captures: Values) -> Values:
        k = count - 1 - trip
        return [_reflected(carries[0], _line(captures[0], 2, k), _line(captures[1], 2, k), k)]

    captures = a, ops.reshape(taus, (batch, 1, count))
    return ops.fori_loop(count, [identity(a, a.shape[1], columns)], captures, step)[0]
