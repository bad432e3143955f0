"""The window of a dynamic slice or update along each axis, with its start clamped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tensorweld.analysis.value_ranges import range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import DType


class Span(NamedTuple):
    """`size` positions of an axis of `extent`. A start that is a value has yet to be clamped."""

    start: int | Value
    size: int
    extent: int

    @property
    def positions(self) -> range | None:
        return range(self.start, self.start + self.size) if isinstance(self.start, int) else None

    @property
    def is_whole(self) -> bool:
        return self.size == self.extent

    @property
    def _starts(self) -> tuple[int, int]:
        """The least and the greatest start, before clamping."""
        if isinstance(self.start, int):
            return self.start, self.start
        if isinstance(self.start, ops.Splat):
            return int(self.start.value), int(self.start.value)
        found = range_of(self.start)
        return int(found.low), int(found.high)

    @property
    def _is_never_clamped(self) -> bool:
        least, greatest = self._starts
        return least >= 0 and greatest + self.size <= self.extent

    @property
    def reach(self) -> range:
        """Every position that it may hold."""
        if isinstance(self.start, int):
            return range(self.start, self.start + self.size)
        least, greatest = (min(max(at, 0), self.extent - self.size) for at in self._starts)
        return range(least, greatest + self.size)

    def misses(self, other: Span) -> bool:
        own, others = self.reach, other.reach
        return own.stop <= others.start or others.stop <= own.start

    def inside(self, outer: Span) -> Span | None:
        """This span, counted from the start of `outer`, if it surely lies within it."""
        if outer.is_whole:
            return self
        own, outers = self.positions, outer.positions
        if own and outers and outers.start <= own.start and own.stop <= outers.stop:
            return Span(own.start - outers.start, self.size, outer.size)
        if self.start is not outer.start or self.size > outer.size:
            return None
        return Span(0, self.size, outer.size) if self == outer or outer._is_never_clamped else None

    def part(self, inner: Span) -> Span | None:
        """The span `inner` of this one, composed into one span if clamping allows it."""
        if self.is_whole or inner.is_whole:
            return inner if self.is_whole else self
        if not (self._is_never_clamped and inner._is_never_clamped):
            return None
        first, second = self.start, inner.start
        dtypes = {start.dtype for start in (first, second) if isinstance(start, Value)}
        if len(dtypes) > 1 or any(self.extent > dtype.limits[1] for dtype in dtypes):
            return None
        start = second if first == 0 else first if second == 0 else first + second
        return Span(start, inner.size, self.extent)


DynamicWindow = tuple[Span, ...]


_WINDOWS: WeakKeyDictionary[Value, DynamicWindow] = WeakKeyDictionary()


def dynamic_window(op: ops.DynamicSlice | ops.DynamicUpdateSlice) -> DynamicWindow:
    if (block := _WINDOWS.get(op)) is None:
        sizes = op.shape if isinstance(op, ops.DynamicSlice) else op.update.shape
        block = _WINDOWS[op] = tuple(map(_clamped, map(Span, op.starts, sizes, op.x.shape)))
    return block


def _clamped(span: Span) -> Span:
    reach = span.reach
    return span._replace(start=reach.start) if reach.stop - reach.start == span.size else span


def static_window(block: DynamicWindow) -> tuple[range, ...] | None:
    window = tuple(span.positions for span in block if span.positions is not None)
    return window if len(window) == len(block) else None


def start_values(block: Sequence[Span], dtype: DType) -> tuple[Value, ...] | None:
    """The starts as operands, unless no one type holds them all. `dtype` is for constant ones."""
    dtypes = {span.start.dtype for span in block if isinstance(span.start, Value)} or {dtype}
    dtype = max(dtypes, key=lambda x: x.limits[1])
    if any(x.limits[0] < dtype.limits[0] for x in dtypes):
        return None
    if any(isinstance(at, int) and at > dtype.limits[1] for at, _, _ in block):
        return None
    starts = (at for at, _, _ in block)
    return tuple(
        ops.scalar(x, dtype) if isinstance(x, int) else ops.convert(x, dtype) for x in starts
    )
