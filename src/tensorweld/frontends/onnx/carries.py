"""A loop's carries. One whose extents change is a buffer at capacity, and a count."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorweld.frontends.dynamic.context import ImportContext, Scope
from tensorweld.frontends.dynamic.ranges import range_of
from tensorweld.ir import dims, ops
from tensorweld.ir.location import located
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import I64, scalar_type
from tensorweld.ir.walk import rebuild, topological

Place = tuple[int, int]
"""A carry's position, and one of its axes."""


class Growth(NamedTuple):
    """How an extent changes from trip to trip."""

    step: int
    """What a trip adds, or the most if it has a `group`."""
    group: Hashable = None
    """Unless the extent follows from the counter, the loop carries it. A group shares one count."""
    low: int = 0


def with_room(x: Value, shape: Sequence[int]) -> Value:
    """x in a corner of a buffer whose other elements are unspecified."""
    if dims.same(x.shape, shape):
        return x
    if any(dims.same([n], [0]) for n in x.shape):
        return ops.Undefined(x.type.with_shape(shape))
    room = (n - own for n, own in zip(shape, x.shape))
    return ops.pad(x, [0] * x.rank, room, ops.Undefined(scalar_type(x.dtype)))


def _holds(claim: Callable[[], bool]) -> bool:
    """On every trip."""
    try:
        return claim()
    except dims.Undecidable:
        return False


class Carries:
    """The state of a loop of at most `trips` trips: a buffer for each carry, then the counts."""

    def __init__(
        self,
        context: ImportContext,
        firsts: Sequence[Value],
        growths: Mapping[Place, Growth],
        trips: int,
    ) -> None:
        self._context, self.firsts, self._growths, self._trips = context, firsts, growths, trips
        self._counted = {x.group: place for place, x in growths.items() if x.group}

    @property
    def inits(self) -> list[Value]:
        shapes = self._shapes(lambda place: self._after(place, self._trips))
        return [*map(with_room, self.firsts, shapes), *self._counts(self.firsts)]

    def _counts(self, carries: Sequence[Value]) -> list[Value]:
        return [ops.scalar(carries[at].shape[axis], I64) for at, axis in self._counted.values()]

    def _after(self, place: Place, trips: int) -> int:
        return self.firsts[place[0]].shape[place[1]] + self._growths[place].step * trips

    def _shapes(self, extent: Callable[[Place], int]) -> list[list[int]]:
        return [
            [extent((at, a)) if (at, a) in self._growths else n for a, n in enumerate(x.shape)]
            for at, x in enumerate(self.firsts)
        ]

    def views(self, state: Sequence[Value], taken: Callable[[], int], most: int) -> list[Value]:
        """The carries after `taken()` trips, which are at most `most`."""
        counts = {
            key: self._context.size_from(count, self._after(place, most), self._growths[place].low)
            for (key, place), count in zip(self._counted.items(), state[len(self.firsts) :])
        }

        def extent(place: Place) -> int:
            key = self._growths[place].group
            return counts[key] if key else self._after(place, taken())

        return [ops.slice_box(x, [0] * x.rank, n) for x, n in zip(state, self._shapes(extent))]

    def revised(
        self, scope: Scope, views: Sequence[Value], results: Sequence[Value]
    ) -> dict[Place, Growth] | None:
        """Growths that are general enough for this trip, or None if there are none."""
        growths = dict(self._growths)
        for at, (view, result) in enumerate(zip(views, results)):
            for axis, (old, new) in enumerate(zip(view.shape, result.shape)):
                growth = growths.get(place := (at, axis))
                if not growth and old == new:
                    continue
                if not self._fits(growth, old, new, results):
                    if growth and growth.group:
                        return None
                    growths[place] = self._generalized(scope, growth, place, old, new)
        return growths

    def _fits(self, growth: Growth | None, old: int, new: int, results: Sequence[Value]) -> bool:
        if not growth or not growth.group:
            return bool(growth and _holds(lambda: dims.are_equal(new, old + growth.step)))
        at, axis = self._counted[growth.group]
        is_shared = new == results[at].shape[axis]
        return is_shared and _holds(lambda: growth.low <= new <= old + growth.step)

    def _generalized(
        self, scope: Scope, growth: Growth | None, place: Place, old: int, new: int
    ) -> Growth:
        first, step = self.firsts[place[0]].shape[place[1]], dims.resolved(new - old)
        never_shrinks = _holds(lambda: step >= 0)
        if not growth and never_shrinks and scope.bindings.keys().isdisjoint(dims.symbols_in(step)):
            return Growth(step)
        most = growth.step if growth else dims.maximum(self.greatest(scope, step), 0)
        least = range_of(dims.resolved(first))[0]
        low = least if never_shrinks else min(least, 1) * _holds(lambda: bool(growth) and new >= 1)
        return Growth(most, tuple(map(dims.key_of, (first, old, new))), low)

    def greatest(self, scope: Scope, size: int) -> int:
        """A guess, which the next import of the body has to bear out."""

        def bound(symbol: dims.Symbol) -> int:
            if symbol not in scope.bindings:
                return dims.from_atom(symbol)
            return self.greatest(scope, self._context.environment.bounds[symbol])

        return dims.resolved(dims.evaluate(size, bound))

    def yielded(
        self,
        state: Sequence[Value],
        views: Sequence[Value],
        results: Sequence[Value],
        others: Sequence[Value],
    ) -> tuple[list[Value], list[Value]]:
        """The next state, and the body's other results. What extends a view is written in place."""
        buffers, appends = list(state[: len(views)]), dict[Node, int]()
        for at, (view, result) in enumerate(zip(views, results)):
            axes = [axis for carry, axis in self._growths if carry == at]
            chain = []
            while isinstance(result, ops.Concat) and [result.axis] == axes:
                chain.append(result)
                result = result.parts[0]
            appends |= dict.fromkeys(chain if result is view else (), at)
        new: dict[Node, Any] = {}
        for node in topological([*results, *others]) if appends else ():
            with located(node.location):
                new[node] = rebuild(node, [new[x] for x in node.operands])
                if node in appends:
                    at = appends[node]
                    buffers[at] = _appended(buffers[at], new[node])
                    new[node] = ops.slice_box(buffers[at], [0] * new[node].rank, new[node].shape)
        following = [
            buffer if appends.get(x) == at else with_room(new.get(x, x), buffer.shape)
            for at, (x, buffer) in enumerate(zip(results, buffers))
        ]
        return [*following, *self._counts(results)], [new.get(x, x) for x in others]


def _appended(buffer: Value, longer: ops.Concat) -> Value:
    (old, *added), axis = longer.parts, longer.axis
    corner = (ops.scalar(n if a == axis else 0, I64) for a, n in enumerate(old.shape))
    return ops.DynamicUpdateSlice(buffer, ops.concat(added, axis), tuple(corner))
