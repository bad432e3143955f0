"""Inlines the calls of outlined functions whose boundary turns out to be in the rules' way.

The rules carry constants and views down a graph, and slices up it. A call would stop them, and have
a broadcast stored, or all rows computed where few are read.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from tensorweld.ir import ops
from tensorweld.ir.node import Forward, Node, Parameter, Value
from tensorweld.ir.region import Region
from tensorweld.ir.walk import substitute, transform, users_of
from tensorweld.rewrites.costs import computes

_Partial = ops.Slice | ops.DynamicSlice | ops.Gather
_Structured = ops.Splat | ops.Iota | ops.Undefined | ops.View | ops.Pad | ops.Prefix


def without_obstructing_calls(main: Region, rewrite: Callable[[Region], Region]) -> Region:
    """`main` has been rewritten, and is again after each inlining.

    Mostly only the first or the last layer is in the way. If its neighbour then is, all will be.
    """
    main, is_peeled = _with_shared_views_inside(main, rewrite), False
    while True:
        users, returned = users_of(main.nodes), set(main.results)
        calls = [node for node in main.nodes if isinstance(node, ops.Invoke)]
        if not (found := {x for x in calls if _obstructs(x, users, returned)}):
            return main
        bodies = {call.body for call in found if is_peeled}
        is_inlined = [x in found or x.body in bodies for x in calls]
        main, is_peeled = rewrite(_changed(main, is_inlined, _inlined)), True


def _changed(main: Region, chosen: Iterable[Any], change: Callable[[Any, Any], Node]) -> Region:
    """`chosen` has an item for each call, in order, which is false if it stays as it is."""
    items = iter(chosen)

    def visit(node: Node) -> Node | None:
        item = isinstance(node, ops.Invoke) and next(items)
        return change(node, item) if item else None

    return Region(main.params, transform(main.results, visit))


def _inlined(call: ops.Invoke, _: bool) -> Node:
    return Forward(call.body.inline(*call.xs))


def _with_shared_views_inside(main: Region, rewrite: Callable[[Region], Region]) -> Region:
    """What all layers read, such as a mask, may have become a view or a splat."""
    calls = [node for node in main.nodes if isinstance(node, ops.Invoke)]
    counts = Counter(x for call in calls for x in call.xs)
    shared = {x for x, n in counts.items() if n > 1 and _is_structured(x)}
    positions = [[at for at, x in enumerate(call.xs) if x in shared] for call in calls]
    return rewrite(_changed(main, positions, _sunk)) if shared else main


def _sunk(call: ops.Invoke, positions: Sequence[int]) -> Node:
    passed = dict(zip(call.body.params, call.xs))
    inside = {}
    for at in positions:
        source = view = passed.pop(old := call.body.params[at])
        while isinstance(source, ops.View):
            source = source.x
        if isinstance(source, ops.Splat | ops.Iota):
            inside[old] = view
        else:  # Every call makes the same parameter, and so they still share a body.
            passed[new := Parameter(old.serial, at, source.type)] = source
            (inside[old],) = substitute([view], {source: new})
    body = Region(tuple(passed), substitute(call.body.results, inside))
    return ops.Invoke(tuple(passed.values()), body)


def _obstructs(
    call: ops.Invoke, users: Mapping[Node, Sequence[Node]], returned: Container[Value]
) -> bool:
    inside = users_of(call.body.nodes)

    def is_wasted(outer: Value, inner: Value) -> bool:
        readers = [(outer, x) for x in users[outer] if x is not call]
        return _reads_little(outer, [*readers, *((inner, x) for x in inside.get(inner, ()))])

    for x, param in zip(call.xs, call.body.params):
        is_private = x.operands and x not in returned and param not in call.body.results
        if _is_structured(x) or (is_private and is_wasted(x, param)):
            return True
    return any(
        result not in users or _is_structured(inner) or is_wasted(result, inner)
        for result, inner in zip(call.results, call.body.results)
        if result not in returned
    )


def _is_structured(x: Value) -> bool:
    """Whether its readers would not have loaded it from a buffer of its own."""
    while isinstance(x, ops.Reshape) or (
        isinstance(x, ops.View) and x.size == x.x.size and computes(x.x)
    ):
        x = x.x
    return isinstance(x, _Structured)


def _reads_little(value: Value, uses: Sequence[tuple[Value, Node]]) -> bool:
    """Each use is a name for the value, inside the function or outside, and an op that reads it."""
    parts = [op.size for x, op in uses if isinstance(op, _Partial) and op.x is x]
    return len(parts) == len(uses) and 2 * sum(parts) <= value.size
