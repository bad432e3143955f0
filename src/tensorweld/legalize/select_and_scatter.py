"""SelectAndScatter, which is the gradient of max pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops.reductions import apply_each, is_elementwise
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.types import Shape
from tensorweld.legalize.lowering import BEFORE_SPLITTING, Context, Lowered, lowers

_NOWHERE = -1
_MOST_OVERLAPS = 9  # windows over one element; past this, testing each costs more than a scatter


@lowers(ops.SelectAndScatter, table=BEFORE_SPLITTING)
def _select_and_scatter(op: ops.SelectAndScatter, context: Context) -> Lowered:
    result = ops.broadcast(op.init, op.shape)
    if op.source.size == 0 or op.size == 0:
        return result
    places = ops.linear_indices(op.shape)
    chosen = _chosen_places(op, places)
    if not is_gathered(op.window) or not is_elementwise(op.scatter):
        dims = ops.IndexingDims((), (0,), (0,), chosen.rank)
        flat = ops.reshape(result, (op.size,))
        scattered = ops.Scatter(op.scatter, (flat,), chosen, (op.source,), dims)
        return ops.reshape(scattered.results[0], op.shape)
    return gathered(result, chosen, places, op.source, op.window, op.scatter)


def _overlaps(window: Sequence[ops.WindowAxis]) -> list[int]:
    return [-(-w.size // w.stride) for w in window]


def is_gathered(window: Sequence[ops.WindowAxis]) -> bool:
    plain = all(w.dilation == w.base_dilation == 1 for w in window)
    return plain and math.prod(_overlaps(window)) <= _MOST_OVERLAPS


def gathered(
    result: Value,
    chosen: Value,
    places: Value,
    source: Value,
    window: Sequence[ops.WindowAxis],
    combine: Region,
) -> Value:
    """Each element gathers from the windows over it that chose its place, earliest first.

    That needs no scatter, so it vectorizes and fuses with what reads it.
    """
    for back in itertools.product(*(range(count)[::-1] for count in _overlaps(window))):
        hit = _spread(chosen, window, back, result.shape).eq(places)
        (added,) = apply_each(combine, result, _spread(source, window, back, result.shape))
        result = ops.where(hit, added, result)
    return result


def _chosen_places(op: ops.SelectAndScatter, places: Value) -> Value:
    """The position in x of the element that each window prefers."""

    def prefer(best: Value, best_at: Value, new: Value, new_at: Value) -> tuple[Value, Value]:
        (stays,) = op.select.inline(best, new)
        moves = new_at.ne(_NOWHERE) & (best_at.eq(_NOWHERE) | ~stays)
        return ops.where(moves, new, best), ops.where(moves, new_at, best_at)

    body = Region.of(scalar_parameters([op.x.dtype, places.dtype] * 2), prefer)
    inits = ops.scalar(0, op.x.dtype), ops.scalar(_NOWHERE, places.dtype)
    return ops.ReduceWindow(body, (op.x, places), inits, op.window).results[1]


def _spread(
    per_window: Value, window: Sequence[ops.WindowAxis], back: Shape, shape: Shape
) -> Value:
    """For each element of x, the value of the window `back` steps before the last to start."""
    strided = [n for steps, w in zip(per_window.shape, window) for n in (steps, w.stride)]
    extents = [steps * w.stride for steps, w in zip(per_window.shape, window)]
    repeated = ops.reshape(ops.broadcast(per_window, strided, range(0, len(strided), 2)), extents)
    low = tuple(steps * w.stride - w.low for steps, w in zip(back, window))
    high = tuple(n - before - extent for n, before, extent in zip(shape, low, extents))
    if not any(low + high):
        return repeated
    return ops.pad(repeated, low, high, _NOWHERE)
