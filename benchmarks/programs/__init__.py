"""A wide range of programs, written as JAX users write them.

    python benchmarks/jax_bench.py --suite benchmarks/programs

The format is that of `workloads`: each entry of `WORKLOADS` builds `(fn, args)`, the programs
are well conditioned, and they stay valid when floats shrink by 1% and integer scalars by one.
"""

from collections.abc import Callable

from workloads import Workload

from . import (
    dynamic,
    ensembles,
    irregular,
    lattices,
    layers,
    linear,
    odes,
    points,
    recurrences,
    sampling,
    solvers,
    spectral,
    transport,
)

WORKLOADS: dict[str, Callable[[], Workload]] = {
    name: getattr(family, name)
    for family in (
        dynamic,
        ensembles,
        spectral,
        points,
        linear,
        lattices,
        irregular,
        layers,
        sampling,
        solvers,
        transport,
        odes,
        recurrences,
    )
    for name in family.__all__
}

__all__ = ["WORKLOADS"]
