"""Demanded elements: a value that is read only through slices is computed only where they read.

Each rule moves slices one op up. The driver's backward sweep meets a value after all its users, so
one sweep carries a demand through the whole graph that feeds it.
"""

from __future__ import annotations

import functools

from tensorweld.analysis.windows import relative, size_of, window_hull, window_of
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops import Slice
from tensorweld.rewrites.builders import slice_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import (
    computes,
    cost_delta,
    is_data_movement,
    is_no_worse,
    leads_to_work,
)
from tensorweld.rewrites.movement.slice_producers import slice_producer
from tensorweld.rewrites.rule import Rule, fed_by, rule

_LARGE = 1 << 16  # elements, whose saving is worth a few more ops
_MOST_COPIES = 4  # of an op, where its slices lie far apart
_WORTH_AN_OP = 3 / 4  # text gets more ops only to shrink a value to this share of its size


def _saves_enough(x: Value, size: int, context: Context) -> bool:
    """Whether shrinking x to `size` elements is worth more slices."""
    if not x.operands or (not context.native and size > x.size * _WORTH_AN_OP):
        return False
    if not is_data_movement(x) or (not isinstance(x, ops.View) and x.size - size > _LARGE):
        return True
    return any(leads_to_work(y) for y in x.inputs if y.rank)


def demanded(op: Slice, context: Context) -> Value | None:
    """The slice, taken from as much of its operand as all the operand's users read."""
    x, window = op.x, window_of(op)
    if isinstance(x, Result) and not context.used_once(x.op):
        return None
    users = context.users(x) or ()
    windows = [window_of(user) for user in users if isinstance(user, Slice) and user.size]
    if window not in windows or len(windows) < len(users):
        return None
    hull = functools.reduce(window_hull, windows)
    apart = sum(map(size_of, windows))
    if computes(x) and len(windows) <= _MOST_COPIES and 2 * apart + _LARGE < size_of(hull):
        return slice_producer(x, window)
    if size_of(hull) == x.size or (part := slice_producer(x, hull)) is None:
        return None
    is_free = len(windows) == 1 and cost_delta(op, part, context).ops <= 0
    if is_free or _saves_enough(x, size_of(hull), context):
        return slice_of(part, relative(hull, window))
    return None


def _narrowed(op: Slice, context: Context) -> Value | None:
    if not computes(op.x):
        alone = slice_producer(op.x, window_of(op))
        if alone is None or is_no_worse(op, alone, context):
            return alone
    return demanded(op, context)


def _slice_rule(name: str, kind: type[Node], what: str, *aliases: str) -> Rule:
    @fed_by(kind)
    def narrow(op: Slice, context: Context) -> Value | None:
        producer = op.x.op if isinstance(op.x, Result) else op.x
        fits = isinstance(producer, kind) and 0 < op.size < op.x.size
        return _narrowed(op, context) if fits else None

    narrow.__doc__ = f"{what} is computed only where its slices read it."
    return rule(Slice, name=name, aliases=aliases)(narrow)


_slice_rule(
    "slice_elementwise",
    ops.Elementwise,
    "An elementwise op",
    "slice_select_to_select_slice",
    "slice_reshape_elementwise",
)
_slice_rule("slice_broadcast", ops.Broadcast, "A broadcast")
_slice_rule(
    "slice_transpose",
    ops.Transpose,
    "A transpose",
    "slice_reshape_transpose",
    "transpose_all_users_slice",
)
_slice_rule("slice_reverse", ops.Reverse, "A reversal")
_slice_rule(
    "slice_reshape",
    ops.Reshape,
    "A reshape",
    *(f"slice_reshape_{op}" for op in ("elementwise", "transpose", "concat", "pad", "dot_general")),
    "slice_reshape_concat_window",
)
_slice_rule("slice_offset_iota", ops.Iota, "An iota", "slice_iota")
_slice_rule("slice_concat", ops.Concat, "A concatenation", "slice_reshape_concat", "slice_internal")
_slice_rule("slice_pad", ops.Pad, "A padded tensor", "slice_reshape_pad")
_slice_rule("slice_reduce", ops.Reduce, "A reduction")
_slice_rule("slice_reduce_window", ops.ReduceWindow, "A windowed reduction")
_slice_rule("slice_bitcast", ops.Repack, "A bitcast to another width")
_slice_rule("slice_sort", ops.Sort, "A sort of many rows")
_slice_rule("slice_dot_general", ops.Dot, "A contraction", "slice_reshape_dot_general")
_slice_rule("slice_convolution", ops.Convolution, "A convolution")
