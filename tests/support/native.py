"""Compiles graphs with the back end alone, so that no rewrite hides what a test aims at."""

import contextlib
import ctypes
from dataclasses import replace
from unittest import mock

import jax
import numpy as np

from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.frontends.stablehlo import parse
from tensorweld.fusion import accumulators
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.numerics import Numerics
from tensorweld.legalize import trees
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.program import LoadedProgram

_SMALL = Thresholds(
    task_cycles=8,
    tiny_points=2,
    partial_length=2,
    sum_block=2,
    panel_reuse=2,
    microkernel_steps=6,
    epilogue_cycles=8,
    group_updates=2,
    element_updates=0,
    segment_entries=1,
)


def narrower_machine(*features):
    """The host, as the scheduler would see it without these features."""
    machine = host_machine()
    return replace(machine, features=machine.features - set(features))


def small_machine(*lacking):
    """Small programs take the paths of large ones on it: tiles, threads, panels and blocks."""
    caches = {"l1_bytes": 64, "l2_bytes": 2048, "l1_ways": 2, "line_bytes": 24}
    return replace(narrower_machine(*lacking), thresholds=_SMALL, **caches)


@contextlib.contextmanager
def short_chains():
    """Small graphs get the trees and wide accumulators that long reductions do."""
    sizes = {"_WORTH_A_TREE": 5, "_FEW_OUTPUTS": 64, "_CROWDED": 1}
    with (
        mock.patch.multiple(accumulators, **sizes),
        mock.patch.multiple(trees, _LONGEST_CHAIN=6, _BLOCK=4),
    ):
        yield


def load(
    graph,
    *,
    rewrites=False,
    numerics="default",
    donate=(),
    machine=None,
    threads=None,
    checked=False,
):
    patterns = None if rewrites else ()
    options = Options(Numerics(numerics), tuple(donate), patterns, checks_memory=checked)
    return LoadedProgram(lower(graph, options, machine), threads)


def run(graph, inputs, **options):
    """Also checks that no argument is written unless it was donated."""
    arguments = [np.array(x, order="C") for x in inputs]
    results = load(graph, **options)(*arguments)
    for position, (given, original) in enumerate(zip(arguments, inputs)):
        if position not in options.get("donate", ()):
            assert given.tobytes() == original.tobytes(), f"argument {position} was written"
    return results


def count_polls(program, *arguments):
    """How often a call offers to run signal handlers, outside any kernel."""
    polls = []
    poll = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2)(lambda *_: polls.append(1) or 0)
    program.record.poll = ctypes.cast(poll, ctypes.c_void_p)
    program(*arguments)
    return len(polls)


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
