"""Elementwise ops on broadcasts are computed first, once for each distinct element."""

from __future__ import annotations

from tensorweld.analysis.index_maps import ViewStep
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Broadcast, Elementwise
from tensorweld.rewrites.builders import clone_or_fold, reshape_step, slice_step, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import Expensive, cost_delta
from tensorweld.rewrites.rule import fed_by, rule

_WORTH_AN_OP = 1 << 16  # of work saved


def _varying_axes(x: Value) -> set[int] | None:
    """The axes along which x may change; None if it is not known to repeat."""
    match x:
        case Broadcast(source, _, dims):
            return {axis for axis, extent in zip(dims, source.shape) if extent > 1}
        case ops.Iota(_, axis):
            return {axis} if x.shape[axis] > 1 else set()
        case ops.Splat():
            return set()
    return None


@rule(
    Elementwise,
    aliases=[
        "select_broadcast_in_dim",
        "broadcast_compare",
        *(f"bin_broadcast_splat_{op}" for op in ("add", "subtract", "mul", "div")),
    ],
)
@fed_by(Broadcast, ops.Iota)
def elementwise_broadcast(op: Elementwise, context: Context) -> Value | None:
    """f(broadcast(a), broadcast(b)) = broadcast(f(a, b)), on the axes along which either varies."""
    varying: set[int] = set()
    for x in op.inputs:
        if (own := _varying_axes(x)) is None:
            return None
        varying |= own
    if not op.size or all(isinstance(x, ops.Splat) for x in op.inputs):
        return None
    axes = sorted(varying)
    extents = tuple(op.shape[axis] for axis in axes)
    # A source that varies along all those axes sets the layout, so that it needs no view.
    full = [x for x in op.inputs if isinstance(x, Broadcast) and _varying_axes(x) == varying]
    shape, dims = (full[0].x.shape, full[0].dims) if full else (extents, tuple(axes))
    steps = (
        slice_step(tuple(range(n if axis in varying else 1) for axis, n in enumerate(op.shape))),
        reshape_step(extents),
        ViewStep(Broadcast, (shape, tuple(map(dims.index, axes)))),
    )
    repeats = any(n > 1 and axis not in varying for axis, n in enumerate(op.shape))
    layouts = {(x.x.shape, x.dims) for x in op.inputs if isinstance(x, Broadcast)}
    if not repeats and (context.native or not full or len(layouts) > 1):
        return None
    new = Broadcast(clone_or_fold(op, (view_of(x, *steps) for x in op.inputs)), op.shape, dims)
    if repeats and context.native:
        return new
    delta = cost_delta(op, new, context)
    # Cheap arithmetic on iotas is all but free wherever it is fused.
    saves_much = (isinstance(op, Expensive) or layouts) and -delta.work >= _WORTH_AN_OP
    return new if delta.ops <= 0 or saves_much else None
