"""LU, Cholesky and triangular solves, as graph code when they are small and else as routines.

The reference target has LAPACK factor them instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32
from tensorweld.legalize.linalg import generated, small
from tensorweld.legalize.linalg.binding import Out, call, out
from tensorweld.legalize.lowering import BEFORE_SPLITTING, Context, Lowered, lowers

LARGEST_INLINE = 8
_MANY = 32  # matrices in a batch


def _is_small(a: Value, context: Context) -> bool:
    """Compile time grows with the cube of the order, so larger code must run often to pay."""
    limit = LARGEST_INLINE // 2 if a.dtype.is_complex else LARGEST_INLINE
    if not context.in_loop and math.prod(a.shape[:-2]) < _MANY:
        limit //= 2
    return context.native and a.size > 0 and max(a.shape[-2:]) <= limit


def _first_nan(x: Value, counts: Value | None = None) -> Value:
    """The first place on the last axis that has a NaN which counts, or else that axis's extent."""
    is_nan, extent = x.ne(x) if counts is None else x.ne(x) & counts, x.shape[-1]
    return ops.reduce(
        ops.Min, ops.where(is_nan, ops.iota(x.shape, -1), extent), range(x.rank), init=extent
    )


def _past_nan_pivots(factors: Value) -> Value:
    """OpenBLAS may pass over a NaN pivot, or prefer a zero to it, and eliminate nothing."""
    (m, n), least = factors.shape, min(factors.shape)
    pivots, columns = ops.diagonal(factors), ops.slice_axis(factors, 1, 0, least)
    down, across = ops.iota(columns.shape, 0), ops.iota(columns.shape, 1)
    is_rival = (down > across) & ops.broadcast(pivots.eq(0), columns.shape)
    step = ops.broadcast(_first_nan(columns, down.eq(across) | is_rival), (m, n))
    down, across = ops.iota((m, n), 0), ops.iota((m, n), 1)
    is_spoiled = (step < least) & (across >= step) & ((down > step) | down.eq(across))
    return ops.where(is_spoiled, np.nan, factors)


def lu(a: Value, context: Context) -> Sequence[Value]:
    if _is_small(a, context):
        return small.lu(a)
    m, n = a.shape[-2:]
    if context.native and a.size:
        op = ops.Lu(generated.parts(a))
        factors, pivots, info = generated.results(op, a.shape[:-2], False, True, True)
        return factors, pivots, ops.Max(info, ops.splat(0, info.type))  # which decides JAX's test

    def getrf(matrix: Value) -> Sequence[Value]:
        columns, pivots = Out(ops.matrix_transpose(matrix)), out(I32, min(m, n))
        factors, *rest = call("getrf", a.dtype, m, n, columns, max(m, 1), pivots, out(I32))
        return _past_nan_pivots(ops.matrix_transpose(factors)), *rest

    return ops.map_loop(getrf, a.shape[:-2], a)


def cholesky(a: Value, lower: bool, context: Context) -> Sequence[Value]:
    if _is_small(a, context):
        return small.cholesky(a, lower)
    n = a.shape[-1]
    if context.native and a.size:
        op = ops.CholeskyFactor(generated.parts(a), lower)
        factor, info = generated.results(op, a.shape[:-2], False, True)
        down, across = ops.iota(a.shape, -2), ops.iota(a.shape, -1)
        return ops.where(down >= across if lower else down <= across, factor, a), info

    def potrf(matrix: Value) -> Sequence[Value]:
        # OpenBLAS is faster on a lower triangle, which is how it sees our upper one.
        seen = Out(ops.matrix_transpose(matrix) if lower else matrix)
        factor, info = call("potrf", a.dtype, "L", n, seen, max(n, 1), out(I32))
        # LAPACK fails at a NaN pivot, but OpenBLAS goes on, and may leave the rest finite.
        step = _first_nan(ops.diagonal(factor))
        info = ops.where(info.eq(0) & (step < n), step + 1, info)
        return ops.matrix_transpose(factor) if lower else factor, info

    return ops.map_loop(potrf, a.shape[:-2], a)


@lowers(ops.Cholesky, table=BEFORE_SPLITTING)
def _cholesky(op: ops.Cholesky, context: Context) -> Lowered:
    factor, info = cholesky(ops.widened(op.a), op.lower, context)
    down, across = ops.iota(op.shape, -2), ops.iota(op.shape, -1)
    factor = ops.where(down >= across if op.lower else down <= across, factor, 0)
    return ops.convert(
        ops.where(ops.broadcast_leading(info.eq(0), op.shape), factor, np.nan), op.dtype
    )


@lowers(ops.TriangularSolve, table=BEFORE_SPLITTING)
def _triangular_solve(op: ops.TriangularSolve, context: Context) -> Lowered:
    if op.size == 0:
        return op.b
    a, b = ops.widened(op.a), ops.widened(op.b)
    if not _is_small(a, context):
        solve = ops.Substitution(generated.parts(a), generated.parts(b), *op.fields[2:])
        return ops.convert(generated.results(solve, a.shape[:-2], False)[0], op.dtype)
    if op.transpose == "ADJOINT":
        a = ops.conjugate(a)
    # x a = b is the transpose of a' x' = b'.
    flipped = (op.transpose != "NO_TRANSPOSE") == op.left_side
    a, b = ops.matrix_transpose(a) if flipped else a, b if op.left_side else ops.matrix_transpose(b)
    x = small.substitute(a, b, op.lower != flipped, op.unit_diagonal)
    return ops.convert(x if op.left_side else ops.matrix_transpose(x), op.dtype)
