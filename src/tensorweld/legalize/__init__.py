"""Lowers a graph to the ops that the back ends compile."""

from __future__ import annotations

import itertools

from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.legalize.legality import problem_with

__all__ = ["legalize", "resolve_calls"]


def legalize(graph: Graph, numerics: Numerics, has_routines: bool = True) -> Graph:
    """The same program in only the ops that a back end compiles.

    A complex parameter or result becomes a real tensor with a last axis of 2: the same bytes.
    """
    if not any(map(problem_with, itertools.chain(graph.main.params, graph.main.all_nodes()))):
        return graph
    from tensorweld.legalize import driver  # most programs never need the lowerings loaded

    return driver.lower_ops(graph, numerics, has_routines)


def resolve_calls(graph: Graph) -> Graph:
    """The same program with custom calls that the interpreter can run."""
    from tensorweld.legalize import driver

    return driver.lower_calls(graph)
