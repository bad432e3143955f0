"""Loop analysis: invariants, induction variables and trip counts."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tensorweld.analysis.intervals import MIRRORED
from tensorweld.analysis.scalar_evolution import AddRec, ScalarEvolution
from tensorweld.cached import cached_property
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.region import Region
from tensorweld.ir.walk import topological, users_of

_NEGATED = {"LT": "GE", "LE": "GT", "GT": "LE", "GE": "LT", "EQ": "NE", "NE": "EQ"}


class CountedLoop(NamedTuple):
    """Carry number `induction` is `start + step * t` on iteration t, and never wraps."""

    induction: int
    start: int
    step: int
    trip_count: int


def counted_loop(loop: While) -> CountedLoop | None:
    """The loop's induction variable and trip count, if they are known at compile time."""
    info = loop_info(loop)
    if info.trip_count is None:
        return None
    for index in sorted(info.inductions, key=lambda index: index not in info.read_by_cond):
        induction, carry = info.inductions[index], loop.inits[index]
        if carry.rank == 0 and induction.within(*carry.dtype.limits, info.trip_count):
            return CountedLoop(index, *induction, info.trip_count)
    return None


def induction_ranges(loop: While) -> dict[int, tuple[int, int]]:
    """The inclusive range that each affine integer scalar carry has inside the body.

    A maximum trip count is enough: `i < 100 and error > tolerance`, or `i < n` with a step of 1.
    """
    info = loop_info(loop)
    if not info.max_trip_count:
        return {}
    last = info.max_trip_count - 1
    return {
        index: induction.span(last)
        for index, induction in info.inductions.items()
        if loop.inits[index].rank == 0 and induction.within(*loop.inits[index].dtype.limits, last)
    }


def is_pure(node: Node) -> bool:
    """Whether a node is a function of its operands alone, so that it may run elsewhere."""
    if isinstance(node, ops.Barrier | ops.Rng | ops.HostCall | ops.Invoke):
        return False
    if any(type_.is_token or type_.bounded for type_ in node.types):
        return False
    return all(is_pure(inner) for region in node.regions for inner in region.nodes)


def computed_from(region: Region, sources: Iterable[Node]) -> set[Node]:
    """These parameters, and the movable nodes that depend on no other."""
    found = set(sources)
    for node in region.nodes:
        ready = not isinstance(node, Parameter) and all(x in found for x in node.operands)
        if ready and is_pure(node):
            found.add(node)
    return found


