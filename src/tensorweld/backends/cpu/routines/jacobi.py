"""Eigenvalues and singular values by Jacobi's rotations, on a matrix in each lane.

The vectors are products of rotations and reflectors, so they are orthogonal whatever the spectrum.
A lane that has converged is rotated by the identity until the others have.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.routines import householder
from tensorweld.backends.cpu.routines.code import Code, Variable
from tensorweld.backends.cpu.routines.lanes import larger, power_of_two_scales
from tensorweld.backends.cpu.routines.values import Int, Number
from tensorweld.backends.cpu.routines.views import View

_MOST_SWEEPS = 60
"""Convergence is quadratic, and takes about ten at the most."""


class _Rotation(NamedTuple):
    """The one that makes [[first, off], [conj(off), second]] diagonal."""

    cosine: Number
    sine: Number
    shift: Number
    """What it takes from the first diagonal element and adds to the second."""

    @staticmethod
    def of(first: Number, second: Number, off: Number, is_needed: Number) -> _Rotation:
        half = (second - first) * 0.5
        square = off.squared_modulus
        far = (half.size + square.plus_product(half, half).sqrt).with_sign_of(half)
        scale = square.plus_product(far, far).sqrt.reciprocal.with_sign_of(half)
        cosine, sine, shift = far * scale, off * scale, square / far
        return _Rotation(
            is_needed.choose(cosine, 1), is_needed.choose(sine, 0), is_needed.choose(shift, 0)
        )

    def __call__(self, x: Number, y: Number) -> tuple[Number, Number]:
        return (
            (x * self.cosine).minus_product(self.sine.conj, y),
            (y * self.cosine).plus_product(self.sine, x),
        )

    def turn_columns(self, a: View, rows: int, p: Int, q: Int) -> None:
        for i in a.code.range(rows):
            a[i, p], a[i, q] = self(a[i, p], a[i, q])


def _sweeps(code: Code, n: int) -> Iterator[tuple[Int, Int, Callable[[Number], Iterator[None]]]]:
    """Each pair of columns, and `when` for its rotation, until a sweep has needed none."""
    sweeps, has_turned = Variable(code.number(0)), Variable(code.number(0, "i1"))

    def when_needed(is_needed: Number) -> Iterator[None]:
        for _ in code.when(is_needed.any):
            has_turned.value = 1
            yield None

    with code.repeat() as again_if:
        has_turned.value = 0
        for p in code.range(n - 1):
            for q in code.range(p + 1, n):
                yield p, q, when_needed
        sweeps.value += 1
        again_if(has_turned.value & (sweeps.value < _MOST_SWEEPS))


def _identity(like: View, n: int) -> View:
    code, v = like.code, like.temporary(n, n, width=like.width)
    for i in code.range(n):
        for j in code.range(n):
            v[i, j] = 0
        v[i, i] = 1
    return v


def _sort(keys: View, n: int, matrices: Sequence[tuple[View, int]]) -> None:
    """Into ascending order, with the columns of these matrices, which have so many rows."""
    code = keys.code
    for p in code.range(n - 1):
        for q in code.range(p + 1, n):
            swaps = keys[q] < keys[p]
            for _ in code.when(swaps.any):
                keys[p], keys[q] = swaps.choose(keys[q], keys[p]), swaps.choose(keys[p], keys[q])
                for a, rows in matrices:
                    for i in code.range(rows):
                        x, y = a[i, p], a[i, q]
                        a[i, p], a[i, q] = swaps.choose(y, x), swaps.choose(x, y)


def _phase(x: Number, dtype_tiny: float) -> Number:
    """What makes x real and not negative."""
    if not x.im:
        return (x < 0).choose(x.like(-1), 1)
    square = x.squared_modulus
    return (square > dtype_tiny).choose(x.conj * square.sqrt.reciprocal, 1)


def _turn(a: View, rows: int, j: Int, phase: Number) -> None:
    for i in a.code.range(rows):
        a[i, j] *= phase


def _tiny(a: View) -> float:
    """A square below this may have lost digits to underflow."""
    limits = np.finfo(a.dtype.numpy)
    return float(limits.tiny / limits.eps)


def eigh(a: View, n: int, has_vectors: bool) -> tuple[View, View | None]:
    """The eigenvalues and eigenvectors of the matrix whose upper triangle this is."""
    code, values = a.code, a.real.temporary(n, width=a.width)
    largest = Variable(a.real.zero)
    for i in code.range(n):
        largest.value = larger(largest.value, a[i, i].real.size)
        for j in code.range(i + 1, n):
            largest.value = larger(largest.value, a[i, j].size)
    up, down = power_of_two_scales(largest.value, a.dtype, householder.headroom(a))
    for i in code.range(n):
        values[i] = a[i, i].real * up
        for j in code.range(i + 1, n):
            a[i, j] *= up
    v, tolerance = _identity(a, n) if has_vectors else None, float(np.finfo(a.dtype.numpy).eps) / 2
    for p, q, when in _sweeps(code, n):
        first, second, off = values[p], values[q], a[p, q]
        # The test is relative to these two, which keeps the small eigenvalues of a graded matrix.
        bound = ((first * tolerance) * (second * tolerance)).size + _tiny(a)
        is_needed = off.squared_modulus > bound
        for _ in when(is_needed):
            turn = _Rotation.of(first, second, off, is_needed)
            values[p], values[q] = first - turn.shift, second + turn.shift
            a[p, q] = is_needed.choose(0, off)
            for i in code.range(p):
                a[i, p], a[i, q] = turn(a[i, p], a[i, q])
            for i in code.range(p + 1, q):
                a.conj[p, i], a[i, q] = turn(a.conj[p, i], a[i, q])
            for i in code.range(q + 1, n):
                a.conj[p, i], a.conj[q, i] = turn(a.conj[p, i], a.conj[q, i])
            if v:
                turn.turn_columns(v, n, p, q)
    _sort(values, n, [(v, n)] if v else [])
    for j in code.range(n):
        values[j] *= down
        if v:
            _turn(v, n, j, _phase(v[0, j], _tiny(a)) + (up - up))
    return values, v


def svd(a: View, m: int, n: int, u: View | None, columns: int) -> tuple[View, View | None]:
    """The singular values and V of a matrix that is not wide. It fills so many columns of U.

    Rotations make the columns orthogonal. Their QR factorization then gives U, which is complete
    even where they are zero, and a triangle that is diagonal to within rounding.
    """
    code, values = a.code, a.real.temporary(n, width=a.width)
    limits, largest = np.finfo(a.dtype.numpy), Variable(a.real.zero)
    for i in code.range(m):
        for j in code.range(n):
            largest.value = larger(largest.value, a[i, j].size)
    exponent = householder.headroom(a) // 2  # The test below takes fourth powers.
    up, down = power_of_two_scales(largest.value, a.dtype, exponent)
    for i in code.range(m):
        for j in code.range(n):
            a[i, j] *= up
    v, eps = _identity(a, n) if u else None, float(limits.eps)
    # Rounding leaves cosines of about eps. Columns past the rank are noise, and shrink for ever.
    tolerance, noise = eps * max(m, 4) ** 0.5, (largest.value * up * eps**2).squared_modulus
    for p, q, when in _sweeps(code, n):
        first, second, off = Variable(a.real.zero), Variable(a.real.zero), Variable(a.zero)
        for i in code.range(m):
            x, y = a[i, p], a[i, q]
            first.value = first.value.plus_product(x.conj, x).real
            second.value = second.value.plus_product(y.conj, y).real
            off.value = off.value.plus_product(x.conj, y)
        is_needed = off.value.squared_modulus > first.value * second.value * tolerance**2 + _tiny(a)
        is_needed &= (first.value > noise) & (second.value > noise)
        for _ in when(is_needed):
            turn = _Rotation.of(first.value, second.value, off.value, is_needed)
            turn.turn_columns(a, m, p, q)
            if v:
                turn.turn_columns(v, n, p, q)
    matrices = [(a, m), *([(v, n)] if v else [])]
    for j in code.range(n):
        size = Variable(a.real.zero)
        for i in code.range(m):
            size.value += a[i, j].squared_modulus
        values[j] = -size.value
    _sort(values, n, matrices)
    taus = householder.factor(a, m, n)
    if u:
        householder.product(a, taus, n, u, m, columns)
    for j in code.range(n):
        diagonal = a[j, j].real
        values[j] = -diagonal.size
        if u and v:
            phase = _phase(v[0, j], _tiny(a)) + (up - up)
            _turn(v, n, j, phase)
            _turn(u, m, j, phase * diagonal.like(1).with_sign_of(diagonal))
    # Values that are equal to within rounding, or noise, may have changed places.
    _sort(values, n, [(u, m), (v, n)] if u and v else [])
    for j in code.range(n):
        values[j] = values[j].size * down
    return values, v
