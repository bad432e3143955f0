"""Vectorizes the carries that a loop only stores into or reduces onto.

Each version of such a carry stays a single tensor: the one after that update of every iteration.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.analysis.dependence import accesses, can_distribute
from tensorweld.analysis.loops import LoopInfo, loop_info
from tensorweld.ir import ops
from tensorweld.ir.costs import LONG_ROW
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import MONOIDS, neutral_element, overwriting
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.rewrites.batching.batch import (
    Batch,
    Operand,
    UnbatchableError,
    as_batch,
    last_member,
    stacked,
)
from tensorweld.rewrites.batching.dynamic_slices import block_indices, filled_with_blocks
from tensorweld.rewrites.batching.monoids import numerics_to_reorder, reduce_batch
from tensorweld.rewrites.batching.vmap import batch_node, indexing_dims
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.monoids import IDEMPOTENT, Monoid
from tensorweld.rewrites.indexing.access import access_of, is_empty, overwrites

_MOST_CHECKED = 1 << 16  # elements, to see whether constant indices collide
_MOST_REPEATED_TERMS = 64
_LONGEST_CHAIN = 256


class Update(NamedTuple):
    """How one version of a carry is made, for all iterations, from the version before."""

    inputs: tuple[Value, ...]
    """The version before, and then the body's values that `apply` needs batched."""
    apply: Callable[..., Value]
    """Takes the trip count and the inputs."""
    ordered: bool = False
    """Whether the iterations must stay in their order."""


Updates = dict[Node, Update]


def updates_of(loop: ops.While, index: int, context: Context) -> Updates | None:
    trip_count = loop_info(loop).trip_count or 0
    found = accesses(loop, index)
    if found and can_distribute(found, trip_count):
        return {write.node: Update(write.node.inputs, _write_disjoint) for write in found.writes}
    return _unread_updates(loop, index, context)


def _unread_updates(loop: ops.While, index: int, context: Context) -> Updates | None:
    """Updates whose results nothing else reads, so that only the last version has to be right."""
    info, updates = loop_info(loop), Updates()
    version, monoids = loop.body.results[index], []
    readers: set[Node] = set()
    accumulator = _sole_users(loop.body.params[index], info)
    while True:
        if set(info.users[version]) != readers or info.returned[version] > (not updates):
            return None
        if version is loop.body.params[index]:
            break
        if not (match := _match_update(version, accumulator, info, context)):
            return None
        updates[version], monoid, readers = match
        monoids.append(monoid)
        version, *terms = updates[version].inputs
        if version in terms:
            return None
    if len(set(monoids)) != 1:
        return None
    if monoids[0] is None:
        return updates if len(updates) == 1 else None
    needed = numerics_to_reorder(monoids[0], version.dtype)
    if needed is Numerics.DEFAULT and any(s.inputs[1] in info.invariant for s in updates.values()):
        # Repeated addition of one number accumulates rounding error, which programs rely on.
        short = len(updates) == 1 and (info.trip_count or 0) <= _MOST_REPEATED_TERMS
        needed = needed if short else Numerics.FAST
    return updates if needed and context.numerics.permits(needed) else None


def _sole_users(node: Node, info: LoopInfo) -> set[Node]:
    """The node, its only user, that one's only user, and so on, while they could accumulate."""
    chain = {node}
    while len(users := info.users.get(node, [])) == 1 and len(chain) <= _LONGEST_CHAIN:
        chain.add(node := users[0])
    return chain


