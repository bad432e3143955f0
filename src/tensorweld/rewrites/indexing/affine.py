"""With affine indices that stay inside, a gather is a view and a scatter is a block update."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tensorweld.analysis.index_maps import IndexMap, ViewStep, canonical_steps
from tensorweld.analysis.windows import Window, shape_of, whole, with_axis
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise
from tensorweld.ir.region import Region
from tensorweld.ir.types import Shape
from tensorweld.rewrites.builders import reshape_of, reshape_step, slice_of, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY, cost_delta
from tensorweld.rewrites.folding import try_fold
from tensorweld.rewrites.indexing.access import (
    Indexing,
    access_of,
    components,
    grid_of,
    is_empty,
    is_injective,
    lanes_of,
)
from tensorweld.rewrites.masks.boxes import insert_slice
from tensorweld.rewrites.movement.piecewise_builder import JOINS
from tensorweld.rewrites.movement.slice_producers import slice_producer
from tensorweld.rewrites.rule import rule

_MOST_VIEWS = 9
_FEWEST_CUT = 64  # elements; a smaller gather is as quick as its pieces
_OPS_FOR_A_SCATTER = 2
"""A scatter runs lane by lane on most devices, so a block update is worth this many more ops."""


def _speed_matters(op: Indexing, context: Context) -> bool:
    return context.native or math.prod(grid_of(op)) >= HEAVY


def _is_profitable(op: Indexing, new: Value, context: Context, allowed: int = 0) -> bool:
    old = op if isinstance(op, ops.Gather) else op.results[0]
    return _speed_matters(op, context) or cost_delta(old, new, context).ops <= allowed


def _band(size: int, address: IndexMap) -> tuple[Window, IndexMap] | None:
    """Whole rows of the outermost digit in the flat operand, which divide where it may not."""
    rows, stride = max(address.digits, key=lambda digit: abs(digit.stride), default=(1, 0))
    span = rows * abs(stride)
    lowest = address.offset + sum((n - 1) * step for n, step in address.digits if step < 0)
    reach = sum((extent - 1) * abs(step) for extent, step in address.digits)
    if not reach < span < size:
        return None
    # Rows that start at a multiple of their length are shared by neighbouring accesses.
    aligned = lowest - lowest % stride if stride > 0 else lowest
    first = min(aligned if lowest + reach < aligned + span else lowest, size - span)
    return (range(first, first + span),), address._replace(offset=address.offset - first)


def _view_at(x: Value, address: IndexMap) -> Value | None:
    if not is_injective([digit for digit in address.digits if digit.stride]):
        return None
    if (steps := canonical_steps(x.shape, address)) is not None:
        return view_of(x, *steps)
    band = _band(x.size, address)
    return band and _view_at(slice_of(reshape_of(x, [x.size]), band[0]), band[1])


def _as_views(op: ops.Gather, most: int) -> Value | None:
    """The gather as a view or, where indices wrap or stop at an edge, as a few side by side."""
    access = access_of(op)
    if access.address:
        return _view_at(op.x, access.address)
    pieces = [piece for start in access.starts for piece in start.unsplit().pieces]
    if not all(piece.affine for piece in pieces):
        return None
    for lane, axis in enumerate(ops.other_axes(op.rank, op.dims.window)):
        cuts = sorted({0, *(piece.box[lane].stop for piece in pieces)})
        spans = list(itertools.starmap(range, itertools.pairwise(cuts)))
        if 1 < len(spans) <= most:
            gathers = (slice_producer(op, with_axis(whole(op.shape), axis, span)) for span in spans)
            parts = [_as_views(g, most // len(spans)) for g in gathers if isinstance(g, ops.Gather)]
            views = [part for part in parts if part]
            return ops.concat(views, axis) if len(views) == len(spans) else None
    return None


@rule(ops.Gather, benefit=8)
def gather_op_canon(op: ops.Gather, context: Context) -> Value | None:
    """A gather whose clamped indices are affine is a slice, perhaps among other views."""
    new = None if is_empty(op) else _as_views(op, _MOST_VIEWS if op.size >= _FEWEST_CUT else 1)
    return new if new and _is_profitable(op, new, context) else None


def _scalar_components(op: Indexing) -> list[Value]:
    """The components of the index, for an op with one lane."""
    if op.dims.index_vector == op.indices.rank:
        parts = components(op)
    else:
        line = reshape_of(op.indices, [op.indices.size])
        parts = [slice_of(line, (range(at, at + 1),)) for at in range(line.size)]
    return [reshape_of(part, ()) for part in parts]


def _starts(op: Indexing, scalars: Iterable[Value]) -> tuple[Value, ...]:
    """The start on each axis of the operand, given the components of the index."""
    given, zero = dict(zip(op.dims.indexed, scalars)), ops.scalar(0, op.indices.dtype)
    return tuple(given.get(axis, zero) for axis in range(len(op.sizes)))


@rule(ops.Gather, benefit=7, aliases=["gather_op_canon"])
def gather_to_dynamic_slice(op: ops.Gather, context: Context) -> Value | None:
    """A gather with one lane is a dynamic slice, since both clamp."""
    if is_empty(op) or math.prod(lanes_of(op)) > 1 or op.indices.dtype.bits < 32:
        return None
    block = ops.DynamicSlice(op.x, _starts(op, _scalar_components(op)), op.sizes)
    new = reshape_of(block, op.shape)
    return new if _is_profitable(op, new, context) else None


def apply_combiner(body: Region, *operands: Value) -> list[Value]:
    """A scalar region of elementwise ops, applied at each position of the operands."""
    return apply_each(body, *operands, simplify=try_fold)


def _block_in(
    shape: Shape, address: IndexMap, strided: bool
) -> tuple[Shape, Window, list[ViewStep]] | None:
    """A shape of the operand in which the elements are a box, and how the updates become that."""
    digits = address.digits
    order = tuple(sorted(range(len(digits)), key=lambda at: -abs(digits[at].stride)))
    backward = tuple(at for at, digit in enumerate(digits) if digit.stride < 0)
    forward = [digits[at]._replace(stride=abs(digits[at].stride)) for at in order]
    offset = address.offset + sum((digits[at].extent - 1) * digits[at].stride for at in backward)
    block = IndexMap.of(tuple(digit.extent for digit in forward), forward, offset)
    size = math.prod(shape)
    bounds = list(dict.fromkeys([size, *(digit.stride for digit in block.digits), 1]))
    staged = tuple(outer // inner for outer, inner in itertools.pairwise(bounds))
    for candidate in (shape, staged, (size,)):
        box = block.window_in(candidate) if math.prod(candidate) == size else None
        if box is not None and (strided or all(span.step == 1 for span in box)):
            steps = [reshape_step(d.extent for d in digits), ViewStep(ops.Reverse, (backward,))]
            steps += ViewStep(ops.Transpose, (order,)), reshape_step(shape_of(box))
            return candidate, box, steps
    return None


def _updated(
    op: ops.Scatter, xs: Sequence[Value], address: IndexMap, native: bool
) -> list[Value] | None:
    """The operands `xs` with the scatter's updates combined into them at this address."""
    shape, size, are_blank = xs[0].shape, xs[0].size, all(isinstance(x, ops.Splat) for x in xs)
    # A constant can be padded between elements, while an update has no strides.
    if found := _block_in(shape, address, are_blank):
        staged, box, steps = found
        xs = [reshape_of(x, staged) for x in xs]
        updates = (view_of(update, *steps) for update in op.updates)
        blocks = apply_combiner(op.body, *(slice_of(x, box) for x in xs), *updates)
    elif native and not are_blank and size >= HEAVY:
        return None  # A band would be copied out and back, while the scatter is done in place.
    elif band := _band(size, address):
        box, xs = band[0], [reshape_of(x, [size]) for x in xs]
        blocks = _updated(op, [slice_of(x, box) for x in xs], band[1], native) or []
    else:
        return None
    updated = (insert_slice(x, block, box) for x, block in zip(xs, blocks))
    return [reshape_of(x, shape) for x in updated] or None


