"""Transposes, reshapes, broadcasts, reversals and slices of one another.

Each chain becomes its canonical form. A view that only adds or moves axes of extent 1 is a
reshape, and a broadcast that only permutes is a transpose.
"""

from __future__ import annotations

import functools

from tensorweld.analysis.index_maps import ViewStep, ViewSteps, canonicalize, compose
from tensorweld.analysis.windows import slice_fields, window_of
from tensorweld.ir.node import Value
from tensorweld.ir.ops import Broadcast, Iota, Reshape, Reverse, Slice, Transpose, View
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Rule, fed_by, rule

_LONGEST_CHAIN = 5  # no canonical chain is longer


def apply_steps(x: Value, steps: ViewSteps) -> Value:
    return functools.reduce(lambda value, step: step.on(value), steps, x)


def _canonicalized(op: View) -> Value | None:
    steps = canonicalize(op.x.shape, (ViewStep.of(op),)) if op.size else None
    return None if steps is None or len(steps) > 1 else apply_steps(op.x, steps)


@rule(Slice, benefit=16)
def noop_slice(op: Slice) -> Value | None:
    """A slice of everything is its operand; others are canonicalized, so equal ones merge."""
    if op.shape == op.x.shape:
        return op.x
    fields = slice_fields(window_of(op))
    return None if fields == (op.starts, op.limits, op.strides) else Slice(op.x, *fields)


@rule(Reverse, benefit=16)
def noop_reverse(op: Reverse) -> Value | None:
    """Reversing an axis of extent 1 does nothing."""
    axes = tuple(sorted(axis for axis in op.axes if op.shape[axis] > 1))
    if not axes:
        return op.x
    return None if axes == op.axes else Reverse(op.x, axes)


@rule(Reshape, benefit=16, aliases=["reshape_op_canon"])
def noop_reshape(op: Reshape) -> Value | None:
    """A reshape to the same shape is its operand."""
    return op.x if op.shape == op.x.shape else None


@rule(Transpose, benefit=16)
def transpose_is_reshape(op: Transpose) -> Value | None:
    """A transpose that moves only axes of extent 1 is a reshape, or nothing."""
    new = _canonicalized(op)
    return new if new is op.x or isinstance(new, Reshape) else None


@rule(
    Broadcast,
    benefit=16,
    aliases=["broadcastindim_is_reshape", "broadcast_in_dim_op_canon"],
)
def broadcast_to_reshape(op: Broadcast) -> Value | None:
    """A broadcast that repeats nothing is a reshape, a transpose, or nothing."""
    new = _canonicalized(op) if op.size == op.x.size else None
    return None if new is op else new


def _shortened(op: View, context: Context, depth: int) -> Value | None:
    """The `depth` views that end in op, as fewer. One that others use is not saved."""
    steps: ViewSteps = ()
    x: Value = op
    saved = 0
    for level in range(depth):
        if not isinstance(x, View) or not x.size:
            return None
        if level == saved and (x is op or context.used_once(x)):
            saved += 1
        steps, x = (ViewStep.of(x), *steps), x.x
    new = canonicalize(x.shape, steps)
    if new is None or len(new) > min(saved, depth - 1):
        return None
    cuts_later = steps[0].kind is Slice and any(step.kind is Slice for step in new[1:])
    # An early slice is on its way up, to shrink what makes x.
    return None if cuts_later and (x.operands or len(new) == saved) else apply_steps(x, new)


_PAIRS: set[tuple[type[View], type[Value]]] = set()


def _pair(name: str, outer: type[View], inner: type[View], *aliases: str) -> Rule:
    @fed_by(inner)
    def merge(op: View, context: Context) -> Value | None:
        return _shortened(op, context, 2) if isinstance(op.x, inner) else None

    merge.__doc__ = f"A {outer.__name__.lower()} of a {inner.__name__.lower()} is one view."
    _PAIRS.add((outer, inner))
    return rule(outer, name=name, benefit=15, aliases=aliases)(merge)


_pair("transpose_transpose", Transpose, Transpose)
_pair("merge_consecutive_reshapes", Reshape, Reshape)
_pair("slice_slice", Slice, Slice)
_pair("reverse_reverse", Reverse, Reverse)
_pair("broadcast_broadcast", Broadcast, Broadcast, "broadcast_in_dim_op_canon")
_pair("broadcast_transpose", Broadcast, Transpose)
_pair("broadcast_reshape", Broadcast, Reshape)
_pair("transpose_broadcast_in_dim_to_broadcast_in_dim", Transpose, Broadcast)
_pair("transpose_reshape_to_broadcast", Transpose, Reshape)
_pair("reshape_transpose_to_broadcast", Reshape, Transpose)
_pair(
    "reshape_broadcast",
    Reshape,
    Broadcast,
    "reshape_empty_broadcast",
    "delete_dims_broadcast",
    "reshape_deletions_broadcast_in_dim_simplify",
    "reshape_insertions_broadcast_in_dim_simplify",
)


@rule(
    View,
    benefit=14,
    aliases=[
        "slice_reshape_slice",
        "reshape_slice_reshape",
        "reshape_slice",
        "transpose_reshape",
        "transpose_slice",
        "transpose_like_broadcast_slice",
        "transpose_reverse",
        "reverse_transpose",
    ],
)
@fed_by(View)
def view_chain(op: View, context: Context) -> Value | None:
    """Views of several kinds in a row become the fewest that have the same index map."""
    x, kinds = op.x, {type(op)}
    for depth in range(2, _LONGEST_CHAIN + 2):
        if not isinstance(x, View):
            break
        kinds.add(type(x))
        has_own_rule = len(kinds) == 1 or (depth == 2 and (type(op), type(x)) in _PAIRS)
        if not has_own_rule and (new := _shortened(op, context, depth)):
            return new
        x = x.x
    return None


def view_of_iota(iota: Iota, steps: ViewSteps) -> Iota | None:
    """The view as an iota, if it still counts from zero along one axis."""
    extent = iota.shape[iota.axis]
    view = compose((extent,), (ViewStep(Broadcast, (iota.shape, (iota.axis,))), *steps))
    if view is None or view.offset or (axes := view.axes()) is None:
        return None
    match [(axis, own) for axis, own in enumerate(axes) if any(digit.stride for digit in own)]:
        case [(axis, [digit])] if digit.stride == 1:
            return Iota(iota.type.with_shape(view.shape), axis)
    return None


def _iota_rule(kind: type[View]) -> Rule:
    @fed_by(Iota)
    def absorb(op: View) -> Value | None:
        x = op.x
        return view_of_iota(x, (ViewStep.of(op),)) if isinstance(x, Iota) and op.size else None

    name = kind.__name__.lower()
    absorb.__doc__ = f"A {name} of an iota is an iota, if it still counts from zero along one axis."
    return rule(kind, name=f"{name}_iota", benefit=17)(absorb)


for _kind in (Transpose, Reshape, Broadcast, Reverse, Slice):
    _iota_rule(_kind)
