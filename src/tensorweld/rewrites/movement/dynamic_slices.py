"""Dynamic slices and block updates. Both clamp their starts, so two starts are never just added."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

from tensorweld.analysis.dynamic_windows import (
    DynamicWindow,
    Span,
    dynamic_window,
    start_values,
    static_window,
)
from tensorweld.analysis.index_maps import ViewStep
from tensorweld.analysis.windows import window_of
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import DynamicSlice, DynamicUpdateSlice, Slice
from tensorweld.ir.types import I64, DType
from tensorweld.rewrites.builders import clone_or_fold, reshape_of, slice_of, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import cost_delta, improves, is_no_worse
from tensorweld.rewrites.folding import is_constant
from tensorweld.rewrites.movement.slices import demanded
from tensorweld.rewrites.rule import fed_by, rule

_LONGEST_HISTORY = 32  # updates to look back through, so that n reads of n updates stay linear


def _read_by(op: Value) -> DynamicWindow | None:
    """The block that a dynamic slice, or a static one without strides, takes."""
    if isinstance(op, DynamicSlice):
        return dynamic_window(op)
    if isinstance(op, Slice) and all(len(s) == 1 or s.step == 1 for s in window_of(op)):
        return tuple(map(Span, op.starts, op.shape, op.x.shape))
    return None


def _index_type(*candidates: Value) -> DType:
    dynamic = (op for op in candidates if isinstance(op, DynamicSlice | DynamicUpdateSlice))
    return next((op.starts[0].dtype for op in dynamic if op.starts), I64)


def _each(
    pair: Callable[[Span, Span], Span | None], first: DynamicWindow, second: DynamicWindow
) -> DynamicWindow | None:
    spans = tuple(span for span in itertools.takewhile(bool, map(pair, first, second)) if span)
    return spans if len(spans) == len(first) else None


def _read(x: Value, block: Iterable[Span] | None, dtype: DType) -> Value | None:
    if block is None:
        return None
    block = tuple(block)
    if (window := static_window(block)) is not None:
        return slice_of(x, window)
    shape = tuple(span.size for span in block)
    if isinstance(x, ops.Splat):
        return ops.Splat(x.bits, x.type.with_shape(shape))
    starts = start_values(block, dtype)
    return None if starts is None else DynamicSlice(x, starts, shape)


@rule(DynamicSlice, benefit=16)
def dynamic_slice_to_static(op: DynamicSlice) -> Value | None:
    """A dynamic slice whose clamped starts are all known is a slice."""
    window = static_window(dynamic_window(op))
    return None if window is None else slice_of(op.x, window)


@rule(DynamicSlice, DynamicUpdateSlice, benefit=8, aliases=["dus_to_i32"])
def clamp_starts(op: DynamicSlice | DynamicUpdateSlice, context: Context) -> Value | None:
    """Constant starts are clamped now, and the start of a whole axis is zero."""
    starts = start_values(dynamic_window(op), _index_type(op))
    if starts is None or starts == op.starts:
        return None
    new: Value = op.replace(starts=starts)
    return new if context.native or is_no_worse(op, new, context) else None


def _through_unit_axes(op: ops.Reshape, block: DynamicWindow) -> DynamicWindow | None:
    """The same block of the operand, if the reshape only adds and drops axes of extent 1."""
    spans = [span for span in block if span.extent > 1]
    if [span.extent for span in spans] != [extent for extent in op.x.shape if extent > 1]:
        return None
    return tuple(spans.pop(0) if extent > 1 else Span(0, 1, 1) for extent in op.x.shape)


def _merged_read(op: Slice | DynamicSlice, kind: type[Value], context: Context) -> Value | None:
    """A read of a read of this kind, perhaps through a reshape, as one read."""
    inner = op.x.x if isinstance(op.x, ops.Reshape) else op.x
    if not isinstance(inner, kind) or not op.size:
        return None
    outer, first = _read_by(op), _read_by(inner)
    if outer is not None and isinstance(op.x, ops.Reshape):
        outer = _through_unit_axes(op.x, outer)
    if outer is None or first is None:
        return None
    new = _read(inner.inputs[0], _each(Span.part, first, outer), _index_type(op, inner))
    new = new and reshape_of(new, op.shape)
    if new is None or is_no_worse(op, new, context):
        return new
    # Starts of two types need a conversion, which native code has for nothing.
    return new if context.native and all(map(context.used_once, (inner, op.x))) else None


@rule(Slice, benefit=15, aliases=["slice_reshape_dynamic_slice"])
def slice_dynamic_slice(op: Slice, context: Context) -> Value | None:
    """A slice of a dynamic slice is one, if it cuts no axis whose start may be clamped."""
    return _merged_read(op, DynamicSlice, context)


@rule(DynamicSlice, benefit=15, aliases=["dynamic_slice_reshape_slice"])
def dynamic_slice_slice(op: DynamicSlice, context: Context) -> Value | None:
    """A dynamic slice of a slice is one, if no axis that was cut may be clamped."""
    return _merged_read(op, Slice, context)


@rule(DynamicSlice, benefit=15, aliases=["dynamic_slice_reshape_dynamic_slice"])
def dynamic_slice_dynamic_slice(op: DynamicSlice, context: Context) -> Value | None:
    """Two dynamic slices are one, if no axis is clamped twice."""
    return _merged_read(op, DynamicSlice, context)


@rule(DynamicSlice, aliases=["dynamic_slice_iota"])
def dynamic_slice_broadcast(op: DynamicSlice, context: Context) -> Value | None:
    """A start along which the operand repeats does not matter, so the source is read instead."""
    x, block = op.x, dynamic_window(op)
    if isinstance(x, ops.Iota) and block[x.axis].positions is not None:
        anywhere = [span if a == x.axis else span._replace(start=0) for a, span in enumerate(block)]
        return _read(x, anywhere, I64)
    if not isinstance(x, ops.Broadcast) or not op.size:
        return None
    spans = (block[axis] if n > 1 else Span(0, 1, 1) for axis, n in zip(x.dims, x.x.shape))
    part = _read(x.x, spans, _index_type(op))
    new = part and view_of(part, ViewStep(ops.Broadcast, (op.shape, x.dims)))
    return new if new and (context.native or is_no_worse(op, new, context)) else None


@rule(DynamicSlice)
def dynamic_slice_transpose(op: DynamicSlice, context: Context) -> Value | None:
    """Only the block that is read is transposed."""
    x = op.x
    if not isinstance(x, ops.Transpose) or not op.size or not context.used_once(x):
        return None
    block = dynamic_window(op)
    part = _read(x.x, (block[x.perm.index(axis)] for axis in range(x.rank)), _index_type(op))
    return part and view_of(part, ViewStep.of(x))


@rule(DynamicSlice)
def dynamic_slice_elementwise(op: DynamicSlice, context: Context) -> Value | None:
    """An elementwise op is computed only on the one block that is read."""
    x = op.x
    if not isinstance(x, ops.Elementwise) or not 0 < op.size < x.size:
        return None
    if len(context.users(x) or ()) != 1:
        return None
    parts = [part for y in x.inputs if (part := _read(y, dynamic_window(op), _index_type(op)))]
    if len(parts) < len(x.inputs):
        return None
    new = clone_or_fold(x, parts)
    is_profitable = context.native or 2 * op.size <= x.size or cost_delta(op, new, context).ops <= 0
    return new if is_profitable else None


def _history(x: Value) -> Iterator[DynamicUpdateSlice]:
    """The updates that led to x, latest first."""
    for _ in range(_LONGEST_HISTORY):
        if not isinstance(x, DynamicUpdateSlice):
            return
        yield x
        x = x.x


def _forwarded(op: Slice | DynamicSlice, context: Context) -> Value | None:
    """Store-to-load forwarding, from the update that wrote it or past those that did not."""
    if not isinstance(op.x, DynamicUpdateSlice) or not op.size or not (block := _read_by(op)):
        return None
    source: Value = op.x
    for update in _history(op.x):
        written = dynamic_window(update)
        if inside := _each(Span.inside, block, written):
            return _read(update.update, inside, _index_type(op))
        if not any(map(Span.misses, block, written)):
            break
        source = update.x
    else:
        # Reading the older tensor keeps it alive, which would stop a native update in place.
        keeps_in_place = not context.native or is_constant(source)
        if keeps_in_place and not isinstance(source, DynamicUpdateSlice):
            return _read(source, block, _index_type(op))
    if source is not op.x and context.used_once(op.x):
        return _read(op.x.x, block, _index_type(op))
    return None


@rule(Slice, aliases=["dus_slice_simplify", "slice_dus_to_concat"])
@fed_by(DynamicUpdateSlice)
def slice_of_dynamic_update(op: Slice, context: Context) -> Value | None:
    """A slice reads the update or the old tensor directly; an update shrinks to what is read."""
    if not isinstance(op.x, DynamicUpdateSlice) or not 0 < op.size < op.x.size:
        return None
    return _forwarded(op, context) or demanded(op, context)


@rule(DynamicSlice)
def dus_dynamic_slice_simplify(op: DynamicSlice, context: Context) -> Value | None:
    """A dynamic slice reads the update or the old tensor directly."""
    return _forwarded(op, context)


@rule(DynamicUpdateSlice, benefit=16)
def dynamic_update_slice_elim(op: DynamicUpdateSlice) -> Value | None:
    """An update of everything is the update, and one of nothing is the old tensor."""
    if op.update.shape == op.shape:
        return op.update
    return None if op.update.size else op.x


@rule(DynamicUpdateSlice, benefit=8)
def dus_of_same_block(op: DynamicUpdateSlice, context: Context) -> Value | None:
    """Writing back a block that was just read changes only what was changed in it."""
    update = op.update
    read = update.x if isinstance(update, DynamicUpdateSlice) else update
    if read.inputs[:1] != (op.x,) or _read_by(read) != (block := dynamic_window(op)):
        return None
    if not isinstance(update, DynamicUpdateSlice):
        return op.x
    inner = _each(Span.part, block, dynamic_window(update))
    starts = inner and start_values(inner, _index_type(op))
    new = DynamicUpdateSlice(op.x, update.update, starts) if starts else None
    return new if new and is_no_worse(op, new, context) else None


@rule(DynamicUpdateSlice, benefit=8, aliases=["dus_dus_subsuming"])
def dus_dus(op: DynamicUpdateSlice, context: Context) -> Value | None:
    """An update is dead if a later one covers it, however both are clamped."""
    if not isinstance(op.x, DynamicUpdateSlice):
        return None
    block, later = dynamic_window(op), [op]
    for earlier in _history(op.x):
        if earlier is not op.x and not context.used_once(later[-1]):
            break
        if _each(Span.inside, dynamic_window(earlier), block):
            if not context.used_once(earlier):
                break
            result = earlier.x
            for update in reversed(later):
                result = update.replace(x=result)
            return result
        later.append(earlier)
    return None


@rule(DynamicUpdateSlice, benefit=0, aliases=["dus_dus_concat"])
def dus_dus_adjacent(op: DynamicUpdateSlice, context: Context) -> Value | None:
    """Two updates that lie side by side are one, wherever they are along the other axes."""
    earlier = op.x
    if not isinstance(earlier, DynamicUpdateSlice) or not op.update.size:
        return None
    first, second = dynamic_window(earlier), dynamic_window(op)
    apart = [axis for axis in range(op.rank) if first[axis] != second[axis]]
    if len(apart) != 1:
        return None
    (axis,) = apart
    for low, high in ((earlier, op), (op, earlier)):
        below, above = dynamic_window(low)[axis].positions, dynamic_window(high)[axis].positions
        if below and above and below.stop == above.start:
            if (starts := start_values(dynamic_window(low), _index_type(low))) is None:
                return None
            halves = low.update, high.update
            parts = (part for half in halves for part in _parts_along(half, axis))
            new = DynamicUpdateSlice(earlier.x, ops.Concat(tuple(parts), axis), starts)
            return new if improves(op, new, context) else None
    return None


def _parts_along(x: Value, axis: int) -> tuple[Value, ...]:
    short = isinstance(x, ops.Concat) and x.axis == axis and len(x.parts) < _LONGEST_HISTORY
    return x.inputs if short else (x,)


@rule(ops.Add)
@fed_by(Slice)
def folded_update_to_roll(op: ops.Add, context: Context) -> Value | None:
    """The halves of a block in twice as many zeros add up to a roll. It is a roll's gradient."""
    halves = [x for x in op.inputs if isinstance(x, Slice) and isinstance(x.x, DynamicUpdateSlice)]
    if not context.native or len(halves) < 2 or halves[0].x is not halves[1].x:
        return None
    placed = halves[0].x
    assert isinstance(placed, DynamicUpdateSlice)
    zeros, block = placed.x, placed.update
    axes = [axis for axis, n in enumerate(op.shape) if n != placed.shape[axis]]
    if (
        not isinstance(zeros, ops.Splat)
        or zeros.value != 0
        or block.shape != op.shape
        or len(axes) != 1
    ):
        return None
    (axis,), n, start = axes, op.shape[axes[0]], placed.starts[axes[0]]
    spans = {window_of(half)[axis] for half in halves}
    if (
        spans != {range(n), range(n, 2 * n)}
        or placed.shape[axis] != 2 * n
        or n > start.dtype.limits[1]
    ):
        return None
    first, last = (ops.scalar(end, start.dtype) for end in (0, n))
    starts = (
        last - ops.Clamp(first, start, last) if at == axis else first for at in range(op.rank)
    )
    summed = block + ops.broadcast(zeros, op.shape)
    return DynamicSlice(ops.concat([summed, summed], axis), tuple(starts), op.shape)
