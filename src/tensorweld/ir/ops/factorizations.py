"""The factorizations and solves that the CPU back end generates. Legalization makes them.

A matrix is given as its real part, or as its real and imaginary parts, with one batch axis first.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.calls import Routine
from tensorweld.ir.ops.linalg import substitute_in_double
from tensorweld.ir.types import F32, F64, I32, Array, TensorType

_WIDEST_PANEL = 48
_ONE_TASK = {1: 1 << 17, 2: 1 << 21, 16: 1 << 27}
"""The work up to which a matrix stays on one thread, in a batch of at least so many."""


def _lapack(name: str, like: Array) -> Any:
    return importlib.import_module("scipy.linalg").get_lapack_funcs(name, [like])


def _stacked(results: Iterable[Sequence[Any]]) -> list[Array]:
    return [np.stack(each) for each in zip(*results)]


def _phases(vectors: Array) -> Array:
    """What makes the first element of each column real and not negative."""
    first = vectors[:, :1]
    return np.where(first == 0, 1, first.conj() / np.where(first == 0, 1, abs(first)))


class Factorization(Routine):
    """Its last result is a workspace, which is empty unless the threads share each matrix."""

    a: tuple[Value, ...]

    @property
    def batch(self) -> int:
        return self.a[0].shape[0]

    @property
    def rows(self) -> int:
        return self.a[0].shape[1]

    @property
    def columns(self) -> int:
        return self.a[0].shape[2]

    @property
    def work(self) -> int:
        """About how many multiply-adds it takes."""
        return self.a[0].size * min(self.rows, self.columns) * len(self.a) ** 2 // 3

    @property
    def packed_matrices(self) -> int:
        return 0

    @property
    def workspace(self) -> TensorType:
        limit = max(work for batch, work in _ONE_TASK.items() if self.batch >= batch)
        size = (self.rows + _WIDEST_PANEL) * (self.columns + _WIDEST_PANEL) * len(self.a)
        return self._real(size * self.packed_matrices if self.work > limit * self.batch else 0)

    def _real(self, *shape: int) -> TensorType:
        return self.a[0].type.with_shape(shape)

    def _parts(self, *shape: int) -> list[TensorType]:
        return [self._real(self.batch, *shape)] * len(self.a)

    def infer(self) -> Iterable[TensorType]:
        first = self.a[0]
        self.require(first.rank == 3 and first.size, "it takes a batch of matrices")
        self.require(first.dtype in (F32, F64), "it needs single or double precision")
        self.require([x.type for x in self.a[1:]] in ([], [first.type]), "the parts differ")
        return *self.factor_types(), self.workspace

    def factor_types(self) -> Iterable[TensorType]:
        raise NotImplementedError

    def factor(self, *matrices: Array) -> Sequence[Array]:
        """Its meaning, in double precision and on whole complex numbers."""
        raise NotImplementedError

    def evaluate(self, *parts: Array) -> Sequence[Array]:
        whole = [x.astype(np.float64) for x in parts[:: len(self.a)]]
        if len(self.a) == 2:
            whole = [
                np.stack(x, -1).astype(np.float64).view(complex)[..., 0]
                for x in zip(whole, parts[1::2])
            ]
        with np.errstate(all="ignore"):
            results = [*self.factor(*whole), np.zeros(self.workspace.shape)]
            split = (y for x in results for y in ([x.real, x.imag] if x.dtype.kind == "c" else [x]))
            return [x.astype(type_.dtype.numpy) for x, type_ in zip(split, self.types, strict=True)]


class Lu(Factorization):
    """As `getrf`: both factors in one matrix, the pivots counted from 1, and info."""

    packed_matrices = 1

    def factor_types(self) -> Iterable[TensorType]:
        pivots = TensorType((self.batch, min(self.rows, self.columns)), I32)
        return *self._parts(self.rows, self.columns), pivots, TensorType((self.batch,), I32)

    def factor(self, *matrices: Array) -> Sequence[Array]:
        (a,), each = matrices, np.arange(self.batch)
        pivots, info = [], np.zeros(self.batch, int)
        for k in range(min(self.rows, self.columns)):
            pivots.append(k + np.argmax(abs(a[:, k:, k].real) + abs(a[:, k:, k].imag), 1))
            a[each, k], a[each, pivots[k]] = a[each, pivots[k]], a[each, k]
            info[(a[:, k, k] == 0) & (info == 0)] = k + 1
            a[:, k + 1 :, k] /= np.where(a[:, k, k] == 0, 1, a[:, k, k])[:, None]
            a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, k, None, k + 1 :]
        return a, np.stack(pivots, 1) + 1, info


class CholeskyFactor(Factorization):
    """The factor of one triangle, or else NaN, with zeros in the other; and `potrf`'s info."""

    lower: bool
    packed_matrices = 1

    def factor_types(self) -> Iterable[TensorType]:
        self.require(self.rows == self.columns, "it is not square")
        return *self._parts(self.rows, self.rows), TensorType((self.batch,), I32)

    def factor(self, *matrices: Array) -> Sequence[Array]:
        a, info = matrices[0] if self.lower else matrices[0].mT, np.zeros(self.batch, int)
        for k in range(self.rows):
            info[~(a[:, k, k].real > 0) & (info == 0)] = k + 1
            a[:, k, k] = np.sqrt(a[:, k, k].real)
            a[:, k + 1 :, k] /= a[:, k, k, None].real
            a[:, k + 1 :, k + 1 :] -= a[:, k + 1 :, k, None] * a[:, None, k + 1 :, k].conj()
        a[info > 0] *= np.nan
        return np.tril(a) if self.lower else np.tril(a).mT, info


