"""Routines that only the GPU back end makes, and has algorithms for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.calls import Routine
from tensorweld.ir.types import Array, DType, TensorType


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