class LoopInfo:
    """Facts about one loop, each computed lazily."""

    def __init__(self, cond: Region, body: Region, known: Iterable[tuple[int, AddRec]]) -> None:
        """`known` has the inputs that are known integers, by index. No other input matters."""
        self._cond, self._body, self._known_inputs = cond, body, dict(known)
        self._carried = len(body.results)

    @cached_property
    def invariant_inputs(self) -> list[int]:
        """The captures, and the carries that the body returns unchanged."""
        params, results = self._body.params, self._body.results
        return [i for i, param in enumerate(params) if i >= self._carried or results[i] is param]

    @cached_property
    def invariant(self) -> set[Node]:
        """The body's nodes that have one value on every iteration."""
        return computed_from(self._body, (self._body.params[i] for i in self.invariant_inputs))

    @cached_property
    def independent(self) -> set[Node]:
        """The body's nodes with no loop-carried dependence but on induction variables."""
        inputs = *self.invariant_inputs, *self.steps
        return computed_from(self._body, (self._body.params[i] for i in inputs))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        return users_of(self._body.nodes)

    @cached_property
    def returned(self) -> Counter[Node]:
        """For how many carries the body returns each value."""
        return Counter(self._body.results)

    @cached_property
    def read_by_cond(self) -> set[int]:
        """The carries and captures that the condition reads."""
        return {node.index for node in self._cond.nodes if isinstance(node, Parameter)}

    def reached_from(self, sources: Iterable[Node]) -> set[Node]:
        """The body's nodes that depend on these, on the same iteration or on a later one."""
        carried: dict[Node, list[Node]] = {}
        for param, result in zip(self._body.params, self._body.results):
            carried.setdefault(result, []).append(param)
        pending = list(sources)
        reached = set(pending)
        while pending:
            node = pending.pop()
            new = {*self.users.get(node, ()), *carried.get(node, ())} - reached
            reached |= new
            pending += new
        return reached

    @cached_property
    def steps(self) -> dict[int, Value]:
        """The integer carries that grow by an invariant amount, and that amount."""
        pairs = enumerate(zip(self._body.params, self._body.results))
        found = {i: self._step(param, result) for i, (param, result) in pairs}
        return {index: step for index, step in found.items() if step is not None}

    def _step(self, param: Value, result: Value) -> Value | None:
        step: Value | None = None
        while result is not param and param.dtype.is_integer:
            match result:
                case ops.Add(rest, term) if term in self.invariant:
                    pass
                case ops.Add(term, rest) if term in self.invariant:
                    pass
                case ops.Sub(rest, term) if term in self.invariant:
                    term = -term
                case _:
                    return None
            result, step = rest, term if step is None else step + term
        return step

    def _seeds(self, region: Region, carries: dict[int, AddRec]) -> dict[Node, AddRec]:
        fixed = {i: self._known_inputs[i] for i in self.invariant_inputs if i in self._known_inputs}
        return {region.params[index]: found for index, found in (fixed | carries).items()}

    @cached_property
    def constant_steps(self) -> dict[int, int]:
        """Those of `steps` that are known at compile time."""
        known = ScalarEvolution(topological(self.steps.values()), self._seeds(self._body, {}), None)
        found = {index: known.constant(step) for index, step in self.steps.items()}
        return {index: step for index, step in found.items() if step is not None}

    @cached_property
    def inductions(self) -> dict[int, AddRec]:
        """The carries whose start and step are both known. They may wrap."""
        return {
            index: AddRec(self._known_inputs[index].start, step).wrapped(
                self._body.params[index].dtype
            )
            for index, step in self.constant_steps.items()
            if index in self._known_inputs
        }

    @cached_property
    def _exit_counts(self) -> list[tuple[int, bool] | None]:
        """For each conjunct of the condition: a bound on the trip count, and its exactness."""
        terms, pending = [], dict.fromkeys(self._cond.results)
        for node in reversed(self._cond.nodes):
            if node in pending and isinstance(node, ops.And):
                pending |= dict.fromkeys(node.inputs)
            elif node in pending and isinstance(node, Value):
                terms.append(node)
        return [self._exit_count_of(term) for term in terms]

    def _exit_count_of(self, term: Value) -> tuple[int, bool] | None:
        nodes, seeds = topological([term]), self._seeds(self._cond, self.inductions)
        guess = _exit_count(term, ScalarEvolution(nodes, seeds, None))
        # The guess assumes that nothing wraps, which can be checked given the trip count.
        confirmed = guess and _exit_count(term, ScalarEvolution(nodes, seeds, guess[0]))
        return guess if confirmed == guess else None

    @cached_property
    def max_trip_count(self) -> int | None:
        """An upper bound."""
        return min((limit[0] for limit in self._exit_counts if limit), default=None)

    @cached_property
    def trip_count(self) -> int | None:
        exact = all(limit and limit[1] for limit in self._exit_counts)
        return self.max_trip_count if exact or self.max_trip_count == 0 else None

    @cached_property
    def scev(self) -> ScalarEvolution:
        """The body's integers that are affine in the iteration number."""
        seeds = self._seeds(self._body, self.inductions if self.max_trip_count else {})
        return ScalarEvolution(self._body.nodes, seeds, (self.max_trip_count or 1) - 1)


def _exit_count(term: Value, known: ScalarEvolution) -> tuple[int, bool] | None:
    """The iteration by which the conjunct is false, and whether it is true on all before."""
    if known.constant(term) == 0:
        return 0, True
    compare = term.x if isinstance(term, ops.Not) else term
    if not isinstance(compare, ops.Compare):
        return None
    direction = compare.direction if compare is term else _NEGATED[compare.direction]
    x, y = known.exact(compare.x), known.exact(compare.y)
    if x is None:
        x, y, direction = y, x, MIRRORED[direction]
    if x is None:
        return None
    if y is not None:
        trip_count = _first_false(x.minus(y), direction)
        return None if trip_count is None else (trip_count, True)
    # Whatever the other side is, a strict comparison fails at the end of the type's range.
    if direction not in ("LT", "GT"):
        return None
    end = compare.x.dtype.limits[direction == "LT"]
    trip_count = _first_false(x.minus(AddRec(end)), direction)
    return None if trip_count is None else (trip_count, False)


def _first_false(difference: AddRec, direction: str) -> int | None:
    """The first iteration on which `difference <direction> 0` is false."""
    if direction in ("GT", "GE"):
        difference, direction = difference.times(-1), MIRRORED[direction]
    start, step = difference
    if direction == "EQ":
        return 0 if start else 1 if step else None
    if direction == "NE":
        return -start // step if step and start % step == 0 and start * step <= 0 else None
    start -= direction == "LE"
    return 0 if start >= 0 else -(start // step) if step > 0 else None


_INFO: weakref.WeakKeyDictionary[While, LoopInfo] = weakref.WeakKeyDictionary()
_SHARED: weakref.WeakValueDictionary[object, LoopInfo] = weakref.WeakValueDictionary()


def loop_info(loop: While) -> LoopInfo:
    """A loop that was only rebuilt on other inputs keeps its info."""
    if (info := _INFO.get(loop)) is None:
        leaves = [x.x if isinstance(x, ops.Broadcast | ops.Convert) else x for x in loop.inputs]
        found = ScalarEvolution([*leaves, *loop.inputs], {}, None).modular
        known = tuple((index, found[x]) for index, x in enumerate(loop.inputs) if x in found)
        key = loop.cond, loop.body, known
        info = _INFO[loop] = _SHARED.setdefault(key, LoopInfo(*key))
    return info
