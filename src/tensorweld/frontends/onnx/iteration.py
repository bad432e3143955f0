"""The loop that both Loop and Scan are lowered to.

It is a `While` if every trip has the same shapes, and is unrolled if they have not.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.constant_folding import LoopVariant
from tensorweld.frontends.onnx.items import Bounded, Item, leaves, types_of, with_leaves
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import close_regions
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import I64, TensorType

MAX_UNROLLED = 10_000
_MAX_SLACK_BYTES = 1 << 24

Step = Callable[[Value, Sequence[Item]], Sequence[Item]]
"""From the counter and the carries to the condition, the carries and the scan outputs."""


@dataclass(frozen=True)
class Loop:
    op: Op
    step: Step
    limit: Value | None
    condition: Value
    carries: tuple[Item, ...]
    row_types: Callable[[], Sequence[TensorType]]
    """For a loop of no trips whose body does not fit its inputs."""

    def outputs(self) -> list[Item]:
        """The last carries, and then the rows of all trips, stacked."""
        return self.rolled() or self._unrolled()

    def rolled(self) -> list[Item] | None:
        """None unless every trip has the same shapes."""
        inits = ops.scalar(0, I64), self.condition, *leaves(self.carries)
        params = parameters(first.type for first in inits)
        try:
            return self._as_while(inits, params)
        except ShapeError:
            pass  # If the model is at fault, the trip that it fails on says so.
        except LoopVariant as varying:
            if varying.params.isdisjoint(params):
                raise
        return None

    def _trip(
        self, counter: Value, given: Sequence[Item]
    ) -> tuple[Value, tuple[Item, ...], list[Value]]:
        counters = self.op.scope.importer.counters
        counters.append(counter)
        try:
            condition, *rest = self.op.unpadded(tuple(self.step(counter, given)))
        finally:
            counters.pop()
        carries, rows = rest[: len(self.carries)], rest[len(self.carries) :]
        is_flag = isinstance(condition, Value) and condition.dtype.is_bool
        self.op.require(is_flag, "the body's first output must be a boolean")
        self.op.require(all(isinstance(row, Value) for row in rows), "it can stack only tensors")
        return ops.reshape(condition, ()), tuple(carries), rows

    def _as_while(self, inits: Sequence[Value], params: Sequence[Parameter]) -> list[Item]:
        op, (counter, continues, *carried) = self.op, params
        with op.scope.importer.folder.counting(counter, self.limit):
            condition, carries, rows = self._trip(counter, with_leaves(self.carries, carried))
        op.require(types_of(carries) == types_of(self.carries), "the carries change shape")
        is_counted = self.limit is not None and all(
            op.constant(flag) for flag in (self.condition, condition)
        )

        def loop(limit: Value | None, stacks: Sequence[Value]) -> tuple[Value, ...]:
            stack_params = parameters(stack.type for stack in stacks)
            filled = [
                ops.dynamic_update_index(stack, counter, row)
                for stack, row in zip(stack_params, rows)
            ]
            body = counter + 1, condition, *leaves(carries), *filled
            test = continues if limit is None else counter < limit
            test = test if is_counted or limit is None else test & continues
            captures, regions = close_regions(op, (*params, *stack_params), [test], body)
            return ops.While((*inits, *stacks), captures, *regions).results

        if not rows:
            return list(with_leaves(self.carries, loop(self.limit, [])[2:]))
        capacity = None if self.limit is None else max(int(op.known(self.limit)), 0)
        is_exact = is_counted
        row_bytes = sum(row.type.nbytes for row in rows)
        if capacity is None or (not is_counted and capacity * row_bytes > _MAX_SLACK_BYTES):
            # The loop runs once without its rows, to count them.
            capacity, is_exact = int(op.known(loop(self.limit, [])[0])), True
        stacks = [ops.full((capacity, *row.shape), 0, row.dtype) for row in rows]
        if capacity == 0:
            return [*self.carries, *stacks]
        count, _, *results = loop(ops.scalar(capacity, I64), stacks)
        stacked = [x if is_exact else Bounded(x, count) for x in results[len(carried) :]]
        return [*with_leaves(self.carries, results), *stacked]

    def _unrolled(self) -> list[Item]:
        op, condition, carries = self.op, self.condition, self.carries
        trips: list[list[Value]] = []
        for trip in itertools.count() if self.limit is None else range(int(op.known(self.limit))):
            if not op.known(condition, [*leaves(carries), *(trips[-1] if trips else ())]):
                break
            if trip == MAX_UNROLLED:
                problem = f"is unrolled, up to a limit of {MAX_UNROLLED:,} trips"
                raise op.unsupported(f"a loop whose shapes change from trip to trip {problem}")
            condition, carries, rows = self._trip(ops.scalar(trip, I64), carries)
            trips.append([ops.reshape(row, (1, *row.shape)) for row in rows])
        if not trips:
            return [*carries, *(ops.full((0, *t.shape), 0, t.dtype) for t in self.row_types())]
        return [*carries, *(ops.concat(column, 0) for column in zip(*trips))]
