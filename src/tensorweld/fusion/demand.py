"""How far along each of its axes a producer must run, given where its consumers read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorweld.ir.index import Affine, Axis, Clip, FloorDiv, Index, const, linear
from tensorweld.ir.kernel import Stage, Write

Lasts = tuple[Index, ...]
"""The greatest of these is the last position that is needed. None of them depends on an axis."""
_MOST_LASTS = 4


class Read(NamedTuple):
    """A load, which matters only up to `lasts` on each axis and where no bound is negative."""

    offset: Index
    bounds: tuple[Index, ...]
    lasts: Mapping[Axis, Lasts]

    @property
    def dynamic_axes(self) -> list[Axis]:
        masked = (x for bound in self.bounds for x in bound.parts[0] if isinstance(x, Axis))
        return [*self.lasts, *masked]


def _pruned(lasts: Iterable[Index]) -> Lasts:
    kept: list[Index] = []
    for last in dict.fromkeys(lasts):
        if not any((other - last).lo >= 0 for other in kept):
            kept = [*(other for other in kept if (last - other).lo < 0), last]
    return tuple(kept) if len(kept) <= _MOST_LASTS else (const(max(x.hi for x in kept)),)


def _from_mask(x: Index, bound: Index) -> Index | None:
    """The greatest x at which the bound is not negative, if x is among its terms."""
    if not (x + bound).symbols:
        return x + bound
    terms, offset = bound.parts
    if (factor := -terms.get(x, 0)) <= 0:
        return None
    rest = (
        (const(term.lo) if term.symbols else term, n) for term, n in terms.items() if term is not x
    )
    return linear(rest, offset) // factor


def _greatest(x: Index, read: Read) -> Lasts:
    """Interval arithmetic, with ends that are known only at run time."""
    if not read.bounds and not read.lasts:
        return (const(x.hi),)  # A start that comes from data is no count: it may well be the last.
    if not x.symbols:
        return (x,)
    lasts: Lasts = (const(x.hi),)
    match x:
        case Axis():
            lasts = read.lasts.get(x, lasts)
        case Affine(terms, factors, offset):
            ends = (
                _greatest(term, read) if n > 0 or not term.symbols else (const(term.lo),)
                for term, n in zip(terms, factors)
            )
            lasts = _pruned(linear(zip(each, factors), offset) for each in itertools.product(*ends))
        case FloorDiv(inner, divisor):
            lasts = _pruned(last // divisor for last in _greatest(inner, read))
        case Clip(inner, low, _):
            lasts = _pruned([*_greatest(inner, read), const(low)])
    if any(last.lo >= x.hi for last in lasts):
        lasts = (const(x.hi),)
    # A mask has the tensor's own count, so it is preferred unless it is known to be greater.
    for masked in filter(None, (_from_mask(x, bound) for bound in read.bounds)):
        if not all((masked - last).lo >= 0 for last in lasts):
            lasts = (masked,)
    return lasts


def last_needed(stage: Stage, write: Write, axis: Axis, reads: Sequence[Read]) -> Lasts:
    """Along an axis, for one write. The axis must be a mixed-radix component of its offset."""
    stride, everything = write.offset.stride(axis), (const(axis.hi),)
    if not stride or stride < 0:
        return everything
    outer = [n for x in stage.all_axes if (n := write.offset.stride(x) or 0) > stride]
    size = write.tensor.size
    for period in stride * axis.extent, min(outer, default=size):
        start = write.offset % period // stride - axis
        if size % period == 0 and not start.symbols:
            components = ((read.offset % period // stride, read) for read in reads)
            return _pruned(last - start for pair in components for last in _greatest(*pair))
    return everything


def lasts_needed(stage: Stage, reads: Mapping[object, Sequence[Read]]) -> dict[Axis, Lasts]:
    """For each axis that need not run to its end. `reads` has all those of the stage's tensors."""
    found = {}
    for axis in stage.all_axes if stage.is_scan else stage.axes:
        each = (last_needed(stage, write, axis, reads[write.tensor]) for write in stage.writes)
        lasts = _pruned(itertools.chain.from_iterable(each))
        if lasts and all(last.lo < axis.hi for last in lasts):
            found[axis] = lasts
    return found


def split_for(stage: Stage, reads: Sequence[Read]) -> Stage:
    """Splits an axis that merges a consumer's dynamic axis with outer ones."""
    edges = {(x.offset.stride(axis) or 0) * axis.extent for x in reads for axis in x.dynamic_axes}
    for edge in sorted(edges):
        for axis in stage.axes:
            low = stage.writes[0].offset.stride(axis) or edge
            if 0 < low < edge < low * axis.extent and edge % low == low * axis.extent % edge == 0:
                stage = stage.split(axis, edge // low)[0]
                break
    return stage
