"""Compiles graphs with the back end alone, so that no rewrite hides what a test aims at."""

import contextlib
from dataclasses import replace
from unittest import mock

import jax
import numpy as np

from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.frontends.stablehlo import parse
from tensorweld.fusion import accumulators, histograms, sharing
from tensorweld.ir.numerics import Numerics
from tensorweld.legalize import trees
from tensorweld.runtime.host import host_cpu
from tensorweld.runtime.program import LoadedProgram
from tensorweld.schedule import nests, packing, plan, spacing, tiling

_SIZES_FOR_SMALL_PROGRAMS = [
    (histograms, {"_UPDATES_IN_A_GROUP": 2, "_UPDATES_FOR_AN_ELEMENT": 0}),
    (accumulators, {"_WORTH_A_TREE": 5, "_FEW_OUTPUTS": 64, "_CROWDED": 1}),
    (trees, {"_LONGEST_CHAIN": 6, "_BLOCK": 4}),
    (sharing, {"_TINY": 2, "_LONG_REDUCTION": 5}),
    (tiling, {"_CYCLES_FOR_A_TASK": 8, "_SMALL_STAGE": 1, "_TERMS_IN_A_PARTIAL": 2}),
    (tiling, {"_FIRST_LEVEL_TILE": 128, "_SECOND_LEVEL_TILE": 512}),
    (packing, {"_WORTH_PACKING": 8, "_FIRST_LEVEL_CACHE": 64, "_REUSE_FOR_PANELS": 2}),
    (plan, {"_ROUND_DISTANCE": 16}),
    (spacing, {"_FEW_ROWS": 1, "_GAP_BYTES": 24}),
    (nests, {"_TERMS_IN_A_BLOCK": 2, "_UNROLLED_EPILOGUE": 8}),
]


@contextlib.contextmanager
def as_if_large():
    """Makes small programs take the paths of large ones: tiles, threads, panels and blocks."""
    with contextlib.ExitStack() as stack:
        for module, sizes in _SIZES_FOR_SMALL_PROGRAMS:
            stack.enter_context(mock.patch.multiple(module, **sizes))
        yield


def narrower_cpu(*features):
    """The host, as the scheduler would see it without these features."""
    cpu = host_cpu()
    return replace(cpu, features=cpu.features - set(features))


def load(
    graph, *, rewrites=False, numerics="default", donate=(), cpu=None, threads=None, checked=False
):
    patterns = None if rewrites else ()
    options = Options(Numerics(numerics), tuple(donate), patterns, checks_memory=checked)
    return LoadedProgram(lower(graph, options, cpu), threads)


def run(graph, inputs, **options):
    """Also checks that no argument is written unless it was donated."""
    arguments = [np.array(x, order="C") for x in inputs]
    results = load(graph, **options)(*arguments)
    for position, (given, original) in enumerate(zip(arguments, inputs)):
        if position not in options.get("donate", ()):
            assert given.tobytes() == original.tobytes(), f"argument {position} was written"
    return results


def graph_of(function, *arrays):
    """The graph of a JAX function on arrays like these."""
    with jax.enable_x64():
        return parse(jax.jit(function, keep_unused=True).lower(*arrays).as_text()).graph()


def check(function, *arrays, rtol=2e-5, **options):
    """Compare native code for a JAX function with the interpreter, and return its statistics."""
    graph = graph_of(function, *arrays)
    program = load(graph, **{"rewrites": True, **options})
    results = program(*[np.array(x, order="C") for x in arrays])
    for actual, expected in zip(results, graph.main.evaluate(*arrays), strict=True):
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * scale)
        else:
            np.testing.assert_array_equal(actual, expected)
    return program.stats


def normal(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), dtype)
