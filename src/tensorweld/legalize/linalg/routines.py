"""JAX's `lapack_*_ffi` custom calls, with the operands and results that jaxlib gives them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, Shape
from tensorweld.legalize.linalg import direct, generated, tall, tridiagonal
from tensorweld.legalize.linalg.binding import (
    PREFIXES,
    Argument,
    Out,
    Scratch,
    Workspace,
    call,
    for_each,
    out,
    scratch,
)
from tensorweld.legalize.lowering import Context, refusal

TARGET = re.compile(r"lapack_([sdcz])(\w+)_ffi")
_REAL_NAMES = {"ungqr": "orgqr", "unmqr": "ormqr", "heevd": "syevd", "hetrd": "sytrd"}


@dataclass(frozen=True)
class _LapackCall:
    """One custom call. Its checks keep a malformed one from reaching LAPACK's memory accesses."""

    op: ops.CustomCall
    name: str

    def number(self, key: str) -> int:
        found = dict(self.op.config).get(key)
        self.op.require(isinstance(found, int), f"{self.op.target} needs an integer {key!r}")
        assert isinstance(found, int)
        return found

    def letter(self, key: str, allowed: str) -> str:
        code = self.number(key)
        self.op.require(code in map(ord, allowed), f"{key!r} must be one of the letters {allowed}")
        return chr(code)

    def require(self, condition: bool) -> None:
        self.op.require(condition, f"the operands or attributes do not fit {self.op.target}")

    def order(self, a: Value) -> int:
        self.require(a.shape[-1] == a.shape[-2])
        return a.shape[-1]

    def call(self, *arguments: Argument) -> list[Value]:
        """Call the routine with `info` appended. Matrices are turned to and from column-major."""
        results = call(self.name, self.op.xs[0].dtype, *map(_column_major, arguments), out(I32))
        return [ops.matrix_transpose(result) if result.rank == 2 else result for result in results]


def _column_major(argument: Argument) -> Argument:
    if isinstance(argument, Out | Scratch) and argument.initial.rank == 2:
        return type(argument)(ops.matrix_transpose(argument.initial))
    return argument


def _stride(a: Value) -> int:
    return max(a.shape[0], 1)


def _work(a: Value, real_length: int) -> list[Argument]:
    """`work` and `lwork`, and the `rwork` that only complex routines take."""
    real = [scratch(a.dtype.real, real_length)] if a.dtype.is_complex else []
    return [Workspace(a.dtype), *real]


Routine = Callable[..., Sequence[Value]]


def _if_finite(routine: Routine) -> Routine:
    """These iterations may never end on an infinity or a NaN, so they are given zeros instead.

    Where they do end, they may lose it.
    """

    def guarded(lapack: _LapackCall, a: Value) -> Sequence[Value]:
        each = ops.IsFinite(ops.complex_parts(a)[0]) & ops.IsFinite(ops.complex_parts(a)[-1])
        finite = ops.reduce(ops.And, each, (0, 1))
        *results, info = routine(lapack, ops.where(ops.broadcast(finite, a.shape), a, 0))
        return *results, ops.where(finite, info, generated.NOT_FINITE)

    return guarded


