"""Rolls and periodic halos: a concatenation of slices of one tensor is a view of it."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.index import Index, clip
from tensorweld.ir.node import Value
from tensorweld.ir.types import TensorType

_MOST_PIECES = 3
_SHORT_ROW = 8
_BLOCK, _FEWEST_BLOCKS = 512, 32


class Splice(ops.View):
    """Runs of x along one axis, each a start and a length, laid end to end."""

    axis: int
    runs: tuple[tuple[int, int], ...]

    def infer(self) -> TensorType:
        shape = list(self.x.shape)
        shape[self.axis] = sum(length for _, length in self.runs)
        return self.x.type.with_shape(shape)

    def source(self, place: Index) -> Index:
        """Each boundary adds a clipped step, which is constant once the loop is peeled there."""
        result, boundary, expected = place, 0, 0
        for start, length in self.runs:
            result += clip(place - (boundary - 1), 0, 1) * (start - expected)
            boundary, expected = boundary + length, start + length
        return result


def as_splice(op: ops.Concat) -> Value:
    sources, runs = set[Value](), list[tuple[int, int]]()
    for part in op.parts:
        is_run = isinstance(part, ops.Slice) and all(
            (axis == op.axis or n == part.x.shape[axis]) and part.strides[axis] == 1
            for axis, n in enumerate(part.shape)
        )
        if isinstance(part, ops.Slice) and is_run:
            sources.add(part.x)
            runs.append((part.starts[op.axis], part.shape[op.axis]))
        else:
            sources.add(part)
            runs.append((0, part.shape[op.axis]))
    if len(sources) > 1 or len(runs) > _MOST_PIECES or not all(part.size for part in op.parts):
        return op
    source, inner = sources.pop(), math.prod(op.shape[op.axis + 1 :])
    if not 1 < inner < _SHORT_ROW:
        return Splice(source, op.axis, tuple(runs))
    # A few channels are merged into the axis, so that their loops can be collapsed with its own.
    merged = ops.reshape(source, (*op.shape[: op.axis], source.shape[op.axis] * inner))
    scaled = tuple((start * inner, length * inner) for start, length in runs)
    return ops.reshape(Splice(merged, op.axis, scaled), op.shape)


def _doubled(x: Value) -> Value | None:
    """The vector of which this is two copies, end to end."""
    match x:
        case ops.Reshape(ops.Broadcast(once, (2, n)) as twice, (_,)) if once.size == n:
            return ops.reshape(once, (n,)) if twice.dims[-1:] == (1,) else None
        case ops.Concat((once, again)) if once is again and x.rank == 1:
            return once
    return None


def roll_by_blocks(op: ops.DynamicSlice) -> Value:
    """A long vector rolled by a run-time amount, with no doubled copy.

    All blocks of the result but one are contiguous in the source. That one is written again.
    """
    x, n = _doubled(op.x), op.size
    if not x or n != x.size or n < _FEWEST_BLOCKS * _BLOCK or op.starts[0].dtype.limits[1] < 2 * n:
        return op
    dtype = op.starts[0].dtype
    shift = ops.Clamp(ops.scalar(0, dtype), op.starts[0], ops.scalar(n, dtype))

    def sources(first: Value, count: int, step: int = 1) -> Value:
        places = ops.iota((count,), 0, dtype) * step + ops.broadcast(first + shift, (count,))
        return ops.where(places < n, places, places - n)

    starts = sources(ops.scalar(0, dtype), n // _BLOCK, _BLOCK)
    blocks = ops.Gather(x, starts, ops.IndexingDims((1,), (), (0,), 1), (_BLOCK,))
    parts = [ops.reshape(blocks, (blocks.size,))]
    if rest := n % _BLOCK:
        parts.append(ops.take(x, sources(ops.scalar(n - rest, dtype), rest)))
    last = n - 1 - ops.Min(shift, ops.scalar(n - 1, dtype))
    seam = ops.Min(last / _BLOCK * _BLOCK, ops.scalar(n - _BLOCK, dtype))
    return ops.DynamicUpdateSlice(ops.concat(parts, 0), ops.take(x, sources(seam, _BLOCK)), (seam,))
