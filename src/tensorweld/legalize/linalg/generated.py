"""Which batches are factored by the back end's own routines, and the ops that do it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import I32, Shape
from tensorweld.legalize.lowering import Context

NOT_FINITE = -4
"""The info that jaxlib reports."""
_LEAST_BATCH, _LARGEST_IN_A_LOOP = 4, 4
_LARGEST_SPECTRAL, _LARGEST_QR = 24, 48
_LANE_ELEMENTS = 4096


def parts(x: Value, rank: int = 2) -> tuple[Value, ...]:
    """With one batch axis before the last `rank`."""
    shape = math.prod(x.shape[:-rank]), *x.shape[-rank:]
    return tuple(ops.reshape(part, shape) for part in ops.complex_parts(x))


def results(op: ops.Factorization, batch: Shape, *is_real: bool) -> list[Value]:
    """As whole tensors with these batch axes. Those that are not always real have a's type."""
    rest = (ops.reshape(x, (*batch, *x.shape[1:])) for x in op.results[:-1])
    return [
        next(rest) if real or len(op.a) == 1 else ops.Complex(next(rest), next(rest))
        for real in is_real
    ]


def _fills_lanes(a: Value, largest: int, context: Context) -> bool:
    """A matrix in each lane beats LAPACK while they fit in the cache. A tiny one does alone."""
    if not context.has_routines:
        return a.size > 0
    least, most = sorted(a.shape[-2:])
    if math.prod(a.shape[:-2]) < _LEAST_BATCH:
        return a.size > 0 and context.in_loop and most <= _LARGEST_IN_A_LOOP
    return a.size > 0 and least <= largest and least * most <= _LANE_ELEMENTS


def reflectors(a: Value, context: Context) -> Sequence[Value] | None:
    if not context.native or not _fills_lanes(a, _LARGEST_QR, context):
        return None
    return results(ops.Reflectors(parts(a)), a.shape[:-2], False, False)


def reflector_product(a: Value, taus: Value, context: Context) -> Sequence[Value] | None:
    if not context.native or not taus.size or not _fills_lanes(a, _LARGEST_QR, context):
        return None
    return results(ops.ReflectorProduct(parts(a), parts(taus, 1)), a.shape[:-2], False)


def _info(values: Value) -> Value:
    first = ops.index_axis(values, values.rank - 1, 0)
    return ops.where(first.eq(first), ops.full(first.shape, 0, I32), NOT_FINITE)


# The reference target takes these two as well, for their signs. LAPACK evaluates them there.


def eigh(a: Value, lower: bool, has_vectors: bool, context: Context) -> Sequence[Value] | None:
    if not _fills_lanes(a, _LARGEST_SPECTRAL, context):
        return None
    values, vectors = results(ops.Eigh(parts(a), lower, has_vectors), a.shape[:-2], True, False)
    return vectors if has_vectors else a, values, _info(values)


def svd(
    a: Value, mode: str, unwritten: Sequence[Value], context: Context
) -> Sequence[Value] | None:
    """The results of `gesdd`, whose U and V^H are `unwritten` in mode N."""
    least, most = sorted(a.shape[-2:])
    columns = {"A": most, "S": least, "N": 0}[mode]
    is_large = context.has_routines and most * columns > _LANE_ELEMENTS
    if is_large or not _fills_lanes(a, _LARGEST_SPECTRAL, context):
        return None
    is_wide = a.shape[-2] < a.shape[-1]
    tall = _adjoint(a) if is_wide else a
    values, u, v = results(ops.Svd(parts(tall), columns), a.shape[:-2], True, False, False)
    u, v = (v, u) if is_wide else (u, v)
    return a, values, *((u, _adjoint(v)) if columns else unwritten), _info(values)


def _adjoint(a: Value) -> Value:
    return ops.conjugate(ops.matrix_transpose(a))
