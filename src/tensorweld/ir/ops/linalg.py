"""Factorizations, solves and transforms on the last axes of a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.types import C64, C128, F32, Array, Shape, TensorType


def _in_double(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


class Cholesky(Value):
    """Reads one triangle and zeroes the other. A matrix that is not positive definite gives NaN."""

    a: Value
    lower: bool

    def infer(self) -> TensorType:
        self.require(self.a.rank >= 2 and self.a.shape[-1] == self.a.shape[-2], "it is not square")
        return self.a.type

    def evaluate(self, a: Array) -> Array:
        result = _in_double(a)
        for at in np.ndindex(a.shape[:-2]):
            try:
                result[at] = np.linalg.cholesky(result[at], upper=not self.lower)
            except np.linalg.LinAlgError:
                result[at] = np.nan
            if np.isnan(result[at]).any():  # OpenBLAS may not fail at a NaN pivot.
                result[at] = np.nan
        return result.astype(a.dtype)


class TriangularSolve(Value):
    """Solves op(a) x = b, or x op(a) = b. `transpose` is NO_TRANSPOSE, TRANSPOSE or ADJOINT."""

    a: Value
    b: Value
    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose: str

    def infer(self) -> TensorType:
        self.require(self.b.rank >= 2, "b is not a matrix")
        order = self.b.shape[-2 if self.left_side else -1]
        wanted = self.b.type.with_shape((*self.b.shape[:-2], order, order))
        self.require(self.a.type == wanted, f"a must be {wanted}")
        return self.b.type

    def evaluate(self, a: Array, b: Array) -> Array:
        return substitute_in_double(a, b, *self.fields[2:]).astype(b.dtype)


def substitute_in_double(
    a: Array, b: Array, left_side: bool, lower: bool, unit_diagonal: bool, transpose: str
) -> Array:
    a, x = _in_double(a), _in_double(b)
    if transpose == "ADJOINT":
        a = a.conj()
    if (transpose != "NO_TRANSPOSE") == left_side:
        a, lower = a.mT, not lower
    rows = x if left_side else x.mT
    for i in range(a.shape[-1])[:: 1 if lower else -1]:
        known = slice(i) if lower else slice(i + 1, None)
        rows[..., i, :] -= (a[..., i, known, None] * rows[..., known, :]).sum(-2)
        if not unit_diagonal:
            rows[..., i, :] /= a[..., i, i, None]
    return x


class Fft(Value):
    """`kind` is FFT, IFFT, RFFT or IRFFT; `lengths` are those of the real or full signal."""

    x: Value
    kind: str
    lengths: Shape

    def infer(self) -> TensorType:
        self.require(1 <= len(self.lengths) <= self.x.rank, f"lengths {self.lengths} do not fit")
        rest, last = self.x.shape[:-1], self.lengths[-1]
        if self.kind == "RFFT":
            return TensorType((*rest, last and last // 2 + 1), C64 if self.x.dtype is F32 else C128)
        if self.kind == "IRFFT":
            return TensorType((*rest, last), self.x.dtype.real)
        return self.x.type

    def evaluate(self, x: Array) -> Array:
        import scipy.fft  # slow to import, and seldom needed

        if self.size == 0 or x.size == 0:
            return np.zeros(self.shape, self.dtype.numpy)
        transform: Any = getattr(scipy.fft, self.kind.lower() + "n")
        return np.asarray(transform(x, self.lengths), self.dtype.numpy)
