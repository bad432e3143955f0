"""The inlining policy of `optimize`, whose output is a module with functions and calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tensorweld.frontends.stablehlo.portable import is_hint
from tensorweld.frontends.stablehlo.syntax import Function
from tensorweld.ir import ops
from tensorweld.ir.region import Region
from tensorweld.rewrites.costs import cost_of

DISABLE_OPTS = "enzymexla.disable_hlo_opts"
"""No rule touches a function that has this attribute."""

_NO_INLINE = (DISABLE_OPTS, "no_inline", "noinline", "execution_thread")
_FUNCTION_OVERHEAD = 2  # ops that a function has besides its body: itself and its return
_OP_BUDGET = 20_000  # ops after inlining
_MAX_GROWTH = 4
_PROFITABLE = 0.5  # of the work before


class InliningPlan(NamedTuple):
    no_inline: frozenset[str]
    """Functions with attributes that inlining would lose."""
    costly: frozenset[str]
    """Functions whose inlining would grow the module."""
    op_count: int
    may_inline_all: bool
    """Whether the module is small enough to optimize with the costly functions inlined too."""


def plan_inlining(functions: Mapping[str, Function]) -> InliningPlan:
    bodies = {
        name: [op.callee or "" for op, _ in function.body.walk()] if function.body else []
        for name, function in functions.items()
    }
    op_count = sum(len(body) + _FUNCTION_OVERHEAD for body in bodies.values())
    sites = Counter(callee for body in bodies.values() for callee in body)
    graph = {name: set(body).intersection(functions) for name, body in bodies.items()}
    try:
        callees_first = list(TopologicalSorter(graph).static_order())
    except CycleError:
        return InliningPlan(frozenset(functions), frozenset(), op_count, False)
    costly = set()
    inlined: dict[str, int] = {}
    compact: dict[str, int] = {}
    for name in callees_first:
        inlined[name] = sum(inlined.get(callee, 1) for callee in bodies[name])
        size = sum(compact.get(callee, 1) for callee in bodies[name])
        if sites[name] * size > sites[name] + size + _FUNCTION_OVERHEAD:
            costly.add(name)
        else:
            compact[name] = size
    may_inline_all = max(inlined.values(), default=0) <= max(_OP_BUDGET, _MAX_GROWTH * op_count)
    no_inline = frozenset(name for name, function in functions.items() if _is_no_inline(function))
    return InliningPlan(no_inline, frozenset(costly), op_count, may_inline_all)


def _is_no_inline(function: Function) -> bool:
    attributes = function.attributes
    annotations = (attributes[key].text for key in ("arg_attrs", "res_attrs") if key in attributes)
    sharded = any("sharding" in text for text in annotations)
    marked = any(name in _NO_INLINE or ("." in name and not is_hint(name)) for name in attributes)
    return sharded or marked


def saves_work(changes: Iterable[tuple[Region, Region]]) -> bool:
    """Whether the rules removed a loop, or at least half of the work."""
    for before, after in changes:
        old, new = (1 + cost_of(region.nodes).work for region in (before, after))
        if _loops(after) < _loops(before) or new <= _PROFITABLE * old:
            return True
    return False


def _loops(region: Region) -> int:
    return sum(isinstance(node, ops.While) for node in region.all_nodes())
