"""Length masks in a stage's expressions: what they guard, and what stands in their place past them.

A mask is a test `bound >= 0`, where the bound is `last - axis` and is known only at run time. One
whose fill is `Undefined` is a *hint*: it changes no value that matters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensorweld.ir import ops
from tensorweld.ir.index import Index, Within
from tensorweld.ir.kernel import ALWAYS, Reduction, Stage
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.reductions import neutral_element
from tensorweld.ir.scalars import Substitution, new_variable
from tensorweld.ir.types import BOOL
from tensorweld.ir.walk import substitute, topological

Bounds = tuple[Index, ...]
_NEVER = ops.scalar(False, BOOL)


def bound_of(mask: Node) -> Index | None:
    if not isinstance(mask, Within) or mask.high != mask.x.hi:
        return None
    terms = mask.x.parts[0]
    falls = all(factor < 0 for term, factor in terms.items() if term.symbols)
    return mask.x - mask.low if falls and not all(term.symbols for term in terms) else None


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


def _fills(x: Value) -> dict[Value, Value]:
    """For each mask, the constant that x is where the mask is false."""
    if isinstance(x, ops.Convert):
        fills = _fills(x.x).items()
        return {mask: _converted(x, fill) for mask, fill in fills}
    if not isinstance(x, ops.Select) or not bound_of(x.condition):
        return {}
    inner, fill = _fills(x.if_true), x.if_false
    if isinstance(fill, ops.Undefined):  # The hint goes, and so leaves what is inside it.
        return {x.condition: fill} | inner
    return {mask: fill for mask in inner if inner[mask] is fill} | {x.condition: fill}


def _converted(op: ops.Convert, fill: Value) -> Value:
    if isinstance(fill, ops.Splat):
        return ops.constant(op.evaluate(fill.evaluate()))
    return ops.Undefined(op.type) if isinstance(fill, ops.Undefined) else op.replace(x=fill)


def _common(groups: Sequence[Sequence[Value]]) -> list[Value]:
    return [x for x in groups[0] if all(x in group for group in groups)] if groups else []


def _masks_to(x: Value, *fills: Value) -> list[Value]:
    return [mask for mask, fill in _fills(x).items() if fill in fills]


def _neutralizing(reduction: Reduction) -> list[Value]:
    if not (monoids := ops.monoids_of(reduction.body)):
        return [x for x in masks_in(topological(reduction.summands)) if _is_idle(reduction, x)]
    groups = []
    for summand, monoid, init in zip(reduction.summands, monoids, reduction.inits):
        neutral, zero = neutral_element(monoid, summand.dtype), ops.scalar(0, summand.dtype)
        if monoid is not ops.Add or init is not zero:
            groups.append(_masks_to(summand, neutral))
        elif isinstance(summand, ops.Mul):  # a sum from +0 is never -0, so either zero is neutral
            groups += [_masks_to(x, zero) for x in summand.inputs]
        else:
            groups.append(_masks_to(summand, zero, neutral))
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
    return tuple(x for x in bounds if x.symbols and x.symbols <= reduced and stage.is_monotonic(x))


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
    hints = [
        x
        for x in topological([*stage.nodes, *stage.all_bounds])  # A count may be read through one.
        if isinstance(x, ops.Select) and isinstance(x.if_false, ops.Undefined)
    ]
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
