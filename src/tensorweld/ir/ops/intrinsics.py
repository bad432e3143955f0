"""Ops that only the scalar maths library makes. They are never printed as StableHLO."""

from __future__ import annotations

import numpy as np

from tensorweld.ir.node import Value
from tensorweld.ir.ops.constants import Literal
from tensorweld.ir.ops.elementwise import Elementwise
from tensorweld.ir.ops.reductions import evaluate_each
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array, TensorType, dtype_of


class SlowPath(Elementwise):
    """`slow(*xs)` where the condition holds, and `usual` elsewhere.

    `slow` is compiled once, out of line, and called only if a lane needs it. It may hold loops.
    """

    condition: Value
    usual: Value
    xs: tuple[Value, ...]
    slow: Region

    def infer(self) -> TensorType:
        self.require(self.slow.result_types == (self.usual.type,), "the two paths differ in type")
        return self.usual.type

    def evaluate(self, *arrays: Array) -> Array:
        condition, usual, *xs = np.broadcast_arrays(*arrays)
        result = usual.copy()
        if condition.any():
            (result[condition],) = evaluate_each(self.slow, *[x[condition] for x in xs])
        return result


class Lookup(Elementwise):
    """An element of a constant vector. The index is clamped."""

    table: Literal
    index: Value

    def infer(self) -> TensorType:
        self.require(self.index.dtype.is_signed, "the index must be a signed integer")
        return self.index.type.with_dtype(dtype_of(self.table.array.dtype))

    def evaluate(self, *arrays: Array) -> Array:
        return np.take(self.table.array, arrays[0], mode="clip")
