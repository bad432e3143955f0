"""Works out the sizes that a program computes, since every shape in a graph is static.

A size may depend on loop counters, as that of a ragged last tile does. It is then evaluated for
every trip, and the loop is split where it changes. One that depends on a small integer argument
needs a guard on that argument.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.location import current_location
from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological

_MAX_TRIP_COUNT = 1 << 24
_SMALL = 64


class LoopVariantSize(Exception):
    """A size differs among a loop's trips. It changes at each of `splits`, which count trips."""

    def __init__(self, counter: Value, splits: Sequence[int]) -> None:
        self.counter, self.splits = counter, splits


class NeedsArgumentValues(Exception):
    def __init__(self, positions: Iterable[int]) -> None:
        self.positions = frozenset(positions)


@dataclass(frozen=True)
class Counter:
    bounds: Sequence[Value]
    trips: range | None
    """Its values, if the bounds are known."""


class ShapeEvaluator:
    def __init__(self, arguments: Sequence[Parameter]) -> None:
        self.counters: dict[Node, Counter] = {}
        """Those of the loops that are being imported, outermost first."""
        self._arguments = arguments
        self._unknowns: dict[Node, frozenset[Node]] = {}

    def unknowns(self, value: Node) -> frozenset[Node]:
        """The parameters, and the ops that are too large to evaluate, that a value depends on."""
        for node in topological([value], self._unknowns):
            if isinstance(node, Parameter | MultiOp) or (
                node.operands and node.types[0].size > _SMALL
            ):
                self._unknowns[node] = frozenset([node])
            else:
                parts = {self._unknowns[operand] for operand in node.operands}
                self._unknowns[node] = frozenset().union(*parts) if len(parts) != 1 else parts.pop()
        return self._unknowns[value]

    def folded(self, value: Value) -> Value:
        if value.rank or not value.operands or self.unknowns(value):
            return value
        return ops.constant(self._evaluate(value, []))

    def invariant(self, value: Value) -> int | None:
        """The value, if it is known and is the same on every trip of the loops around it."""
        table = self._table(value)
        return None if table is None or table.min() != table.max() else int(table.flat[0])

    def static(self, value: Value | int) -> int:
        """A value that a shape depends on."""
        if isinstance(value, int):
            return value
        unknowns = self.unknowns(value)
        counters = [counter for counter in self.counters if counter in unknowns]
        if (table := self._table(value)) is not None:
            for axis, counter in enumerate(counters):
                others = tuple(other for other in range(table.ndim) if other != axis)
                changes = np.flatnonzero((np.diff(table, axis=axis) != 0).any(axis=others))
                if changes.size:
                    assert isinstance(counter, Value)
                    raise LoopVariantSize(counter, (changes + 1).tolist())
            return int(table.flat[0])
        for counter in counters:
            if self.counters[counter].trips is None:
                for bound in self.counters[counter].bounds:
                    self.static(bound)
        wanted = [x for x in self._arguments if x in unknowns and x.size <= _SMALL]
        if wanted and not any(x.dtype.is_float for x in wanted):
            raise NeedsArgumentValues(x.index for x in wanted)
        raise UnsupportedError(
            f"{current_location.get()}: a size that is computed from data is not supported; it may "
            "depend on constants, dimensions, small integer arguments and loop counters"
        )

    def _table(self, value: Value) -> Array | None:
        """The value on each trip, with an axis for each counter that it depends on."""
        unknowns = self.unknowns(value)
        known = {
            c: trips for c in self.counters if c in unknowns if (trips := self.counters[c].trips)
        }
        if len(known) < len(unknowns) or math.prod(map(len, known.values())) > _MAX_TRIP_COUNT:
            return None
        grids = np.ix_(*(np.arange(x.start, x.stop, x.step) for x in known.values()))
        typed = [grid.astype(c.types[0].dtype.numpy) for c, grid in zip(known, grids)]
        return self._evaluate(value, list(zip(known, typed)))

    def _evaluate(self, value: Value, given: Sequence[tuple[Node, Array]]) -> Array:
        arrays: dict[Node, Any] = dict(given)
        with np.errstate(all="ignore"):
            for node in topological([value], arrays):
                assert isinstance(node, Value)
                operands = [arrays[operand] for operand in node.operands]
                if (isinstance(node, ops.Elementwise) and not node.rank) or not self.unknowns(node):
                    arrays[node] = np.asarray(node.evaluate(*operands))
                else:  # such as a table of sizes that the counter indexes
                    cores = [_core(x.shape) for x in node.inputs]
                    signature = f"{','.join(cores)}->{_core(node.shape)}"
                    each = np.vectorize(node.evaluate, [node.dtype.numpy], signature=signature)
                    arrays[node] = each(*operands)
        return np.asarray(arrays[value])


def _core(shape: Sequence[int]) -> str:
    return f"({','.join(f'n{extent}' for extent in shape)})"
