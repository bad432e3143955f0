"""QR by Householder reflectors, in LAPACK's form and with its signs, on a matrix in each lane."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorweld.backends.cpu.routines.code import Variable
from tensorweld.backends.cpu.routines.lanes import larger, power_of_two_scales
from tensorweld.backends.cpu.routines.values import Int, Number
from tensorweld.backends.cpu.routines.views import View


class Reflector(NamedTuple):
    """I - tau v v^H takes `beta` e1 to the column. Below its 1, v is the column times `scale`."""

    beta: Number
    tau: Number
    scale: Number

    @staticmethod
    def of(alpha: Number, squares: Number, is_reduced: Number) -> Reflector:
        """From a column's first element and the sum of the others' squares."""
        is_reduced = is_reduced & alpha.imag.eq(0) if alpha.im else is_reduced
        beta = -(alpha.squared_modulus + squares).sqrt.with_sign_of(alpha.real)
        tau, scale = -(alpha - beta) / beta, (alpha - beta).reciprocal
        return Reflector(
            is_reduced.choose(alpha.real, beta),
            is_reduced.choose(0, tau),
            is_reduced.choose(0, scale),
        )


def headroom(a: View) -> int:
    """The exponent to scale to, so that sums of squares are as far from underflow as can be."""
    return int(np.finfo(a.dtype.numpy).maxexp) // 2 - 16


def _reflect(a: View, k: Int, m: int, tau: Number, target: View, first: Int, n: int) -> None:
    """Apply the reflector in column k of a to the target's columns from `first`."""
    code = a.code
    for j in code.range(first, n):
        total = Variable(target[k, j])
        for i in code.range(k + 1, m):
            total.value = total.value.plus_product(a[i, k].conj, target[i, j])
        weight = total.value * tau
        target[k, j] -= weight
        for i in code.range(k + 1, m):
            target[i, j] = target[i, j].minus_product(weight, a[i, k])


def factor(a: View, m: int, n: int) -> View:
    """In place, as `geqrf`. Returns the taus."""
    code, taus = a.code, a.temporary(min(m, n), width=a.width)
    for k in code.range(min(m, n)):
        rest = Variable(a.real.zero)
        for i in code.range(k + 1, m):
            rest.value = larger(rest.value, a[i, k].size)
        up, down = power_of_two_scales(larger(rest.value, a[k, k].size), a.dtype, headroom(a))
        squares = Variable(a.real.zero)
        for i in code.range(k + 1, m):
            squares.value += (a[i, k] * up).squared_modulus
        reflector = Reflector.of(a[k, k] * up, squares.value, rest.value.eq(0))
        a[k, k], taus[k] = reflector.beta * down, reflector.tau
        for i in code.range(k + 1, m):
            a[i, k] = a[i, k] * up * reflector.scale
        _reflect(a, k, m, reflector.tau.conj, a, k + 1, n)
    return taus


def product(a: View, taus: View, count: int, q: View, m: int, n: int) -> None:
    """The first n columns of the product of `count` reflectors, as `orgqr`."""
    code = a.code
    for i in code.range(m):
        for j in code.range(n):
            q[i, j] = 0
    for i in code.range(n):
        q[i, i] = 1
    for k in code.range(count - 1, -1, -1):
        _reflect(a, k, m, taus[k], q, k, n)
