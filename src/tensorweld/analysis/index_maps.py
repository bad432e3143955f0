"""Index maps: what any chain of views does, and the shortest chain that does the same.

A view's row-major index is delinearized into mixed-radix digits, and each digit has a stride in the
flattened source. The map is canonical: equal views have equal maps, whichever ops made them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorweld.analysis.windows import Window, shape_of, slice_fields, whole
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Broadcast, Reshape, Reverse, Slice, Transpose, View
from tensorweld.ir.types import Shape, row_major_strides


class ViewStep(NamedTuple):
    """A view without its operand."""

    kind: Callable[..., View]
    attributes: tuple[Shape, ...]

    @staticmethod
    def of(view: View) -> ViewStep:
        return ViewStep(type(view), view.fields[1:])

    def on(self, x: Value) -> View:
        return self.kind(x, *self.attributes)


ViewSteps = tuple[ViewStep, ...]


class Digit(NamedTuple):
    extent: int
    stride: int
    """Zero along a broadcast, and negative along a reversal."""


class IndexMap(NamedTuple):
    """A view of a tensor that has elements. No digit has extent 1 or continues its neighbour."""

    shape: Shape
    digits: tuple[Digit, ...]
    offset: int

    @staticmethod
    def of(shape: Shape, digits: Iterable[Digit], offset: int = 0) -> IndexMap:
        merged: list[Digit] = []
        for extent, stride in digits:
            if merged and merged[-1].stride == extent * stride:
                extent *= merged.pop().extent
            if extent > 1:
                merged.append(Digit(extent, stride))
        return IndexMap(shape, tuple(merged), offset)

    def position(self, count: int) -> int:
        """Where the view's element number `count` lies in the flattened source."""
        counts = _unravel(count, [digit.extent for digit in self.digits])
        return self.offset + sum(n * digit.stride for n, digit in zip(counts, self.digits))

    def axes(self) -> list[list[Digit]] | None:
        """The digits of each axis, unless a reshape has cut across them."""
        pending, axes = list(reversed(self.digits)), []
        for remaining in self.shape:
            own = []
            while remaining > 1:
                extent, stride = pending.pop()
                if remaining % extent:
                    if extent % remaining:
                        return None
                    pending.append(Digit(extent // remaining, stride))
                    extent, stride = remaining, stride * (extent // remaining)
                own.append(Digit(extent, stride))
                remaining //= extent
            axes.append(own)
        return axes

    def then(self, step: ViewStep) -> IndexMap | None:
        first, offset = step.attributes[0], self.offset
        if step.kind is Reshape:
            return self._replace(shape=first)
        if (axes := self.axes()) is None:
            return None
        if step.kind is Transpose:
            axes = [axes[axis] for axis in first]
        elif step.kind is Broadcast:
            placed = dict(zip(step.attributes[1], axes))
            axes = [placed.get(axis) or [Digit(extent, 0)] for axis, extent in enumerate(first)]
        elif step.kind is Reverse:
            for axis in first:
                offset += sum((extent - 1) * stride for extent, stride in axes[axis])
                axes[axis] = [Digit(extent, -stride) for extent, stride in axes[axis]]
        else:
            for axis, span in enumerate(map(range, *step.attributes)):
                taken = IndexMap.of((len(span),), [Digit(len(span), span.step)], span.start)
                if (parts := taken.window_in(_extents(axes[axis]))) is None:
                    return None
                pairs = list(zip(parts, axes[axis]))
                offset += sum(part.start * digit.stride for part, digit in pairs)
                axes[axis] = [Digit(len(part), part.step * digit.stride) for part, digit in pairs]
        shape = tuple(math.prod(_extents(own)) for own in axes)
        return IndexMap.of(shape, (digit for own in axes for digit in own), offset)

    @functools.lru_cache(maxsize=1024)  # noqa: B019, since a map is a value that holds no node
    def followed_by(self, other: IndexMap, axis: int) -> IndexMap | None:
        """The concatenation, if `other` goes on along `axis` as this view began, or repeats it."""
        own, others = self.axes(), other.axes()
        if own is None or others is None:
            return None
        first, second = own.pop(axis), others.pop(axis)
        length, more = self.shape[axis], other.shape[axis]
        distance = other.offset - self.offset
        guesses = [[Digit(2, distance), *first]] if length == more else []
        for (_, stride), *inner in filter(None, [first, second]):
            guesses.append([Digit((length + more) // math.prod(_extents(inner)), stride), *inner])
        for digits in guesses if own == others else ():
            line = IndexMap.of((length + more,), digits)
            halves = (
                line.then(ViewStep(Slice, ((start,), (limit,), (1,))))
                for start, limit in ((0, length), (length, length + more))
            )
            wanted = IndexMap.of((length,), first), IndexMap.of((more,), second, distance)
            if math.prod(_extents(digits)) == length + more and tuple(halves) == wanted:
                shape = (*self.shape[:axis], length + more, *self.shape[axis + 1 :])
                axes = [*own[:axis], digits, *own[axis:]]
                return IndexMap.of(shape, itertools.chain(*axes), self.offset)
        return None

    def window_in(self, source: Shape) -> Window | None:
        """The window of the source that has this view's elements, in this order."""
        count = math.prod(self.shape)
        first, last = _unravel(self.offset, source), _unravel(self.position(count - 1), source)
        spans: list[range] = []
        inner = 1
        for axis in reversed(range(len(source))):
            second = _unravel(self.position(inner % count), source)[axis]
            spans.insert(0, range(first[axis], last[axis] + 1, max(second - first[axis], 1)))
            inner *= len(spans[0])
        strides = row_major_strides(source)
        digits = (Digit(len(span), span.step * stride) for span, stride in zip(spans, strides))
        fits = inner == count and IndexMap.of(self.shape, digits, self.offset) == self
        return tuple(spans) if fits else None


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that hold the same elements. Axes of extent 1 are in none."""
    left, right = ([axis for axis, n in enumerate(shape) if n > 1][::-1] for shape in (old, new))
    while left:
        before, after = [left.pop()], [right.pop()]
        while excess := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            (after if excess > 0 else before).append((right if excess > 0 else left).pop())
        yield tuple(before), tuple(after)


def _extents(digits: Iterable[Digit]) -> Shape:
    return tuple(digit.extent for digit in digits)


def _unravel(count: int, shape: Sequence[int]) -> list[int]:
    index = []
    for extent in reversed(shape):
        count, position = divmod(count, extent)
        index.append(position)
    return index[::-1]


def _outermost_first(digits: Iterable[Digit]) -> list[Digit]:
    """The digits that move through the source, all forward, in the source's own order."""
    moving = (Digit(extent, abs(stride)) for extent, stride in digits if stride)
    return sorted(moving, key=lambda digit: -digit.stride)


@functools.lru_cache(maxsize=1 << 14)
def compose(source: Shape, steps: ViewSteps) -> IndexMap | None:
    """The map of these views, applied first to last. A few have none."""
    if not steps:
        return IndexMap.of(source, [Digit(math.prod(source), 1)])
    before = compose(source, steps[:-1])
    return before and before.then(steps[-1])


@functools.lru_cache(maxsize=1 << 14)
def canonicalize(source: Shape, steps: ViewSteps) -> ViewSteps | None:
    """The fewest views found that do what these do: slices first and broadcasts last."""
    wanted = compose(source, steps)
    return wanted and canonical_steps(source, wanted)


@functools.lru_cache(maxsize=1 << 14)
def canonical_steps(source: Shape, wanted: IndexMap) -> ViewSteps | None:
    guesses = sorted(_candidates(source, wanted), key=len)
    return next((guess for guess in guesses if compose(source, guess) == wanted), None)


def _candidates(source: Shape, wanted: IndexMap) -> Iterator[ViewSteps]:
    """Well-formed chains that slice and then arrange. `canonical_steps` checks each."""
    moving = _outermost_first(wanted.digits)
    backward = sum((extent - 1) * stride for extent, stride in wanted.digits if stride < 0)
    taken = IndexMap.of(_extents(moving), moving, wanted.offset + backward)
    dense = dict(zip((digit.stride for digit in moving), row_major_strides(taken.shape)))
    digits = [Digit(extent, dense.get(abs(stride), 0)) for extent, stride in wanted.digits]
    forward = IndexMap.of(wanted.shape, digits)
    corner = sum((d.extent - 1) * d.stride for d, w in zip(digits, wanted.digits) if w.stride < 0)
    flipped = tuple(a for a, own in enumerate(wanted.axes() or ()) if own and own[0].stride < 0)
    for staged in dict.fromkeys([source, _split_shape(math.prod(source), taken)]):
        if (window := taken.window_in(staged)) is None:
            continue
        cut = () if window == whole(staged) else (ViewStep(Slice, slice_fields(window)),)
        head, shape = _reshaping(source, staged) + cut, shape_of(window)
        early = tuple(axis for axis, at in enumerate(_unravel(corner, shape)) if at)
        for tail in _arrangements(shape, forward):
            if backward:
                yield (*head, ViewStep(Reverse, (early,)), *tail)
                yield (*head, *tail, ViewStep(Reverse, (flipped,)))
            else:
                yield head + tail


def _split_shape(size: int, taken: IndexMap) -> Shape:
    """A shape in which each digit has an axis of its own."""
    bounds = [size, *(digit.stride for digit in taken.digits)]
    if any(outer % inner for outer, inner in itertools.pairwise(bounds)):
        return (size,)
    return tuple(outer // inner for outer, inner in zip(bounds, [*bounds[1:-1], 1]))


def _reshaping(old: Shape, new: Shape) -> ViewSteps:
    return () if old == new else (ViewStep(Reshape, (new,)),)


def _arrangements(source: Shape, wanted: IndexMap) -> Iterator[ViewSteps]:
    """Candidates for a view that reads all of its source forward: a broadcast between reshapes."""
    if wanted.digits == IndexMap.of(source, [Digit(math.prod(source), 1)]).digits:
        yield _reshaping(source, wanted.shape)
        return
    source_axes = [Digit(*pair) for pair in zip(source, row_major_strides(source))]
    refined = [
        extent
        for digit in wanted.digits
        for extent in [
            axis.extent
            for axis in source_axes
            if digit.stride <= axis.stride < digit.stride * digit.extent and axis.extent > 1
        ]
        or [digit.extent]
    ] + [1] * source.count(1)
    for middle in dict.fromkeys([wanted.shape, tuple(refined), _extents(wanted.digits)]):
        fits = math.prod(middle) == math.prod(wanted.shape)
        if not fits or (axes := wanted._replace(shape=middle).axes()) is None:
            continue
        own = _extents(_outermost_first(digit for digits in axes for digit in digits))
        for start in dict.fromkeys([source, own]):
            if placing := _placing(start, middle, axes):
                yield (*_reshaping(source, start), placing, *_reshaping(middle, wanted.shape))


def _placing(source: Shape, shape: Shape, axes: Sequence[Sequence[Digit]]) -> ViewStep | None:
    """The one transpose or broadcast that gives each axis of the result these digits."""
    places = {own[0]: axis for axis, own in enumerate(axes) if len(own) == 1}
    spare = [axis for axis, own in enumerate(axes) if not any(digit.stride for digit in own)]
    dims: list[int] = []
    for digit in map(Digit, source, row_major_strides(source)):
        if digit.extent == 1 and spare:
            dims.append(next((axis for axis in spare if axis > max(dims, default=-1)), spare[0]))
            spare.remove(dims[-1])
        elif digit.extent > 1 and digit in places:
            dims.append(places[digit])
        else:
            return None
    if sorted(source) == sorted(shape):
        return ViewStep(Transpose, (tuple(map(dims.index, range(len(dims)))),))
    return ViewStep(Broadcast, (shape, tuple(dims)))
