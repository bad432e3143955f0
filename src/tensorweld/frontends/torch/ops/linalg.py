"""Factorizations and solves, as the LAPACK calls that JAX's programs make."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.layers.broadcasting import common_shape
from tensorweld.frontends.layers.scatters import scatter, scatter_along, take_along
from tensorweld.frontends.torch.op import BAD_MATRIX, Op
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import C128, F64, I32, DType, Shape, TensorType

_PREFIXES = {"f32": "s", "f64": "d", "complex<f32>": "c", "complex<f64>": "z"}
_DEGREE = 18
_COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd"}


def _lapack(
    name: str, xs: Sequence[Value], results: Sequence[tuple[Shape, DType]], **options: str | int
) -> Sequence[Value]:
    """The results' shapes lack the batch axes."""
    a = xs[0]
    name = _COMPLEX_NAMES.get(name, name) if a.dtype.is_complex else name
    layout = f"<{[a.rank - 2, a.rank - 1, *reversed(range(a.rank - 2))]}>"
    return ops.CustomCall(
        f"lapack_{_PREFIXES[a.dtype.name]}{name}_ffi",
        tuple(xs),
        tuple(TensorType((*a.shape[:-2], *shape), dtype) for shape, dtype in results),
        tuple((key, ord(x) if isinstance(x, str) else int(x)) for key, x in options.items()),
        (("operand_layouts", layout), ("result_layouts", layout)),
    ).results


def _like(a: Value) -> tuple[Shape, DType]:
    return a.shape[-2:], a.dtype


_INFO = (), I32


def _above(x: Value) -> Value:
    """How far each element is above the diagonal."""
    return ops.iota(x.shape, -1) - ops.iota(x.shape, -2)


def _identity(like: Value) -> Value:
    return ops.convert(_above(like).eq(0), like.dtype)


def _adjoint(a: Value) -> Value:
    return ops.conjugate(ops.matrix_transpose(a))


def _in_batch(x: Value, batch: Shape, rank: int = 2) -> Value:
    return ops.broadcast(x, (*batch, *x.shape[-rank:]))


@imports("_linalg_check_errors")
def check_errors(op: Op, info: Value, name: str = "", is_matrix: bool = True) -> None:
    op.check(info.eq(0), info, f"{name or op.name}: {BAD_MATRIX}, with LAPACK's info")


@imports("linalg_cholesky_ex")
def cholesky_with_info(op: Op, a: Value, upper: bool, check_errors: bool) -> list[Value]:
    factor, info = _lapack("potrf", [a], [_like(a), _INFO], uplo="U" if upper else "L")
    return [
        ops.where(_above(a) < 0 if upper else _above(a) > 0, 0, factor),
        _checked(op, info, check_errors),
    ]


def _checked(op: Op, info: Value, is_checked: bool = True) -> Value:
    if is_checked:
        check_errors(op, info)
    return info


@imports("cholesky")
def cholesky(op: Op, a: Value, upper: bool) -> Value:
    return cholesky_with_info(op, a, upper, True)[0]


def _substituted(
    a: Value,
    b: Value,
    lower: bool,
    unit: bool = False,
    how: str = "NO_TRANSPOSE",
    left: bool = True,
) -> Value:
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    return ops.TriangularSolve(_in_batch(a, batch), _in_batch(b, batch), left, lower, unit, how)


@imports("linalg_solve_triangular")
def solve_triangular(
    op: Op, a: Value, b: Value, upper: bool, left: bool, unitriangular: bool
) -> Value:
    return _substituted(a, b, not upper, unitriangular, left=left)


@imports("triangular_solve")
def triangular_solve(
    op: Op, b: Value, a: Value, upper: bool, transposes: bool, unit: bool
) -> list[Value]:
    x = _substituted(a, b, not upper, unit, "TRANSPOSE" if transposes else "NO_TRANSPOSE")
    return [x, _in_batch(a, x.shape[:-2])]


@imports("cholesky_solve")
def cholesky_solve(op: Op, b: Value, factor: Value, upper: bool) -> Value:
    lower = _adjoint(factor) if upper else factor
    return _substituted(lower, _substituted(lower, b, True), True, how="ADJOINT")


