"""Splits a graph into what computes, and what only makes views and sizes of the results.

The second part moves no data. It stays with PyTorch, so that outputs alias each other and the
inputs as they do in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorweld.frontends.torch.ops.views import viewed

aten = torch.ops.aten


def _is_metadata(node: Any) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    return node.op == "call_function" and (not is_tensor or viewed(node) is not None)


class Split:
    def __init__(self, module: Any) -> None:
        self._graph = graph = module.graph
        self.placeholders = graph.find_nodes(op="placeholder")
        self.mutations = graph.find_nodes(op="call_function", target=aten.copy_.default)
        """Each writes an input. AOTAutograd puts them last."""
        self._kept = set(graph.output_node().all_input_nodes)
        for node in reversed(graph.nodes):
            if node in self._kept and _is_metadata(node):
                self._kept.update(node.all_input_nodes)
        given = {*self.placeholders, *self.mutations}
        kept = (node for node in graph.nodes if node in self._kept and node not in given)
        self.results = [node for node in kept if not _is_metadata(node)]

    def epilogue(self) -> Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]:
        """Gives the outputs, from the inputs and the results."""
        graph = torch.fx.Graph()
        lists = {"inputs": self.placeholders, "results": self.results}
        sources = {name: graph.placeholder(name) for name in lists}
        written = [node.args[0] for node in self.mutations if node in self._kept]
        copies = {
            node: graph.call_function(operator.getitem, (sources[name], at))
            for name, nodes in lists.items()
            for at, node in enumerate(nodes)
            if node in self._kept or node in written
        }
        copies |= {node: copies.get(node.args[0]) for node in self.mutations}
        for node in self._graph.nodes:
            if node in self._kept and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(torch.fx.map_arg(self._graph.output_node().args[0], copies.__getitem__))
        forward: Callable[..., Sequence[Any]] = torch.fx.GraphModule({}, graph).forward
        return forward
