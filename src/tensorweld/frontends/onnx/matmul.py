"""Matrix products with NumPy's rules for vectors and batches."""

from __future__ import annotations

from tensorweld.errors import ShapeError
from tensorweld.frontends.layers.broadcasting import common_shape
from tensorweld.frontends.layers.einsum import Operand, contract
from tensorweld.ir.node import Value
from tensorweld.ir.types import DType


def matmul(a: Value, b: Value, dtype: DType | None = None) -> Value:
    """As `numpy.matmul`. An operand that a batch repeats is not broadcast, so it is packed once."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise ShapeError(f"{a.type} and {b.type} cannot be multiplied as matrices")
    batch = range(-len(common_shape(a.shape[:-2], b.shape[:-2])), 0)
    rows, columns = ["row"] * (a.rank > 1), ["column"] * (b.rank > 1)
    left = Operand(a, (*range(2 - a.rank, 0), *rows, "term"))
    right = Operand(b, (*range(2 - b.rank, 0), "term", *columns))
    labels = (*batch, *rows, *columns)
    return contract(left, right, labels, dtype or a.dtype).ordered(labels)
