"""Specializing a graph on the values of parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from numpy.typing import ArrayLike

from tensorweld.frontends.arguments import as_constant, checked_position
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region
from tensorweld.ir.types import ORDER
from tensorweld.ir.walk import substitute


def specialize(graph: Graph, values: Mapping[int, ArrayLike]) -> Graph:
    """The graph with these parameters as constants. They stay in its signature, unread."""
    if not values:
        return graph
    main = graph.main
    types = [type_ for type_ in main.param_types if type_ != ORDER]
    bound = {
        main.params[checked_position(at, len(types))]: ops.constant(as_constant(x, types[at], at))
        for at, x in values.items()
    }
    return replace(graph, main=Region(main.params, substitute(main.results, bound)))
