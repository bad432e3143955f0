"""Scalar expressions, evaluated at many points at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensorweld.errors import CheckError
from tensorweld.ir.index import Affine, Axis, Clip, FloorDiv, IndexCast, Mod, Within
from tensorweld.ir.interpreter.buffers import Buffer
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Load, Tensor, Variable
from tensorweld.ir.types import I64, U64, Array
from tensorweld.ir.walk import topological

Box = dict[Axis, range]
"""A rectangular part of an iteration space."""
Memory = Callable[[Tensor], Buffer]


class Points:
    """The values of expressions at a set of points. They broadcast, so invariants cost little."""

    def __init__(self, memory: Memory, known: Mapping[Any, Array]) -> None:
        self.memory = memory
        self.values: dict[Node, Array] = dict(known)

    @staticmethod
    def of(box: Box, memory: Memory) -> Points:
        """Each axis of the box becomes a dimension of the arrays."""
        lines = (np.arange(span.start, span.stop) for span in box.values())
        return Points(memory, dict(zip(box, np.ix_(*lines))))

    def __call__(self, roots: Iterable[Value]) -> list[Array]:
        roots, values = list(roots), self.values
        for node in topological(roots, values):
            values[node] = np.asarray(self._evaluate(node, [values[x] for x in node.operands]))
        return [values[root] for root in roots]

    def _evaluate(self, node: Node, xs: list[Array]) -> Any:
        match node:
            case Affine():
                return sum((x * n for x, n in zip(xs, node.coefficients)), np.int64(node.offset))
            case Load():
                return self.memory(node.tensor).load(xs[0])
            case FloorDiv():
                return xs[0] // node.divisor
            case Mod():
                return xs[0] % node.divisor
            case Clip():
                return np.minimum(np.maximum(xs[0], node.low), node.high)
            case Within():
                return (node.low <= xs[0]) & (xs[0] <= node.high)
            case IndexCast():
                x = np.minimum(xs[0], I64.limits[1]) if node.x.dtype is U64 else xs[0]
                return x.astype(np.int64)
            case Axis() | Variable():
                raise CheckError(f"a stage uses {node}, which it does not define")
        assert isinstance(node, Value), node
        return node.evaluate(*xs)
