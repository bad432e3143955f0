"""Length masks in a stage's expressions: what they guard, and what stands in their place past them.

A mask is a test `bound >= 0`, where the bound is `last - axis` and is known only at run time. One
whose fill is `Undefined` is a *hint*: it changes no value that matters. In a *ragged* one, `last`
is loaded for each row.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.index import Axis, Clip, Index, IndexCast, Within, row_axes
from tensorweld.ir.kernel import ALWAYS, Reduction, Stage
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.scalars import Substitution, new_variable
from tensorweld.ir.types import BOOL
from tensorweld.ir.walk import substitute, topological

Bounds = tuple[Index, ...]
_NEVER = ops.scalar(False, BOOL)
_EXACT = ops.Convert | ops.Mul | ops.Not | ops.And | ops.Or | ops.Compare


def bound_of(mask: Node) -> Index | None:
    if not isinstance(mask, Within) or mask.high != mask.x.hi:
        return None
    ends = [term for term, n in mask.x.parts[0].items() if not term.symbols or n > 0]
    if rows := row_axes(mask.x):
        others = mask.x.parts[0].keys() - ends
        falls = len(others) == 1 and all(isinstance(x, Axis) and x not in rows for x in others)
        if not falls or not all(map(_is_count, ends)):
            return None
    return mask.x - mask.low if ends else None


def _is_count(term: Index) -> bool:
    return isinstance(term, Clip) and isinstance(term.x, IndexCast)


def masks_in(nodes: Sequence[Node]) -> dict[Value, Index]:
    return {x: bound for x in nodes if isinstance(x, Within) and (bound := bound_of(x))}


def _conjuncts(condition: Value) -> Iterator[Value]:
    pending = [condition]
    while pending:
        if isinstance(x := pending.pop(), ops.And):
            pending += x.inputs
        else:
            yield x


def guards(stage: Stage) -> dict[Node, Bounds]:
    """For each node, the bounds past which its value is discarded."""
    found: dict[Node, Bounds] = {}

    def use(node: Node, bounds: Bounds) -> None:
        found[node] = tuple(x for x in found.get(node, bounds) if x in bounds)

    def spread(nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            bounds = found.setdefault(node, ())
            if isinstance(node, ops.Select):
                own = filter(None, map(bound_of, _conjuncts(node.condition)))
                use(node.if_true, tuple(dict.fromkeys((*bounds, *own))))
            for at, operand in enumerate(node.operands):
                if at != 1 or not isinstance(node, ops.Select):
                    use(operand, bounds)

    written = [x for write in stage.writes for x in (write.value, write.offset, write.guard)]
    for root in written:
        use(root, ())
    spread(topological(written))
    for reduction in stage.reductions:
        # A scan's summands also count at later points.
        totals = [() if stage.is_scan else found.get(x, ()) for x in reduction.accumulators]
        for root in reduction.summands + reduction.inits:
            use(root, tuple(x for x in totals[0] if all(x in other for other in totals)))
    spread(topological(x for r in stage.reductions for x in r.summands + r.inits))
    return found


def _fill(x: Value, mask: Value) -> Value | None:
    """The constant that x is where the mask is false, if there is one."""
    known: dict[Node, Value] = {mask: _NEVER}
    for node in topological([x], [mask]):
        if isinstance(node, ops.Splat | ops.Undefined):
            known[node] = node
        elif isinstance(node, ops.Elementwise) and (fill := _folded(node, known)):
            known[node] = fill
    return known.get(x)


def _folded(op: ops.Elementwise, known: dict[Node, Value]) -> Value | None:
    xs = [known.get(x) for x in op.inputs]
    if isinstance(op, ops.Select):
        condition, if_true, if_false = xs
        if _is_hint(op) and (if_true or condition is not _NEVER):
            return if_true  # The hint goes, and so leaves what is inside it.
        if isinstance(condition, ops.Splat):
            return if_true if condition.value else if_false
        return if_true if if_true is if_false else None
    if isinstance(op, ops.Convert) and isinstance(xs[0], ops.Undefined):
        return ops.Undefined(op.type)
    if isinstance(op, ops.And | ops.Or) and op.dtype is BOOL:
        absorbing = _NEVER if isinstance(op, ops.And) else ALWAYS
        if absorbing in xs:
            return absorbing
    splats = [x for x in xs if isinstance(x, ops.Splat)]
    if len(splats) < len(xs) or not isinstance(op, _EXACT):
        return None
    with np.errstate(all="ignore"):
        return ops.constant(op.evaluate(*(x.evaluate() for x in splats)))


def _is_hint(node: Node) -> TypeGuard[ops.Select]:
    return isinstance(node, ops.Select) and isinstance(node.if_false, ops.Undefined)


def _common(groups: Sequence[Sequence[Value]]) -> list[Value]:
    return [x for x in groups[0] if all(x in group for group in groups)] if groups else []


def _masks_to(x: Value, *fills: Value) -> list[Value]:
    return [mask for mask in masks_in(topological([x])) if _fill(x, mask) in fills]


def _neutralizing(reduction: Reduction) -> list[Value]:
    if not (monoids := ops.monoids_of(reduction.body)):
        if reduction.neutral:
            return _common([*map(_masks_to, reduction.summands, reduction.neutral)])
        return [x for x in masks_in(topological(reduction.summands)) if _is_idle(reduction, x)]
    groups = []
    for summand, monoid, init in zip(reduction.summands, monoids, reduction.inits):
        neutral, zero = neutral_element(monoid, summand.dtype), ops.scalar(0, summand.dtype)
        fills = [neutral]
        if monoid is ops.Add and init is zero:  # a sum from +0 is never -0
            fills.append(zero)
        elif monoid in (ops.Min, ops.Max) and isinstance(init, ops.Splat):
            fills.append(init)
        groups.append(_masks_to(summand, *fills))
    return _common(groups)


def _is_idle(reduction: Reduction, mask: Value) -> bool:
    """Whether the body leaves its accumulators as they are where the mask is false."""
    accs = tuple(new_variable(x.dtype, mask.symbols) for x in reduction.inits)
    combined = reduction.body.inline(*accs, *reduction.summands)
    return tuple(map(Substitution({mask: _NEVER}), combined)) == accs


def summand_bounds(stage: Stage) -> Bounds:
    """Those past which every summand is neutral."""
    masks = _common([] if stage.is_scan else [*map(_neutralizing, stage.reductions)])
    bounds = filter(None, map(bound_of, masks))
    reduced = frozenset(stage.reduce_axes)
    return tuple(
        x
        for x in bounds
        if x.symbols and x.symbols - row_axes(x) <= reduced and stage.falls_by_row(x)
    )


def write_bounds(stage: Stage) -> Bounds:
    """Those past which the stage writes nothing, or nothing that is defined."""
    groups = []
    for write in stage.writes:
        tests = masks_in(topological([write.guard]))
        dropping = [x for x in tests if Substitution({x: _NEVER})(write.guard) is _NEVER]
        groups.append(dropping + _masks_to(write.value, ops.Undefined(write.value.type)))
    bounds = filter(None, map(bound_of, _common(groups)))
    return tuple(x for x in bounds if x.symbols and stage.is_monotonic(x))


def without_hints(stage: Stage) -> Stage:
    nodes = stage.nodes + topological(stage.all_bounds)  # A count may be read through a hint.
    hints = list(filter(_is_hint, dict.fromkeys(nodes)))
    if not hints:
        return stage
    new: dict[Node, Value] = {}
    for hint in hints:
        (new[hint],) = substitute([hint.if_true], new)

    def each(xs: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(substitute(xs, new))

    writes = []
    for write in stage.writes:
        offset, value, guard = each([write.offset, write.value, write.guard])
        assert isinstance(offset, Index)
        writes.append(replace(write, offset=offset, value=value, guard=guard))
    reductions = tuple(
        replace(
            r,
            inits=each(r.inits),
            summands=each(r.summands),
            quantized_loads=each(r.quantized_loads),
        )
        for r in stage.reductions
    )
    bounds: dict[str, Any] = {x: each(getattr(stage, x)) for x in ("bounds", "summand_bounds")}
    return replace(stage, writes=tuple(writes), reductions=reductions, **bounds)


def without_redundant_masks(stage: Stage) -> Stage:
    """Those that hold at every point within its bounds. A scatter's say what it must not touch."""
    if any(write.guard is not ALWAYS for write in stage.writes):
        return stage
    exact = stage.summand_bounds
    if not all(ops.monoids_of(reduction.body) for reduction in stage.reductions):
        exact = ()
    true = {
        mask: ALWAYS
        for mask, bound in masks_in(stage.nodes).items()
        if bound in exact or any((bound - own).lo >= 0 for own in stage.bounds)
    }
    return stage.substitute(true) if true else stage
