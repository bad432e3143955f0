"""The lattice of range analysis: disjoint boxes, each with an interval and maybe an affine form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorweld.analysis import boxes
from tensorweld.analysis.boxes import AffineExpr, Box, Digits
from tensorweld.analysis.intervals import EITHER, FALSE, Interval, hull
from tensorweld.analysis.windows import whole, with_axis
from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.ir.types import Shape, row_major_strides

_MOST_PIECES = 32


class Piece(NamedTuple):
    box: Box
    range: Interval
    affine: AffineExpr | None = None
    """The elements exactly, after any wrapping. On floats it gives whole numbers, and never -0."""

    @staticmethod
    def of_affine(box: Box, affine: AffineExpr, real: bool = False) -> Piece:
        low, high = affine.bounds(box)
        bounds = Interval(float(low), float(high)) if real else Interval(low, high)
        return Piece(box, bounds, affine)

    @staticmethod
    def of_range(box: Box, range_: Interval) -> Piece:
        low = range_.low
        known = low == range_.high and not range_.nan and low % 1 == 0
        known = known and not (low == 0 and range_.minus_zero)
        return Piece(box, range_, AffineExpr(int(low), (0,) * len(box)) if known else None)

    def moved(self, box: Box, affine: AffineExpr | None) -> Piece:
        """Some of the same elements, in another place."""
        if affine is None or (self.range.low == self.range.high and not any(affine.steps)):
            return Piece(box, self.range, affine)
        return Piece.of_affine(box, affine, isinstance(self.range.low, float))

    def restricted(self, box: Box) -> Piece:
        return self if box == self.box else self.moved(box, self.affine)


@dataclass(frozen=True)
class Facts:
    """The pieces cover the tensor. They lie on its `grid`, which may split an axis into digits, so
    that a box or an affine form is still one after its axes have been flattened."""

    digits: Digits
    pieces: tuple[Piece, ...]

    @staticmethod
    def uniform(digits: Digits, range_: Interval) -> Facts:
        return Facts(digits, (Piece.of_range(whole(boxes.flatten(digits)), range_),))

    @staticmethod
    def of(digits: Digits, pieces: Sequence[Piece]) -> Facts:
        """Coalesces equal pieces, and widens to one interval if too many remain."""
        pieces = _coalesced(pieces) if len(pieces) > 1 else pieces
        if len(pieces) > _MOST_PIECES:
            return Facts.uniform(digits, hull(piece.range for piece in pieces))
        return Facts(digits, tuple(pieces))

    @cached_property
    def range(self) -> Interval:
        return hull(piece.range for piece in self.pieces)

    @property
    def grid(self) -> Shape:
        return boxes.flatten(self.digits)

    @property
    def shape(self) -> Shape:
        return tuple(map(math.prod, self.digits))

    @property
    def is_uniform(self) -> bool:
        """Whether nothing known depends on the position."""
        affine = self.pieces[0].affine
        return len(self.pieces) == 1 and not (affine and any(affine.steps))

    @property
    def constant(self) -> int | None:
        """The whole number that every element is, if one is known. False is 0 and true is 1."""
        affine = self.pieces[0].affine
        return int(self.range.low) if affine and self.range.low == self.range.high else None

    @property
    def affine(self) -> AffineExpr | None:
        """The elements as a function of the tensor's own axes."""
        return self.unsplit().affine_in(whole(self.shape))

    def affine_in(self, box: Box) -> AffineExpr | None:
        """The elements within a box of the grid, as a function of the position in that box."""
        inside = self.within(box)
        if any(piece.affine is None for piece in inside):
            return None

        def at(position: Sequence[int]) -> int:
            (piece,) = (p for p in inside if all(i in span for i, span in zip(position, p.box)))
            assert piece.affine is not None
            return piece.affine.at(position)

        corner = [span.start for span in box]
        first = at(corner)
        steps = tuple(
            at([*corner[:axis], span.start + 1, *corner[axis + 1 :]]) - first if span[1:] else 0
            for axis, span in enumerate(box)
        )
        fitted = AffineExpr(first - AffineExpr(0, steps).at(corner), steps)
        fits = all(p.affine and p.affine.within(p.box) == fitted.within(p.box) for p in inside)
        return AffineExpr(first, steps) if fits else None

    def within(self, box: Box) -> list[Piece]:
        cut = ((piece, boxes.intersection(piece.box, box)) for piece in self.pieces)
        return [piece.restricted(common) for piece, common in cut if common is not None]

    def box_around(self, value: bool) -> Box | None:
        """The box of the grid outside which no boolean is `value`; None if none is anywhere."""
        return boxes.bounding_box([p.box for p in self.pieces if value in p.range[:2]])

    def exact_box(self, value: bool) -> Box | None:
        """The box of the grid, if there is one, that holds just the booleans that are `value`."""
        box = self.box_around(value)
        exact = box is not None and all(p.range[:2] == (value, value) for p in self.within(box))
        return box if exact else None

    def any_along(self, axes: Shape) -> Facts:
        """Of a mask, without these axes: the box outside which it holds nowhere along them."""
        digits = tuple(split for axis, split in enumerate(self.digits) if axis not in axes)
        owners = (axis for axis, split in enumerate(self.digits) for _ in split)
        if (box := self.box_around(True)) is None:
            return Facts.uniform(digits, FALSE)
        box = tuple(span for span, axis in zip(box, owners) if axis not in axes)
        rest = boxes.subtract(whole(boxes.flatten(digits)), box)
        return Facts(digits, (Piece(box, EITHER), *(Piece.of_range(b, FALSE) for b in rest)))

    def unsplit(self, axes: Iterable[int] | None = None) -> Facts:
        """The facts with one digit for each of these axes, or for all."""
        axes = range(len(self.digits)) if axes is None else tuple(axes)
        digits = ((math.prod(d),) if axis in axes else d for axis, d in enumerate(self.digits))
        return self.on(tuple(digits))

    def reshaped(self, shape: Shape) -> Facts:
        grid = None if self.is_uniform else boxes.common_grid(self.grid, shape)
        if grid is None:
            return self.on(boxes.unsplit(shape))
        return self.on(tuple(digits or (1,) for digits in boxes.group(grid, shape)))

    def on(self, digits: Digits) -> Facts:
        """The facts on another grid of the same size, in row-major order. Detail may be lost."""
        if digits == self.digits:
            return self
        if self.is_uniform:
            return Facts.uniform(digits, self.range)
        target = boxes.flatten(digits)
        fine = boxes.common_grid(self.grid, target)
        if fine is None:
            return self.on(((math.prod(target),),)).on(digits)
        old, new = boxes.group(fine, self.grid), boxes.group(fine, target)
        split = _coalesced([part for piece in self.pieces for part in _split(piece, old)])
        joined = [piece for part in split if (piece := _joined(part, new))]
        if len(joined) < len(split):
            return Facts.uniform(digits, self.range)
        return Facts.of(digits, joined)


