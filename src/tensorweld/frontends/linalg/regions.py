"""Builds loops and branches from code that uses outer values freely, and closes their regions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from tensorweld.frontends.linalg.sizes import Counter, LoopVariantSize, ShapeEvaluator
from tensorweld.frontends.linalg.syntax import shape_error, unsupported
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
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
    sizes: ShapeEvaluator,
    bounds: Sequence[Value],
    inits: Sequence[Value],
    outer: Iterable[Value],
    body: Body,
) -> Sequence[Value]:
    """Splits the loop into ranges of trips on which the body's shapes stay the same."""
    outer, dtype = list(outer), bounds[0].dtype
    first, limit, step = map(sizes.invariant, bounds)
    if step is not None and step <= 0:
        raise shape_error(f"a loop's step must be positive, not {step}")
    if first is None or limit is None or step is None:
        return _loop(sizes, Counter(bounds, None), inits, outer, body)
    pending, values = [range(first, limit, step)], inits
    while pending:
        trips = pending.pop()
        known = [ops.scalar(n, dtype) for n in (trips.start, trips.stop, step)]
        try:
            if len(trips) > 1:
                values = _loop(sizes, Counter(known, trips), values, outer, body)
            elif trips:
                values = body(known[0], values)
        except _SplitLoop as split:
            if len(split.at) + len(pending) >= _MAX_SPLITS:
                raise unsupported(
                    f"a loop whose shapes change {_MAX_SPLITS} times or more"
                ) from None
            edges = itertools.pairwise([0, *split.at, len(trips)])
            pending += reversed([trips[start:stop] for start, stop in edges])
    return values


class _SplitLoop(Exception):
    def __init__(self, at: Sequence[int]) -> None:
        self.at = at


def _loop(
    sizes: ShapeEvaluator,
    counter: Counter,
    inits: Sequence[Value],
    outer: Sequence[Value],
    body: Body,
) -> Sequence[Value]:
    first, limit, step = counter.bounds
    inner = parameters(x.type for x in (first, *inits))
    sizes.counters[inner[0]] = counter
    try:
        results = body(inner[0], inner[1:])
    except LoopVariantSize as variant:
        raise _SplitLoop(variant.splits) if variant.counter is inner[0] else variant from None
    finally:
        del sizes.counters[inner[0]]
    if [x.shape for x in results] != [x.shape for x in inits]:
        if len(results) != len(inits):
            raise shape_error(f"a loop carries {len(inits)} values, but yields {len(results)}")
        trips = counter.trips or range(*map(sizes.static, counter.bounds))
        raise _SplitLoop(range(1, len(trips)))
    test, following = [inner[0] < limit], [inner[0] + step, *results]
    captures, regions = close(inner, [*outer, limit, step], test, following)
    return ops.While((first, *inits), captures, *regions).results[1:]
