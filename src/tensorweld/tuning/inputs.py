"""Random inputs for benchmarks, with indices and dynamic bounds in the ranges that kernels use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Clip, Within
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Load, Tensor
from tensorweld.ir.types import Array, DType
from tensorweld.ir.walk import topological

_PERIOD = 1_000_003
"""Larger tensors repeat after this many elements, which as a prime lines up with no axis."""
_PLAIN_INTEGERS = 100
_FEW = 8
"""A tensor of no more integers than this holds counts or starts, and no table of indices."""
_USUAL_COUNT = 512
_NO_BOUND = 1 << 30


def index_limits(stages: Iterable[Stage]) -> dict[Tensor, int]:
    """For each tensor of indices or dynamic bounds, the largest value that is in range."""
    limits: dict[Tensor, int] = defaultdict(int)
    for stage in reversed(list(stages)):
        sources: dict[Node, frozenset[Tensor]] = {}
        for node in dict.fromkeys(stage.nodes + topological(stage.all_bounds)):
            if isinstance(node, Load):
                is_integer = node.dtype.is_integer
                sources[node] = frozenset([node.tensor] if is_integer else ())
                continue
            found = frozenset().union(*(sources[x] for x in node.operands))
            sources[node] = (
                found if all(type_.dtype.is_integer for type_ in node.types) else frozenset()
            )
            if isinstance(node, Clip | Within | ops.Compare) or node in stage.all_bounds:
                for tensor in found:
                    limits[tensor] = max(limits[tensor], _limit(node, sources))
        for write in stage.writes:  # indices that are only adjusted here, and used by a later stage
            for tensor in sources[write.value]:
                limits[tensor] = max(limits[tensor], limits[write.tensor])
    return {tensor: limit for tensor, limit in limits.items() if limit}


def _limit(node: Node, sources: dict[Node, frozenset[Tensor]]) -> int:
    """The bound that it is clamped to, or the end of the axis that it is compared with."""
    if isinstance(node, Clip | Within) and node.high < _NO_BOUND:
        return node.high
    parts = node.x.operands if isinstance(node, Clip | Within) else node.operands
    counters = (axis for x in parts if not sources[x] for axis in x.symbols)
    return max((axis.hi for axis in counters if isinstance(axis, Axis)), default=0)


class InputGenerator:
    def __init__(self, limits: dict[Tensor, int], *, is_positive: bool = False) -> None:
        """Positive floats are for kernels that take roots and logarithms."""
        self._limits, self._is_positive = limits, is_positive
        self._random = np.random.default_rng(0)

    def sample(self, tensor: Tensor) -> Array:
        if tensor.contents is not None:
            return tensor.contents
        values = self._values(tensor, min(tensor.size, _PERIOD))
        with np.errstate(all="ignore"):
            return np.resize(values.astype(tensor.dtype.numpy), tensor.shape)

    def is_count(self, tensor: Tensor) -> bool:
        return tensor.dtype.is_integer and tensor.size <= _FEW and tensor.contents is None

    def _values(self, tensor: Tensor, count: int) -> Array:
        random, dtype = self._random, tensor.dtype
        if dtype.is_float:
            return (
                random.uniform(0.1, 0.9, count) if self._is_positive else random.normal(size=count)
            )
        if not dtype.is_integer:
            return random.random(count) < (0.5 if count > 1 else 1)
        if tensor not in self._limits:
            return _any_integers(random, dtype, count)
        limit = min(self._limits[tensor], dtype.limits[1])
        if self.is_count(tensor):
            return np.full(count, min((limit + 1) // 2, _USUAL_COUNT))
        return random.integers(0, limit, count, endpoint=True)


def _any_integers(random: np.random.Generator, dtype: DType, count: int) -> Array:
    """Unsigned words often hold packed codes, so all their bits are set at random."""
    low, high = dtype.limits
    if not dtype.is_signed:
        return random.integers(0, high, count, np.uint64, endpoint=True)
    least = max(low, -_PLAIN_INTEGERS) if count > _FEW else 1
    return random.integers(least, min(high, _PLAIN_INTEGERS), count, endpoint=True)
