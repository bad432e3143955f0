"""A counted loop's body, vectorized over all its iterations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from tensorweld.analysis.loops import loop_info
from tensorweld.analysis.scalar_evolution import AddRec
from tensorweld.ir import ops
from tensorweld.ir.location import located
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.walk import topological
from tensorweld.rewrites.batching import nested  # noqa: F401  (it registers batched forms)
from tensorweld.rewrites.batching.batch import (
    Batch,
    Operand,
    UnbatchableError,
    materialized,
    reshaped,
)
from tensorweld.rewrites.batching.budget import fits, largest
from tensorweld.rewrites.batching.carry_updates import Updates
from tensorweld.rewrites.batching.vmap import batch_node


class VectorizedLoop:
    """Member t of each batch is iteration t of a loop whose trip count is known."""

    def __init__(self, loop: ops.While) -> None:
        self._info = loop_info(loop)
        self._affine = self._info.scev.modular
        self._inputs, self._nexts = loop.inputs, loop.body.results
        self._outside = set(self._inputs)
        self._largest = largest([*self._inputs, *loop.body.nodes])
        self.count = self._info.trip_count or 0

    def values(
        self, roots: Sequence[Value], updates: Updates | None = None, may_reverse: bool = False
    ) -> list[Operand]:
        """The roots, outside the loop.

        They may read induction variables, the carries that the updates start from, and carries that
        hand an independent value to the next iteration. With `may_reverse`, member 0 is the last
        iteration if most blocks then run forwards.
        """
        updates = updates or {}
        nodes = self._needed(roots, updates)
        backwards = may_reverse and self._direction(nodes) < 0
        known: dict[Node, Any] = {}
        for node in nodes:
            with located(node.location):
                if isinstance(node, Value) and node in self._affine:
                    known[node] = self._counting(self._affine[node], node, backwards)
                elif isinstance(node, Parameter):
                    known[node] = self._parameter(node, backwards)
                elif update := updates.get(node):
                    before, *inputs = (known[x] for x in update.inputs)
                    if not before.size:
                        raise UnbatchableError
                    known[node] = update.apply(self.count, before, *inputs)
                else:
                    known[node] = batch_node(node, [known[x] for x in node.operands], self.count)
        return [known[root] for root in roots]

    def within_budget(self, values: Sequence[Value], native: bool) -> bool:
        return fits(topological(values, self._outside), self._largest, self.count, native)

    def _counting(self, terms: AddRec, like: Value, backwards: bool) -> Operand:
        if not terms.step:
            return ops.splat(terms.start, like.type)
        terms = AddRec(terms.at(self.count - 1), -terms.step) if backwards else terms
        return Batch.counting(terms.wrapped(like.dtype), self.count, like.type)

    def _parameter(self, param: Parameter, backwards: bool) -> Any:
        first, count = self._inputs[param.index], self.count
        if param in self._info.invariant:
            return first
        if param.index in self._info.steps:
            (step,) = self.values([self._info.steps[param.index]])
            iteration = self._counting(AddRec(0, 1), param, backwards)
            grown = batch_node(param * param, [iteration, step], count)
            return batch_node(param + param, [grown, first], count)
        if (handed := self._nexts[param.index]) in self._info.independent:
            later = ops.slice_axis(materialized(self.values([handed])[0], count), 0, 0, count - 1)
            return Batch.of(ops.concat([reshaped(first, (1, *first.shape)), later], 0))
        return first

    def _needed(self, roots: Sequence[Value], updates: Updates) -> list[Node]:
        """The nodes to batch, operands first. An affine integer needs none of its operands."""
        needed: set[Node] = set()
        pending: list[Node] = list(roots)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                if node not in self._affine:
                    pending += updates[node].inputs if node in updates else node.operands
        return sorted(needed, key=lambda node: node.serial)

    def _direction(self, nodes: Iterable[Node]) -> int:
        """How many more blocks move forwards than backwards."""
        blocks = (n for n in nodes if isinstance(n, ops.DynamicSlice | ops.DynamicUpdateSlice))
        moves = (self._affine.get(start) for block in blocks for start in block.starts)
        return sum((move.step > 0) - (move.step < 0) for move in moves if move)
