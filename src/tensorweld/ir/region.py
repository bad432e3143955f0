"""Regions: closed graphs with parameters, and the interpreter that runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.types import Array, DType, TensorType, scalar_type
from tensorweld.ir.walk import substitute, topological, transform


def parameters(types: Iterable[TensorType]) -> tuple[Parameter, ...]:
    """Parameters for a new region, distinct from those of every other."""
    scope = object()
    return tuple(Parameter(scope, index, type_) for index, type_ in enumerate(types))


def scalar_parameters(dtypes: Iterable[DType]) -> tuple[Parameter, ...]:
    """Parameters for a combiner or comparator. They are shared, so equal bodies are equal."""
    return tuple(Parameter(None, index, scalar_type(dtype)) for index, dtype in enumerate(dtypes))


@dataclass(frozen=True, repr=False)
class Region:
    """A function of its parameters alone: whatever it needs from outside is passed in."""

    params: tuple[Parameter, ...]
    results: tuple[Value, ...]

    @staticmethod
    def of(params: Sequence[Parameter], body: Callable[..., Value | Iterable[Value]]) -> Region:
        results = body(*params)
        return Region(tuple(params), (results,) if isinstance(results, Value) else tuple(results))

    def __repr__(self) -> str:
        return f"Region({list(self.param_types)} -> {list(self.result_types)})"

    @property
    def param_types(self) -> tuple[TensorType, ...]:
        return tuple(param.type for param in self.params)

    @property
    def result_types(self) -> tuple[TensorType, ...]:
        return tuple(result.type for result in self.results)

    @cached_property
    def nodes(self) -> list[Node]:
        """The live nodes, operands first."""
        return topological(self.results)

    def all_nodes(self) -> Iterator[Node]:
        """The live nodes of this region and of those nested in it."""
        pending = [self]
        while pending:
            for node in pending.pop().nodes:
                pending += node.regions
                yield node

    def inline(self, *arguments: Value) -> tuple[Value, ...]:
        """The results, as a graph over these values."""
        return substitute(self.results, dict(zip(self.params, arguments, strict=True)))

    def transform(self, visit: Callable[[Any], Node | None]) -> Region:
        """`walk.transform` on this region and those nested in it, innermost first."""

        def visit_nested(node: Node) -> Node:
            if node.regions:
                node = node.with_regions([region.transform(visit) for region in node.regions])
            return visit(node) or node

        return Region(self.params, transform(self.results, visit_nested))

    @cached_property
    def _last_uses(self) -> list[list[Node]]:
        last = {operand: at for at, node in enumerate(self.nodes) for operand in node.operands}
        kept = set(self.results)
        dying: list[list[Node]] = [[] for _ in self.nodes]
        for operand, at in last.items():
            if operand not in kept:
                dying[at].append(operand)
        return dying

    def evaluate(self, *arguments: Array) -> list[Array]:
        """Interpret the region with NumPy."""
        values: dict[Node, Any] = dict(zip(self.params, arguments, strict=True))
        with np.errstate(all="ignore"):
            for node, dying in zip(self.nodes, self._last_uses):
                if node not in values:
                    assert isinstance(node, Value | MultiOp)
                    result = node.evaluate(*[values[operand] for operand in node.operands])
                    values[node] = np.asarray(result) if isinstance(node, Value) else result
                for operand in dying:
                    del values[operand]
        return [values[result] for result in self.results]
