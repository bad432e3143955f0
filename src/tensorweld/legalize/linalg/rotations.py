"""Jacobi's methods for a GPU. A round rotates disjoint pairs of columns, all at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, I32
from tensorweld.legalize.linalg import columnwise
from tensorweld.legalize.linalg.columnwise import (
    Values,
    adjoint,
    along,
    divided,
    identity,
    magnitude,
    product,
    real_part,
    spread,
    squared,
)

_MOST_SWEEPS = 40


class _Rotation(NamedTuple):
    """Column j becomes `own[j]` times itself and `other[j]` times its partner."""

    partners: Value
    own: Value
    other: Value
    moves: Value

    def of_columns(self, a: Value) -> Value:
        return spread(self.own, a) * a + spread(self.other, a) * ops.take(a, self.partners, 2)


def _rotation(partners: Value, diagonal: Value, coupling: Value, tolerance: float) -> _Rotation:
    """`coupling[j]` is the element in row j and its partner's column. Both are [B, 1, N]."""
    numbers, others = ops.iota(diagonal.shape, 2, I32), ops.broadcast(partners, diagonal.shape)
    is_first, facing = numbers < others, ops.take(diagonal, partners, 2)
    # Both of a pair must see the same number, or their rotation would not be unitary.
    coupling = ops.where(is_first, coupling, ops.conjugate(ops.take(coupling, partners, 2)))
    size, gap = ops.Sqrt(squared(coupling)), facing - diagonal
    least = tolerance * (ops.Sqrt(ops.Abs(diagonal)) * ops.Sqrt(ops.Abs(facing))) + tolerance**2.5
    moves = (size > least) & numbers.ne(others)
    tangent = 2 * size / (ops.Abs(gap) + ops.Sqrt(gap * gap + 4 * size * size))
    tangent = ops.where(ops.where(gap.eq(0), is_first, gap > 0), tangent, -tangent)
    cosine = 1 / ops.Sqrt(1 + (tangent := ops.where(moves, tangent, 0)) * tangent)
    own, sine = (ops.convert(x, coupling.dtype) for x in (cosine, tangent * cosine))
    return _Rotation(partners, own, -sine * divided(ops.conjugate(coupling), size), moves)


def _sweeps(a: Value, rotate: Callable[[Value, Value], tuple[Value, _Rotation]]) -> Values:
    """The matrix once a sweep changes nothing, and the product of the rotations."""
    n = a.shape[2]
    rounds = n | 1

    def round_(turn: Value, carries: Values, _: Values) -> Values:
        a, vectors, has_moved = carries
        numbers = ops.iota((n,), 0, I32)
        partners = ops.Rem(
            spread(turn + rounds, numbers) - numbers, ops.splat(rounds, numbers.type)
        )
        a, rotation = rotate(a, ops.where(partners < n, partners, numbers))
        moves = ops.reduce(ops.Or, rotation.moves, (0, 1, 2))
        return a, rotation.of_columns(vectors), has_moved | moves

    def sweep(count: Value, a: Value, vectors: Value, _: Value) -> Values:
        return count + 1, *ops.fori_loop(rounds, [a, vectors, ops.scalar(False, BOOL)], (), round_)

    starts = ops.scalar(0, I32), a, identity(a, n, n), ops.scalar(True, BOOL)
    return ops.While.of(starts, (), lambda *xs: xs[3] & (xs[0] < _MOST_SWEEPS), sweep).results[1:3]


def normalized(a: Value) -> tuple[Value, Value, Callable[[Value], Value]]:
    """With elements up to 1, its scale, and what spoils a result if it was not finite."""
    scale = along(ops.Max, along(ops.Max, magnitude(a), 1), 2)
    is_finite = ops.IsFinite(scale)

    def spoiled(x: Value) -> Value:
        return x * spread(
            ops.convert(ops.where(is_finite, ops.splat(1, scale.type), math.nan), x.dtype), x
        )

    return ops.where(spread(is_finite, a), divided(a, scale), 0), scale, spoiled


