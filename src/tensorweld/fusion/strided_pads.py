"""Interior padding that is mostly fill, as a strided slice's gradient is, becomes a scatter.

Read in place, it would take a division for each element. A sum of such pads is one tensor, to which
each adds its own few elements. That leaves out their zeros, which matters only to a -0, and no -0
survives two pads that have no place in common.
"""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, row_major_strides
from tensorweld.rewrites.algebra.predicates import lacks_minus_zero

_FEWEST_SCATTERED = 32
_LANES = 8
"""Padding whose period divides this is one fixed shuffle for each vector."""


class StridedPads:
    """It is shown a region's pads and sums in order."""

    def __init__(self) -> None:
        self._last_term: dict[Node, tuple[Value | None, ops.Pad]] = {}
        """For a pad of zeros, and for a sum that has one as a term: the other term, and the pad."""
        self._without_minus_zero: set[Node] = set()

    def pad(self, op: ops.Pad) -> Value:
        period = op.interior[-1] + 1 if op.rank else 1
        is_regular = _LANES % period == 0 or (period < _LANES and op.shape[-1] % period == 0)
        if is_regular or op.x.size < _FEWEST_SCATTERED or min(op.low + op.high) < 0:
            return op
        scattered = _scatter(overwriting(op.dtype), ops.broadcast(op.fill, op.shape), op)
        if ops.is_plus_zero(op.fill):
            self._last_term[scattered] = None, op
        return scattered

    def sum(self, op: ops.Add) -> Value:
        for total, term in op.inputs, op.inputs[::-1]:
            other, pad = self._last_term.get(term, (term, None))
            if other or not pad:
                continue
            add = ops.combiner(ops.Add, op.dtype)
            if op.dtype.is_float and not (
                total in self._without_minus_zero or lacks_minus_zero(total)
            ):
                rest, earlier = self._last_term.get(total, (None, pad))
                if not _are_disjoint(earlier, pad):
                    self._last_term[op] = total, pad
                    return op
                total = _scatter(add, rest + 0 if rest else ops.splat(0, op.type), earlier)
            self._without_minus_zero.add(summed := _scatter(add, total, pad))
            return summed
        return op


def _are_disjoint(x: ops.Pad, y: ops.Pad) -> bool:
    axes = zip(x.low, y.low, x.interior, y.interior)
    return any(gap == other and (first - second) % (gap + 1) for first, second, gap, other in axes)


def _scatter(body: Region, base: Value, pad: ops.Pad) -> Value:
    places: Value = ops.full(pad.x.shape, 0, I64)
    for axis, stride in enumerate(row_major_strides(pad.shape)):
        place = ops.iota(pad.x.shape, axis, I64) * (pad.interior[axis] + 1) + pad.low[axis]
        places = places + place * stride
    flat, dims = ops.reshape(base, (pad.size,)), ops.IndexingDims((), (0,), (0,), pad.rank)
    (scattered,) = ops.Scatter(body, (flat,), places, (pad.x,), dims, unique=True).results
    return ops.reshape(scattered, pad.shape)