def _match_update(
    version: Value, accumulator: set[Node], info: LoopInfo, context: Context
) -> tuple[Update, Monoid | None, set[Node]] | None:
    """The update that makes a version, its monoid, and the readers of the version before."""
    match version:
        case ops.DynamicUpdateSlice(x, update, starts):
            old = ops.DynamicSlice(x, starts, update.shape)
            if old in info.users and (found := _combination(update, lambda value: value is old)):
                monoid, _, term = found
                if any(len(info.users[v]) > 1 or info.returned[v] for v in (old, update)):
                    return None
                combine = functools.partial(_combine_blocks, update, monoid)
                return Update((x, term, *starts), combine), monoid, {version, old}
            write = functools.partial(_write_in_order, context.native)
            return Update(version.inputs, write, ordered=True), None, {version}
        case Result(ops.Scatter(xs=[x], updates=[update]) as scatter) if overwrites(scatter):
            write = functools.partial(_scatter_in_order, scatter, context.native)
            return Update((x, update, scatter.indices), write, ordered=True), None, {scatter}
        case Result(ops.Scatter(xs=[x], updates=[update]) as scatter) if scatter.monoid:
            combine = functools.partial(_scatter, scatter, scatter.monoid)
            return Update((x, update, scatter.indices), combine), scatter.monoid, {scatter}
        case ops.Select(flag, yes, no):
            for changed, before in ((yes, no), (no, yes)):
                if found := _combination(changed, {before}.__contains__):
                    if len(info.users[changed]) > 1 or info.returned[changed]:
                        return None
                    monoid, _, term = found
                    combine = functools.partial(
                        _combine_where, context.native, version, changed, monoid
                    )
                    return Update((before, term, flag), combine), monoid, {version, changed}
    if found := _combination(version, accumulator.__contains__):
        monoid, before, term = found
        combine = functools.partial(_combine, version, monoid)
        return Update((before, term), combine), monoid, {version}
    return None


def _combination(
    op: Value, is_accumulator: Callable[[Value], bool]
) -> tuple[Monoid, Value, Value] | None:
    """The monoid, the accumulator and the term. A subtraction adds its negated term."""
    if isinstance(op, ops.Sub) and is_accumulator(op.x) and not is_accumulator(op.y):
        return ops.Add, op.x, op.y
    if isinstance(op, MONOIDS) and is_accumulator(op.x) != is_accumulator(op.y):
        return (type(op), op.x, op.y) if is_accumulator(op.x) else (type(op), op.y, op.x)
    return None


def _signed(op: Value, term: Operand, count: int) -> Operand:
    if not isinstance(op, ops.Sub):
        return term
    negated: Operand = batch_node(ops.Neg(op), [term], count)
    return negated


def _combine(op: Value, monoid: Monoid, count: int, accumulator: Value, term: Operand) -> Value:
    term = _signed(op, term, count)
    if isinstance(term, Batch):
        return reduce_batch(monoid, term, accumulator)
    if monoid in IDEMPOTENT or (term.dtype.is_bool and monoid is not ops.Xor):
        return monoid(accumulator, term)
    if monoid is ops.Add and not term.dtype.is_complex:
        return accumulator + term * count
    raise UnbatchableError


def _picks_rows(flag: Operand, term: Operand) -> bool:
    """Whether each iteration offers one long row to several accumulators, as `reduceat` does."""
    if not isinstance(flag, Batch) or not isinstance(term, Batch):
        return False
    return (
        bool({*flag.axes} - {*term.axes})
        and math.prod(flag.shape[max(flag.axes) + 1 :]) >= LONG_ROW
    )


def _combine_where(
    native: bool,
    choice: ops.Select,
    op: Value,
    monoid: Monoid,
    count: int,
    accumulator: Value,
    term: Operand,
    flag: Operand,
) -> Value:
    """An iteration that leaves the accumulator alone contributes the neutral element."""
    if native and _picks_rows(flag, term):
        raise UnbatchableError  # The loop skips those that do not take it, and a reduction cannot.
    arms = [_signed(op, term, count), ops.broadcast(neutral_element(monoid, op.dtype), op.shape)]
    masked = batch_node(choice, [flag, *arms[:: 1 if op is choice.if_true else -1]], count)
    return _combine(choice, monoid, count, accumulator, masked)


