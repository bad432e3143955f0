"""A select whose mask is a box needs each choice only on its own side."""

from __future__ import annotations

from collections.abc import Iterator

from tensorweld.analysis.boxes import Box, subtract
from tensorweld.analysis.value_ranges import facts_of
from tensorweld.analysis.windows import size_of, whole
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import DType
from tensorweld.rewrites.builders import pad_into, reshape_of, slice_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import HEAVY, SMALL, computes, cost_delta
from tensorweld.rewrites.rule import rule


def insert_slice(x: Value, block: Value, box: Box) -> Value:
    """x with the block in place of the elements in a box."""
    if block.shape == x.shape:
        return block
    if isinstance(x, ops.Splat):
        return pad_into(block, ops.broadcast(x, (), ()), box, x.shape)
    dtype = ops.index_dtype(max(x.shape))
    return ops.DynamicUpdateSlice(x, block, tuple(ops.scalar(span.start, dtype) for span in box))


def _candidates(rest: Value, block: Value, box: Box) -> Iterator[Value]:
    yield insert_slice(rest, block, box)
    match subtract(whole(rest.shape), box):
        case [other]:
            axis = next(axis for axis in range(rest.rank) if other[axis] != box[axis])
            parts = [block, slice_of(rest, other)]
            yield ops.concat(parts[::-1] if box[axis].start else parts, axis)


def _is_computed(value: Value, context: Context) -> bool:
    return bool(value.operands) and context.used_once(value)


@rule(ops.Select, aliases=["select_comp_iota_to_dus", "select_pad_to_dus"])
def select_comp_iota_const_simplify(op: ops.Select, context: Context) -> Value | None:
    """Where the mask holds just on a box, one choice is a block that is written into the other."""
    facts = facts_of(op.condition)
    if facts.is_uniform:
        return None
    candidates: list[tuple[bool, int, int, Value]] = []
    for holds, inner, outer in ((True, op.if_true, op.if_false), (False, op.if_false, op.if_true)):
        if not (box := facts.exact_box(holds)):
            continue
        block, rest = (
            slice_of(reshape_of(inner, facts.grid), box),
            reshape_of(outer, facts.grid),
        )
        spares_work = op.size >= max(HEAVY, 2 * size_of(box)) and _is_computed(inner, context)
        # Cutting up a large computation keeps its parts from fusing, which fewer ops do not repay.
        is_fused = op.size > SMALL and _is_computed(inner, context) and computes(inner)
        if not spares_work and (context.native or is_fused):
            continue
        for candidate in _candidates(rest, block, box):
            new = ops.reshape(candidate, op.shape)
            growth = cost_delta(op, new, context).ops
            if spares_work or growth < 0:
                candidates.append((not spares_work, growth, len(candidates), new))
    return min(candidates)[-1] if candidates else None


@rule(ops.Select)
def select_live_box(op: ops.Select, context: Context) -> Value | None:
    """A mask that is false outside a small box, whatever it is inside, selects only there."""
    facts = facts_of(op.condition)
    if facts.is_uniform or op.size < HEAVY:
        return None
    for holds, inner, outer in ((True, op.if_true, op.if_false), (False, op.if_false, op.if_true)):
        box = facts.box_around(holds)
        if not box or 2 * size_of(box) > op.size or facts.exact_box(holds):
            continue
        if _is_computed(inner, context):
            block = ops.Select(*(slice_of(reshape_of(x, facts.grid), box) for x in op.inputs))
            return ops.reshape(insert_slice(reshape_of(outer, facts.grid), block, box), op.shape)
    return None


def vanishes_in_products(dtype: DType, numerics: Numerics) -> bool:
    """Whether 0 * x is 0. For floats that ignores NaN, infinities and the sign."""
    return dtype.is_integer or (dtype.is_float and numerics is Numerics.FAST)


@rule(ops.Mul)
def mul_live_box(op: ops.Mul, context: Context) -> Value | None:
    """A product with a factor that is zero outside a small box is computed only there."""
    if op.size < HEAVY or not vanishes_in_products(op.dtype, context.numerics):
        return None
    for x, mask in ((op.x, op.y), (op.y, op.x)):
        facts = facts_of(mask.ne(0))
        box = facts.box_around(True)
        if box and 2 * size_of(box) <= op.size and _is_computed(x, context):
            block = ops.Mul(*(slice_of(reshape_of(y, facts.grid), box) for y in op.inputs))
            return ops.reshape(
                insert_slice(ops.full(facts.grid, 0, op.dtype), block, box), op.shape
            )
    return None
