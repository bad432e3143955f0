"""Test-case reduction by delta debugging: shrinks a case while it fails in the same way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tensorweld.diagnose.faults.cases import Case, Level
from tensorweld.errors import Error
from tensorweld.ir import ops
from tensorweld.ir.node import Forward, MultiOp, Node, Parameter, Result, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, Array
from tensorweld.ir.walk import substitute, topological, transform
from tensorweld.processes import ChildDied

Values = Sequence[Value]

_MOST_SECONDS = 600
_SLOWDOWN = 10
_TRIPS = (0, 1, 2, 3, 5, 8, 16)


def _ops_in(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not isinstance(node, Parameter | Result)]


def count_ops(case: Case) -> int:
    """Constants and the ops inside loops and combiners count too."""
    return len(_ops_in(case.graph.main.all_nodes()))


def reduce_case(case: Case, level: Level, progress: Callable[[str], None]) -> Case:
    """A fail-fast oracle may end on a difference that rounding explains. Then it starts again."""
    found = _Reducer(replace(case, fails_fast=True), level, progress).reduce()
    found = replace(found, fails_fast=False)
    return found if found.fault(level) else _Reducer(case, level, progress).reduce()


class _Reducer:
    """Each move turns some items of the present graph into new results for it."""

    def __init__(self, case: Case, level: Level, progress: Callable[[str], None]) -> None:
        self._level, self._progress = level, progress
        self._seconds = 1 + _SLOWDOWN * case.reference[1]
        self._kind = fault.kind if (fault := case.fault(level)) else None
        self._deadline = time.monotonic() + _MOST_SECONDS
        self._adopt(case)

    def _adopt(self, case: Case) -> None:
        self._case, self._main = case, case.graph.main
        self._arrays: dict[Node, Array] = dict(zip(self._main.params, case.arrays))

    def reduce(self) -> Case:
        moves: list[tuple[Callable[[], Sequence[Any]], Callable[..., Values], bool]] = [
            (lambda: self._main.results, self._without_results, True),
            (lambda: _ops_in(self._main.nodes), self._without_ops, True),
            (self._trips, self._one_trip, False),
            (self._branches, self._taken_branch, False),
            (self._nested_ops, self._cut_inside, False),
            (self._carries, self._without_carry, False),
            (self._shortcuts, self._bypassed, False),
            (lambda: [x for x in self._values() if x.operands][::-1], self._as_constant, False),
        ]
        before = None
        while before is not self._case:
            before = self._case
            for move in moves:
                self._sweep(*move)
        return self._case

    def _sweep(
        self, items: Callable[[], Sequence[Any]], move: Callable[..., Values], in_bulk: bool
    ) -> None:
        """Halves first, then quarters, and so on."""
        size = max(len(items()) // 2, 1) if in_bulk else 1
        while size:
            at, listed = 0, items()
            while at < len(listed) and time.monotonic() < self._deadline:
                if self._improves(move, listed[at : at + size]):
                    listed = items()
                else:
                    at += size
            size //= 2

    def _improves(self, move: Callable[..., Values], items: Sequence[Any]) -> bool:
        try:
            case = self._case_for(move(*items))
            if not case.graph.main.results or self._size(case) >= self._size(self._case):
                return False
            fault = case.fault(self._level)
        except (Error, ChildDied):  # The move made a program that is invalid or does not end.
            return False
        if not fault or fault.kind != self._kind:
            return False
        self._adopt(case)
        self._progress(f"reduced to {count_ops(case)} ops")
        return True

    @staticmethod
    def _size(case: Case) -> tuple[int, int]:
        return count_ops(case), len(case.graph.main.results)

    def _case_for(self, results: Values) -> Case:
        """A writable parameter becomes a donated one, which needs no mark in the text."""
        case, results = self._case, list(dict.fromkeys(results))
        read = [node for node in topological(results) if isinstance(node, Parameter)]
        read.sort(key=lambda param: param.type == ORDER)
        if read and read[-1].type == ORDER:
            results = [x for x in results if x.type != ORDER] + [
                self._last_effect(results, read[-1])
            ]
        params = parameters(param.type for param in read)
        main = Region(params, substitute(results, dict(zip(read, params))))
        writable = [*case.options.donate, *(hint.param for hint in case.graph.destinations)]
        donated = {self._main.params[at] for at in writable}
        return replace(
            case,
            graph=replace(case.graph, main=main, destinations=()),
            arrays=[self._arrays[param] for param in read],
            options=replace(
                case.options, donate=tuple(n for n, x in enumerate(read) if x in donated)
            ),
            seconds=self._seconds,
        )

    @staticmethod
    def _last_effect(results: Values, first: Value) -> Value:
        return next((x for x in reversed(results) if x.type == ORDER), first)

    def _values(self) -> list[Value]:
        return [x for x in self._main.nodes if isinstance(x, Value) and not x.type.is_token]

    def _computed(self, values: Values) -> Sequence[Array]:
        graph = replace(self._case.graph, main=Region(self._main.params, tuple(values)))
        return self._case.interpret(graph, self._seconds)

    def _as_inputs(self, values: Values) -> Sequence[Parameter]:
        """New parameters that are given what these values were."""
        params = parameters(value.type for value in values)
        self._arrays.update(zip(params, self._computed(values)))
        return params

    def _with(self, old: Node, new: Values) -> Values:
        replacement = Forward(tuple(new)) if isinstance(old, MultiOp) else new[0]
        return transform(self._main.results, lambda node: replacement if node is old else None)

    def _without_results(self, *dropped: Value) -> Values:
        return [result for result in self._main.results if result not in dropped]

    def _without_ops(self, *removed: Node) -> Values:
        """Their results become parameters, and what only they read becomes results."""
        gone = set(removed)
        gone.update(x for x in self._main.nodes if isinstance(x, Result) and x.op in gone)
        kept = [node for node in self._main.nodes if node not in gone]
        read = dict.fromkeys(x for node in kept for x in node.inputs)
        cut = [x for x in read if x in gone and x.type != ORDER]
        orphans = [x for node in removed for x in node.inputs if x.operands and x not in read]
        results = [x for x in (*self._main.results, *orphans) if x not in gone]
        return substitute(results, dict(zip(cut, self._as_inputs(cut))))

    def _as_constant(self, value: Value) -> Values:
        return self._with(value, [ops.constant(self._computed([value])[0])])

    def _shortcuts(self) -> list[tuple[Value, Value]]:
        values = self._values()[::-1]
        return [(x, y) for x in values for y in dict.fromkeys(x.inputs) if y.type == x.type]

    def _bypassed(self, shortcut: tuple[Value, Value]) -> Values:
        return self._with(shortcut[0], shortcut[1:])

    def _controls(self) -> list[ops.While | ops.Case]:
        return [node for node in self._main.nodes if isinstance(node, ops.While | ops.Case)]

    def _trips(self) -> list[tuple[ops.While, int]]:
        return [(op, n) for op in self._controls() if isinstance(op, ops.While) for n in _TRIPS]

    def _one_trip(self, trip: tuple[ops.While, int]) -> Values:
        """The body alone, on what the carries were after so many trips."""
        loop, count = trip
        carries = loop.inits
        for _ in range(count):
            carries = loop.body.inline(*carries, *loop.captures)
        return loop.body.inline(*(self._as_inputs(carries) if count else carries), *loop.captures)

    def _branches(self) -> list[ops.Case]:
        return [op for op in self._controls() if isinstance(op, ops.Case)]

    def _taken_branch(self, op: ops.Case) -> Values:
        taken = op.branch_for(int(self._computed([op.index])[0]))
        return self._with(op, taken.inline(*op.captures))

    def _nested_ops(self) -> list[tuple[ops.While | ops.Case, Region, Value]]:
        found = []
        for op in self._controls():
            counting = set(topological(_counters(op))) if isinstance(op, ops.While) else set()
            for region in [op.body] if isinstance(op, ops.While) else op.branches:
                values = (x for x in reversed(region.nodes) if isinstance(x, Value))
                movable = (x for x in values if x not in counting and not x.type.is_token)
                found += [(op, region, x) for x in movable if not isinstance(x, Parameter)]
        return found

    def _cut_inside(self, place: tuple[ops.While | ops.Case, Region, Value]) -> Values:
        """A value in a region becomes a capture of a parameter: what it was on the first trip."""
        op, region, value = place
        given = op.inputs[-len(region.params) :] if region.params else ()
        (outer,) = self._as_inputs(Region(region.params, (value,)).inline(*given))
        (inner,) = parameters([value.type])
        regions = [
            Region((*x.params, inner), substitute(x.results, {value: inner} if x is region else {}))
            for x in op.regions
        ]
        fields = {"branches": tuple(regions)}
        changed = dict(zip(("cond", "body"), regions)) if isinstance(op, ops.While) else fields
        return self._with(op, op.replace(captures=(*op.captures, outer), **changed).results)

    def _carries(self) -> list[tuple[ops.While, int]]:
        loops = (op for op in self._controls() if isinstance(op, ops.While))
        return [
            (loop, at)
            for loop in loops
            for at, result in enumerate(loop.body.results)
            if result not in _counters(loop)
        ]

    def _without_carry(self, carry: tuple[ops.While, int]) -> Values:
        """It keeps its first value."""
        loop, at = carry
        body = list(loop.body.results)
        body[at] = loop.body.params[at]
        return self._with(loop, loop.replace(body=Region(loop.body.params, tuple(body))).results)


def _counters(loop: ops.While) -> list[Value]:
    """The next values of the carries that the test reads. Without them the loop may not end."""
    tested = set(loop.cond.nodes)
    return [result for param, result in zip(loop.cond.params, loop.body.results) if param in tested]
