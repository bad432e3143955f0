"""Boxes of indices, affine expressions of an index, and delinearized axes (grids of digits)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorweld.analysis.windows import size_of, whole, with_axis
from tensorweld.ir.types import Shape, row_major_strides

Box = tuple[range, ...]
"""One interval for each axis. A box of rank 0 holds one position, so "nowhere" is None."""

Digits = tuple[Shape, ...]
"""A mixed-radix basis for each axis: index 8i + j of 48 has the digits (i, j) in (6, 8)."""


def intersection(a: Box, b: Box) -> Box | None:
    if a == b:
        return a
    common = []
    for p, q in zip(a, b):
        if not (span := p if p == q else range(max(p.start, q.start), min(p.stop, q.stop))):
            return None
        common.append(span)
    return tuple(common)


def bounding_box(boxes: Sequence[Box]) -> Box | None:
    if not boxes:
        return None
    return tuple(
        range(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*boxes)
    )


def subtract(box: Box, hole: Box) -> list[Box]:
    """Disjoint boxes that cover `box` less `hole`, which lies within it."""
    rest = []
    for axis, (span, inner) in enumerate(zip(box, hole)):
        ends = range(span.start, inner.start), range(inner.stop, span.stop)
        rest += [(*hole[:axis], end, *box[axis + 1 :]) for end in ends if end]
    return rest


class AffineExpr(NamedTuple):
    """offset + sum(step * position), in unbounded integers."""

    offset: int
    steps: Shape

    def at(self, position: Iterable[int]) -> int:
        return self.offset + sum(step * index for step, index in zip(self.steps, position))

    def bounds(self, box: Box) -> tuple[int, int]:
        low = high = self.offset
        for step, span in zip(self.steps, box):
            if step:
                first, last = step * span.start, step * (span.stop - 1)
                low, high = low + min(first, last), high + max(first, last)
        return low, high

    def plus(self, other: AffineExpr, factor: int = 1) -> AffineExpr:
        steps = tuple(mine + factor * theirs for mine, theirs in zip(self.steps, other.steps))
        return AffineExpr(self.offset + factor * other.offset, steps)

    def times(self, factor: int) -> AffineExpr:
        return AffineExpr(self.offset * factor, tuple(step * factor for step in self.steps))

    def shifted(self, amount: int) -> AffineExpr:
        return AffineExpr(self.offset + amount, self.steps)

    def within(self, box: Box) -> AffineExpr:
        """The same function of a position counted from the box's corner."""
        steps = tuple(step if len(span) > 1 else 0 for step, span in zip(self.steps, box))
        return AffineExpr(self.at(span.start for span in box), steps)

    def cut_at_zero(self, box: Box) -> list[Box]:
        """Split the box, peeling off the slabs in which the function is, or is not, negative."""
        slabs = []
        for axis in sorted(range(len(box)), key=lambda axis: -abs(self.steps[axis])):
            step, span = self.steps[axis], box[axis]
            low, high = self.bounds(box)
            if not step or low >= 0 or high < 0:
                break
            others = self.bounds(with_axis(box, axis, range(1)))
            crossings = (-(rest // step) if step > 0 else rest // -step + 1 for rest in others)
            first, last = sorted(min(max(at, span.start), span.stop) for at in crossings)
            ends = range(span.start, first), range(last, span.stop)
            slabs += [with_axis(box, axis, end) for end in ends if end]
            if first == last:
                return slabs
            box = with_axis(box, axis, range(first, last))
        return [*slabs, box]


def unsplit(shape: Iterable[int]) -> Digits:
    """One digit for each axis."""
    return tuple((extent,) for extent in shape)


def flatten(digits: Iterable[Shape]) -> Shape:
    return tuple(itertools.chain.from_iterable(digits))


def common_grid(*grids: Shape) -> Shape | None:
    """The coarsest grid, with no unit axis, that splits the axes of all these grids of one size."""
    strides = {stride for grid in grids for stride in (math.prod(grid), *row_major_strides(grid))}
    pairs = list(itertools.pairwise(sorted(strides | {1}, reverse=True)))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)


def group(grid: Shape, shape: Shape) -> Digits:
    """Distribute the axes of a `common_grid` among those of `shape`. A unit axis gets none."""
    remaining = iter(grid)
    groups = []
    for extent in shape:
        taken: Shape = ()
        while math.prod(taken) < extent:
            taken += (next(remaining),)
        groups.append(taken)
    return tuple(groups)


def split_span(span: range, digits: Shape) -> list[Box]:
    """The boxes of digits that hold an interval."""
    if len(digits) <= 1:
        return [(span,) * len(digits)]
    row = math.prod(digits[1:])
    full = range(-(-span.start // row), span.stop // row)
    boxes = [(full, *whole(digits[1:]))] if full else []
    for outer in sorted({span.start // row, (span.stop - 1) // row}):
        if outer not in full:
            part = range(max(span.start - outer * row, 0), min(span.stop - outer * row, row))
            boxes += [(range(outer, outer + 1), *rest) for rest in split_span(part, digits[1:])]
    return boxes


def join_spans(box: Box, digits: Shape) -> range | None:
    """The interval that a box of digits is, if it has no gap."""
    first, last = AffineExpr(0, row_major_strides(digits)).bounds(box)
    return range(first, last + 1) if last + 1 - first == size_of(box) else None
