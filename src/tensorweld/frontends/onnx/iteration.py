"""The loop that Loop, Scan and SequenceMap are lowered to.

It is a `While` if one import of the body serves every trip. If nothing bounds what it appends, it
is a `While` for each round of trips, with a graph break and more capacity in between. Failing that,
its first trips are peeled, and at last all are unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple, cast

from tensorweld.dataclass import dataclass
from tensorweld.errors import ShapeError
from tensorweld.frontends.dynamic.context import Scope
from tensorweld.frontends.onnx.carries import Carries, Growth, Place
from tensorweld.frontends.onnx.items import (
    Item,
    as_row,
    kinds_of,
    leaves,
    stacked_like,
    with_leaves,
)
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import close_regions
from tensorweld.ir import dims, ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import parameters
from tensorweld.ir.types import I64, TensorType

MAX_UNROLLED = 10_000
_MAX_PEELED = 2
_MAX_IMPORTS = 5
"""Of the body, in one try at rolling it."""
_MAX_SLACK_BYTES = 1 << 26
"""For the trips that a loop which may end early is given room for at once."""
_FIRST_ROUND_TRIPS, _FIRST_ROUND_BYTES = 64, 1 << 18
_COUNTER_BYTES = 1 << 12
"""What a trip is reckoned to add to the tensors whose shapes depend on the counter."""

Step = Callable[[Value, Sequence[Item]], Sequence[Item]]
"""From the counter and the carries to the condition, the carries and the scan outputs."""


class _Trip(NamedTuple):
    condition: Value
    carries: tuple[Item, ...]
    rows: list[Value]


class _Round(NamedTuple):
    trips: int
    is_last: bool


class _Body(NamedTuple):
    """One import of a trip. Its parameters are the counter, the condition and the state."""

    params: tuple[Parameter, ...]
    scope: Scope
    state: Carries
    views: list[Value]
    trip: _Trip


@dataclass(eq=False)
class Loop:
    """`condition` and `carries` are those after the trips that have been imported so far."""

    op: Op
    step: Step
    limit: Value | None
    condition: Value
    carries: tuple[Item, ...]
    row_types: Callable[[], Sequence[TensorType]]
    """For a loop of no trips whose body does not fit its inputs."""
    _start: int = 0
    _has_ended: bool = False
    _blocks: list[Sequence[Value]] = field(default_factory=list)
    """For each round or unrolled trip, its part of every scan output."""

    def outputs(self) -> list[Item]:
        """The last carries, and then the rows of all trips, stacked."""
        unrolled = 0
        while not self._has_ended:
            if unrolled > _MAX_PEELED or not self._roll():
                self._unroll(unrolled)
                unrolled += 1
        blocks = self._blocks or [[ops.full((0, *t.shape), 0, t.dtype) for t in self.row_types()]]
        return [*self.carries, *(ops.concat(column, 0) for column in zip(*blocks))]

    def _trip(self, counter: Value, given: Sequence[Item]) -> _Trip:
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
        flag = ops.reshape(cast(Value, condition), ())
        return _Trip(flag, tuple(carries), cast(list[Value], rows))

    def _unroll(self, earlier: int) -> None:
        """One more trip, unless the loop ends here."""
        op, context = self.op, self.op.context
        (limit,) = [self._start + 1] if self.limit is None else context.sizes(self.limit)
        if earlier == _MAX_PEELED:
            reason = "it is unrolled, since one body does not fit the shapes of all trips"
            limit = context.environment.specialize(limit, reason)
        live = leaves([self.carries, self._blocks[-1:]])
        if limit <= self._start or not context.known(self.condition, live):
            self._has_ended = True
            return
        if earlier == MAX_UNROLLED:
            problem = f"is unrolled, up to a limit of {MAX_UNROLLED:,} trips"
            raise op.unsupported(f"a loop whose shapes change so from trip to trip {problem}")
        self.condition, self.carries, rows = self._trip(ops.scalar(self._start, I64), self.carries)
        self._blocks.append([*map(as_row, rows)])
        self._start += 1

    def _roll(self) -> bool:
        """Imports a round of trips as a `While`, if it can."""
        carries, growths, round_ = self.carries, dict[Place, Growth](), None
        for _ in range(_MAX_IMPORTS):
            if not (body := self._body(carries, growths, round_)):
                return False
            trip, scope = body.trip, body.scope
            greatest = functools.partial(body.state.greatest, scope)
            stacks = tuple(stacked_like(x, y, greatest) for x, y in zip(carries, trip.carries))
            if _varies([*trip.rows, *leaves(stacks)], scope):
                return False
            if kinds_of(stacks) != kinds_of(carries):
                carries, growths = stacks, {}
                continue
            if kinds_of(trip.carries) != kinds_of(carries):
                return False
            revised = body.state.revised(scope, body.views, leaves(trip.carries))
            # A carry that shrinks at once is likely a prompt, after which each trip has one token.
            if revised is None or (not self._start and not growths and _shrinks(body)):
                return False
            uses_counter = any(x is body.params[0] for x in scope.bindings.values())
            is_settled = revised == growths
            if not (is_settled and round_) and (revised or trip.rows or uses_counter):
                round_ = self._round(body, revised, uses_counter)
                is_settled &= round_.is_last or not uses_counter
            if is_settled:
                self._run(body, carries, round_)
                return True
            growths = revised
        return False

    def _left(self, round_: _Round | None) -> Value | None:
        """The limit of the next `While`, whose counter starts at 0."""
        if round_:
            return ops.scalar(round_.trips, I64)
        return self.limit - self._start if self.limit and self._start else self.limit

    def _body(
        self, carries: Sequence[Item], growths: Mapping[Place, Growth], round_: _Round | None
    ) -> _Body | None:
        context, trips = self.op.context, round_.trips if round_ else 0
        state = Carries(context, leaves(carries), growths, trips)
        params = parameters(x.type for x in (ops.scalar(0, I64), self.condition, *state.inits))
        counter, limit = params[0], self._left(round_) or ops.scalar(_FIRST_ROUND_TRIPS, I64)
        with context.scope(params, counter=(counter, limit)) as scope:
            try:
                views = state.views(params[2:], lambda: context.sizes(counter)[0], trips - 1)
                overall = counter + self._start if self._start else counter
                trip = self._trip(overall, with_leaves(carries, views))
            except ShapeError:
                return None  # If the model is at fault, the trip that it fails on says so.
            except dims.Undecidable as error:
                if scope.caused(error):
                    return None
                raise
        return _Body(params, scope, state, views, trip)

    def _is_counted(self, body: _Body) -> bool:
        flags = self.condition, body.trip.condition
        return self.limit is not None and all(map(self.op.constant, flags))

    def _round(self, body: _Body, growths: Mapping[Place, Growth], uses_counter: bool) -> _Round:
        """All the trips that are left, unless room for them might be a waste."""
        added = sum(row.type.nbytes for row in body.trip.rows)
        added += _COUNTER_BYTES * (uses_counter and not growths)
        for (at, axis), growth in growths.items():
            first = body.state.firsts[at].type
            added += first.with_shape(
                growth.step if a == axis else n for a, n in enumerate(first.shape)
            ).nbytes
        fitting = 0 if dims.is_dynamic(added) else _FIRST_ROUND_BYTES // max(int(added), 8)
        trips = max(_FIRST_ROUND_TRIPS, fitting, 7 * self._start)
        if self.limit is not None:
            left = dims.maximum(self.op.context.sizes(self.limit)[0] - self._start, 0)
            if self._is_counted(body) or left * added <= _MAX_SLACK_BYTES or left <= trips:
                return _Round(left, True)
        return _Round(trips, False)

    def _run(self, body: _Body, carries: Sequence[Item], round_: _Round | None) -> None:
        context, (trips, is_last) = self.op.context, round_ or (0, True)
        stacks = [ops.Undefined(x.type.with_shape((trips, *x.shape))) for x in body.trip.rows]
        if round_ and trips == 0:
            self._has_ended = True
            self._blocks.append([ops.full(x.shape, 0, x.dtype) for x in stacks])
            return
        count, continues, *results = self._while(body, stacks, self._left(round_))
        state, stacks_out = results[: len(body.params) - 2], results[len(body.params) - 2 :]
        goes_on = not is_last and bool(context.known(continues, [count, *results]))
        is_full = goes_on or self._is_counted(body)
        taken = functools.cache(lambda: trips if is_full else context.size_from(count, trips))
        self.carries = with_leaves(carries, body.state.views(state, taken, trips))
        self._blocks.append([ops.slice_axis(x, 0, 0, taken()) for x in stacks_out])
        self._has_ended = not goes_on
        if goes_on:
            self.condition, self._start = ops.splat(True, continues.type), self._start + trips

    def _while(self, body: _Body, stacks: Sequence[Value], limit: Value | None) -> Sequence[Value]:
        (counter, continues, *state), trip = body.params, body.trip
        stack_params = parameters(stack.type for stack in stacks)
        filled = (ops.dynamic_update_index(x, counter, y) for x, y in zip(stack_params, trip.rows))
        others = body.scope.bind(counter + 1), trip.condition, *filled
        following, (count, condition, *rows) = body.state.yielded(
            state, body.views, leaves(trip.carries), others
        )
        test = continues if limit is None else counter < limit
        test = test if limit is None or self._is_counted(body) else test & continues
        params, results = (*body.params, *stack_params), (count, condition, *following, *rows)
        inits = ops.scalar(0, I64), self.condition, *body.state.inits, *stacks
        captures, regions = close_regions(self.op, params, [test], results)
        return ops.While(inits, captures, *regions).results


def _varies(values: Sequence[Value], scope: Scope) -> bool:
    sizes = dims.dims_in(tuple(x.shape for x in values))
    return any(x in scope.bindings for size in sizes for x in dims.symbols_in(dims.resolved(size)))


def _shrinks(body: _Body) -> bool:
    pairs = zip(body.views, leaves(body.trip.carries))
    fixed = (pair for pair in pairs if not _varies(pair, body.scope))
    return any(new < old for x, y in fixed for old, new in zip(x.shape, y.shape))
