"""A graph's hidden parameters and results, which its caller neither passes nor sees.

Hidden parameters are the seed and the order token. Hidden results are the sizes of bounded
results, the status of the run-time checks, and the order token.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorweld.ir.hidden import Failure, Seeds, raise_failure
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import ORDER, Array


class Boundary(NamedTuple):
    """A graph's calling convention. It is cached as JSON."""

    takes_seed: bool
    takes_order: bool
    bounded_axes: Sequence[Sequence[int]]
    """For each result that the caller sees."""
    failures: Sequence[Failure]

    @property
    def is_trivial(self) -> bool:
        return not (self.takes_seed or self.takes_order or self.failures or any(self.bounded_axes))

    def arguments(self, seeds: Seeds) -> list[Array]:
        hidden = [seeds()] if self.takes_seed else []
        return [*hidden, np.zeros(ORDER.shape, ORDER.dtype.numpy)] if self.takes_order else hidden

    def results(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        count = len(self.bounded_axes)
        hidden, results = map(np.asarray, arrays[count:]), list(arrays[:count])
        if self.failures:
            raise_failure(next(hidden), self.failures)
        for at, axes in enumerate(self.bounded_axes):
            for axis in axes:
                results[at] = np.take(results[at], np.arange(int(next(hidden))), axis)
        return tuple(results)


def expose(graph: Graph) -> tuple[Graph, Boundary]:
    """The graph with its hidden parameters and results made explicit, and how to call it."""
    from tensorweld.ir import ops  # A cached program loads no op.
    from tensorweld.legalize import checks, random

    main = graph.main
    takes_seed, takes_order = random.draws(main), main.param_types[-1:] == (ORDER,)
    params, results = list(main.params), main.results
    if takes_seed:
        own = parameters([*main.param_types[: len(params) - takes_order], ops.Seed().type, ORDER])
        params, seed = list(own if takes_order else own[:-1]), own[-2]
        results = random.seeded(main.inline(*(x for x in params if x is not seed)), seed)
    hidden: list[Value] = []
    failures: list[Failure] = []
    if checks.has_checks(main):
        # An assertion on the order token comes first, as it may guard what the results compute.
        results, status, failures = checks.defer_checks(results[::-1] if takes_order else results)
        results = results[::-1] if takes_order else results
        hidden += [status.packed()] if failures else []
    count = len(results) - takes_order
    outputs = [_unbounded(result) for result in results[:count]]
    hidden += (size for _, by_axis in outputs for size in by_axis.values())
    main = Region(tuple(params), (*(value for value, _ in outputs), *hidden, *results[count:]))
    boundary = Boundary(takes_seed, takes_order, [tuple(sizes) for _, sizes in outputs], failures)
    return replace(graph, main=main), boundary


def _unbounded(result: Value) -> tuple[Value, dict[int, Value]]:
    from tensorweld.ir.ops import SetDimensionSize

    sizes = {}
    while isinstance(result, SetDimensionSize):
        sizes[result.axis], result = result.count, result.x
    return result, sizes
