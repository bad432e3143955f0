"""Piecewise values: a tensor as boxes, later ones on top, each from a tensor or a scalar."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from tensorweld.analysis.boxes import Box, bounding_box, intersection, subtract
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape

Source = TypeVar("Source", bound=Hashable)


class Origin(NamedTuple):
    """The element at index i is `source[i + shift]`, or without a shift the scalar `source`."""

    source: Value
    shift: Shape | None

    def window(self, box: Box) -> Box:
        return translated(box, self.shift or ())

    def reaches(self, box: Box) -> bool:
        """Whether it has an element for every place in the box."""
        spans = zip(self.window(box), self.source.shape)
        return all(span.start >= 0 and span.stop <= extent for span, extent in spans)


Piece = tuple[Box, Origin]


def translated(box: Box, offsets: Iterable[int]) -> Box:
    return tuple(range(span.start + by, span.stop + by) for span, by in zip(box, offsets))


def bounds(boxes: Iterable[Box]) -> Box:
    """The least box around one or more."""
    return bounding_box(list(boxes)) or ()


def _difference(box: Box, cover: Box) -> list[Box]:
    hole = intersection(box, cover)
    return [box] if hole is None else subtract(box, hole)


def uncovered(box: Box, covers: Iterable[Box]) -> list[Box]:
    rest = [box]
    for cover in covers:
        rest = [part for left in rest for part in _difference(left, cover)]
    return rest


def visible(pieces: Sequence[tuple[Box, Source]]) -> dict[Source, list[Box]]:
    """Where each source is on top, in disjoint boxes. One that is wholly covered is left out."""
    shown: dict[Source, list[Box]] = {}
    for at, (box, source) in enumerate(pieces):
        if parts := uncovered(box, (later for later, _ in pieces[at + 1 :])):
            shown.setdefault(source, []).extend(parts)
    return shown


def clipped(pieces: Iterable[tuple[Box, Source]], region: Box) -> list[tuple[Box, Source]]:
    return [
        (part, source) for box, source in pieces if (part := intersection(box, region)) is not None
    ]
