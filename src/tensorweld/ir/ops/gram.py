"""The product of a tall matrix with its own transpose, for the CPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.calls import Routine
from tensorweld.ir.types import F32, F64, Array, TensorType


class PartialGrams(Routine):
    """x^T x for each slab of so many rows, from row `first`. The rows run along `axis`."""

    x: Value
    axis: int
    first: int
    slab: int

    def infer(self) -> Iterable[TensorType]:
        x = self.x
        self.require(x.rank == 2 and x.dtype in (F32, F64), "it takes a matrix of f32 or f64")
        self.require(0 <= self.first < x.shape[self.axis] and self.slab > 0, "it has no rows")
        n, count = x.shape[1 - self.axis], -((self.first - x.shape[self.axis]) // self.slab)
        return [x.type.with_shape((count, n, n))]

    def evaluate(self, x: Array) -> Sequence[Array]:
        rows = np.moveaxis(x, self.axis, 0)[self.first :].astype(np.float64)
        slabs = np.split(rows, range(self.slab, len(rows), self.slab))
        return [np.stack([each.T @ each for each in slabs]).astype(x.dtype)]
