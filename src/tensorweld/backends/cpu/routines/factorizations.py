"""The driver of each factorization and solve: its operands as views, and how a batch is divided."""

from __future__ import annotations

from collections.abc import Iterator

from tensorweld.backends.cpu.routines import blocked, householder, jacobi, lanes
from tensorweld.backends.cpu.routines.code import Code
from tensorweld.backends.cpu.routines.dispatch import Buffers, emits
from tensorweld.backends.cpu.routines.values import Int
from tensorweld.backends.cpu.routines.views import View
from tensorweld.ir import ops

_ALONE_IN_LANES, _IN_LANES = 8, 20
"""The largest orders for which lanes beat panels: with one matrix, and with a vector of them."""
_FEW_COLUMNS = 2
_LATENCY_BOUND = 6
"""Up to this order, a rotation's time is mostly that of its square roots."""


def _suits_lanes(op: ops.Factorization) -> bool:
    return max(op.rows, op.columns) <= (_IN_LANES if op.batch >= 4 else _ALONE_IN_LANES)


def _matrices(code: Code, op: ops.Factorization, space: View) -> Iterator[tuple[Int, View | None]]:
    """Each matrix's number, and the workspace if the threads are to share the matrix."""
    if op.workspace.size:
        yield from ((item, space) for item in code.range(op.batch))
    else:
        yield from ((item, None) for item in code.serial_tasks(op.batch, op.work // op.batch // 4))


def _groups(code: Code, op: ops.Factorization, registers: int = 1) -> Iterator[lanes.Group]:
    return lanes.groups(code, op.batch, op.a[0].dtype, op.work // op.batch + 100, registers)


@emits
def _lu(op: ops.Lu, code: Code, buffers: Buffers) -> None:
    (m, n), parts = (op.rows, op.columns), len(op.a)
    a, result, pivots, info, space = buffers.split(parts, parts, 1, 1, 1)
    if _suits_lanes(op):
        for group in _groups(code, op):
            own = group.load(a, m, n)
            rows, failures = lanes.lu(group, own, m, n)
            group.store(result, own, m * n)
            group.store(pivots, rows, min(m, n))
            group.store_each(info, failures)
        return
    for item, shared in _matrices(code, op, space):
        info[item] = blocked.lu(a.at(item), result.at(item), pivots.at(item), m, n, shared)


@emits
def _cholesky(op: ops.CholeskyFactor, code: Code, buffers: Buffers) -> None:
    n, parts = op.rows, len(op.a)
    a, result, info, space = buffers.split(parts, parts, 1, 1)
    if _suits_lanes(op):
        for group in _groups(code, op):
            own = group.load(a, n, n)
            group.store_each(info, lanes.cholesky(group, own if op.lower else own.T, n))
            group.store(result, own, n * n)
        return
    for item, shared in _matrices(code, op, space):
        upper, factor = (x.at(item).T if op.lower else x.at(item) for x in (a, result))
        info[item] = blocked.cholesky(upper, factor, n, shared)


def _backwards(a: View, n: int) -> View:
    return a.reversed(0, n).reversed(1, n)


@emits
def _substitute(op: ops.Substitution, code: Code, buffers: Buffers) -> None:
    """Every form is forward substitution from the left, on transposed or reversed views."""
    n, parts = op.rows, len(op.a)
    *matrices, space = buffers.split(parts, parts, parts, 1)
    is_flipped = (op.transpose != "NO_TRANSPOSE") == op.left_side
    for item, shared in _matrices(code, op, space):
        a, b, x = (matrix.at(item) for matrix in matrices)
        a = a.conj if op.transpose == "ADJOINT" else a
        a, b, x = a.T if is_flipped else a, *((b, x) if op.left_side else (b.T, x.T))
        if op.lower == is_flipped:
            a, b, x = _backwards(a, n), b.reversed(0, n), x.reversed(0, n)
        if op.sides > _FEW_COLUMNS:
            blocked.solve(a, b, x, n, op.sides, op.unit_diagonal, shared)
            continue
        for j in code.parallel(op.sides, op.sides, n * n // 4):
            blocked.solve_vector(a, b.T.at(j), x.T.at(j), n, op.unit_diagonal)


@emits
def _cholesky_pullback(op: ops.CholeskyPullback, code: Code, buffers: Buffers) -> None:
    *matrices, space = buffers.split(1, 1, 1, 1)
    for item, shared in _matrices(code, op, space):
        factor, cotangent, result = (_backwards(x.at(item), op.rows) for x in matrices)
        blocked.solve_symmetric(factor.T, cotangent.T, result, op.rows, shared)


@emits
def _reflectors(op: ops.Reflectors, code: Code, buffers: Buffers) -> None:
    (m, n), parts = (op.rows, op.columns), len(op.a)
    a, result, taus, _ = buffers.split(parts, parts, parts, 1)
    for group in _groups(code, op):
        own = group.load(a, m, n)
        group.store(taus, householder.factor(own, m, n), min(m, n))
        group.store(result, own, m * n)


@emits
def _reflector_product(op: ops.ReflectorProduct, code: Code, buffers: Buffers) -> None:
    (m, n), parts, count = (op.rows, op.columns), len(op.a), op.taus[0].shape[1]
    a, taus, result, _ = buffers.split(parts, parts, parts, 1)
    for group in _groups(code, op):
        q = a.temporary(m, n, width=group.lanes)
        householder.product(group.load(a, m, n), group.load(taus, count), count, q, m, n)
        group.store(result, q, m * n)


@emits
def _eigh(op: ops.Eigh, code: Code, buffers: Buffers) -> None:
    n, parts = op.rows, len(op.a)
    a, values, vectors, _ = buffers.split(parts, 1, parts, 1)
    for group in _groups(code, op, 2 if n <= _LATENCY_BOUND else 1):
        own = group.load(a, n, n)
        found, v = jacobi.eigh(own.T.conj if op.lower else own, n, op.has_vectors)
        group.store(values, found, n)
        if v:
            group.store(vectors, v, n * n)


@emits
def _svd(op: ops.Svd, code: Code, buffers: Buffers) -> None:
    (m, n), parts = (op.rows, op.columns), len(op.a)
    a, values, left, right, _ = buffers.split(parts, 1, parts, parts, 1)
    for group in _groups(code, op, 2 if n <= _LATENCY_BOUND else 1):
        u = a.temporary(m, op.left_vectors, width=group.lanes) if op.left_vectors else None
        found, v = jacobi.svd(group.load(a, m, n), m, n, u, op.left_vectors)
        group.store(values, found, n)
        if u and v:
            group.store(left, u, m * op.left_vectors)
            group.store(right, v, n * n)