@imports("cholesky_inverse")
def cholesky_inverse(op: Op, factor: Value, upper: bool) -> Value:
    return cholesky_solve(op, _identity(factor), factor, upper)


# LU


@imports("linalg_lu_factor_ex")
def lu_factor(op: Op, a: Value, pivot: bool = True, check_errors: bool = False) -> list[Value]:
    if not pivot:
        raise UnsupportedError("LU is not supported without pivoting")
    factors, pivots, info = _lapack("getrf", [a], [_like(a), ((min(a.shape[-2:]),), I32), _INFO])
    return [factors, pivots, _checked(op, info, check_errors)]


def _rows(pivots: Value, count: int) -> Value:
    """The row of the matrix that each row of its factors came from."""
    type_ = TensorType((*pivots.shape[:-1], count), I32)
    return ops.CustomCall("cu_lu_pivots_to_permutation", (pivots - 1,), (type_,)).results[0]


@imports("lu_unpack")
def lu_unpack(
    op: Op, factors: Value, pivots: Value, has_data: bool = True, has_pivots: bool = True
) -> list[Value]:
    *batch, count, _ = factors.shape
    least, square = min(factors.shape[-2:]), (*batch, count, count)
    rows = ops.broadcast_over(_rows(pivots, count), [len(batch)], ops.iota(square, 0))
    lower = ops.where(_above(factors) < 0, factors, _identity(factors))
    upper = ops.where(_above(factors) < 0, 0, factors)
    parts = ops.slice_axis(lower, -1, 0, least), ops.slice_axis(upper, -2, 0, least)
    nothing = ops.full((0,), 0, factors.dtype)
    return [
        rows.eq(ops.iota(square, -2)) if has_pivots else nothing,
        *(parts if has_data else [nothing] * 2),
    ]


@imports("linalg_lu")
def lu(op: Op, a: Value, pivot: bool) -> list[Value]:
    return lu_unpack(op, *lu_factor(op, a, pivot)[:2])  # type: ignore[arg-type]


@imports("linalg_lu_solve")
def lu_solve(
    op: Op, factors: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False
) -> Value:
    if not left:
        return _adjoint(lu_solve(op, factors, pivots, _adjoint(b), True, not adjoint))
    b = _in_batch(b, common_shape(factors.shape[:-2], b.shape[:-2]))
    rows = _rows(pivots, factors.shape[-1])
    rows = ops.broadcast(ops.reshape(rows, (*rows.shape, 1)), b.shape)
    if not adjoint:
        b = take_along(b, rows, b.rank - 2)
        return _substituted(factors, _substituted(factors, b, True, True), False)
    x = _substituted(factors, _substituted(factors, b, False, how="ADJOINT"), True, True, "ADJOINT")
    return scatter_along(x, rows, x, x.rank - 2, functools.partial(scatter, monoid=None))


@imports("_linalg_solve_ex")
def solve(op: Op, a: Value, b: Value, left: bool, check_errors: bool) -> list[Value]:
    factors, pivots, info = lu_factor(op, a, True, check_errors)
    is_vector = b.rank == 1 or (b.rank == a.rank - 1 and b.shape == a.shape[:-1])
    x = lu_solve(op, factors, pivots, ops.reshape(b, (*b.shape, 1)) if is_vector else b, left)
    return [ops.reshape(x, op.shape), factors, pivots, info]


@imports("linalg_inv_ex")
def inverse(op: Op, a: Value, check_errors: bool) -> list[Value]:
    factors, pivots, info = lu_factor(op, a, True, check_errors)
    return [lu_solve(op, factors, pivots, _identity(a)), info]


@imports("_linalg_det _linalg_slogdet")
def determinant(op: Op, a: Value) -> list[Value]:
    factors, pivots, _ = lu_factor(op, a)
    last = [a.rank - 2]
    diagonal = ops.reduce(ops.Add, ops.where(_above(a).eq(0), factors, 0), last)
    signed = ops.where(pivots.ne(ops.iota(pivots.shape, -1) + 1), -diagonal, diagonal)
    if op.name == "_linalg_det":
        return [ops.reduce(ops.Mul, signed, last), factors, pivots]
    logarithm = ops.reduce(ops.Add, ops.Log(ops.Abs(signed)), last)
    return [ops.reduce(ops.Mul, ops.Sign(signed), last), logarithm, factors, pivots]


