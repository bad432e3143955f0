"""Seeds for SLP vectorization: concatenations, and reductions that were unrolled."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops.reductions import MONOIDS
from tensorweld.rewrites.batching.monoids import numerics_to_reorder, reduce_batch
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.contractions.monoids import Monoid
from tensorweld.rewrites.rule import Rule, rule

_FEWEST_NATIVE_TERMS = 8  # fewer fuse into their reader as they are
_DEEPEST_SLICE = 8

_CONCAT_PATTERNS = tuple(
    f"concat_insert_dim_{op}"
    for op in (
        "convolution", "dot_general", "elementwise", "gather", "iota", "reduce", "reduce_window",
        "sort",
    )
)  # fmt: skip


def _kind(value: Value) -> object:
    """Equal for values that may be members of one batch."""
    if isinstance(value, ops.Slice):
        return value.x, value.shape
    return value.signature if value.operands else value


@rule(
    ops.Concat,
    aliases=[
        *_CONCAT_PATTERNS,
        "concat_reshape_elementwise",
        "concat_reshape_reduce",
        "concat_transpose",
    ],
)
def concat_to_batch(op: ops.Concat, context: Context) -> Value | None:
    """Neighbouring parts that the same ops compute are computed together."""
    if len(set(op.parts)) < len(op.parts):
        return None
    parts: list[Value] = []
    for _, alike in itertools.groupby(op.parts, _kind):
        run = list(alike)
        joined = None
        if len(run) > 1 and not isinstance(run[0], ops.Slice):
            from tensorweld.rewrites.batching.slp_tree import replaced_by_batch
            from tensorweld.rewrites.batching.vmap import folded_into

            finish = functools.partial(folded_into, axis=op.axis)
            joined = replaced_by_batch(run, {op}, int(len(run) == len(op.parts)), finish, context)
        parts += [joined] if joined else run
    return ops.concat(parts, op.axis) if len(parts) < len(op.parts) else None


def _flattened(op: ops.Binary, context: Context) -> tuple[list[Value], set[Node]]:
    """The terms of a tree of this op from left to right, and its ops."""
    terms, tree = [], set[Node]()
    pending: list[Value] = [op]
    while pending:
        node = pending.pop()
        inner = type(node) is type(op) and (node is op or context.used_once(node))
        if inner and isinstance(node, ops.Binary) and node.x is not node.y:
            tree.add(node)
            pending += node.y, node.x
        else:
            terms.append(node)
    return terms, tree


def _position(term: Value) -> tuple[int, ...]:
    """The starts of the slices that a term reads, by which like terms fall into order."""
    level: Sequence[Node] = [term]
    for _ in range(_DEEPEST_SLICE):
        if starts := [node.starts for node in level if isinstance(node, ops.Slice)]:
            return sum(starts, ())
        level = [operand for node in level for operand in node.operands][:_DEEPEST_SLICE]
    return ()


def _fuse_terms(op: ops.Binary, context: Context) -> Value | None:
    monoid = type(op)
    needed = numerics_to_reorder(monoid, op.dtype)
    if needed is None or not context.numerics.permits(needed):
        return None
    is_pair = op.x is not op.y and type(op.x) is type(op.y) and _kind(op.x) == _kind(op.y)
    if not is_pair and monoid not in (type(op.x), type(op.y)):
        return None
    if context.used_once(op) and any(type(user) is monoid for user in context.users(op) or ()):
        return None  # the root of the tree sees all the terms
    terms, tree = _flattened(op, context)
    if len(terms) < (fewest := _FEWEST_NATIVE_TERMS if context.native else 2):
        return None
    any_order = needed is Numerics.STRICT or context.numerics is Numerics.FAST
    runs = _like_terms(terms) if any_order else _leading_terms(terms, tree)
    totals: dict[Value, Value | None] = {}
    for run in runs:
        if len(run) >= fewest:
            from tensorweld.rewrites.batching.slp_tree import replaced_by_batch

            finish = functools.partial(reduce_batch, monoid)
            if total := replaced_by_batch(run, tree, len(run) - 1, finish, context):
                totals |= dict.fromkeys(run) | {run[0]: total}
    if not totals:
        return None
    # A term that is repeated is in the batch only once.
    remaining = (totals.pop(term, term) for term in terms)
    return functools.reduce(monoid, filter(None, remaining))


def _like_terms(terms: Sequence[Value]) -> list[list[Value]]:
    runs: dict[object, list[Value]] = {}
    for term in dict.fromkeys(terms):
        runs.setdefault(_kind(term), []).append(term)
    return [sorted(run, key=_position) for run in runs.values() if len(run) > 1]


def _leading_terms(terms: Sequence[Value], tree: set[Node]) -> list[list[Value]]:
    """Floats make a reduction only if written as one: a running total over slices in order."""
    if any(node.operands[1] in tree for node in tree):
        return []
    starts_at_zero = [isinstance(x, ops.Splat) and x.value == 0 for x in terms[:2]]
    if any(starts_at_zero):
        terms = [x for at, x in enumerate(terms) if at != starts_at_zero.index(True)]
    kind = _kind(terms[0])
    run = list(itertools.takewhile(lambda term: _kind(term) == kind, terms))
    run[:2] = sorted(run[:2], key=_position)
    positions = [_position(term) for term in run]
    length = 1 + sum(
        1 for _ in itertools.takewhile(bool, map(tuple.__lt__, positions, positions[1:]))
    )
    return [run[:length]]


def _fusion_rule(monoid: Monoid) -> Rule:
    def fuse(op: ops.Binary, context: Context) -> Value | None:
        return _fuse_terms(op, context)

    name = monoid.__name__.lower()
    fuse.__doc__ = f"The {name} of a tensor's slices, or of isomorphic ops on them, is a reduction."
    return rule(monoid, name=f"{name}_reduce_slice_fusion")(fuse)


for _monoid in MONOIDS:
    _fusion_rule(_monoid)
