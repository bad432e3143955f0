"""Routines that only the GPU back end makes, and has algorithms for."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.calls import Routine
from tensorweld.ir.types import F64, I32, Array, DType, TensorType


class LibraryProduct(Routine):
    """A batch of matrix products, whose operands may each be stored transposed."""

    lhs: Value
    rhs: Value
    transposed: tuple[bool, bool]
    result_dtype: DType
    allows_tf32: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, M, N and K."""
        (batch, *left), (_, *right) = self.lhs.shape, self.rhs.shape
        m, k = left[::-1] if self.transposed[0] else left
        return batch, m, right[not self.transposed[1]], k

    def infer(self) -> Iterable[TensorType]:
        self.require(self.lhs.rank == self.rhs.rank == 3, "it takes batches of matrices")
        batch, m, n, k = self.sizes
        self.require(self.rhs.size == batch * k * n, "the operands do not fit")
        return [TensorType((batch, m, n), self.result_dtype)]

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        pairs = zip(arrays, self.transposed)
        left, right = ((x.mT if turned else x).astype(np.float64) for x, turned in pairs)
        return [(left @ right).astype(self.result_dtype.numpy)]


class SolverCall(Routine):
    """A LAPACK routine on a batch of column-major matrices, by the vendor's library.

    A complex number is a last axis of two. The first result takes the first operand's place.
    """

    xs: tuple[Value, ...]
    routine: str
    count: int
    """The reflectors of `orgqr`, or the columns of U for `gesvdj`. With 0, U and V are scratch."""
    flags: tuple[bool, ...]
    """As in `abi.Solve`."""

    @property
    def updated(self) -> int:
        return 1

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        batch, columns, rows = self.xs[0].shape[:3]
        return batch, rows, columns, self.count

    @property
    def prefix(self) -> str:
        return ("sd", "cz")[self.xs[0].rank - 3][self.xs[0].dtype is F64]

    def infer(self) -> Iterable[TensorType]:
        a, (batch, m, n, count) = self.xs[0], self.sizes

        def matrices(rows: int, columns: int) -> TensorType:
            return a.type.with_shape((batch, columns, rows, *a.shape[3:]))

        info, values = TensorType((batch,), I32), a.type.with_shape((batch, n))
        return a.type, *{
            "potrf": [info],
            "getrf": [TensorType((batch, min(m, n)), I32), info],
            "geqrf": [a.type.with_shape((batch, min(m, n), *a.shape[3:])), info],
            "orgqr": [info],
            "trsm": [],
            "syev": [values, info],
            "gesvdj": [values, matrices(m, count or n), matrices(n, n), info],
        }[self.routine]

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        if self.prefix in "cz":
            whole = np.result_type(arrays[0], np.complex64)
            arrays = tuple(np.ascontiguousarray(x).view(whole)[..., 0] for x in arrays)
        each = (self._solve(*(x.T for x in xs)) for xs in zip(*arrays))
        stacked = (np.ascontiguousarray([np.transpose(x) for x in xs]) for xs in zip(*each))
        return [
            (x.view(x.real.dtype) if x.dtype.kind == "c" else x)
            .astype(t.dtype.numpy)
            .reshape(t.shape)
            for x, t in zip(stacked, self.types)
        ]

    def _solve(self, a: Array, *others: Array) -> Sequence[Any]:
        linalg = importlib.import_module("scipy.linalg")
        if self.routine == "trsm":
            is_left, lower, turns, is_unit = self.flags
            trsm = linalg.get_blas_funcs("trsm", [a])
            return [trsm(1, *others, a, not is_left, lower, turns, is_unit)]
        if self.routine == "syev":
            return *np.linalg.eigh(a)[::-1], 0
        if self.routine == "gesvdj":
            u, values, adjoint = np.linalg.svd(a, full_matrices=self.count > a.shape[1])
            return a, values, u, adjoint.conj().T, 0
        function = linalg.get_lapack_funcs(self.routine, [a])
        if self.routine == "potrf":
            return function(a, lower=True, clean=False)  # type: ignore[no-any-return]
        first, second, *_, info = function(a, *others)
        if self.routine == "orgqr":
            return first, info
        return first, second + 1 if self.routine == "getrf" else second, info


class Formula(Protocol):
    """What an `Attention` computes from its operands."""

    @property
    def result_types(self) -> tuple[TensorType, ...]: ...

    def evaluate(self, *arrays: Array) -> Sequence[Array]: ...


class Attention(Routine):
    """Values weighted by a softmax of scores that are never stored."""

    xs: tuple[Value, ...]
    formula: Formula

    def infer(self) -> Iterable[TensorType]:
        return self.formula.result_types

    def evaluate(self, *arrays: Array) -> Sequence[Array]:
        return self.formula.evaluate(*arrays)
