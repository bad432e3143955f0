"""The same op on every slice of a tensor, each read by itself."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import MultiOp, Node, Value
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching.batch import Batch, UnbatchableError
from tensorweld.rewrites.batching.budget import fits, largest
from tensorweld.rewrites.batching.slp_tree import from_slices
from tensorweld.rewrites.batching.vmap import batch_node
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Replacement, rule

_FEWEST, _MOST = 3, 256

_PATTERNS = tuple(
    f"{op}_slice_to_batch"
    for op in (
        "broadcastindim", "convolution", "dot_general", "elementwise", "gather", "iota", "reduce",
        "reducewindow", "sort", "transpose",
    )
)  # fmt: skip
_OPS = (
    ops.Convolution, ops.Dot, ops.Elementwise, ops.Gather, ops.Reduce, ops.ReduceWindow, ops.Sort,
)  # fmt: skip


def _cut(operand: Value) -> ops.Slice | None:
    source = operand.x if isinstance(operand, ops.Reshape) else operand
    return source if isinstance(source, ops.Slice) else None


def _tiling(cut: ops.Slice) -> list[Value]:
    """The equal slices, this one among them, that a tensor falls into along one axis."""
    partial = [axis for axis, extent in enumerate(cut.x.shape) if cut.shape[axis] != extent]
    if len(partial) != 1 or not cut.size:
        return []
    size, extent = cut.shape[partial[0]], cut.x.shape[partial[0]]
    if extent % size or not _FEWEST <= extent // size <= _MOST:
        return []
    tiles = [ops.slice_axis(cut.x, partial[0], at, at + size) for at in range(0, extent, size)]
    return tiles if cut in tiles else []


def _on(op: Node, operand: Value, tile: Value) -> Node:
    """The op as it would be on another tile."""
    other = ops.reshape(tile, operand.shape)
    sibling: Node = op.with_operands(other if x is operand else x for x in op.operands)
    return sibling


@rule(*_OPS, default=False, aliases=_PATTERNS)
def slice_to_batch(op: Value | MultiOp, context: Context) -> Replacement:
    """An op that is applied to each slice of a tensor is applied once, and its result is sliced."""
    cuts = {x: cut for x in op.inputs if (cut := _cut(x))}
    if len(cuts) != 1:
        return None
    ((operand, cut),) = cuts.items()
    if not (tiles := _tiling(cut)) or len(context.users(cut.x) or ()) < 2:
        return None
    batch, count = from_slices(tiles), len(tiles)
    try:
        if operand is not cut:
            batch = batch_node(operand, [batch], count)
        found = batch_node(op, [batch if x is operand else x for x in op.inputs], count)
    except UnbatchableError:
        return None
    results: list[Batch] = [found] if isinstance(op, Value) else found
    values = [result.value for result in results]
    # The first sibling needs all the others to be there. They then find its batch.
    if not any(context.use_count(value) for value in values):
        made = topological(values, {cut.x, *op.inputs})
        if not all(context.use_count(_on(op, operand, tile)) for tile in tiles):
            return None
        if not fits(made, largest([cut.x, op]), count, native=False):
            return None
    members = [result.member(tiles.index(cut)) for result in results]
    return members[0] if isinstance(op, Value) else members
