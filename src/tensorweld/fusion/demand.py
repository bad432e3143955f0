"""How far along each of its axes a producer must run, given where its consumers read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorweld.ir.index import Affine, Axis, Clip, FloorDiv, Index, const, linear, row_axes
from tensorweld.ir.kernel import Stage, Write
from tensorweld.ir.scalars import Substitution

Lasts = tuple[Index, ...]
"""The greatest of these is the last position that is needed. Only a ragged one has an axis."""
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
    if row_axes(bound):
        return x + bound if terms.get(x) == -1 else None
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


def _position(stage: Stage, write: Write, axis: Axis, offset: Index) -> Index | None:
    """Where along the axis an offset was written, if the axis is a mixed-radix component of it."""
    stride = write.offset.stride(axis)
    if not stride or stride < 0:
        return None
    outer = [n for x in stage.all_axes if (n := write.offset.stride(x) or 0) > stride]
    size = write.tensor.size
    for period in stride * axis.extent, min(outer, default=size):
        start = write.offset % period // stride - axis
        if size % period == 0 and not start.symbols:
            return offset % period // stride - start
    # A halo may shift a split axis by part of its stride.
    rest = write.offset % period - axis * stride
    if size % period == 0 and axis not in rest.symbols and rest.hi - rest.lo < stride:
        return (offset % period - rest.lo) // stride
    return None


def _needed_by(stage: Stage, write: Write, axis: Axis, read: Read) -> Iterator[Index]:
    """A ragged count is kept if the consumer's rows are the producer's too."""
    position = _position(stage, write, axis, read.offset)
    for last in (const(axis.hi),) if position is None else _greatest(position, read):
        others = (x for x in stage.axes if x is not axis and last.symbols)
        rows: dict[Any, Axis] = {_position(stage, write, x, read.offset): x for x in others}
        yield Substitution(rows)(last) if last.symbols <= rows.keys() else const(last.hi)


def last_needed(stage: Stage, write: Write, axis: Axis, reads: Sequence[Read]) -> Lasts:
    """Along an axis, for one write."""
    return _pruned(last for read in reads for last in _needed_by(stage, write, axis, read))


def lasts_needed(stage: Stage, reads: Mapping[object, Sequence[Read]]) -> dict[Axis, Lasts]:
    """For each axis that need not run to its end. `reads` has all those of the stage's tensors."""
    found = {}
    for axis in stage.all_axes if stage.is_scan else stage.axes:
        each = (last_needed(stage, write, axis, reads[write.tensor]) for write in stage.writes)
        lasts = _pruned(itertools.chain.from_iterable(each))
        if len(lasts) > 1:  # A bound has one ragged end at most.
            lasts = _pruned(const(last.hi) if last.symbols else last for last in lasts)
        # A fixed bound that spares only a row or two costs more in masks than it saves.
        if lasts and all(x.lo < axis.hi - x.is_constant * (axis.extent // 8) for x in lasts):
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
