"""Products of tensors whose axes have labels, as in Einstein's notation."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.broadcasting import common_shape
from tensorweld.frontends.onnx.folds import fold
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import DType


class Factor(NamedTuple):
    value: Value
    labels: tuple[Hashable, ...]

    @property
    def extents(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.value.shape))

    def axes(self, labels: Sequence[Hashable]) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))

    def keeping(self, kept: Collection[Hashable]) -> Factor:
        """Summed over every other label."""
        gone = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Factor(fold(ops.Add, self.value, gone), tuple(x for x in self.labels if x in kept))

    def beside(self, other: Factor) -> Factor:
        """Without the axes of extent 1 that the other factor stretches."""
        theirs = other.extents
        own = {x: n for x, n in self.extents.items() if n != 1 or theirs.get(x, 1) == 1}
        return Factor(ops.reshape(self.value, own.values()), tuple(own))

    def ordered(self, labels: Sequence[Hashable]) -> Value:
        return ops.transpose(self.value, self.axes(labels))


def contract(a: Factor, b: Factor, kept: Collection[Hashable], dtype: DType) -> Factor:
    """The product, summed over the labels that are not kept."""
    a, b = a.beside(b), b.beside(a)
    a, b = a.keeping({*kept, *b.labels}), b.keeping({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    dims = ops.DotDims(a.axes(summed), b.axes(summed), a.axes(batch), b.axes(batch))
    free = (label for label in a.labels + b.labels if label not in shared)
    return Factor(ops.Dot(a.value, b.value, dims, dtype), (*batch, *free))


def matmul(a: Value, b: Value, dtype: DType | None = None) -> Value:
    """As `numpy.matmul`. An operand that a batch repeats is not broadcast, so it is packed once."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise ShapeError(f"{a.type} and {b.type} cannot be multiplied as matrices")
    batch = range(-len(common_shape(a.shape[:-2], b.shape[:-2])), 0)
    rows, columns = ["row"] * (a.rank > 1), ["column"] * (b.rank > 1)
    left = Factor(a, (*range(2 - a.rank, 0), *rows, "term"))
    right = Factor(b, (*range(2 - b.rank, 0), "term", *columns))
    labels = (*batch, *rows, *columns)
    return contract(left, right, labels, dtype or a.dtype).ordered(labels)