def _scatter_blocks(
    body: Region, count: int, x: Value, update: Operand, *starts: Operand
) -> ops.Scatter:
    blocks = as_batch(update, count)
    indices, dims, axes = block_indices(
        x.shape, starts, blocks.shape[1:], count, own=False, clamp=True
    )
    return ops.Scatter(body, (x,), indices, (blocks.arranged(axes),), dims)


def _combine_blocks(
    op: Value, monoid: Monoid, count: int, x: Value, term: Operand, *starts: Operand
) -> Value:
    if fixed := _all_shared(starts):
        block = _combine(op, monoid, count, ops.DynamicSlice(x, fixed, op.shape), term)
        return ops.DynamicUpdateSlice(x, block, fixed)
    body = ops.combiner(monoid, x.dtype)
    return _scatter_blocks(body, count, x, _signed(op, term, count), *starts).results[0]


def _write_disjoint(count: int, x: Value, update: Operand, *starts: Operand) -> Value:
    if filled := filled_with_blocks(x, as_batch(update, count), starts):
        return filled
    scatter = _scatter_blocks(overwriting(x.dtype), count, x, update, *starts)
    return Result(scatter.replace(unique=True), 0)


def _write_in_order(native: bool, count: int, x: Value, update: Operand, *starts: Operand) -> Value:
    if fixed := _all_shared(starts):
        return ops.DynamicUpdateSlice(x, last_member(update), fixed)
    return _in_order(_scatter_blocks(overwriting(x.dtype), count, x, update, *starts), native)


def _all_shared(starts: Sequence[Operand]) -> tuple[Value, ...]:
    shared = tuple(start for start in starts if isinstance(start, Value))
    return shared if len(shared) == len(starts) else ()


def _all_lanes(op: ops.Scatter, x: Value, update: Operand, at: Batch) -> ops.Scatter:
    dims = indexing_dims(op.dims, own_tensor=False, own_indices=True)
    return ops.Scatter(op.body, (x,), at.stacked, (stacked(update, at.count),), dims)


def _scatter(
    op: ops.Scatter, monoid: Monoid, count: int, x: Value, update: Operand, at: Operand
) -> Value:
    if isinstance(at, Batch):
        return _all_lanes(op, x, update, at).results[0]
    if not isinstance(update, Batch):
        raise UnbatchableError
    return Result(op.with_operands([x, at, reduce_batch(monoid, update)]), 0)


def _scatter_in_order(
    op: ops.Scatter, native: bool, count: int, x: Value, update: Operand, at: Operand
) -> Value:
    if isinstance(at, Batch):
        return _in_order(_all_lanes(op, x, update, at), native)
    return Result(op.with_operands([x, at, last_member(update)]), 0)


def _in_order(scatter: ops.Scatter, native: bool) -> Value:
    """Our back end lets the last write win. Others may not, so for them no two may collide."""
    if native:
        return scatter.results[0]
    if not _writes_once(scatter):
        raise UnbatchableError
    return Result(scatter.replace(unique=True), 0)


def _writes_once(scatter: ops.Scatter) -> bool:
    if is_empty(scatter) or access_of(scatter).distinct:
        return True
    indices = scatter.indices
    if isinstance(indices, ops.Add) and set(scatter.sizes) == {1}:
        # One offset for all lanes, such as an outer loop's, makes none of them meet.
        moving = [x for x in indices.inputs if not (isinstance(x, ops.Broadcast) and x.x.size == 1)]
        if len(moving) == 1 and len(scatter.dims.indexed) == 1:
            known = _evaluated(moving[0])
            return known is not None and len(np.unique(known)) == known.size
    known = _evaluated(indices)
    return known is not None and access_of(scatter.replace(indices=ops.constant(known))).distinct


def _evaluated(value: Value) -> Array | None:
    """The elements, if they are few and depend on nothing that is known only at run time."""
    simple = ops.Splat | ops.Constant | ops.Iota | ops.Elementwise | ops.View | ops.Concat
    region = Region((), (value,))
    if all(isinstance(node, simple) and node.size <= _MOST_CHECKED for node in region.nodes):
        return region.evaluate()[0]
    return None
