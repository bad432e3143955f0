"""Builders that simplify as they go, so that a candidate is weighed in its final form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tensorweld.analysis.index_maps import Step, Steps, shortest
from tensorweld.analysis.windows import Window, shape_of, slice_fields
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape
from tensorweld.rewrites.folding import folded
from tensorweld.rewrites.views import apply_steps, view_of_iota

_DEEPEST_CHAIN = 4


def sources(x: Value) -> Iterator[tuple[Value, Steps]]:
    """x and each value that it is a view of, nearest first, with the views from there to x."""
    steps: Steps = ()
    yield x, steps
    while isinstance(x, ops.View) and x.size and len(steps) < _DEEPEST_CHAIN:
        steps = Step.of(x), *steps
        x = x.x
        yield x, steps


def viewed(x: Value, *steps: Step) -> Value:
    """These views of x, merged with those that made x if that adds no op."""
    if not x.size:
        return apply_steps(x, steps)
    best = x, steps
    for source, earlier in sources(x):
        found = shortest(source.shape, earlier + steps)
        if found is not None and len(found) <= min(len(best[1]), 1 if earlier else len(steps)):
            best = source, found
    source, found = best
    if isinstance(source, ops.Iota) and (iota := view_of_iota(source, found)):
        return iota
    if isinstance(source, ops.Splat | ops.Constant):
        for step in found:
            view = step.on(source)
            stays = isinstance(view, ops.Broadcast) and not isinstance(source, ops.Splat)
            source = view if stays else folded(view) or view
        return source
    return apply_steps(source, found)


def cutting(window: Window) -> Step:
    return Step(ops.Slice, slice_fields(window))


def reshaping(shape: Iterable[int]) -> Step:
    return Step(ops.Reshape, (tuple(shape),))


def taken(x: Value, window: Window) -> Value:
    if shape_of(window) == x.shape:
        return x
    return viewed(x, cutting(window)) if all(window) else cutting(window).on(x)


def padded(x: Value, fill: Value, places: Window, shape: Shape) -> Value:
    """A tensor of this shape that has x at `places` and the scalar `fill` elsewhere."""
    if shape == x.shape:
        return x
    low = tuple(span[0] for span in places)
    high = tuple(extent - 1 - span[-1] for span, extent in zip(places, shape))
    interior = tuple(span.step - 1 if len(span) > 1 else 0 for span in places)
    return ops.Pad(x, fill, low, high, interior)


def applied(op: Value, operands: Iterable[Value]) -> Value:
    """The op on other operands, folded if they are constants."""
    new: Value = op.with_operands(operands)
    return folded(new) or new
