"""Transposes, reshapes and reversals cancel across the ops between them.

One mechanism serves both directions: a view is propagated through the cone of ops that only one
value uses, and that is kept if it has fewer ops. Where nothing is saved, views only ever sink.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from tensorweld.analysis.index_maps import ViewStep
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.ops import Elementwise, Reshape, Reverse, Transpose, View
from tensorweld.rewrites.builders import reshape_step, view_of
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.costs import cost_delta, improves, is_no_worse
from tensorweld.rewrites.movement.propagation import (
    Commuted,
    acting_axes,
    axis_mapping,
    commuted,
    data_of,
)
from tensorweld.rewrites.rule import Rule, fed_by, rule

_CONE_ABOVE_A_VIEW = 1 << 12  # ops; these cones end at other views, so they seldom overlap
_CONE_ABOVE_AN_OP = 16  # these do overlap
_Wanted = tuple[Value, ViewStep]


def _cone(root: Value, step: ViewStep, context: Context, limit: int) -> dict[_Wanted, Commuted]:
    """The ops that die with the root and commute with the step, users first."""
    cone: dict[_Wanted, Commuted] = {}
    demanded: dict[Value, list[ViewStep]] = {root: [step]}
    latest_first = [(-root.serial, root)]
    while latest_first and len(cone) < limit:
        _, value = heapq.heappop(latest_first)
        steps = demanded[value]
        is_private = value is root or context.use_count(value) == len(steps)
        if is_private and len(set(steps)) == 1 and (commuting := commuted(value, steps[0])):
            cone[value, steps[0]] = commuting
            for x, own in dict.fromkeys(commuting.operands):
                if x not in demanded:
                    heapq.heappush(latest_first, (-x.serial, x))
                demanded.setdefault(x, []).append(own)
    return cone


def _saving(x: Value, step: ViewStep, context: Context) -> float:
    """The ops saved by putting the step on x: 1 if it cancels a view, and -1 if it is one more."""
    if isinstance(x, ops.Splat | ops.Iota | ops.Constant):
        return 0
    new = view_of(x, step)
    dies = isinstance(x, View) and x not in new.operands and context.used_once(x)
    return dies - (not context.use_count(new))


def _propagated(
    root: Value, step: ViewStep, context: Context, limit: int, needed: float
) -> Value | None:
    """The root under the step, hoisted as far as is profitable, if it may save over `needed`."""
    cone = _cone(root, step, context, limit)
    savings: dict[_Wanted, float] = {}
    entered = []
    for wanted, commuting in reversed(cone.items()):
        total = 0.0
        for operand in dict.fromkeys(commuting.operands):
            if operand not in savings:
                savings[operand] = _saving(*operand, context)
            total += savings[operand] / max(context.use_count(operand[0]), 1)
        if wanted[0] is root and total <= needed:
            return None
        if wanted[0] is root or total > _saving(*wanted, context):
            savings[wanted] = total
            entered.append(wanted)
    new: dict[_Wanted, Value] = {}
    for wanted in entered:
        commuting = cone[wanted]
        new[wanted] = commuting.build([new.get(x) or view_of(*x) for x in commuting.operands])
    return new.get((root, step))


def _hoisting_rule(name: str, view: type[View], kind: type[Node], *aliases: str) -> Rule:
    @fed_by(kind)
    def hoist(op: View, context: Context) -> Value | None:
        producer = op.x.op if isinstance(op.x, Result) else op.x
        if not isinstance(producer, kind) or not 0 < op.size == op.x.size:
            return None
        if not context.used_once(op.x):
            return None
        if len(_cone(op.x, ViewStep.of(op), context, _CONE_ABOVE_AN_OP)) == _CONE_ABOVE_AN_OP:
            # Asking for users waits for the backward sweep. By then the views that only pass
            # through a long chain are gone, so each op is in the cone of one view alone.
            context.users(op.x)
        new = _propagated(op.x, ViewStep.of(op), context, _CONE_ABOVE_A_VIEW, -1)
        if new is None or improves(op, new, context):
            return new
        # A splat that others still read in the old layout goes once they too have been moved.
        delta = cost_delta(op, new, context, ignored=(ops.Splat,))
        return new if view is Transpose and delta.ops < 0 and delta.work <= 0 else None

    hoist.__doc__ = f"A {view.__name__} moves above a {kind.__name__}, where views cancel it."
    return rule(view, name=name, aliases=aliases)(hoist)


def _prefixed(prefix: str, names: str) -> Iterable[str]:
    return (prefix + name for name in names.split())


_hoisting_rule(
    "transpose_elementwise",
    Transpose,
    Elementwise,
    "transpose_select",
    "transpose_convert",
    "transpose_elementwise_transpose",
    *_prefixed(
        "transpose_unary_transpose_",
        "abs ceil convert cosine exp expm1 log log1p neg rsqrt sign sine sqrt tanh",
    ),
)
_hoisting_rule("transpose_slice", Transpose, ops.Slice)
_hoisting_rule("transpose_concat", Transpose, ops.Concat, "transpose_like_broadcast_concat")
_hoisting_rule("transpose_reverse", Transpose, Reverse)
_hoisting_rule("transpose_reduce_window", Transpose, ops.ReduceWindow)
_hoisting_rule("transpose_sort", Transpose, ops.Sort)
_hoisting_rule("transpose_fft", Transpose, ops.Fft)
_hoisting_rule("transpose_pad", Transpose, ops.Pad)
_hoisting_rule("transpose_dus", Transpose, ops.DynamicUpdateSlice)
_hoisting_rule(
    "transpose_dynamic_slice", Transpose, ops.DynamicSlice, "transpose_like_broadcast_dynamic_slice"
)
_hoisting_rule(
    "reshape_elementwise",
    Reshape,
    Elementwise,
    "reshape_elementwise_only_fusible",
    "reshape_select",
)
_hoisting_rule("reshape_slice", Reshape, ops.Slice)
_hoisting_rule("reshape_concat", Reshape, ops.Concat)
_hoisting_rule("reshape_pad", Reshape, ops.Pad)
_hoisting_rule("reshape_dus", Reshape, ops.DynamicUpdateSlice)
_hoisting_rule("reshape_dynamic_slice", Reshape, ops.DynamicSlice)
_hoisting_rule("reverse_elementwise", Reverse, Elementwise)
_hoisting_rule("transpose_like_broadcast_elementwise", ops.Broadcast, Elementwise)


def _undoing(view: View) -> ViewStep:
    if isinstance(view, Transpose):
        return ViewStep(Transpose, (view.inverse,))
    return reshape_step(view.x.shape) if isinstance(view, Reshape) else ViewStep.of(view)


def _is_like(x: Value, view: View) -> bool:
    """Whether x is this view of something else, or takes any layout for free."""
    if isinstance(x, ops.Broadcast):
        return x.size > x.x.size
    if isinstance(x, View):
        return ViewStep.of(x) == ViewStep.of(view) and x.x.shape == view.x.shape
    return isinstance(x, ops.Splat | ops.Iota | ops.Constant)


def _sink_view(op: Value, context: Context) -> Value | None:
    """The op in the layout that one of its operands had before a view, and that view after it."""
    views = (x for x in data_of(op) if isinstance(x, Transpose | Reshape | Reverse))
    view = next((x for x in views if x.size and context.used_once(x)), None)
    if view is None:
        return None
    undo, redo = _undoing(view), ViewStep.of(view)
    if not isinstance(op, Elementwise):
        if (commuting := axis_mapping(undo, view.shape, acting_axes(op) or ())) is None:
            return None
        undo = commuting.for_shape(op.shape)
        redo = reshape_step(op.shape) if isinstance(view, Reshape) else redo
    # The back end absorbs views wherever they are, so only text gains by sinking them.
    drifts = isinstance(op, Elementwise) and all(_is_like(x, view) for x in op.inputs)
    drifts = drifts and not context.native
    inner = _propagated(op, undo, context, _CONE_ABOVE_AN_OP, 0 if drifts else 1)
    new = inner and redo.on(inner)
    return new if new and (is_no_worse if drifts else improves)(op, new, context) else None


@rule(
    Elementwise,
    aliases=[
        "elementwise_all_transpose_operands_simplify",
        "broadcasting_elementwise_all_transpose_operands_simplify",
        "elementwise_reshape_like",
        *_prefixed("binary_op_transpose_simplify_", "add and div max min mul or pow rem sub xor"),
    ],
)
@fed_by(Transpose, Reshape, Reverse)
def reorder_elementwise_and_shape_op(op: Elementwise, context: Context) -> Value | None:
    """f(view(a), view(b)) = view(f(a, b))."""
    return _sink_view(op, context)


@rule(ops.Concat, ops.DynamicUpdateSlice, aliases=["dus_reshape"])
@fed_by(Transpose, Reshape, Reverse)
def join_before_view(op: Value, context: Context) -> Value | None:
    """Parts that were all transposed or reshaped alike are joined first, and viewed once."""
    return _sink_view(op, context) if op.rank else None