# QR and spectra


@imports("geqrf")
def reflectors(op: Op, a: Value) -> Sequence[Value]:
    return _lapack("geqrf", [a], [_like(a), ((min(a.shape[-2:]),), a.dtype)])


@imports("linalg_householder_product")
def reflector_product(op: Op, a: Value, taus: Value) -> Value:
    return _lapack("orgqr", [a, taus], [_like(a)])[0]


@imports("ormqr")
def apply_reflectors(
    op: Op, a: Value, taus: Value, c: Value, left: bool, transposes: bool
) -> Value:
    return _lapack("ormqr", [a, taus, c], [_like(c)], left=left, transpose=transposes)[0]


@imports("linalg_qr")
def qr(op: Op, a: Value, mode: str) -> list[Value]:
    packed, taus = reflectors(op, a)
    count = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    r = ops.slice_axis(ops.where(_above(a) < 0, 0, packed), -2, 0, count)
    if mode == "r":
        return [ops.full((0,), 0, a.dtype), r]
    return [reflector_product(op, ops.pad_axis(packed, -1, 0, count - a.shape[-1]), taus), r]


@imports("_linalg_svd")
def singular_values(op: Op, a: Value, is_full: bool, has_vectors: bool, driver: Any) -> list[Value]:
    (m, n), least = a.shape[-2:], min(a.shape[-2:])
    shapes = ((m, m), (n, n)) if is_full else ((m, least), (least, n))
    types = _like(a), ((least,), a.dtype.real), *((shape, a.dtype) for shape in shapes), _INFO
    _, values, u, v, info = _lapack("gesdd", [a], types, mode="SA"[is_full] if has_vectors else "N")
    check_errors(op, info)
    if not a.size:
        u, v = _identity(u), _identity(v)
    nothing = ops.full((0,), 0, a.dtype)
    return [u, values, v] if has_vectors else [nothing, values, nothing]


@imports("_linalg_eigh")
def symmetric_eigenvalues(op: Op, a: Value, triangle: str, has_vectors: bool) -> list[Value]:
    types = _like(a), (a.shape[-1:], a.dtype.real), _INFO
    mode = "V" if has_vectors else "N"
    vectors, values, info = _lapack("syevd", [a], types, uplo=triangle.upper(), mode=mode)
    check_errors(op, info)
    return [values, vectors if has_vectors else ops.full((0,), 0, a.dtype)]


@imports("linalg_matrix_exp")
def exponential(op: Op, a: Value) -> Value:
    """Scaling and squaring, around Taylor's series for a norm of 1 at most."""
    if not a.size:
        return a
    x, batch = ops.convert(a, C128 if a.dtype.is_complex else F64), tuple(range(a.rank - 2))

    def times(x: Value, y: Value) -> Value:
        return ops.Dot(x, y, ops.DotDims((a.rank - 1,), (a.rank - 2,), batch, batch), x.dtype)

    norm = ops.reduce(ops.Max, ops.reduce(ops.Add, ops.Abs(x), [a.rank - 2]), [a.rank - 2])
    halvings = ops.where(ops.IsFinite(norm) & (norm > 1), ops.Ceil(ops.Log2(norm)), 0)
    x *= ops.broadcast_leading(ops.convert(ops.Exp2(-halvings), x.dtype), x.shape)

    def add_term(count: Value, sums: Sequence[Value], xs: Sequence[Value]) -> Sequence[Value]:
        degree = ops.broadcast(ops.convert(_DEGREE - count, x.dtype), x.shape)
        return [_identity(x) + times(xs[0], sums[0]) / degree]

    def square(y: Value, left: Value) -> tuple[Value, Value]:
        return ops.where(ops.broadcast_leading(left > 0, y.shape), times(y, y), y), left - 1

    inits = *ops.fori_loop(_DEGREE, [_identity(x)], [x], add_term), halvings
    loop = ops.While.of(inits, [], lambda _, left: ops.reduce(ops.Or, left > 0, batch), square)
    return loop.results[0]