def _ascending(keys: Value, like: Value) -> Value:
    """The matrix that puts columns in the order of their keys, which are [B, 1, N]."""
    square = identity(like, keys.shape[2], keys.shape[2])
    own, others = spread(ops.matrix_transpose(keys), square), spread(keys, square)
    down, across = ops.iota(square.shape, 1, I32), ops.iota(square.shape, 2, I32)
    is_before = (others < own) | (others.eq(own) & (across < down))
    ranks = along(ops.Add, ops.convert(is_before, I32), 2)
    return ops.convert(spread(ranks, square).eq(across), like.dtype)


def _phases(x: Value) -> Value:
    return ops.where(x.eq(0), 1, divided(x, ops.Abs(x)))


def first_made_real(vectors: Value) -> Value:
    return ops.conjugate(_phases(ops.slice_axis(vectors, 1, 0, 1)))


def _in_columns(a: Value, rows: Value) -> Value:
    """Each column's element in its own one of these rows."""
    return along(
        ops.Add, ops.where(ops.iota(a.shape, 1, I32).eq(ops.broadcast(rows, a.shape)), a, 0), 1
    )


def diagonal(a: Value) -> Value:
    return _in_columns(a, ops.iota(a.shape[2:], 0, I32))


def _epsilon(a: Value) -> float:
    return float(np.finfo(a.dtype.real.numpy).eps)


def hermitian(a: Value, lower: bool) -> Value:
    """From one triangle."""
    a, down, across = a if lower else adjoint(a), ops.iota(a.shape, 1), ops.iota(a.shape, 2)
    rest = ops.where(down < across, adjoint(a), ops.convert(real_part(a), a.dtype))
    return ops.where(down > across, a, rest)


def eigh(a: Value, lower: bool) -> Values:
    def rotate(a: Value, partners: Value) -> tuple[Value, _Rotation]:
        coupling = ops.conjugate(_in_columns(a, partners))
        rotation = _rotation(partners, real_part(diagonal(a)), coupling, _epsilon(a))
        turned = rotation.of_columns(adjoint(rotation.of_columns(a)))
        is_paired = ops.iota(a.shape, 1, I32).eq(ops.broadcast(partners, a.shape))
        return ops.where(is_paired & spread(rotation.moves, a), 0, turned), rotation

    a, scale, spoiled = normalized(hermitian(a, lower))
    a, vectors = _sweeps(a, rotate)
    order = _ascending(values := real_part(diagonal(a)), a)
    values, vectors = product(values, real_part(order)), product(vectors, order)
    vectors *= spread(first_made_real(vectors), vectors)
    return spoiled(values * spread(scale, values)), spoiled(vectors)


def svd(a: Value, left_vectors: int) -> Values:
    """One-sided. U comes from a QR factorization, so it is unitary even where values are 0."""

    def rotate(a: Value, partners: Value) -> tuple[Value, _Rotation]:
        coupling = along(ops.Add, ops.conjugate(a) * ops.take(a, partners, 2), 1)
        tolerance = _epsilon(a) * math.sqrt(a.shape[1])
        rotation = _rotation(partners, along(ops.Add, squared(a), 1), coupling, tolerance)
        return rotation.of_columns(a), rotation

    a, scale, spoiled = normalized(a)
    a, v = _sweeps(a, rotate)
    order = _ascending(-(norms := ops.Sqrt(along(ops.Add, squared(a), 1))), a)
    values = spoiled(product(norms, real_part(order)) * spread(scale, norms))
    if not left_vectors:
        return values, ops.slice_axis(a, 2, 0, 0), ops.slice_axis(v, 2, 0, 0)
    a, v = product(a, order), product(v, order)
    phases = first_made_real(v)
    packed, taus = columnwise.reflectors(a * spread(phases, a))
    u, signs = columnwise.reflector_product(packed, taus, left_vectors), _phases(diagonal(packed))
    signs = ops.concat([signs, ops.full((a.shape[0], 1, left_vectors - a.shape[2]), 1, a.dtype)], 2)
    return values, spoiled(u * spread(signs, u)), spoiled(v * spread(phases, v))
