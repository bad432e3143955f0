"""Which calls to keep in a module that is printed again."""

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

OPTS_OUT = "enzymexla.disable_hlo_opts"
"""No rule touches a function that has this attribute."""

_MARKS = (OPTS_OUT, "no_inline", "noinline", "execution_thread")
_FRAME = 2  # ops that a function has besides its body: itself and its return
_ALWAYS_TRIED = 20_000  # ops after inlining
_TRIED_GROWTH = 4
_WORTHWHILE = 0.5  # of the work before


class Calls(NamedTuple):
    fixed: frozenset[str]
    """Functions that say something which inlining would lose."""
    costly: frozenset[str]
    """Functions whose copies would have more ops than they and their calls."""
    op_count: int
    worth_trying: bool
    """Whether the module is small enough to optimize with the costly functions inlined too."""


def survey(functions: Mapping[str, Function]) -> Calls:
    bodies = {
        name: [op.callee or "" for op, _ in function.body.walk()] if function.body else []
        for name, function in functions.items()
    }
    op_count = sum(len(body) + _FRAME for body in bodies.values())
    sites = Counter(callee for body in bodies.values() for callee in body)
    graph = {name: set(body).intersection(functions) for name, body in bodies.items()}
    try:
        callees_first = list(TopologicalSorter(graph).static_order())
    except CycleError:
        return Calls(frozenset(functions), frozenset(), op_count, False)
    costly = set()
    inlined: dict[str, int] = {}
    compact: dict[str, int] = {}
    for name in callees_first:
        inlined[name] = sum(inlined.get(callee, 1) for callee in bodies[name])
        size = sum(compact.get(callee, 1) for callee in bodies[name])
        if sites[name] * size > sites[name] + size + _FRAME:
            costly.add(name)
        else:
            compact[name] = size
    worth_trying = max(inlined.values(), default=0) <= max(_ALWAYS_TRIED, _TRIED_GROWTH * op_count)
    fixed = frozenset(name for name, function in functions.items() if _must_stay(function))
    return Calls(fixed, frozenset(costly), op_count, worth_trying)


def _must_stay(function: Function) -> bool:
    attributes = function.attributes
    annotations = (attributes[key].text for key in ("arg_attrs", "res_attrs") if key in attributes)
    sharded = any("sharding" in text for text in annotations)
    marked = any(name in _MARKS or ("." in name and not is_hint(name)) for name in attributes)
    return sharded or marked


def saves_work(changes: Iterable[tuple[Region, Region]]) -> bool:
    """Whether the rules removed a loop, or at least half of the work."""
    for before, after in changes:
        old, new = (1 + cost_of(region.nodes).work for region in (before, after))
        if _loops(after) < _loops(before) or new <= _WORTHWHILE * old:
            return True
    return False


def _loops(region: Region) -> int:
    return sum(isinstance(node, ops.While) for node in region.all_nodes())
