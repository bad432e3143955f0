"""Factorizations and solves as calls of a GPU vendor's solver, which is column-major."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.gpu import SolverCall
from tensorweld.ir.types import I32
from tensorweld.legalize.linalg import columnwise, rotations
from tensorweld.legalize.linalg.columnwise import Values, spread, whole

_LEAST_ORDER, _LEAST_ELEMENTS = 24, 4096
"""Below both, a loop over columns is one kernel, and takes a whole batch at once."""
_ORDER_FOR_A_CALL = 8
"""A routine with no batched form is called for each matrix, if each call saves so many columns."""


def suits(op: ops.Factorization) -> bool:
    least = min(op.rows, op.columns)
    if least <= _LEAST_ORDER and op.rows * op.columns <= _LEAST_ELEMENTS:
        return False
    is_square = op.rows == op.columns
    if is_square and not isinstance(op, ops.Reflectors | ops.ReflectorProduct | ops.Svd):
        return True
    return op.batch <= max(least // _ORDER_FOR_A_CALL, 1)


def _call(routine: str, xs: Values, count: int = 0, *flags: bool) -> Values:
    """A complex number is a last axis of two. Results with such an axis become complex again."""
    is_complex = xs[0].dtype.is_complex

    def interleaved(x: Value) -> Value:
        parts = [ops.reshape(part, (*x.shape, 1)) for part in ops.complex_parts(x)]
        return ops.concat(parts, x.rank) if is_complex else x

    def restored(x: Value) -> Value:
        return ops.Complex(*(ops.index_axis(x, x.rank - 1, at) for at in range(2)))

    results = SolverCall(tuple(map(interleaved, xs)), routine, count, flags).results
    return [restored(x) if is_complex and x.rank > 2 else x for x in results]


def _first(is_it: Value) -> Value:
    """As LAPACK's info: the first place in each row, counted from 1, or else 0."""
    n = is_it.shape[1]
    places = ops.where(is_it, ops.iota(is_it.shape, 1, I32), n)
    first = ops.reduce(ops.Min, places, (1,))
    return ops.where(first < n, first + 1, 0)


def _cholesky(a: Value, lower: bool) -> Values:
    """It is twice as quick on the triangle that it sees as the lower one."""
    factor, info = _call("potrf", [ops.matrix_transpose(a) if lower else a])
    pivots = ops.reshape(rotations.diagonal(columnwise.real_part(factor)), a.shape[:2])
    info = ops.where(info.eq(0), _first(pivots.ne(pivots)), info)
    factor = ops.where(ops.iota(a.shape, 1) <= ops.iota(a.shape, 2), factor, 0)
    factor = columnwise.spoiled_if_failed(ops.matrix_transpose(factor), info)
    return factor if lower else ops.matrix_transpose(factor), info


def _lu(a: Value) -> Values:
    """The library may drop a NaN, so here one spoils the whole matrix."""
    factors, pivots, info = _call("getrf", [ops.matrix_transpose(a)])
    has_nan = ops.convert(ops.reduce(ops.Or, a.ne(a), (1, 2)), I32)
    return _unless_failed(ops.matrix_transpose(factors), has_nan), pivots, info


def _solved(
    a: Value, b: Value, is_left: bool, lower: bool, unit_diagonal: bool, turns: bool
) -> Value:
    """It sees both transposed, which swaps the sides. One column is quicker from the left."""
    is_column = is_left and b.shape[2] == 1
    seen = ops.matrix_transpose(b) if is_column else b
    flags = is_column or not is_left, not lower, turns != is_column, unit_diagonal
    return ops.reshape(_call("trsm", [seen, a], 0, *flags)[0], b.shape)


def _substitute(a: Value, b: Value, lower: bool, unit_diagonal: bool) -> Value:
    return _solved(a, b, True, lower, unit_diagonal, False)


def _unless_failed(x: Value, info: Value) -> Value:
    nan = complex(math.nan, math.nan) if x.dtype.is_complex else math.nan
    return ops.where(spread(info.eq(0), x), x, ops.splat(nan, x.type))


def _eigh(a: Value, lower: bool, has_vectors: bool) -> Values:
    a, scale, spoiled = rotations.normalized(rotations.hermitian(a, lower))
    vectors, values, info = _call("syev", [ops.conjugate(a)], 0, has_vectors)
    values = ops.reshape(values, (a.shape[0], 1, a.shape[1]))
    vectors = ops.matrix_transpose(vectors)
    vectors *= spread(rotations.first_made_real(vectors), vectors)
    vectors = ops.slice_axis(spoiled(_unless_failed(vectors, info)), 2, 0, a.shape[1] * has_vectors)
    return spoiled(_unless_failed(values * spread(scale, values), info)), vectors


def _svd(a: Value, left_vectors: int) -> Values:
    a, scale, spoiled = rotations.normalized(a)
    _, values, u, v, info = _call("gesvdj", [ops.matrix_transpose(a)], left_vectors)
    values = ops.reshape(values, (a.shape[0], 1, n := a.shape[2]))
    values = spoiled(_unless_failed(values * spread(scale, values), info))
    if not left_vectors:
        return values, ops.slice_axis(a, 2, 0, 0), ops.slice_axis(a, 2, 0, 0)
    u, v = map(ops.matrix_transpose, (u, v))
    phases = rotations.first_made_real(v)
    longer = ops.concat([phases, ops.full((a.shape[0], 1, left_vectors - n), 1, a.dtype)], 2)
    pairs = (u, longer), (v, phases)
    return values, *(spoiled(_unless_failed(x * spread(by, x), info)) for x, by in pairs)


def decomposed(op: ops.Factorization) -> Values:
    a, turn = whole(op.a), ops.matrix_transpose
    match op:
        case ops.Lu():
            return _lu(a)
        case ops.CholeskyFactor():
            return _cholesky(a, op.lower)
        case ops.Substitution():
            a = ops.conjugate(a) if op.transpose == "ADJOINT" else a
            how = op.left_side, op.lower, op.unit_diagonal, op.transpose != "NO_TRANSPOSE"
            return [_solved(a, whole(op.b), *how)]
        case ops.CholeskyPullback():
            return [columnwise.cholesky_pullback(a, op.b, _substitute)]
        case ops.Reflectors():
            packed, taus, _ = _call("geqrf", [turn(a)])
            return turn(packed), taus
        case ops.ReflectorProduct():
            return [turn(_call("orgqr", [turn(a), whole(op.taus)], op.taus[0].shape[1])[0])]
        case ops.Eigh():
            return _eigh(a, op.lower, op.has_vectors)
    assert isinstance(op, ops.Svd), op
    return _svd(a, op.left_vectors)
