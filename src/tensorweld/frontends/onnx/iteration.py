"""The loop that both Loop and Scan are lowered to.

It is a `While` if every trip has the same shapes, and is unrolled if they have not.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from tensorweld.errors import ShapeError
from tensorweld.frontends.dynamic.context import Scope
from tensorweld.frontends.onnx.items import Item, leaves, types_of, with_leaves
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import close_regions
from tensorweld.ir import dims, ops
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
        counting = None if self.limit is None else (params[0], self.limit)
        with self.op.context.scope(params, counter=counting) as scope:
            try:
                trip = self._trip(params[0], with_leaves(self.carries, params[2:]))
            except ShapeError:
                return None  # If the model is at fault, the trip that it fails on says so.
            except dims.Undecidable as error:
                if scope.caused(error):
                    return None
                raise
        sizes = dims.dims_in(tuple(row.shape for row in trip[2]))
        rows_vary = any(x in scope.bindings for size in sizes for x in dims.symbols_in(size))
        if rows_vary or types_of(trip[1]) != types_of(self.carries):
            return None
        return self._as_while(inits, params, scope, *trip)

    def _trip(
        self, counter: Value, given: Sequence[Item]
    ) -> tuple[Value, tuple[Item, ...], list[Value]]:
        counters = self.op.scope.importer.counters
        counters.append(counter)
        try:
            condition, *rest = self.step(counter, given)
        finally:
            counters.pop()
        carries, rows = rest[: len(self.carries)], rest[len(self.carries) :]
        is_flag = isinstance(condition, Value) and condition.dtype.is_bool
        self.op.require(is_flag, "the body's first output must be a boolean")
        self.op.require(all(isinstance(row, Value) for row in rows), "it can stack only tensors")
        return ops.reshape(cast(Value, condition), ()), tuple(carries), cast(list[Value], rows)

    def _as_while(
        self,
        inits: Sequence[Value],
        params: Sequence[Parameter],
        scope: Scope,
        condition: Value,
        carries: Sequence[Item],
        rows: Sequence[Value],
    ) -> list[Item]:
        op, (counter, continues, *carried) = self.op, params
        is_counted = self.limit is not None and all(
            op.constant(flag) for flag in (self.condition, condition)
        )

        def loop(limit: Value | None, stacks: Sequence[Value]) -> tuple[Value, ...]:
            stack_params = parameters(stack.type for stack in stacks)
            filled = [
                ops.dynamic_update_index(stack, counter, row)
                for stack, row in zip(stack_params, rows)
            ]
            body = scope.bind(counter + 1), condition, *leaves(carries), *filled
            test = continues if limit is None else counter < limit
            test = test if is_counted or limit is None else test & continues
            captures, regions = close_regions(op, (*params, *stack_params), [test], body)
            return ops.While((*inits, *stacks), captures, *regions).results

        if not rows:
            return list(with_leaves(self.carries, loop(self.limit, [])[2:]))
        capacity = None if self.limit is None else dims.maximum(op.context.sizes(self.limit)[0], 0)
        is_exact = is_counted
        row_bytes = sum(row.type.nbytes for row in rows)
        if capacity is None or (not is_counted and capacity * row_bytes > _MAX_SLACK_BYTES):
            # The loop runs once without its rows, to count them.
            (capacity,), is_exact = op.context.sizes(loop(self.limit, [])[0]), True
        stacks = [ops.full((capacity, *row.shape), 0, row.dtype) for row in rows]
        if capacity == 0:
            return [*self.carries, *stacks]
        count, _, *results = loop(ops.scalar(capacity, I64), stacks)
        taken = capacity if is_exact else op.context.size_from(count, capacity)
        stacked = [ops.slice_axis(x, 0, 0, taken) for x in results[len(carried) :]]
        return [*with_leaves(self.carries, results), *stacked]

    def _unrolled(self) -> list[Item]:
        op, condition, carries = self.op, self.condition, self.carries
        trips: list[list[Value]] = []
        for trip in itertools.count() if self.limit is None else range(int(op.known(self.limit))):
            if not op.context.known(condition, [*leaves(carries), *(trips[-1] if trips else ())]):
                break
            if trip == MAX_UNROLLED:
                problem = f"is unrolled, up to a limit of {MAX_UNROLLED:,} trips"
                raise op.unsupported(f"a loop whose shapes change from trip to trip {problem}")
            condition, carries, rows = self._trip(ops.scalar(trip, I64), carries)
            trips.append([ops.reshape(row, (1, *row.shape)) for row in rows])
        if not trips:
            return [*carries, *(ops.full((0, *t.shape), 0, t.dtype) for t in self.row_types())]
        return [*carries, *(ops.concat(column, 0) for column in zip(*trips))]
