"""A program whose shapes depend on data, as a chain of subgraphs.

Each but the last computes the value of a guard. It also returns the live values that it computed,
so what precedes a graph break is compiled once and run once, whatever the guard's outcome.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops import Seed
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import Array
from tensorweld.ir.walk import substitute, topological


class Subgraph(NamedTuple):
    region: Region
    operands: tuple[int, ...]
    """Positions among the call's arrays: its arguments, then the results of earlier subgraphs."""


class Guards(Protocol):
    """The call that is being compiled for. The code will serve calls that give the same values."""

    @property
    def breaks_graph(self) -> bool:
        """If not, the last graph is the whole program, and repeats the subgraphs' work."""

    def argument(self, position: int) -> Array: ...

    def result(self, subgraph: Subgraph) -> Array:
        """Runs the subgraph on this call, and guards on its first result."""


class GraphBreaks:
    def __init__(self, params: Sequence[Parameter], varies: Callable[[Node], object]) -> None:
        """`varies` tells whether a node depends on the parameters."""
        self._params, self._varies = tuple(params), varies
        self._positions: dict[Node, int] = {param: at for at, param in enumerate(params)}
        self._count = len(params)

    def guard(self, value: Value, live: Iterable[Value], guards: Guards) -> Array:
        """The value in this call. To leave a value out of `live` only costs its recomputation."""
        if value in self._positions:
            return guards.argument(self._positions[value])
        computed = set(filter(self._varies, topological([value], self._positions)))

        def is_computed(node: Node) -> bool:
            producer = node.op if isinstance(node, Result) else node
            return producer in computed and node not in self._positions

        roots = [*live, Seed()]  # A call has one seed, so the subgraph that gets it passes it on.
        later = topological(roots, {*computed, *self._positions})
        read = (*roots, *(operand for node in later for operand in node.inputs))
        results = tuple(dict.fromkeys([value, *filter(is_computed, read)]))
        subgraph = self._subgraph((), results)
        self._positions.update(zip(results, range(self._count, self._count + len(results))))
        self._count += len(results)
        return guards.result(subgraph)

    def last(
        self, results: Sequence[Value], guards: Guards | None
    ) -> tuple[Region, tuple[int, ...] | None]:
        """The last subgraph, and its operands if it takes more than the program's parameters."""
        if self._count == len(self._params) or not (guards and guards.breaks_graph):
            return Region(self._params, tuple(results)), None
        return self._subgraph(self._params, results)

    def _subgraph(self, leading: Sequence[Value], results: Sequence[Value]) -> Subgraph:
        nodes = topological(results, self._positions)
        read = (*leading, *(operand for node in nodes for operand in node.inputs), *results)
        given = list(dict.fromkeys(x for x in read if x in self._positions))
        own = parameters(x.type for x in given)
        region = Region(own, substitute(results, dict(zip(given, own))))
        return Subgraph(region, tuple(self._positions[x] for x in given))
