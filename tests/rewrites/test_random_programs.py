"""Optimized programs against the originals, both on the interpreter."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.leeway import AmbiguousError, Expected, run
from support.programs import programs
from support.rewriting import arg, region_of, tensor_type
from support.well_formed import verify
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.walk import topological
from tensorweld.rewrites import optimize_graph
from tensorweld.rewrites.builders import reshape_step, view_of
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.rule import registered_rules


@pytest.mark.parametrize(
    ("numerics", "native"),
    [(Numerics.DEFAULT, False), (Numerics.DEFAULT, True), (Numerics.STRICT, False)],
)
@given(program=programs(max_steps=12))
@settings(derandomize=True, database=None, deadline=None, max_examples=120)
def test_optimizing_keeps_the_results(program, numerics, native):
    optimized = optimize_graph(program.graph, numerics, native=native)
    verify(optimized)
    program.check(optimized.main.evaluate(*program.inputs))


@given(program=programs(), seed=st.integers(0, 1000))
@settings(derandomize=True, database=None, deadline=None, max_examples=120)
def test_no_rule_relies_on_another_having_run(program, seed):
    names = [name for name, rule in registered_rules().items() if rule.default]
    optimized = optimize_graph(
        program.graph, patterns=random.Random(seed).sample(names, len(names) // 3)
    )
    program.check(optimized.main.evaluate(*program.inputs))


def test_an_empty_tensor_can_be_viewed():
    assert view_of(arg("i32[0,4]"), reshape_step((4, 0))).shape == (4, 0)


def expect(build, data):
    x = arg(f"f32[{len(data)}]")
    result, known = build(x), {x: Expected(np.float32(data))}
    run(topological([result]), known)
    return known[result]


def total(x):
    return ops.Reduce(
        ops.combiner(ops.Add, x.dtype), (x,), (ops.scalar(0, x.dtype),), (0,)
    ).results[0]


def test_the_comparison_is_exact_where_every_order_of_summation_is():
    expected = expect(total, [0.25, -3, 4])
    expected.check(np.float32(1.25))
    with pytest.raises(AssertionError):
        expected.check(np.nextafter(np.float32(1.25), 2))


@pytest.mark.parametrize("build", [total, lambda x: ops.Tanh(x) > 0.5, lambda x: x * x - x])
def test_results_that_depend_on_rounding_are_never_generated(build):
    with pytest.raises(AmbiguousError):
        expect(build, [1e8, 0.1, -1e8])


def test_rules_that_move_slices_do_not_undo_those_that_merge_views():
    rows = ops.slice_axis(arg("f32[1,3,2]"), 1, 1, 3)
    iota = ops.Iota(tensor_type("i32[3000,9]"), 0)
    graph = Graph(
        region_of(
            [
                rows,
                ops.slice_axis(ops.reshape(rows, (4,)), 0, 0, 3),
                ops.slice_box(iota, (7, 0), (2000, 1)),
            ]
        )
    )
    report = Report()
    optimize_graph(graph, native=True, report=report)
    assert report.unfinished == ()
