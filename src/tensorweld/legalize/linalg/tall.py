"""QR and SVD of a tall matrix, with its long axis in products that the threads share.

CholeskyQR2 reduces all but the top n rows to a triangle, and LAPACK factors the 2n rows that are
left. Householder's reflectors see the lower rows only through their inner products, so they and
their signs are those of the whole matrix. The second Gram matrix shows whether the first pass was
accurate. If not, as for a condition number past 1 / sqrt(eps), LAPACK factors the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
from tensorweld.legalize.lowering import Context

Factor = Callable[..., Sequence[Value]]
_ASPECT = 8
_WORK_IN_A_LOOP, _WORK = 1 << 16, 1 << 21
"""The multiply-adds that repay compiling both ways."""


def suits(a: Value, context: Context) -> bool:
    least, most = sorted(a.shape[-2:])
    is_large = least * least * most >= (_WORK_IN_A_LOOP if context.in_loop else _WORK)
    is_alone = a.size == least * most and not a.dtype.is_complex
    is_free = context.native and context.numerics.reorders
    return is_free and is_alone and is_large and most >= _ASPECT * least > _ASPECT


def _gram(x: Value) -> Value:
    return ops.Dot(x, x, ops.DotDims((0,), (0,), (), ()), x.dtype)


def _product(x: Value, y: Value) -> Value:
    return ops.Dot(x, y, ops.DotDims((1,), (0,), (), ()), x.dtype)


def _solve(upper: Value, b: Value, is_unit: bool = False) -> Value:
    return ops.TriangularSolve(upper, b, True, False, is_unit, "NO_TRANSPOSE")


def _top(x: Value, n: int) -> Value:
    return ops.slice_axis(x, 0, 0, n)


def _below(x: Value, n: int) -> Value:
    return ops.slice_axis(x, 0, n, x.shape[0])


def _identity(n: int, like: Value) -> Value:
    return ops.convert(ops.iota((n, n), 0).eq(ops.iota((n, n), 1)), like.dtype)


def _if(condition: Value, xs: Sequence[Value], then: Factor, otherwise: Factor) -> Sequence[Value]:
    """A transpose is left to the branches, where it folds into their products."""
    captures = tuple(x.x if isinstance(x, ops.Transpose) else x for x in xs)
    params = parameters(x.type for x in captures)
    own = [x.with_operands([p]) if isinstance(x, ops.Transpose) else p for x, p in zip(xs, params)]
    branches = tuple(Region(params, tuple(each(*own))) for each in (otherwise, then))
    return ops.Case(condition, captures, branches).results


def _times_inverse(a: Value, upper: Value) -> Value:
    """In the layout that a has. A Jacobian usually comes transposed."""
    if isinstance(a, ops.Transpose):
        return ops.matrix_transpose(
            ops.TriangularSolve(upper, a.x, True, False, False, "TRANSPOSE")
        )
    return ops.TriangularSolve(upper, a, False, False, False, "NO_TRANSPOSE")


def factored(a: Value, factor: Factor, long: Sequence[int]) -> Sequence[Value]:
    """`factor(a)`, of which the results at `long` have a row for each of a's."""
    n = a.shape[1]
    first = ops.Cholesky(_gram(_below(a, n)), False)
    basis = _times_inverse(a, first)  # Its top rows are unused, and save a copy.
    gram = _gram(_below(basis, n))
    error = gram - _identity(n, a)

    def reduced(a: Value, first: Value, basis: Value, gram: Value) -> Sequence[Value]:
        second = ops.Cholesky(gram, False)
        results = list(factor(ops.concat([_top(a, n), _product(second, first)], 0)))
        for at in long:
            rest = _product(_below(basis, n), _solve(second, _below(results[at], n)))
            results[at] = ops.concat([_top(results[at], n), rest], 0)
        return results

    is_accurate = ops.reduce(ops.Add, error * error, (0, 1)) < 0.25
    return _if(is_accurate, (a, first, basis, gram), reduced, lambda a, *_: factor(a))


def reflector_product(a: Value, taus: Value, orgqr: Factor) -> Sequence[Value]:
    """The first columns of I - V T V^T, the compact WY form. A NaN would spread too far in it."""
    n = a.shape[1]
    down, across = ops.iota((n, n), 0), ops.iota((n, n), 1)
    top = ops.where(down > across, _top(a, n), _identity(n, a))
    scaled = ops.broadcast_leading(taus, (n, n)) * (_gram(top) + _gram(_below(a, n)))

    def compact(a: Value, taus: Value, top: Value, scaled: Value) -> Sequence[Value]:
        right = ops.broadcast_leading(-taus, (n, n)) * ops.matrix_transpose(top)
        right = _solve(scaled, right, is_unit=True)
        parts = _identity(n, a) + _product(top, right), _product(_below(a, n), right)
        return [ops.concat(parts, 0)]

    is_finite = ops.reduce(ops.And, ops.IsFinite(scaled), (0, 1))
    return _if(is_finite, (a, taus, top, scaled), compact, lambda a, taus, *_: orgqr(a, taus))
