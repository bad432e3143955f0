"""Turns run-time checks into data: a status that holds the first failure, and is a result.

As data, a check needs no case in any rewrite, schedule or back end, and one that the optimizer
proves costs nothing. The program runs on after a failure, which is safe since no index or divisor
can trap; only a loop whose trip count is data stops.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.ir import ops
from tensorweld.ir.hidden import Failure
from tensorweld.ir.node import Forward, Node, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import DTYPES, F32, I32, I64, U64, DType
from tensorweld.ir.walk import transform


class Status(NamedTuple):
    number: Value
    """Of the check that failed first, counting from 1; 0 if none has."""
    bits: Value
    """Of the value that it shows."""

    def packed(self) -> Value:
        return ops.concat([ops.reshape(ops.convert(x, U64), (1,)) for x in self], 0)


_PASSED = Status(ops.scalar(0, I32), ops.scalar(0, U64))


def has_checks(region: Region) -> bool:
    return any(isinstance(node, ops.Check) for node in region.all_nodes())


def defer_checks(values: Sequence[Value]) -> tuple[tuple[Value, ...], Status, list[Failure]]:
    """The same values with no check behind them, and the status that those checks leave."""
    failures: dict[Failure, int] = {}
    return *_threaded(values, _PASSED, failures), list(failures)


def as_checks(token: Value, status: Status, failures: Sequence[Failure]) -> Value:
    """A token whose checks fail as the status says."""
    for number, (message, name) in enumerate(failures, 1):
        shown = ops.bitcast(ops.convert(status.bits, DTYPES[name].unsigned), DTYPES[name])
        token = ops.Check(token, status.number.ne(number), shown, message)
    return token


def _threaded(
    values: Sequence[Value], status: Status, failures: dict[Failure, int]
) -> tuple[tuple[Value, ...], Status]:
    checked: set[Value] = set()

    def inside(region: Region, given: Sequence[Value]) -> tuple[Value, ...]:
        """The region with a status as its first parameters and results."""
        results, after = _threaded(region.inline(*given[2:]), Status(*given[:2]), failures)
        return *after, *results

    def visit(node: Node) -> Node | None:
        nonlocal status
        if isinstance(node, ops.Check):
            if node.holds.size and node.holds not in checked:  # layers repeat each other's checks
                checked.add(node.holds)
                failure = Failure(node.message, _shown_type(node.shown.dtype).name)
                status = _after(status, node, failures.setdefault(failure, len(failures) + 1))
            return node.x
        if not isinstance(node, ops.While | ops.Case):
            return None
        if not any(map(has_checks, node.regions)) and (status is _PASSED or _terminates(node)):
            return None
        if isinstance(node, ops.Case):
            params = parameters(x.type for x in (*status, *node.captures))
            branches = tuple(Region(params, inside(branch, params)) for branch in node.branches)
            results = ops.Case(node.index, (*status, *node.captures), branches).results
        else:
            test = functools.partial(_cond_unless_failed, node)
            body = node.body
            results = ops.While.of(
                (*status, *node.inits), node.captures, test, lambda *xs: inside(body, xs)
            ).results
        status = Status(*results[:2])
        return Forward(results[2:])

    return transform(values, visit), status


def _terminates(node: Node) -> bool:
    """Whether bad data cannot prolong it, as every loop in it has a constant trip count."""
    from tensorweld.analysis.loops import loop_info  # Only a program with loops loads it.

    inner = (x for region in node.regions for x in region.all_nodes())
    loops = (x for x in (node, *inner) if isinstance(x, ops.While))
    return all(loop_info(loop).trip_count is not None for loop in loops)


def _cond_unless_failed(loop: ops.While, number: Value, bits: Value, *xs: Value) -> Value:
    from tensorweld.analysis.loops import loop_info

    (goes_on,) = loop.cond.inline(*xs)
    return goes_on & number.eq(0) if loop_info(loop).trip_count is None else goes_on


def _shown_type(dtype: DType) -> DType:
    return (F32 if dtype.is_float else I64) if dtype.is_narrow or dtype.is_bool else dtype


def _after(status: Status, check: ops.Check, number: int) -> Status:
    holds, shown, size = check.holds, check.shown, check.holds.size
    if size == 1:
        fails, shown = ~ops.reshape(holds, ()), ops.reshape(shown, ())
    else:
        places = ops.where(holds, size, ops.linear_indices(holds.shape))
        first = ops.reduce(ops.Min, places, range(holds.rank), init=size)
        fails, shown = first < size, ops.dynamic_index(ops.reshape(shown, (size,)), first)
    dtype = _shown_type(shown.dtype)
    bits = ops.convert(ops.bitcast(ops.convert(shown, dtype), dtype.unsigned), U64)
    is_first = status.number.eq(0) & fails
    return Status(
        ops.where(is_first, number, status.number), ops.where(is_first, bits, status.bits)
    )
