"""Ops on several tensors at once drop those that nothing needs."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, scalar_parameters
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.rule import Replacement, rule


def _on_fewer(body: Region, params: Sequence[int], results: Sequence[Value]) -> Region:
    old = [body.params[at] for at in params]
    new = scalar_parameters(param.dtype for param in old)
    return Region(new, substitute(results, dict(zip(old, new))))


def _spread(op: ops.WithBody, kept: Sequence[int], results: Sequence[Value]) -> list[Value]:
    """A value for each of the op's results, though nothing reads those that were not kept."""
    found = dict(zip(kept, results))
    return [found.get(at) or ops.splat(0, type_) for at, type_ in enumerate(op.types)]


def _without_unused(op: ops.Combining, context: Context, *fields: str) -> Replacement:
    """Each of the `fields` has one operand for each result."""
    count, body = len(op.types), op.body
    needed: set[int] = set()
    pending = context.used_results(op) if count > 1 else None
    while pending:
        needed |= pending
        read = set(topological(body.results[at] for at in pending))
        pending = {at % count for at, param in enumerate(body.params) if param in read} - needed
    if len(needed) in (0, count):
        return None
    kept = sorted(needed)
    body = _on_fewer(body, kept + [count + at for at in kept], [body.results[at] for at in kept])
    operands = {name: tuple(getattr(op, name)[at] for at in kept) for name in fields}
    return _spread(op, kept, op.replace(body=body, **operands).results)


@rule(ops.Reduce, ops.ReduceWindow)
def reduce_unused_results(op: ops.Reduce | ops.ReduceWindow, context: Context) -> Replacement:
    """An operand goes if its result is not read, and no result that is read depends on it."""
    return _without_unused(op, context, "xs", "inits")


@rule(ops.Scatter, benefit=10)
def split_variadic_scatter_op(op: ops.Scatter, context: Context) -> Replacement:
    """A scatter of several tensors drops those whose results nothing needs."""
    return _without_unused(op, context, "xs", "updates")


@rule(ops.Sort)
def sort_simplify(op: ops.Sort, context: Context) -> Replacement:
    """Rows of one element are sorted, and an operand goes if it is neither a key nor read."""
    if op.xs[0].shape[op.axis] <= 1:
        return op.xs
    if len(op.xs) == 1 or (used := context.used_results(op)) is None:
        return None
    keys = {at // 2 for at, param in enumerate(op.body.params) if param in op.body.nodes}
    kept = sorted(keys | used)
    if len(kept) in (0, len(op.xs)):
        return None
    body = _on_fewer(op.body, [2 * at + side for at in kept for side in (0, 1)], op.body.results)
    return _spread(op, kept, ops.Sort(body, tuple(op.xs[at] for at in kept), op.axis).results)
