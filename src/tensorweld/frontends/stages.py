"""A program whose shapes depend on data, as a chain of graphs.

Each graph but the last answers a question. It also hands on what it computed on the way, so what
comes before a question is compiled once and run once, whatever the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops import Seed
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import Array
from tensorweld.ir.walk import substitute, topological


class Stage(NamedTuple):
    region: Region
    operands: tuple[int, ...]
    """Positions among the program's arguments, which the results of earlier stages follow."""


Ask = Callable[[Stage], Array]
"""Runs a stage on the call that is being compiled for, and gives its first result."""


class Stages:
    def __init__(self, params: Sequence[Parameter], varies: Callable[[Node], object]) -> None:
        """`varies` tells whether a node depends on the parameters."""
        self._params, self._varies = tuple(params), varies
        self._positions: dict[Node, int] = {param: at for at, param in enumerate(params)}
        self._count = len(params)

    def question(self, value: Value, live: Iterable[Value]) -> Stage:
        """`live` are the values that later stages may read. To leave one out only costs time."""
        computed = set(filter(self._varies, topological([value], self._positions)))

        def is_computed(node: Node) -> bool:
            maker = node.op if isinstance(node, Result) else node
            return maker in computed and node not in self._positions

        roots = [*live, Seed()]  # A call has one seed, so the stage that gets it hands it on.
        later = topological(roots, {*computed, *self._positions})
        read = (*roots, *(operand for node in later for operand in node.inputs))
        results = tuple(dict.fromkeys([value, *filter(is_computed, read)]))
        stage = self._stage((), results)
        for at, result in enumerate(results, self._count):
            self._positions.setdefault(result, at)
        self._count += len(results)
        return stage

    def last(self, results: Sequence[Value]) -> Stage:
        """Its first parameters are the program's."""
        if len(self._positions) == len(self._params):
            return Stage(Region(self._params, tuple(results)), tuple(range(len(self._params))))
        return self._stage(self._params, results)

    def _stage(self, leading: Sequence[Value], results: Sequence[Value]) -> Stage:
        nodes = topological(results, self._positions)
        read = (*leading, *(operand for node in nodes for operand in node.inputs), *results)
        given = list(dict.fromkeys(x for x in read if x in self._positions))
        own = parameters(x.type for x in given)
        region = Region(own, substitute(results, dict(zip(given, own))))
        return Stage(region, tuple(self._positions[x] for x in given))