class Substitution(Factorization):
    """A `TriangularSolve`."""

    b: tuple[Value, ...]
    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose: str

    @property
    def sides(self) -> int:
        return self.b[0].shape[2 if self.left_side else 1]

    @property
    def work(self) -> int:
        return self.a[0].size * self.sides * len(self.a) ** 2 // 2

    packed_matrices = 1

    def factor_types(self) -> Iterable[TensorType]:
        shape = (self.rows, self.sides) if self.left_side else (self.sides, self.rows)
        fits = self.rows == self.columns and [x.type for x in self.b] == self._parts(*shape)
        self.require(fits and self.sides, "b does not fit")
        return self._parts(*shape)

    def factor(self, *matrices: Array) -> Sequence[Array]:
        a, b = matrices
        return [substitute_in_double(a, b, *self.fields[2:])]


class CholeskyPullback(Factorization):
    """The symmetric x for which `x @ a` has the lower triangle of b. Both are read only there.

    Where a is a Cholesky factor and b its cotangent, x is twice the cotangent of the matrix.
    """

    b: Value
    packed_matrices = 2

    def factor_types(self) -> Iterable[TensorType]:
        self.require([self.b.type] == self._parts(self.rows, self.rows), "b does not fit")
        self.require(self.rows == self.columns, "it is not square")
        return [self.b.type]

    def factor(self, *matrices: Array) -> Sequence[Array]:
        a, b = matrices
        x = np.zeros_like(b)
        for j in reversed(range(self.rows)):
            below = slice(j + 1, None)
            for rows in below, slice(j, j + 1):
                known = x[:, rows, below] @ a[:, below, j, None]
                x[:, rows, j] = x[:, j, rows] = (b[:, rows, j] - known[..., 0]) / a[:, j, j, None]
        return [x]


class Reflectors(Factorization):
    """As `geqrf`: R above the reflectors, and their taus."""

    def factor_types(self) -> Iterable[TensorType]:
        return *self._parts(self.rows, self.columns), *self._parts(min(self.rows, self.columns))

    def factor(self, *matrices: Array) -> Sequence[Array]:
        return _stacked(_lapack("geqrf", a)(a)[:2] for a in matrices[0])


class ReflectorProduct(Factorization):
    """As `orgqr`."""

    taus: tuple[Value, ...]

    def factor_types(self) -> Iterable[TensorType]:
        count = self.taus[0].shape[-1]
        fits = [x.type for x in self.taus] == self._parts(count)
        self.require(fits and self.rows >= self.columns >= count > 0, "the taus do not fit")
        return self._parts(self.rows, self.columns)

    def factor(self, *matrices: Array) -> Sequence[Array]:
        return _stacked(_lapack("orgqr", a)(a, taus)[:1] for a, taus in zip(*matrices))


class Spectral(Factorization):
    """A matrix that is not finite gives NaN throughout.

    Each eigenvector, and each right singular vector, starts with a real that is not negative.
    """

    @property
    def work(self) -> int:
        return 60 * super().work

    def factor(self, *matrices: Array) -> Sequence[Array]:
        is_finite = np.asarray(np.isfinite(a := self.read(matrices[0])).all((1, 2)))
        results = self.decompose(np.where(is_finite[:, None, None], a, 0))
        for x in results:
            x[~is_finite] *= np.nan
        return results

    def read(self, a: Array) -> Array:
        return a

    def decompose(self, a: Array) -> Sequence[Array]:
        raise NotImplementedError


class Eigh(Spectral):
    """The eigenvalues of one triangle in ascending order, and the vectors or else no column."""

    lower: bool
    has_vectors: bool

    def factor_types(self) -> Iterable[TensorType]:
        self.require(self.rows == self.columns, "it is not square")
        return self._real(self.batch, self.rows), *self._parts(
            self.rows, self.rows * self.has_vectors
        )

    def read(self, a: Array) -> Array:
        result: Array = np.tril(a if self.lower else a.mT.conj(), -1)
        diagonal = np.arange(self.rows)
        result[:, diagonal, diagonal] = a[:, diagonal, diagonal].real
        return result

    def decompose(self, a: Array) -> Sequence[Array]:
        values, vectors = np.linalg.eigh(a)
        return values, (vectors * _phases(vectors))[..., : self.rows * self.has_vectors]


class Svd(Spectral):
    """The singular values, so many columns of U, and V or with no U none. It must not be wide."""

    left_vectors: int

    def factor_types(self) -> Iterable[TensorType]:
        m, n, count = self.rows, self.columns, self.left_vectors
        self.require(m >= n and count in (0, n, m), "it is wide, or U does not fit")
        return self._real(self.batch, n), *self._parts(m, count), *self._parts(n, count and n)

    def decompose(self, a: Array) -> Sequence[Array]:
        u, values, adjoint = np.linalg.svd(a, full_matrices=False)
        phases = _phases(v := adjoint.mT.conj())
        u, v = u * phases, v * phases
        u = np.concatenate([u, np.linalg.qr(u, "complete")[0][..., self.columns :]], -1)
        return values, u[..., : self.left_vectors], v[..., : self.left_vectors]
