"""Factorizations: JAX's idioms around its LAPACK calls, for our own back end."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64, Array
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Replacement, fed_by, rule

_SMALLEST = 9
"""Smaller factorizations may become graph code, which fuses with these idioms."""
_MOST_MASK_NODES = 24


def _call_of(x: Value, routine: str, index: int = 0) -> ops.CustomCall | None:
    """The call on real matrices of which this is a result."""
    if isinstance(x, Result) and x.index == index and isinstance(call := x.op, ops.CustomCall):
        is_named = call.target in (f"lapack_s{routine}_ffi", f"lapack_d{routine}_ffi")
        return call if is_named and call.is_column_major and call.xs else None
    return None


def _letters(call: ops.CustomCall, *keys: str) -> str:
    codes = map(dict(call.config).get, keys)
    return "".join(chr(code) if code in range(128) else "?" for code in codes)  # type: ignore[arg-type]


def _known_matrix(x: Value) -> Array | None:
    """Its last two axes, if it is a constant that does not vary along the others."""
    while isinstance(x, ops.Broadcast) and x.dims[-2:] == (x.rank - 2, x.rank - 1) and x.rank > 2:
        x = x.x
    if isinstance(x, ops.Splat):
        return np.asarray(x.value)
    pending: list[Node] = [x]
    for node in pending:
        pending += node.operands
        is_plain = isinstance(
            node, ops.Elementwise | ops.View | ops.Splat | ops.Iota | ops.Constant
        )
        if not is_plain or len(pending) > _MOST_MASK_NODES:
            return None
    (array,) = Region((), (x,)).evaluate()
    first: Array = array[(0,) * (x.rank - 2)]
    return first if x.rank == 2 or (array == first).all() else None


class _Weighted(NamedTuple):
    """A matrix, perhaps transposed, under ops that scale or mask each element by a constant."""

    core: Value
    is_transposed: bool
    layers: list[tuple[Value, bool, bool]]
    """A constant, whether it divides, and whether it lies under a transpose."""

    @staticmethod
    def of(x: Value) -> _Weighted:
        is_transposed, layers = False, []
        while True:
            match x:
                case ops.Transpose(inner, perm) if perm == (
                    *range(x.rank - 2),
                    x.rank - 1,
                    x.rank - 2,
                ):
                    is_transposed = not is_transposed
                case ops.Select(mask, inner, ops.Splat() as zero) if mask.rank and not zero.value:
                    layers.append((mask, False, is_transposed))
                case ops.Mul(inner, factor) | ops.Div(inner, factor):
                    layers.append((factor, isinstance(x, ops.Div), is_transposed))
                case _:
                    return _Weighted(x, is_transposed, layers)
            x = inner

    def weights(self) -> Array | None:
        """This is slow, so it is asked last."""
        total: Array = np.ones(self.core.shape[-2:], np.float32)
        for value, divides, is_transposed in self.layers:
            if (matrix := _known_matrix(value)) is None or not np.isin(
                matrix, (0, 0.5, 1, 2)
            ).all():
                return None
            matrix = (matrix.T if is_transposed else matrix).astype(np.float32)
            with np.errstate(all="ignore"):
                total = total / matrix if divides else total * matrix
        return total

    def has_weights(self, wanted: Array) -> bool:
        return (weights := self.weights()) is not None and np.array_equal(weights, wanted)


def _one_batch_axis(x: Value) -> Value:
    return ops.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


@rule(ops.Select, benefit=9)
@fed_by(ops.Select)
def cholesky_masks_itself(op: ops.Select, context: Context) -> Replacement:
    """The Cholesky routine zeroes the other triangle and fills a failed factor with NaN."""
    match op:
        case ops.Select(
            triangle,
            ops.Select(ops.Broadcast(is_ok, _, dims), factor, ops.Splat() as fill),
            ops.Splat() as zero,
        ) if context.native and (call := _call_of(factor, "potrf")) and op.size:
            n, a = op.shape[-1], call.xs[0]
        case _:
            return None
    if isinstance(is_ok, ops.Reshape):
        dims, is_ok = dims[: is_ok.x.rank], is_ok.x
    match is_ok:
        case ops.Compare(info, ops.Splat() as success, "EQ") if _call_of(info, "potrf", 1) is call:
            is_idiom = not success.value and np.isnan(fill.value) and not any(zero.bits)
        case _:
            return None
    fits = a.type == op.type and a.dtype in (F32, F64) and a.shape[-2] == n >= _SMALLEST
    if not (
        is_idiom and fits and dims == tuple(range(op.rank - 2)) and _letters(call, "uplo") == "L"
    ):
        return None
    if (mask := _known_matrix(triangle)) is None or not np.array_equal(mask, np.tri(n, dtype=bool)):
        return None
    return ops.reshape(ops.CholeskyFactor((_one_batch_axis(a),), True).results[0], op.shape)


def _is_lower_triangular(x: Value) -> bool:
    while isinstance(x, ops.Reshape) and x.shape[-2:] == x.x.shape[-2:]:
        x = x.x
    if isinstance(x, Result) and isinstance(x.op, ops.CholeskyFactor):
        return x.op.lower and x.index < len(x.op.a)
    weights = _Weighted.of(x).weights()
    return weights is not None and not np.triu(weights, 1).any()


def _solved_by(x: Value, *letters: str) -> tuple[Value, Value] | None:
    call = _call_of(x, "trsm")
    if call and len(call.xs) == 2 and call.xs[0].type == call.xs[1].type == x.type:
        form = _letters(call, "side", "trans_x", "uplo", "diag")
        return (call.xs[0], call.xs[1]) if form in letters else None
    return None


@rule(ops.Add, needs=Numerics.DEFAULT, benefit=9)
def cholesky_pullback(op: ops.Add, context: Context) -> Replacement:
    """S + S^T for S = L^-T Phi(L^T C) L^-1, the pullback of a Cholesky factor, is one substitution.

    It takes a sixth of the multiply-adds of the product and the two solves.
    """
    if not context.native or op.rank < 2 or not op.shape[-1] == op.shape[-2] >= _SMALLEST:
        return None
    first, second = map(_Weighted.of, op.inputs)
    if first.core is not second.core or first.is_transposed == second.is_transposed:
        return None
    outer = _solved_by(first.core, "RNLN")
    inner = outer and _solved_by(outer[1], "LTLN")
    if not outer or not inner or inner[0] is not outer[0] or not op.size:
        return None
    factor, halved, batch = inner[0], _Weighted.of(inner[1]), tuple(range(op.rank - 2))
    if not isinstance(product := halved.core, ops.Dot) or product.dims[2:] != (batch, batch):
        return None
    sides = []
    for x, contracting in zip(product.inputs, product.dims[:2]):
        if x.type != op.type or len(contracting) != 1:
            return None
        sides.append(x if contracting[0] == op.rank - 2 else ops.matrix_transpose(x))
    left, cotangent = sides[::-1] if halved.is_transposed else sides
    n, weights = op.shape[-1], [first.weights(), second.weights()]
    if left is not factor or weights[0] is None or weights[1] is None:
        return None
    # The two may count the diagonal differently, since S and its symmetric part agree there.
    differences = weights[0] != weights[1]
    np.fill_diagonal(differences, False)
    phi = np.tri(n, dtype=np.float32) - np.eye(n, dtype=np.float32) / 2
    if differences.any() or not halved.has_weights(phi) or not _is_lower_triangular(factor):
        return None
    twice = ops.CholeskyPullback((_one_batch_axis(factor),), _one_batch_axis(cotangent)).results[0]
    half = ops.reshape(twice, op.shape) * 0.5

    def rebuilt(x: Value) -> Value:
        if x is first.core:
            return half
        if isinstance(x, ops.Transpose):  # of what is now symmetric
            inside = rebuilt(x.x)
            return half if inside is half else ops.matrix_transpose(inside)
        field = "if_true" if isinstance(x, ops.Select) else "x"
        result: Value = x.replace(**{field: rebuilt(getattr(x, field))})
        return result

    return rebuilt(op.x) + rebuilt(op.y)


@rule(ops.CustomCall, needs=Numerics.DEFAULT)
def eigenvalues_alone(op: ops.CustomCall, context: Context) -> Replacement:
    """Eigenvectors that nothing reads are not computed."""
    is_eigh = op.target.startswith("lapack_") and op.target.endswith(("syevd_ffi", "heevd_ffi"))
    if not (context.native and is_eigh and _letters(op, "mode") == "V"):
        return None
    if (used := context.used_results(op)) is None or 0 in used:
        return None
    config = tuple((key, ord("N") if key == "mode" else x) for key, x in op.config)
    results: tuple[Value, ...] = op.replace(config=config).results
    return results
