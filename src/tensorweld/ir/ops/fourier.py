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


def roots_of_unity(powers: Array, n: int) -> Array:
    """Whole quarter turns are exact."""
    quarters = (8 * powers + n) // (2 * n)
    rest = np.exp(-0.5j * np.pi * (4 * powers - quarters * n) / n)
    return np.asarray(rest * np.array([1, -1j, -1, 1j])[quarters % 4])


def convolution_length(n: int) -> int:
    """The convenient length at which Bluestein's method convolves with a chirp."""
    return min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5, 7, 9, 15))


def bluestein_tables(n: int) -> tuple[Array, Array]:
    """The chirp, and the spectrum of the convolution's kernel with the inverse's scale."""
    padded, chirp = convolution_length(n), roots_of_unity(np.arange(n) ** 2 % (2 * n), 2 * n)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * n + 1), chirp[:0:-1]]).conj()
    return chirp, np.fft.fft(kernel) / padded


class FftColumns(MultiOp):
    """The forward transform of each column of a batch of matrices, on real and imaginary parts.

    A real part alone gives Hartley's transform: the spectrum's real part less its imaginary one.
    Only the CPU has that, and lengths with a prime factor past `LARGEST_PRIME`.
    """

    parts: tuple[Value, ...]

    @property
    def matrices(self) -> TensorType:
        return self.parts[0].type

    def infer(self) -> Iterable[TensorType]:
        type_ = self.matrices
        self.require(self.parts[-1].type == type_, "the parts differ")
        self.require(type_.rank == 3 and type_.size, "it takes a batch of matrices")
        self.require(type_.dtype in (F32, F64), "it needs single or double precision")
        return [type_] * len(self.parts)

    def evaluate(self, re: Array, im: Array | None = None) -> Sequence[Array]:
        z = np.fft.fft(re if im is None else re + 1j * im, axis=1)
        parts = [z.real - z.imag] if im is None else [z.real, z.imag]
        return [part.astype(re.dtype) for part in parts]
