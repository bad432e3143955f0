"""Builds loops and branches from code that uses outer values freely, and closes their regions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.linalg.sizes import LoopVariantSize, Sizes, Trips
from tensorweld.frontends.linalg.syntax import shape_error, unsupported
from tensorweld.ir import ops
from tensorweld.ir.dims import Undecidable
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import DType
from tensorweld.ir.walk import substitute

Body = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From the counter and the carried values to their next values."""

_MAX_SPLITS = 1024


def close(
    inner: Sequence[Value], outer: Iterable[Value], *results: Sequence[Value]
) -> tuple[tuple[Value, ...], list[Region]]:
    """The captures, and for each list of results a region of `inner` and then of those."""
    captures = tuple(
        x for x in dict.fromkeys(outer) if not isinstance(x, ops.Splat | ops.Undefined)
    )
    params = parameters(x.type for x in (*inner, *captures))
    replacements = dict(zip((*inner, *captures), params))
    return captures, [Region(params, substitute(values, replacements)) for values in results]


def counted_loop(
    sizes: Sizes,
    bounds: Sequence[Value],
    inits: Sequence[Value],
    outer: Iterable[Value],
    body: Body,
) -> Sequence[Value]:
    """One loop, if its body can have dynamic shapes and its bounds are no constants.

    Any other is split into ranges of trips on which the body's shapes stay the same.
    """
    outer = list(outer)
    if (step := sizes.decided(bounds[2])) is not None and step <= 0:
        raise shape_error(f"a loop's step must be positive, not {step}")
    known = [n for n in map(sizes.invariant, bounds) if n is not None]
    try:
        if len(known) < len(bounds):
            return _loop(sizes, bounds, None, inits, outer, body)
        return _split(sizes, Trips(range(*known), False), bounds[0].dtype, inits, outer, body)
    except _NeedsExactTrips:
        first, limit, step = (int(sizes.of(bound)) for bound in bounds)
    if step <= 0:
        raise shape_error(f"a loop's step must be positive, not {step}")
    return _split(
        sizes, Trips(range(first, limit, step), True), bounds[0].dtype, inits, outer, body
    )


def _split(
    sizes: Sizes,
    trips: Trips,
    dtype: DType,
    values: Sequence[Value],
    outer: Sequence[Value],
    body: Body,
) -> Sequence[Value]:
    pending = [trips.counts]
    while pending:
        counts = pending.pop()
        bounds = [ops.scalar(n, dtype) for n in (counts.start, counts.stop, counts.step)]
        try:
            if len(counts) > 1:
                values = _loop(sizes, bounds, trips._replace(counts=counts), values, outer, body)
            elif counts:
                values = body(bounds[0], values)
        except _SplitLoop as split:
            if len(split.at) + len(pending) >= _MAX_SPLITS:
                raise unsupported(
                    f"a loop whose shapes change {_MAX_SPLITS} times or more"
                ) from None
            edges = itertools.pairwise([0, *split.at, len(counts)])
            pending += reversed([counts[start:stop] for start, stop in edges])
    return values


class _SplitLoop(Exception):
    def __init__(self, at: Sequence[int]) -> None:
        self.at = at


class _NeedsExactTrips(Exception):
    """The body cannot be imported with a symbol for the counter."""


def _loop(
    sizes: Sizes,
    bounds: Sequence[Value],
    trips: Trips | None,
    inits: Sequence[Value],
    outer: Sequence[Value],
    body: Body,
) -> Sequence[Value]:
    first, limit, step = bounds
    counter, *carried = inner = parameters(x.type for x in (first, *inits))
    is_exact = trips is not None and trips.is_exact
    sizes.loops[counter], counting = trips, None if is_exact else (counter, limit)
    with sizes.context.scope([counter], counter=counting, start=first) as scope:
        try:
            results = body(counter, carried)
        except LoopVariantSize as variant:
            raise _SplitLoop(variant.splits) if variant.counter is counter else variant from None
        except Undecidable as error:
            if scope.caused(error) and not is_exact:
                raise _NeedsExactTrips from None
            raise
        except ShapeError:
            if scope.bindings:  # If the program is at fault, the trip that it fails on says so.
                raise _NeedsExactTrips from None
            raise
        finally:
            del sizes.loops[counter]
    if len(results) != len(inits):
        raise shape_error(f"a loop carries {len(inits)} values, but yields {len(results)}")
    if [x.shape for x in results] != [x.shape for x in inits]:
        raise _SplitLoop(range(1, len(trips.counts))) if trips else _NeedsExactTrips
    test, following = [counter < limit], [scope.bind(counter + step), *results]
    captures, regions = close(inner, [*outer, limit, step], test, following)
    return ops.While((first, *inits), captures, *regions).results[1:]
