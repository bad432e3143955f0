"""The one loop that Loop and Scan are made of.

It is a `While` if every trip has the same shapes, and is unrolled if they have not.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.folding import Varying
from tensorweld.frontends.onnx.items import Bounded, Item, leaves, types_of, with_leaves
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import closed
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import I64, TensorType

MOST_UNROLLED = 10_000
_SPARE_BYTES = 1 << 24

Step = Callable[[Value, Sequence[Item]], Sequence[Item]]
"""From the counter and the carries to the condition, the carries and the rows."""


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
        firsts = ops.scalar(0, I64), self.condition, *leaves(self.carries)
        params = parameters(first.type for first in firsts)
        try:
            return self._as_while(firsts, params)
        except ShapeError:
            pass  # If the model is at fault, the trip that it fails on says so.
        except Varying as varying:
            if varying.params.isdisjoint(params):
                raise
        return None

    def _trip(
        self, counter: Value, given: Sequence[Item]
    ) -> tuple[Value, tuple[Item, ...], list[Value]]:
        counters = self.op.scope.importer.counters
        counters.append(counter)
        try:
            condition, *rest = self.op.sized(tuple(self.step(counter, given)))
        finally:
            counters.pop()
        carries, rows = rest[: len(self.carries)], rest[len(self.carries) :]
        is_flag = isinstance(condition, Value) and condition.dtype.is_bool
        self.op.require(is_flag, "the body's first output must be a boolean")
        self.op.require(all(isinstance(row, Value) for row in rows), "it can stack only tensors")
        return ops.reshape(condition, ()), tuple(carries), rows

    def _as_while(self, firsts: Sequence[Value], params: Sequence[Parameter]) -> list[Item]:
        op, (counter, going, *held) = self.op, params
        with op.scope.importer.folder.counting(counter, self.limit):
            condition, carries, rows = self._trip(counter, with_leaves(self.carries, held))
        op.require(types_of(carries) == types_of(self.carries), "the carries change shape")
        runs_out = self.limit is not None and all(
            op.constant(flag) for flag in (self.condition, condition)
        )

        def loop(limit: Value | None, stacks: Sequence[Value]) -> tuple[Value, ...]:
            places = parameters(stack.type for stack in stacks)
            filled = [
                ops.dynamic_update_index(stack, counter, row) for stack, row in zip(places, rows)
            ]
            body = counter + 1, condition, *leaves(carries), *filled
            test = going if limit is None else counter < limit
            test = test if runs_out or limit is None else test & going
            captures, regions = closed(op, (*params, *places), [test], body)
            return ops.While((*firsts, *stacks), captures, *regions).results

        if not rows:
            return list(with_leaves(self.carries, loop(self.limit, [])[2:]))
        room = None if self.limit is None else max(int(op.known(self.limit)), 0)
        is_exact = runs_out
        row_bytes = sum(row.type.nbytes for row in rows)
        if room is None or (not runs_out and room * row_bytes > _SPARE_BYTES):
            # The loop runs once without its rows, to count them.
            room, is_exact = int(op.known(loop(self.limit, [])[0])), True
        stacks = [ops.full((room, *row.shape), 0, row.dtype) for row in rows]
        if room == 0:
            return [*self.carries, *stacks]
        count, _, *results = loop(ops.scalar(room, I64), stacks)
        stacked = [x if is_exact else Bounded(x, count) for x in results[len(held) :]]
        return [*with_leaves(self.carries, results), *stacked]

    def _unrolled(self) -> list[Item]:
        op, condition, carries = self.op, self.condition, self.carries
        trips: list[list[Value]] = []
        for trip in itertools.count() if self.limit is None else range(int(op.known(self.limit))):
            if not op.known(condition, [*leaves(carries), *(trips[-1] if trips else ())]):
                break
            if trip == MOST_UNROLLED:
                problem = f"is unrolled, up to a limit of {MOST_UNROLLED:,} trips"
                raise op.unsupported(f"a loop whose shapes change from trip to trip {problem}")
            condition, carries, rows = self._trip(ops.scalar(trip, I64), carries)
            trips.append([ops.reshape(row, (1, *row.shape)) for row in rows])
        if not trips:
            return [*carries, *(ops.full((0, *t.shape), 0, t.dtype) for t in self.row_types())]
        return [*carries, *(ops.concat(column, 0) for column in zip(*trips))]
