"""Integers that change by a fixed step on each trip of a loop.

Sums and multiples of progressions are right modulo the type's width whether or not they wrap.
Whatever depends on magnitude (comparing, widening, dividing) first checks that none does.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tensorweld.analysis.ranges import EITHER, Range, compare
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import DType


class Progression(NamedTuple):
    """Every element is `start + step * t` on trip t. A boolean is 0 or 1."""

    start: int
    step: int = 0

    def at(self, trip: int) -> int:
        return self.start + self.step * trip

    def span(self, last: int) -> tuple[int, int]:
        """The least and the greatest value on trips 0 to `last`."""
        return min(self.start, self.at(last)), max(self.start, self.at(last))

    def within(self, low: int, high: int, last: int) -> bool:
        least, greatest = self.span(last)
        return low <= least and greatest <= high

    def minus(self, other: Progression) -> Progression:
        return Progression(self.start - other.start, self.step - other.step)

    def times(self, factor: int) -> Progression:
        return Progression(self.start * factor, self.step * factor)

    def wrapped(self, dtype: DType) -> Progression:
        """The same bits, with the start in the type's range and the smallest step."""
        low, count = dtype.limits[0], 1 << dtype.bits
        half = count // 2
        return Progression((self.start - low) % count + low, (self.step + half) % count - half)


class Progressions:
    """The progressions among some nodes, on trips 0 to `last`; None if that is unknown."""

    def __init__(
        self, nodes: Iterable[Node], seeds: Mapping[Node, Progression], last: int | None
    ) -> None:
        self.last = last
        self.modular = dict(seeds)
        """Right modulo the width of each node's type."""
        for node in nodes:
            if isinstance(node, Value) and (node.dtype.is_integer or node.dtype.is_bool):
                found = self._derive(node)
                if found is not None:
                    self.modular[node] = found.wrapped(node.dtype)

    def exact(self, value: Value) -> Progression | None:
        """The value's progression, if it never wraps."""
        found = self.modular.get(value)
        return found if found and found.within(*value.dtype.limits, self.last or 0) else None

    def constant(self, value: Value) -> int | None:
        found = self.modular.get(value)
        return found.start if found and not found.step else None

    def _derive(self, node: Value) -> Progression | None:
        match node:
            case ops.Splat():
                return Progression(int(node.value))
            case ops.View(x):
                return self.modular.get(x)
            case ops.DynamicSlice():
                return self._table_entry(node)
            case ops.Select(condition, if_true, if_false):
                chosen = self.constant(condition)
                return None if chosen is None else self.modular.get(if_true if chosen else if_false)
            case ops.Elementwise() if all(x in self.modular for x in node.operands):
                return self._in_ring(node) or self._by_magnitude(node)
        return None

    def _in_ring(self, node: Value) -> Progression | None:
        x, y = self.modular[node.operands[0]], self.modular[node.operands[-1]]
        match node:
            case ops.Not():
                return Progression(-1).minus(x)
            case ops.And() | ops.Or() if not x.step and not y.step:
                combine = operator.and_ if isinstance(node, ops.And) else operator.or_
                return Progression(combine(x.start, y.start))
            case _ if node.dtype.is_bool:
                return None
            case ops.Neg():
                return x.times(-1)
            case ops.Add():
                return x.minus(y.times(-1))
            case ops.Sub():
                return x.minus(y)
            case ops.Mul() if not x.step or not y.step:
                return x.times(y.start) if x.step else y.times(x.start)
            case ops.ShiftLeft() if not y.step and 0 <= y.start < node.dtype.bits:
                return x.times(1 << y.start)
            case ops.Convert(source) | ops.Bitcast(source) if node.dtype.bits <= source.dtype.bits:
                return x
        return None

    def _by_magnitude(self, node: Value) -> Progression | None:
        known = [found for operand in node.inputs if (found := self.exact(operand))]
        if len(known) < len(node.inputs):
            return None
        x, y = known[0], known[-1]
        match node:
            case ops.Convert() if node.dtype.is_integer:
                return x
            case ops.Compare(direction=direction):
                decided = self._compare(x, y, direction)
                return None if decided is None else Progression(int(decided))
            case ops.Max() | ops.Min():
                return self._extremum(x, y, isinstance(node, ops.Max))
            case ops.Clamp():
                raised = self._extremum(x, known[1], greatest=True)
                return raised and self._extremum(raised, y, greatest=False)
            case ops.Div() if not y.step and y.start and x.start % y.start == x.step % y.start == 0:
                return Progression(x.start // y.start, x.step // y.start)
            case ops.Rem() if self._compare(x, Progression(0), "GE") and self._compare(x, y, "LT"):
                return x
        return None

    def _compare(self, x: Progression, y: Progression, direction: str) -> bool | None:
        """The comparison's result, if it is the same on every trip."""
        difference = x.minus(y)
        if difference.step and self.last is None:
            return None
        found = compare(direction, Range(*difference.span(self.last or 0)), Range(0, 0))
        return None if found == EITHER else bool(found.low)

    def _extremum(self, x: Progression, y: Progression, greatest: bool) -> Progression | None:
        if self._compare(x, y, "GE"):
            return x if greatest else y
        if self._compare(x, y, "LE"):
            return y if greatest else x
        return None

    def _table_entry(self, read: ops.DynamicSlice) -> Progression | None:
        """One element of a vector that is itself a progression."""
        table = read.x
        if read.shape != (1,) or self.last is None or not read.dtype.is_integer:
            return None
        at = self.exact(read.starts[0])
        if at is None or not at.within(0, table.size - 1, self.last):
            return None
        if isinstance(table, ops.Iota):
            return at
        if not isinstance(table, ops.Constant) or table.dtype.is_narrow:
            return None
        entries = table.literal.array[at.start :: at.step or table.size][: self.last + 1]
        steps = np.diff(entries)
        if (steps != steps[:1]).any():
            return None
        return Progression(int(entries[0]), int(steps[0]) if steps.size else 0)