def _geqrf(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    taus = out(a.dtype, min(a.shape))
    return lapack.call(*a.shape, Out(a), _stride(a), taus, Workspace(a.dtype))[:-1]


def _geqp3(lapack: _LapackCall, a: Value, pivots: Value) -> Sequence[Value]:
    lapack.require(pivots.shape == a.shape[1:] and pivots.dtype is I32)
    taus, work = out(a.dtype, min(a.shape)), _work(a, 2 * a.shape[1])
    return lapack.call(*a.shape, Out(a), _stride(a), Out(pivots), taus, *work)[:-1]


def _orgqr(lapack: _LapackCall, a: Value, taus: Value) -> Sequence[Value]:
    lapack.require(a.shape[0] >= a.shape[1] >= taus.size and taus.dtype is a.dtype)
    return lapack.call(*a.shape, taus.size, Out(a), _stride(a), taus, Workspace(a.dtype))[:-1]


def _ormqr(lapack: _LapackCall, a: Value, taus: Value, c: Value) -> Sequence[Value]:
    left = lapack.number("left")
    lapack.require(a.shape[0] == c.shape[0 if left else 1] and taus.size <= min(a.shape))
    lapack.require(a.dtype is taus.dtype is c.dtype)
    transpose = "N" if not lapack.number("transpose") else "C" if a.dtype.is_complex else "T"
    reflectors = taus.size, Scratch(a), _stride(a), taus  # it writes to a, and then restores it
    product = Out(c), _stride(c), Workspace(a.dtype)
    return lapack.call("L" if left else "R", transpose, *c.shape, *reflectors, *product)[:-1]


def _svd(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    (m, n), mode = a.shape, lapack.letter("mode", "ASN")
    least, most = sorted(a.shape)
    u_shape, v_shape = ((m, m), (n, n)) if mode == "A" else ((m, least), (least, n))
    if mode == "N":
        u_shape = v_shape = 1, 1
    u, v = out(a.dtype, *u_shape), out(a.dtype, *v_shape)
    arguments = m, n, Out(a), _stride(a), out(a.dtype.real, least)
    vectors = u, _stride(u.initial), v, _stride(v.initial)
    if lapack.name == "gesvd":
        results = lapack.call(mode, mode, *arguments, *vectors, *_work(a, 5 * least))
    else:
        real = 7 if mode == "N" else max(5 * least + 5, 2 * (most + least) + 1)
        work = [*_work(a, least * real), scratch(I32, 8 * least)]
        results = lapack.call(mode, *arguments, *vectors, *work)
    if mode == "N":
        results[2:4] = (ops.full(t.shape[-2:], 0, a.dtype) for t in lapack.op.types[2:4])
    return results


def _eigh(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    """Neither the other triangle nor the diagonal's imaginary part is read."""
    lapack.order(a)
    down, across = ops.iota(a.shape, 0), ops.iota(a.shape, 1)
    is_read = down > across if lapack.letter("uplo", "LU") == "L" else down < across
    diagonal = ops.where(down.eq(across), ops.convert(ops.complex_parts(a)[0], a.dtype), 0)
    return _if_finite(_syevd)(lapack, ops.where(is_read, a, diagonal))


def _syevd(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    n, options = lapack.order(a), (lapack.letter("mode", "VN"), lapack.letter("uplo", "LU"))
    work = map(Workspace, dict.fromkeys((a.dtype, a.dtype.real, I32)))
    return lapack.call(*options, n, Out(a), _stride(a), out(a.dtype.real, n), *work)


def _eigenvalues(a: Value) -> list[Out]:
    """Real routines return the real and the imaginary parts separately."""
    return [out(a.dtype, a.shape[0])] * (1 if a.dtype.is_complex else 2)


def _geev(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    n = lapack.order(a)
    sides = [lapack.letter(key, "VN") for key in ("compute_left", "compute_right")]
    vectors, work = (out(a.dtype, n, n), _stride(a)) * 2, _work(a, 2 * n)
    results = lapack.call(*sides, n, Scratch(a), _stride(a), *_eigenvalues(a), *vectors, *work)
    if not a.dtype.is_complex:
        results[2:4] = (_unpack_conjugates(packed, results[1]) for packed in results[2:4])
    return results


def _unpack_conjugates(packed: Value, imaginary_eigenvalues: Value) -> Value:
    """Two columns hold the parts of the vector whose eigenvalue has a positive imaginary part."""
    side = ops.broadcast(imaginary_eigenvalues, packed.shape)
    re = ops.where(side < 0, ops.pad_axis(packed, 1, 1, -1), packed)
    im = ops.where(side > 0, ops.pad_axis(packed, 1, -1, 1), ops.where(side < 0, -packed, 0))
    return ops.Complex(re, im)


def _gees(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    n, unused_selector = lapack.order(a), 0
    options = lapack.letter("mode", "VN"), lapack.letter("sort", "N"), unused_selector
    outputs: list[Argument] = [Out(a), _stride(a), out(I32), *_eigenvalues(a)]
    outputs += out(a.dtype, n, n), _stride(a)
    work = [*_work(a, n), scratch(I32, n)]
    form, selected, *values, vectors, info = lapack.call(*options, n, *outputs, *work)
    return form, vectors, *values, selected, info


def _gehrd(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    n, low, high = lapack.order(a), lapack.number("low"), lapack.number("high")
    lapack.require(1 <= low <= max(n, 1) and min(low, n) <= high <= n)
    taus = out(a.dtype, max(n - 1, 0))
    return lapack.call(n, low, high, Out(a), _stride(a), taus, Workspace(a.dtype))


def _sytrd(lapack: _LapackCall, a: Value) -> Sequence[Value]:
    n, real = lapack.order(a), a.dtype.real
    outputs = out(real, n), out(real, max(n - 1, 0)), out(a.dtype, max(n - 1, 0))
    return lapack.call(
        lapack.letter("uplo", "LU"), n, Out(a), _stride(a), *outputs, Workspace(a.dtype)
    )


def _gtsv(lapack: _LapackCall) -> Sequence[Value]:
    *bands, b = lapack.op.xs
    lapack.require(len(bands) == 3 and b.rank >= 2)
    lapack.require(all(band.type == b.type.with_shape(b.shape[:-1]) for band in bands))
    return tridiagonal.solve(bands, b) if b.size else [*bands, b, ops.full(b.shape[:-2], 0, I32)]


# Each routine on one item of the batch, and the ranks of that item's operands.
_ROUTINES: dict[str, tuple[Routine, Shape]] = {
    "geqrf": (_geqrf, (2,)),
    "geqp3": (_geqp3, (2, 1)),
    "orgqr": (_orgqr, (2, 1)),
    "ormqr": (_ormqr, (2, 1, 2)),
    "gesdd": (_if_finite(_svd), (2,)),
    "gesvd": (_if_finite(_svd), (2,)),
    "syevd": (_eigh, (2,)),
    "geev": (_if_finite(_geev), (2,)),
    "gees": (_if_finite(_gees), (2,)),
    "gehrd": (_gehrd, (2,)),
    "sytrd": (_sytrd, (2,)),
}


def lower_lapack_call(op: ops.CustomCall, context: Context) -> Sequence[Value]:
    target = TARGET.fullmatch(op.target)
    assert target
    prefix, name = target.groups()
    lapack = _LapackCall(op, name)
    lapack.require(bool(op.xs) and PREFIXES.get(op.xs[0].dtype) == prefix)
    if not op.is_column_major:
        raise refusal(op, f"the layouts of custom call {op.target!r} must be column-major")
    if name == "trsm":
        return [_trsm(lapack)]
    if name == "gtsv":
        return _gtsv(lapack)
    if name in ("getrf", "potrf"):
        lapack.require(len(op.xs) == 1 and op.xs[0].rank >= 2)
        if name == "getrf":
            return direct.lu(op.xs[0], context)
        lapack.order(op.xs[0])
        return direct.cholesky(op.xs[0], lapack.letter("uplo", "LU") == "L", context)
    real_name = _REAL_NAMES.get(name, name)
    hermitian = real_name in _REAL_NAMES.values() and prefix in "cz"
    if real_name not in _ROUTINES or hermitian != (name in _REAL_NAMES):
        raise refusal(op, f"custom call {op.target!r} is not a LAPACK routine that JAX calls")
    routine, ranks = _ROUTINES[real_name]
    batch = op.xs[0].shape[: -ranks[0]]
    lapack.require([x.rank for x in op.xs] == [len(batch) + rank for rank in ranks])
    lapack.require(all(x.shape[: len(batch)] == batch for x in op.xs))
    found = _generated(lapack, real_name, context)
    factor: Routine = functools.partial(routine, lapack)
    if not found and ranks[0] == 2 and tall.suits(op.xs[0], context):
        alone = (ops.reshape(x, x.shape[len(batch) :]) for x in op.xs)
        return [ops.reshape(x, batch + x.shape) for x in _tall(lapack, real_name, factor, *alone)]
    return found or for_each(factor, batch, *op.xs)


def _tall(lapack: _LapackCall, name: str, factor: Routine, a: Value, *xs: Value) -> Sequence[Value]:
    m, n = a.shape
    if name == "geqrf" and m > n:
        return tall.factored(a, factor, [0])
    if name == "orgqr" and m > n == xs[0].size and xs[0].dtype is a.dtype:
        return tall.reflector_product(a, xs[0], factor)
    if name not in ("gesdd", "gesvd") or (mode := lapack.letter("mode", "ASN")) == "A":
        return factor(a, *xs)
    turn = ops.matrix_transpose if m < n else lambda x: x

    def svd(x: Value) -> Sequence[Value]:
        _, values, u, v, info = factor(turn(x))
        return values, info, *(() if mode == "N" else (u, v) if m > n else map(turn, (v, u)))

    values, info, *vectors = tall.factored(turn(a), svd, [] if mode == "N" else [2])
    unwritten = (ops.full(t.shape[-2:], 0, a.dtype) for t in lapack.op.types[2:4])
    u, v = unwritten if mode == "N" else map(turn, vectors if m > n else vectors[::-1])
    return a, values, u, v, info


def _trsm(lapack: _LapackCall) -> Value:
    lapack.require(len(lapack.op.xs) in (2, 3))
    a, b, *scales = lapack.op.xs  # older exports pass a scale for b
    for scale in scales:
        b *= ops.broadcast(scale, b.shape)
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}
    return ops.TriangularSolve(
        a,
        b,
        left_side=lapack.letter("side", "LR") == "L",
        lower=lapack.letter("uplo", "LU") == "L",
        unit_diagonal=lapack.letter("diag", "UN") == "U",
        transpose=transpose[lapack.letter("trans_x", "NTC")],
    )


def _generated(lapack: _LapackCall, name: str, context: Context) -> Sequence[Value] | None:
    a, *others = lapack.op.xs
    match name:
        case "geqrf":
            return generated.reflectors(a, context)
        case "orgqr":
            return generated.reflector_product(a, others[0], context)
        case "syevd":
            lapack.order(a)
            lower, has_vectors = (
                lapack.letter("uplo", "LU") == "L",
                lapack.letter("mode", "VN") == "V",
            )
            return generated.eigh(a, lower, has_vectors, context)
        case "gesdd" | "gesvd":
            unwritten = [ops.splat(0, type_) for type_ in lapack.op.types[2:4]]
            return generated.svd(a, lapack.letter("mode", "ASN"), unwritten, context)
    return None
