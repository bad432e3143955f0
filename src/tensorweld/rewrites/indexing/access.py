"""Which elements a gather reads or a scatter writes, as far as range analysis tells."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import numpy as np

from tensorweld.analysis.boxes import unsplit
from tensorweld.analysis.facts import Facts, aligned
from tensorweld.analysis.index_maps import Digit, IndexMap
from tensorweld.analysis.intervals import TRUE
from tensorweld.analysis.literals import MOST_READ
from tensorweld.analysis.value_ranges import facts_of
from tensorweld.analysis.windows import whole
from tensorweld.ir import ops
from tensorweld.ir.accumulation import chain_length
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape, row_major_strides

Indexing = ops.Gather | ops.Scatter


class Access(NamedTuple):
    starts: list[Facts]
    """For each component of the index, over the lanes. A gather's are clamped."""
    inside: Facts
    """For each lane, whether its window lies in the operand before any clamping."""
    address: IndexMap | None
    """The elements as a view of the operand, if every start is affine and inside."""
    distinct: bool
    """Whether no element is touched twice. A scatter's own promise is not relied on."""


_ACCESSES: weakref.WeakKeyDictionary[Indexing, Access] = weakref.WeakKeyDictionary()


def operand_of(op: Indexing) -> Value:
    return op.x if isinstance(op, ops.Gather) else op.xs[0]


def grid_of(op: Indexing) -> Shape:
    """The shape of a gather's result or of a scatter's updates."""
    return op.shape if isinstance(op, ops.Gather) else op.updates[0].shape


def lanes_of(op: Indexing) -> Shape:
    return tuple(op.indices.shape[axis] for axis in op.dims.lane_axes(op.indices.rank))


def is_empty(op: Indexing) -> bool:
    return 0 in grid_of(op) or 0 in op.sizes or operand_of(op).size == 0


def overwrites(op: ops.Scatter) -> bool:
    return op.body.results == op.body.params[len(op.xs) :]


def last_starts(op: Indexing) -> list[int]:
    """For each component, the greatest start at which the window fits."""
    shape, most = operand_of(op).shape, op.indices.dtype.limits[1]
    return [min(shape[axis] - op.sizes[axis], most) for axis in op.dims.indexed]


def _exactly(value: Value) -> Value:
    """The value as a constant if its operands are, since facts of a constant are only a summary."""
    known = all(isinstance(x, ops.Constant | ops.Splat) for x in value.inputs)
    if not known or not value.inputs or value.size > MOST_READ:
        return value
    return ops.constant(value.evaluate(*(x.evaluate() for x in value.inputs)))


def components(op: Indexing) -> list[Value]:
    """Each component of the index, with the shape of the lanes."""
    axis, lanes = op.dims.index_vector, lanes_of(op)
    if axis == op.indices.rank:
        return [op.indices]
    cuts = (ops.slice_axis(op.indices, axis, at, at + 1) for at in range(len(op.dims.indexed)))
    return [_exactly(ops.reshape(_exactly(cut), lanes)) for cut in cuts]


def access_of(op: Indexing) -> Access:
    """The op must not be empty."""
    if op not in _ACCESSES:
        _ACCESSES[op] = _access(op)
    return _ACCESSES[op]


def _access(op: Indexing) -> Access:
    reads = isinstance(op, ops.Gather)
    starts: list[Facts] = []
    mask: Value | None = None
    for start, last in zip(components(op), last_starts(op)):
        fits = _exactly(_exactly(start >= 0) & _exactly(start <= last))
        mask = _exactly(mask & fits) if mask else fits
        if reads:
            start = _exactly(
                ops.Clamp(ops.splat(0, start.type), start, ops.splat(last, start.type))
            )
        starts.append(facts_of(start))
    inside = facts_of(mask) if mask else Facts.uniform(unsplit(lanes_of(op)), TRUE)
    starts = aligned(starts) if starts else []
    digits, offset, complete = _affine_part(op, starts)
    viewed = complete and (reads or inside.constant == 1)
    address = IndexMap.of(grid_of(op), digits, offset) if viewed else None
    return Access(starts, inside, address, is_injective(digits) or _listed_once(op))


def _affine_part(op: Indexing, starts: list[Facts]) -> tuple[list[Digit], int, bool]:
    """The digits and offset of the address, over the operand's axes whose starts are affine."""
    dims, shape, lanes = op.dims, operand_of(op).shape, lanes_of(op)
    strides = list(row_major_strides(shape))
    splits = starts[0].digits if starts else unsplit(lanes)
    steps, offset = [0] * sum(map(len, splits)), 0
    for axis, facts in zip(dims.indexed, starts):
        if affine := facts.affine_in(whole(facts.grid)):
            offset += affine.offset * strides[axis]
            steps = [total + step * strides[axis] for total, step in zip(steps, affine.steps)]
        else:
            strides[axis] = 0
    paired = dict(zip(dims.indices_batch, dims.operand_batch))
    remaining = iter(steps)
    axes = []
    for lane, split in zip(dims.lane_axes(op.indices.rank), splits):
        along = strides[paired[lane]] if lane in paired else 0
        pairs = zip(split, row_major_strides(split))
        axes.append([Digit(extent, next(remaining) + along * inner) for extent, inner in pairs])
    for at, axis in zip(dims.window, dims.windowed(len(shape))):
        axes.insert(at, [Digit(op.sizes[axis], strides[axis])] if strides[axis] else [])
    return [digit for own in axes for digit in own], offset, all(strides)


def is_injective(digits: list[Digit] | tuple[Digit, ...]) -> bool:
    """Whether each digit steps over all that the smaller ones can reach."""
    reach = 0
    for extent, stride in sorted(digits, key=lambda digit: abs(digit.stride)):
        if extent > 1 and abs(stride) <= reach:
            return False
        reach += (extent - 1) * abs(stride)
    return True


def most_collisions(op: ops.Scatter) -> int:
    """At most how many updates meet in one element."""
    if is_empty(op) or not (address := access_of(op).address):
        return chain_length(op)
    apart: list[Digit] = []
    for digit in sorted(address.digits, reverse=True):
        apart += [digit] if is_injective([*apart, digit]) else []
    return min(op.updates[0].size // math.prod(x.extent for x in apart), chain_length(op))


def _listed_once(op: Indexing) -> bool:
    """Whether constant indices name no element twice."""
    if isinstance(op, ops.Gather) or not isinstance(op.indices, ops.Constant):
        return False
    if op.updates[0].size > MOST_READ:
        return False
    _, places = op.places(op.indices.literal.array)
    return len(np.unique(places)) == len(places)
