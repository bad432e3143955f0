"""The one Fourier transform that back ends implement. Legalization writes `Fft` with it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.ir.node import MultiOp, Value
from tensorweld.ir.types import F32, F64, Array, TensorType

LARGEST_PRIME = 199
"""A prime factor costs that many multiply-adds an element. Past this, a convolution costs less."""


def small_factors(n: int) -> list[int] | None:
    """The prime factors, greatest first, unless one is past `LARGEST_PRIME`."""
    factors = []
    for factor in range(2, LARGEST_PRIME + 1):
        while n > 1 and n % factor == 0:
            factors.append(factor)
            n //= factor
    return factors[::-1] if n == 1 else None


class FftColumns(MultiOp):
    """The forward transform of each column of a batch of matrices, on real and imaginary parts."""

    re: Value
    im: Value

    def infer(self) -> Iterable[TensorType]:
        self.require(self.re.type == self.im.type, "the parts differ")
        self.require(self.re.rank == 3 and self.re.size, "it takes a batch of matrices")
        self.require(self.re.dtype in (F32, F64), "it needs single or double precision")
        self.require(small_factors(self.re.shape[1]), "the length must have small prime factors")
        return self.re.type, self.im.type

    def evaluate(self, re: Array, im: Array) -> Sequence[Array]:
        spectrum = np.fft.fft(re + 1j * im, axis=1)
        return [part.astype(re.dtype) for part in (spectrum.real, spectrum.imag)]
