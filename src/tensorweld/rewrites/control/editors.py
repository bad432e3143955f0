"""Mutable copies of loops and branches, from which the edited op is rebuilt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import Case, Select, While, broadcast
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.context import RENAMED_FROM


class _Editor:
    """Regions over one set of parameters, each of which is bound to a value outside."""

    def __init__(self, params: Sequence[Parameter], values: Sequence[Value]) -> None:
        self.bindings: dict[Node, Value] = dict(zip(params, values))

    def capture(self, value: Value) -> Value:
        """A new parameter that is bound to this outer value."""
        (param,) = parameters([value.type])
        self.bindings[param] = value
        return param

    def hoist(self, values: Iterable[Value]) -> tuple[Value, ...]:
        """Inner values, computed outside the op from the parameters' bindings."""
        return substitute(list(values), self.bindings)

    def _close(
        self, carries: Sequence[Value], bodies: Sequence[Sequence[Value]]
    ) -> tuple[tuple[Value, ...], list[Region]]:
        """The distinct captures that are still read, and the closed regions."""
        read = set(topological(value for body in bodies for value in body)).difference(carries)
        captured = {param: value for param, value in self.bindings.items() if param in read}
        captures = tuple(dict.fromkeys(captured.values()))
        params = parameters(value.type for value in (*carries, *captures))
        param_of = dict(zip(captures, params[len(carries) :]))
        renamed: dict[Node, Value] = {old: param_of[value] for old, value in captured.items()}
        renamed |= zip(carries, params)
        regions = [Region(params, substitute(body, renamed)) for body in bodies]
        RENAMED_FROM.update(zip(regions, bodies))
        return captures, regions


class LoopEditor(_Editor):
    """A parameter is a carry while it has an entry in `nexts`, and a capture otherwise."""

    def __init__(self, loop: While) -> None:
        super().__init__(loop.body.params, loop.inputs)
        self.carries: tuple[Value, ...] = loop.body.params[: len(loop.inits)]
        """The original loop's carries."""
        self.nexts: dict[Value, Value] = dict(zip(self.carries, loop.body.results))
        (self.cond,) = loop.cond.inline(*loop.body.params)

    @property
    def roots(self) -> tuple[Value, ...]:
        return self.cond, *self.nexts.values()

    def replace(self, replacements: Mapping[Any, Value]) -> None:
        self.cond, *nexts = substitute(self.roots, replacements)
        self.nexts = dict(zip(self.nexts, nexts))

    def if_entered(self, value: Value, index: int) -> Value:
        """The value, or the carry's init if the trip count is zero."""
        (runs,) = self.hoist([self.cond])
        return Select(broadcast(runs, value.shape), value, self.bindings[self.carries[index]])

    def close(self) -> dict[Value, Value]:
        """Each parameter's exit value."""
        finals = {param: x for param, x in self.bindings.items() if isinstance(param, Value)}
        if self.nexts:
            carries = list(self.nexts)
            captures, (cond, body) = self._close(carries, [[self.cond], list(self.nexts.values())])
            loop = While(tuple(finals[param] for param in carries), captures, cond, body)
            finals |= zip(carries, loop.results)
        return finals

    def results(self, given: Mapping[int, Value] | None = None) -> list[Value]:
        """A value for each result of the original loop: the one given, or its exit value."""
        finals = self.close()
        return [(given or {}).get(i) or finals[param] for i, param in enumerate(self.carries)]


class BranchEditor(_Editor):
    def __init__(self, case: Case) -> None:
        params = case.branches[0].params
        super().__init__(params, case.captures)
        self.index = case.index
        self.branches = [list(branch.inline(*params)) for branch in case.branches]
        """Each branch's results."""

    @property
    def roots(self) -> tuple[Value, ...]:
        return tuple(value for branch in self.branches for value in branch)

    def replace(self, replacements: Mapping[Any, Value]) -> None:
        self.branches = [list(substitute(branch, replacements)) for branch in self.branches]

    def results(self, given: Mapping[int, Value] | None = None) -> list[Value]:
        """A value for each result. Those that are given leave the branches."""
        found, count = dict(given or {}), len(self.branches[0])
        if kept := [index for index in range(count) if index not in found]:
            captures, regions = self._close([], [[b[i] for i in kept] for b in self.branches])
            found |= zip(kept, Case(self.index, captures, tuple(regions)).results)
        return [found[index] for index in range(count)]


def editor_of(op: While | Case) -> LoopEditor | BranchEditor:
    return LoopEditor(op) if isinstance(op, While) else BranchEditor(op)


def parameter_readers(op: While | Case) -> Counter[int]:
    """How many of the regions read each parameter, by its index."""
    nodes = (node for region in op.regions for node in region.nodes)
    return Counter(node.index for node in nodes if isinstance(node, Parameter))


def has_redundant_captures(op: While | Case) -> bool:
    """Whether a capture is repeated, or read by no region."""
    count, readers = len(op.regions[0].params), parameter_readers(op)
    unread = any(not readers[index] for index in range(count - len(op.captures), count))
    return unread or len(set(op.captures)) < len(op.captures)
