"""Scalar evolution: integers that change by a constant step on each iteration of a loop.

Sums and multiples of recurrences are right modulo the type's width whether or not they wrap.
Whatever depends on magnitude (comparing, widening, dividing) first checks that none does.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tensorweld.analysis.intervals import EITHER, Interval, compare
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import DType


class AddRec(NamedTuple):
    """The add recurrence `start + step * t` on iteration t, in every element. True is 1."""

    start: int
    step: int = 0

    def at(self, iteration: int) -> int:
        return self.start + self.step * iteration

    def span(self, last: int) -> tuple[int, int]:
        """The least and the greatest value on iterations 0 to `last`."""
        return min(self.start, self.at(last)), max(self.start, self.at(last))

    def within(self, low: int, high: int, last: int) -> bool:
        least, greatest = self.span(last)
        return low <= least and greatest <= high

    def minus(self, other: AddRec) -> AddRec:
        return AddRec(self.start - other.start, self.step - other.step)

    def times(self, factor: int) -> AddRec:
        return AddRec(self.start * factor, self.step * factor)

    def wrapped(self, dtype: DType) -> AddRec:
        """The same bits, with the start in the type's range and the smallest step."""
        low, count = dtype.limits[0], 1 << dtype.bits
        half = count // 2
        return AddRec((self.start - low) % count + low, (self.step + half) % count - half)


class ScalarEvolution:
    """The recurrences among some nodes, on iterations 0 to `last`; None if that is unknown."""

    def __init__(
        self, nodes: Iterable[Node], seeds: Mapping[Node, AddRec], last: int | None
    ) -> None:
        self.last = last
        self.modular = dict(seeds)
        """Right modulo the width of each node's type."""
        for node in nodes:
            if isinstance(node, Value) and (node.dtype.is_integer or node.dtype.is_bool):
                found = self._derive(node)
                if found is not None:
                    self.modular[node] = found.wrapped(node.dtype)

    def exact(self, value: Value) -> AddRec | None:
        """The value's recurrence, if it never wraps."""
        found = self.modular.get(value)
        return found if found and found.within(*value.dtype.limits, self.last or 0) else None

    def constant(self, value: Value) -> int | None:
        found = self.modular.get(value)
        return found.start if found and not found.step else None

    def _derive(self, node: Value) -> AddRec | None:
        match node:
            case ops.Splat():
                return AddRec(int(node.value))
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

    def _in_ring(self, node: Value) -> AddRec | None:
        x, y = self.modular[node.operands[0]], self.modular[node.operands[-1]]
        match node:
            case ops.Not():
                return AddRec(-1).minus(x)
            case ops.And() | ops.Or() if not x.step and not y.step:
                combine = operator.and_ if isinstance(node, ops.And) else operator.or_
                return AddRec(combine(x.start, y.start))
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

    def _by_magnitude(self, node: Value) -> AddRec | None:
        known = [found for operand in node.inputs if (found := self.exact(operand))]
        if len(known) < len(node.inputs):
            return None
        x, y = known[0], known[-1]
        match node:
            case ops.Convert() if node.dtype.is_integer:
                return x
            case ops.Compare(direction=direction):
                decided = self._compare(x, y, direction)
                return None if decided is None else AddRec(int(decided))
            case ops.Max() | ops.Min():
                return self._extremum(x, y, isinstance(node, ops.Max))
            case ops.Clamp():
                raised = self._extremum(x, known[1], greatest=True)
                return raised and self._extremum(raised, y, greatest=False)
            case ops.Div() if not y.step and y.start and x.start % y.start == x.step % y.start == 0:
                return AddRec(x.start // y.start, x.step // y.start)
            case ops.Rem() if self._compare(x, AddRec(0), "GE") and self._compare(x, y, "LT"):
                return x
        return None

    def _compare(self, x: AddRec, y: AddRec, direction: str) -> bool | None:
        """The comparison's result, if it is the same on every iteration."""
        difference = x.minus(y)
        if difference.step and self.last is None:
            return None
        found = compare(direction, Interval(*difference.span(self.last or 0)), Interval(0, 0))
        return None if found == EITHER else bool(found.low)

    def _extremum(self, x: AddRec, y: AddRec, greatest: bool) -> AddRec | None:
        if self._compare(x, y, "GE"):
            return x if greatest else y
        if self._compare(x, y, "LE"):
            return y if greatest else x
        return None

    def _table_entry(self, read: ops.DynamicSlice) -> AddRec | None:
        """One element of a vector that is itself an arithmetic progression."""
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
        return AddRec(int(entries[0]), int(steps[0]) if steps.size else 0)
