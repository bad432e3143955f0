"""Evaluates the values that decide shapes, since every shape in a graph is static.

Most are arithmetic on constants and on other shapes. The rest depend on the call: the graph is then
specialized, behind a guard on the value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from tensorweld.ir.node import MultiOp, Node, Parameter, Value
from tensorweld.ir.ops import Check, Compare, Seed
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological

_SMALL = 64
_MAX_TRIP_COUNT = 1 << 16

Resolver: TypeAlias = Callable[[Value, Sequence[Value]], Array]
"""Guards on a value and returns it. Its second argument is the `live` of `known`."""


class LoopVariant(Exception):
    """A value that must be known differs among the trips of a loop."""

    def __init__(self, params: frozenset[Node]) -> None:
        self.params = params


class SpeculativeGuard(Exception):
    """A branch that may not be taken needs a guard, on a value that may then be meaningless."""


class ConstantFolder:
    def __init__(self, params: Sequence[Parameter], resolve: Resolver) -> None:
        self._params, self._resolve = frozenset([*params, Seed()]), resolve
        self._sources: dict[Node, frozenset[Node]] = {}
        self._arrays: dict[Node, Any] = {}
        self._limits: dict[Node, Value | None] = {}
        self._speculates = False

    @contextmanager
    def speculating(self, condition: Value) -> Iterator[None]:
        """While both branches are imported, which may install no guard if the condition can."""
        outer = self._speculates
        self._speculates = outer or self.sources(condition) <= self._params
        try:
            yield
        finally:
            self._speculates = outer

    @contextmanager
    def counting(self, counter: Parameter, limit: Value | None) -> Iterator[None]:
        """While the body of a loop is imported."""
        self._limits[counter] = limit
        try:
            yield
        finally:
            del self._limits[counter]

    def sources(self, value: Node) -> frozenset[Node]:
        """The parameters, and the seed, that a value depends on."""
        known = self._sources
        for node in topological([value], known):
            found: frozenset[Node] = frozenset([node] if isinstance(node, Parameter | Seed) else ())
            for operand in node.operands:
                if not known[operand] <= found:
                    found = found | known[operand] if found else known[operand]
            known[node] = found
        return known[value]

    def constant(self, value: Value) -> Array | None:
        """The value, if it is the same in every call."""
        return None if self.sources(value) else self.known(value)

    def known(self, value: Value, live: Sequence[Value] = ()) -> Array:
        """`live` are values that will be read later, although no name in the model holds them."""
        if value.size == 0:
            return np.zeros(value.shape, value.dtype.numpy)
        if varying := self.sources(value) - self._params:
            raise LoopVariant(varying)
        pending = topological([value], self._arrays)
        if any(self.sources(node) and _is_data_dependent(node, value) for node in pending):
            self._arrays[value] = self._guard(value, live)
            pending = []
        for node in pending:
            self._arrays[node] = self._evaluate(node, self._arrays)
        array: Array = self._arrays[value]
        return array

    def per_iteration(self, *values: Value) -> list[list[Array]] | None:
        """The values in every trip of a loop, if all that varies in them is its counter."""
        varying = frozenset().union(*map(self.sources, values)) - self._params
        limit = self._limits.get(next(iter(varying))) if len(varying) == 1 else None
        if limit is None or not self.sources(limit) <= self._params:
            return None
        (counter,), count = varying, int(self.known(limit))
        moving = [node for node in topological(values) if counter in self.sources(node)]
        if count > _MAX_TRIP_COUNT or not all(map(_is_small, moving)):
            return None
        read = (*(x for node in moving for x in node.inputs), *values)
        fixed = [x for x in read if counter not in self.sources(x)]
        arrays: dict[Node, Any] = dict(zip(fixed, map(self.known, fixed)))
        trips = []
        for trip in range(count):
            for node in moving:
                if isinstance(node, Check):  # The loop may end before this trip.
                    arrays[node] = arrays[node.x]
                else:
                    arrays[node] = (
                        np.array(trip) if node is counter else self._evaluate(node, arrays)
                    )
            trips.append([arrays[value] for value in values])
        return trips

    def _guard(self, value: Value, live: Sequence[Value] = ()) -> Array:
        if self._speculates:
            raise SpeculativeGuard
        return self._resolve(value, live)

    def _evaluate(self, node: Node, arrays: Mapping[Node, Any]) -> Any:
        if isinstance(node, Parameter):
            return self._guard(node)
        assert isinstance(node, Value | MultiOp)
        with np.errstate(all="ignore"):
            result = node.evaluate(*[arrays[operand] for operand in node.operands])
        return np.asarray(result) if isinstance(node, Value) else result


def _is_small(node: Node) -> bool:
    return isinstance(node, Value) and node.size <= _SMALL


def _is_data_dependent(node: Node, wanted: Value) -> bool:
    """Whether to guard on the computed value, which many inputs are likely to share.

    For plain shape arithmetic, the guard is on the inputs themselves, and needs no graph break.
    """
    return (
        not _is_small(node)
        or node is Seed()
        or (wanted.dtype.is_bool and isinstance(node, Compare))
    )