def aligned(operands: Sequence[Facts], skip: Sequence[int] = ()) -> list[Facts]:
    """The facts of tensors of one shape, but for the axes in `skip`, on one grid."""
    if all(facts.digits == operands[0].digits for facts in operands):
        return list(operands)
    common = []
    for axis, splits in enumerate(zip(*(facts.digits for facts in operands))):
        useful = [split for split, facts in zip(splits, operands) if not facts.is_uniform]
        grid = None if axis in skip else boxes.common_grid(*useful)
        common.append(grid or (math.prod(splits[0]),))
    return [
        facts.on(tuple(facts.digits[a] if a in skip else d for a, d in enumerate(common)))
        for facts in operands
    ]


def _split(piece: Piece, digits: Digits) -> list[Piece]:
    affine = piece.affine
    if affine:
        steps = (s * n for s, split in zip(affine.steps, digits) for n in row_major_strides(split))
        affine = AffineExpr(affine.offset, tuple(steps))
    choices = itertools.product(*map(boxes.split_span, piece.box, digits))
    return [piece.moved(tuple(itertools.chain(*spans)), affine) for spans in choices]


def _joined(piece: Piece, digits: Digits) -> Piece | None:
    spans, steps, at = [], [], 0
    for split in digits:
        span = boxes.join_spans(piece.box[at : at + len(split)], split)
        if span is None:
            return None
        at += len(split)
        spans.append(span)
        steps.append(piece.affine.steps[at - 1] if piece.affine and split else 0)
    box = tuple(spans)
    if piece.affine is None:
        return Piece(box, piece.range)
    own = piece.affine.within(piece.box)
    linear = AffineExpr(0, tuple(steps))
    affine = linear.shifted(own.offset - linear.at(span.start for span in box))
    (again,) = _split(Piece(box, piece.range, affine), digits)
    fits = again.affine is not None and again.affine.within(piece.box) == own
    return Piece(box, piece.range, affine if fits else None)


def _coalesced(pieces: Sequence[Piece]) -> Sequence[Piece]:
    for axis in reversed(range(len(pieces[0].box))):
        if len(pieces) == 1:
            break
        merged: list[Piece] = []
        open_ends: dict[tuple[Any, ...], int] = {}
        for piece in sorted(pieces, key=lambda piece: piece.box[axis].start):
            span = piece.box[axis]
            key = piece.box[:axis], piece.box[axis + 1 :], piece.affine or piece.range
            at = open_ends.pop((*key, span.start), len(merged))
            if at == len(merged):
                merged.append(piece)
            else:
                longer = range(merged[at].box[axis].start, span.stop)
                merged[at] = piece.restricted(with_axis(piece.box, axis, longer))
            open_ends[(*key, span.stop)] = at
        pieces = merged
    return pieces
