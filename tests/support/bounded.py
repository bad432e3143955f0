"""Generated programs of which only a corner of each result is wanted."""

import random
from typing import NamedTuple

import numpy as np

from support import programs
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I64, scalar_type


def size(count, low, high):
    """As the padder gives a dynamic dimension."""
    return ops.Clamp(ops.scalar(low, I64), count, ops.scalar(high, I64))


def up_to(x, axis, count):
    return ops.Prefix(x, axis, count, ops.Undefined(scalar_type(x.dtype)))


class Corners(NamedTuple):
    whole: programs.RandomProgram
    graph: Graph
    inputs: tuple
    wanted: list
    """The slices of each result."""

    def check(self, results):
        patched = [np.array(x) for x in self.whole.graph.main.evaluate(*self.whole.inputs)]
        for x, result, corner in zip(patched, results, self.wanted, strict=True):
            x[corner] = result.reshape(x.shape)[corner]
        self.whole.check(patched)


def generate(seed, max_extent=20):
    rng = random.Random(seed)
    whole = programs.generate(
        seed, rng.randint(3, 10), max_extent=max_extent, kinds=programs.ALL_KINDS
    )
    main = whole.graph.main
    extents = sorted({n for x in main.results for n in x.shape if n > 1 and rng.random() < 0.8})
    params = parameters([*main.param_types, *[scalar_type(I64)] * len(extents)])
    counts = {n: rng.randint(0, n) for n in extents}
    sizes = {
        n: size(param, rng.choice([0, counts[n] // 2, counts[n]]), n)
        for n, param in zip(extents, params[len(main.params) :])
    }
    results, wanted = [], []
    for x in main.inline(*params[: len(main.params)]):
        wanted.append((*(slice(counts.get(n)) for n in x.shape), ...))
        for axis, n in enumerate(x.shape):
            x = up_to(x, axis, sizes[n]) if n in sizes else x
        results.append(x)
    inputs = *whole.inputs, *(np.array(count, np.int64) for count in counts.values())
    return Corners(whole, Graph(Region(params, tuple(results))), inputs, wanted)
