"""Finds the values that decide shapes, since every shape in a graph is static.

Most are arithmetic on constants and on other shapes. The rest depend on the call: the graph is then
specialized, and holds only for calls that give the same answers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological

_SMALL = 64

Oracle: TypeAlias = Callable[[Value], Array]
"""Gives a function of the graph's parameters as it is in the call that is being compiled for."""


class Varying(Exception):
    """A value that must be known differs among the trips of a loop."""

    def __init__(self, params: frozenset[Node]) -> None:
        self.params = params


class Folder:
    def __init__(self, params: Sequence[Parameter], oracle: Oracle) -> None:
        self._params, self._oracle = frozenset(params), oracle
        self._sources: dict[Node, frozenset[Node]] = {}
        self._arrays: dict[Node, Any] = {}

    def sources(self, value: Node) -> frozenset[Node]:
        """The parameters that a value depends on."""
        known = self._sources
        for node in topological([value], known):
            found: frozenset[Node] = frozenset([node] if isinstance(node, Parameter) else ())
            for operand in node.operands:
                if not known[operand] <= found:
                    found = found | known[operand] if found else known[operand]
            known[node] = found
        return known[value]

    def constant(self, value: Value) -> Array | None:
        """The value, if it is the same in every call."""
        return None if self.sources(value) else self.known(value)

    def known(self, value: Value) -> Array:
        if value.size == 0:
            return np.zeros(value.shape, value.dtype.numpy)
        if varying := self.sources(value) - self._params:
            raise Varying(varying)
        pending = topological([value], self._arrays)
        if any(self.sources(node) and not _is_shape_arithmetic(node) for node in pending):
            self._arrays[value] = self._oracle(value)
            pending = []
        with np.errstate(all="ignore"):
            for node in pending:
                self._arrays[node] = self._evaluate(node, self._arrays)
        array: Array = self._arrays[value]
        return array

    def _evaluate(self, node: Node, arrays: Mapping[Node, Any]) -> Any:
        if isinstance(node, Parameter):
            return self._oracle(node)
        assert isinstance(node, Value | MultiOp)
        result = node.evaluate(*[arrays[operand] for operand in node.operands])
        return np.asarray(result) if isinstance(node, Value) else result


def _is_shape_arithmetic(node: Node) -> bool:
    """Through these, a graph is specialized on the inputs themselves.

    Behind any other op lies data, of which many values give the same answer.
    """
    return isinstance(node, Value) and node.size <= _SMALL
