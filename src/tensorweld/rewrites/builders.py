"""Builders that fold and canonicalize as they go, so that a candidate is costed as it will be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tensorweld.analysis.index_maps import ViewStep, ViewSteps, canonicalize
from tensorweld.analysis.windows import Window, shape_of, slice_fields
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape
from tensorweld.rewrites.folding import try_fold
from tensorweld.rewrites.views import apply_steps, view_of_iota

_DEEPEST_CHAIN = 4


def view_sources(x: Value) -> Iterator[tuple[Value, ViewSteps]]:
    """x and each value that it is a view of, nearest first, with the views from there to x."""
    steps: ViewSteps = ()
    yield x, steps
    while isinstance(x, ops.View) and x.size and len(steps) < _DEEPEST_CHAIN:
        steps = ViewStep.of(x), *steps
        x = x.x
        yield x, steps


def view_of(x: Value, *steps: ViewStep) -> Value:
    """These views of x, merged with those that made x if that adds no op."""
    if not x.size:
        return apply_steps(x, steps)
    best = x, steps
    for source, earlier in view_sources(x):
        found = canonicalize(source.shape, earlier + steps)
        if found is not None and len(found) <= min(len(best[1]), 1 if earlier else len(steps)):
            best = source, found
    source, found = best
    if isinstance(source, ops.Iota) and (iota := view_of_iota(source, found)):
        return iota
    if isinstance(source, ops.Splat | ops.Constant):
        for step in found:
            view = step.on(source)
            stays = isinstance(view, ops.Broadcast) and not isinstance(source, ops.Splat)
            source = view if stays else try_fold(view) or view
        return source
    return apply_steps(source, found)


def slice_step(window: Window) -> ViewStep:
    return ViewStep(ops.Slice, slice_fields(window))


def reshape_step(shape: Iterable[int]) -> ViewStep:
    return ViewStep(ops.Reshape, (tuple(shape),))


def reshape_of(x: Value, shape: Iterable[int]) -> Value:
    return view_of(x, reshape_step(shape))


def slice_of(x: Value, window: Window) -> Value:
    if shape_of(window) == x.shape:
        return x
    return view_of(x, slice_step(window)) if all(window) else slice_step(window).on(x)


def pad_into(x: Value, fill: Value, places: Window, shape: Shape) -> Value:
    """A tensor of this shape that has x at `places` and the scalar `fill` elsewhere."""
    if shape == x.shape:
        return x
    low = tuple(span[0] for span in places)
    high = tuple(extent - 1 - span[-1] for span, extent in zip(places, shape))
    interior = tuple(span.step - 1 if len(span) > 1 else 0 for span in places)
    return ops.Pad(x, fill, low, high, interior)


def clone_or_fold(op: Value, operands: Iterable[Value]) -> Value:
    """The op on other operands, folded if they are constants."""
    new: Value = op.with_operands(operands)
    return try_fold(new) or new
