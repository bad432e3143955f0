"""Outlining: what repeats in a graph becomes a function, which the costly passes visit once.

Importers inline every call, so that a function's boundary can go where it costs nothing: a JAX
gradient's would store every residual. Repeated calls are found again here, as equal layers are.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorweld.fusion.anchors import Anchors, is_weight
from tensorweld.fusion.repeats import Repeat, find_repeats
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.walk import rebuild, substitute, topological


class _Site(NamedTuple):
    """An occurrence of a repeat, as a call."""

    span: range
    arguments: tuple[Any, ...]
    results: tuple[Any, ...]


class _Before:
    """The anchors before a position."""

    def __init__(self, anchors: Anchors, position: int) -> None:
        self._positions, self._position = anchors.positions, position

    def __contains__(self, node: Any) -> bool:
        return self._positions.get(node, self._position) < self._position


def outline(main: Region, machine: Machine, shares_bodies: bool = True) -> Region:
    """Without `shares_bodies` each call has a function of its own, which keeps its locations."""
    anchors, least_saved = Anchors(main, machine), machine.thresholds.outlined_ops
    calls: dict[int, tuple[_Site, Region]] = {}
    for repeat in find_repeats(anchors.items(), machine.thresholds.function_ops, least_saved):
        for body, sites in _functions(main, anchors, repeat).items():
            is_worth_it = (len(sites) - 1) * len(body.nodes) >= least_saved
            if is_worth_it and should_run(OptKind.OUTLINE, sites[0].results[-1]):
                for site in sites:
                    calls[site.span.start] = site, body if shares_bodies else _Formals().body(site)
    return _with_calls(main, [calls[at] for at in sorted(calls)]) if calls else main


def _functions(main: Region, anchors: Anchors, repeat: Repeat) -> dict[Region, list[_Site]]:
    """Nodes are interned, so occurrences have one body just if they compute the same."""
    returned, inputs = set(main.results), []
    for span in repeat:
        before = _Before(anchors, span.start)
        nodes = topological(anchors.values[span.start : span.stop], before)
        operands = dict.fromkeys(x for node in nodes for x in node.operands)
        inputs.append([x for x in operands if x in before or type(x) is Parameter or is_weight(x)])
    counts = Counter(itertools.chain(*inputs))
    formals, found = _Formals(), defaultdict(list)
    for span, read in zip(repeat, inputs):
        own = anchors.values[span.start : span.stop]
        site = _Site(
            span,
            tuple(x for x in read if counts[x] < len(repeat) or not is_weight(x)),
            tuple(x for x in own if x in returned or anchors.is_read_after(x, span.stop)),
        )
        found[formals.body(site)].append(site)
    return found


class _Formals:
    """Formal parameters. A weight's is a weight too, so that it is still prepacked."""

    def __init__(self) -> None:
        self._scope = object()
        self._weights: dict[Parameter, Any] = {}

    def body(self, site: _Site) -> Region:
        params = tuple(itertools.starmap(self._formal, enumerate(site.arguments)))
        return Region(params, substitute(site.results, dict(zip(site.arguments, params))))

    def _formal(self, index: int, argument: Any) -> Any:
        param = Parameter(self._scope, index, argument.type)
        if not is_weight(argument):
            return param
        formal = ops.Outlined(f"argument {param.serial}", argument.literal)
        return self._weights.setdefault(param, formal)


def _with_calls(main: Region, calls: Iterable[tuple[_Site, Region]]) -> Region:
    new: dict[Node, Any] = {}

    def rebuilt(roots: Sequence[Value]) -> tuple[Value, ...]:
        for node in topological(roots, new):
            with located(node.location):
                new[node] = rebuild(node, [new[x] for x in node.operands])
        return tuple(new[root] for root in roots)

    for site, body in calls:
        arguments = rebuilt(site.arguments)
        with located(site.results[-1].location):
            new.update(zip(site.results, ops.Invoke(arguments, body).results))
    return Region(main.params, rebuilt(main.results))
