"""Windows: the elements that a static slice takes, as one range for each axis."""

from __future__ import annotations

import math

from tensorweld.ir.ops import Slice
from tensorweld.ir.types import Shape

Window = tuple[range, ...]


def whole(shape: Shape) -> Window:
    return tuple(map(range, shape))


def window_of(op: Slice) -> Window:
    return tuple(map(range, op.starts, op.limits, op.strides))


def shape_of(window: Window) -> Shape:
    return tuple(map(len, window))


def size_of(window: Window) -> int:
    return math.prod(map(len, window))


def with_axis(window: Window, axis: int, span: range) -> Window:
    return (*window[:axis], span, *window[axis + 1 :])


def normalized(span: range) -> range:
    """The canonical range: it ends right after its last position, and has no needless step."""
    if not span:
        return range(0)
    return range(span[0], span[-1] + 1, span.step if len(span) > 1 else 1)


def slice_fields(window: Window) -> tuple[Shape, Shape, Shape]:
    """The starts, limits and strides of the slice that takes this window."""
    spans = [normalized(span) for span in window]
    return tuple(s.start for s in spans), tuple(s.stop for s in spans), tuple(s.step for s in spans)


def subwindow(outer: Window, inner: Window) -> Window:
    """The window of a tensor that is the `inner` window of its `outer` window."""
    return tuple(normalized(o[i.start : i.stop : i.step]) for o, i in zip(outer, inner))


def relative(outer: Window, window: Window) -> Window:
    """Where `window` lies in `outer`, which holds all of it. It undoes `subwindow`."""
    return tuple(
        range(o.index(w[0]), o.index(w[-1]) + 1, w.step // o.step if len(w) > 1 else 1)
        for o, w in zip(outer, window)
    )


def window_hull(first: Window, second: Window) -> Window:
    """The least window that holds both. A stride survives if both lie on its grid."""
    spans = []
    for a, b in zip(first, second):
        step = math.gcd(a.step * (len(a) > 1), b.step * (len(b) > 1), a[0] - b[0])
        spans.append(range(min(a[0], b[0]), max(a[-1], b[-1]) + 1, step or 1))
    return tuple(spans)


def overlap(span: range, other: range) -> tuple[range, range]:
    """The positions that two spans share, counted along the first and along the second."""
    step = math.lcm(span.step, other.step)
    skipped = max(0, -((span.start - other.start) // span.step))
    for first in span[skipped : skipped + other.step]:
        if first in other:
            shared = (range(first, min(span.stop, other.stop), step),)
            return relative((span,), shared)[0], relative((other,), shared)[0]
    return range(0), range(0)
