"""The sizes that a program computes, and where a loop must be split for them to be static.

A size may depend on loop counters, as that of a ragged last tile does. If the loop's bounds are
constants, the size is tabulated for every trip, and the loop is split where it changes. Otherwise
the counter is a symbol, and the size is dynamic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.dynamic.context import ImportContext
from tensorweld.frontends.linalg.walks import dependents
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological

_MAX_TRIP_COUNT = 1 << 24
_SMALL = 64


class LoopVariantSize(Exception):
    """A size differs among a loop's trips. It changes at each of `splits`, which count trips."""

    def __init__(self, counter: Value, splits: Sequence[int]) -> None:
        self.counter, self.splits = counter, splits


class Trips(NamedTuple):
    """Of a loop whose bounds are constants."""

    counts: range
    is_exact: bool
    """Whether sizes are tabulated even if the code must be specialized for it."""


class Sizes:
    def __init__(self, context: ImportContext) -> None:
        self.context = context
        self.loops: dict[Value, Trips | None] = {}
        """Those that are being imported, by their counters, outermost first."""

    def folded(self, value: Value) -> Value:
        if value.rank or not value.operands or not self.context.is_foldable(value):
            return value
        found = self.context.constant(value)
        return value if found is None else ops.constant(found)

    def invariant(self, value: Value) -> int | None:
        """The value, if it is the same in every call and on every trip of the loops around it."""
        if self.context.is_foldable(value):
            table = self.context.constant(value)
        else:
            table = self._table(value, self._counters(value), is_exact=False)
        return None if table is None or table.min() != table.max() else int(table.flat[0])

    def decided(self, value: Value) -> int | None:
        """As `invariant`, or else as the call's shapes give it. A condition is then guarded on."""
        if self.context.is_of_sizes(value) and self.context.is_foldable(value):
            return self.context.sizes(value)[0]
        return self.invariant(value)

    def of(self, value: Value) -> int:
        """A value that a shape depends on."""
        if isinstance(value, ops.Splat):
            return int(value.value)
        counters = self._counters(value)
        is_exact = any(trips.is_exact for trips in counters.values())
        if (table := self._table(value, counters, is_exact)) is None:
            return self.context.sizes(value)[0]
        for axis, counter in enumerate(counters):
            others = tuple(other for other in range(table.ndim) if other != axis)
            changes = np.flatnonzero((np.diff(table, axis=axis) != 0).any(axis=others))
            if changes.size:
                raise LoopVariantSize(counter, (changes + 1).tolist())
        return int(table.flat[0])

    def _counters(self, value: Value) -> dict[Value, Trips]:
        sources = self.context.sources(value)
        return {x: trips for x, trips in self.loops.items() if trips and x in sources}

    def _table(self, value: Value, counters: dict[Value, Trips], is_exact: bool) -> Array | None:
        """The value on each trip, with an axis for each of the counters."""
        context, counts = self.context, [trips.counts for trips in counters.values()]
        if not counters or math.prod(map(len, counts)) > _MAX_TRIP_COUNT:
            return None
        if not is_exact and context.sources(value) != counters.keys():
            return None
        varying, fixed = dependents(list(counters), [value])
        if not all(isinstance(x, Value) and x.size <= _SMALL for x in varying):
            return None
        if not is_exact and not all(
            isinstance(x, ops.Constant) or context.is_foldable(x) for x in fixed
        ):
            return None
        grids = np.ix_(*(np.arange(x.start, x.stop, x.step) for x in counts))
        arrays: dict[Node, Any] = {x: context.known(x) for x in fixed}
        arrays |= {x: grid.astype(x.dtype.numpy) for x, grid in zip(counters, grids)}
        with np.errstate(all="ignore"):
            for node in topological([value], arrays):
                assert isinstance(node, Value)
                arrays[node] = _on_each_trip(node, [arrays[x] for x in node.operands])
        return np.asarray(arrays[value])


def _on_each_trip(node: Value, operands: Sequence[Array]) -> Array:
    if isinstance(node, ops.Elementwise) and not node.rank:
        return np.asarray(node.evaluate(*operands))
    # Such as a table of sizes that the counter indexes.
    signature = f"{','.join(_core(x.shape) for x in node.inputs)}->{_core(node.shape)}"
    each = np.vectorize(node.evaluate, [node.dtype.numpy], signature=signature)
    return np.asarray(each(*operands))


def _core(shape: Sequence[int]) -> str:
    return f"({','.join(f'n{int(extent)}' for extent in shape)})"