def updated_at(op: ops.Scatter, scalars: Iterable[Value]) -> list[Value]:
    """The results of a scatter whose one lane has these components, and is in bounds."""
    starts = _starts(op, scalars)
    olds = (ops.DynamicSlice(x, starts, op.sizes) for x in op.xs)
    blocks = apply_combiner(op.body, *olds, *(reshape_of(u, op.sizes) for u in op.updates))
    return [ops.DynamicUpdateSlice(x, block, starts) for x, block in zip(op.xs, blocks)]


@rule(ops.Scatter, benefit=8, aliases=["scatter_op_canon"])
def scatter_to_dynamic_update_slice(op: ops.Scatter, context: Context) -> list[Value] | None:
    """A scatter whose indices are in bounds, contiguous and unique, updates a block."""
    if is_empty(op) or not is_elementwise(op.body):
        return None
    access, one_lane = access_of(op), math.prod(lanes_of(op)) == 1
    if access.inside.constant != 1 or not access.distinct:
        return None
    new = access.address and _updated(op, op.xs, access.address, context.native)
    if not new and one_lane and op.indices.dtype.bits >= 32:
        new = updated_at(op, _scalar_components(op))
    return new if new and _is_profitable(op, new[0], context, _spare_ops(op, one_lane)) else None


def _spare_ops(op: ops.Scatter, one_lane: bool) -> int:
    """How many more ops than `cost_delta` counts for a small scatter its replacement may have."""
    may_join = isinstance(op.xs[0], (ops.Splat, *JOINS))
    if isinstance(op.body.results[0], ops.Elementwise):
        return 1 + (may_join or not one_lane)  # `cost_delta` does not see the combiner
    # The views of the block may yet cancel against what makes the updates or the operand.
    if not one_lane and (may_join or op.updates[0].operands):
        return _OPS_FOR_A_SCATTER + 1
    return _OPS_FOR_A_SCATTER * may_join
