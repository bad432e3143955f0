"""Loops that are too long to batch whole, or whose count is dynamic, are batched by blocks."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.loops import fori, nodes_of, until
from support.native import graph_of, load
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.types import F32, I32
from tensorweld.rewrites import optimize_graph


def forced(i, state):
    return state * 0.5 + ops.Cos(ops.convert(i, F32))


def test_a_dynamic_count_gets_blocks_and_a_remainder():
    limit = ops.Rem(arg("i32[]") * 97, ops.scalar(700, I32))
    results = assert_rewrites(
        "while_strip_mine", until(limit, forced, [arg("f32[]")]).results, native=True
    )
    assert len(nodes_of(results, ops.While)) == 3


def test_short_cheap_and_printed_loops_stay():
    state, limit = arg("f32[]"), arg("i32[]")
    assert_unchanged("while_strip_mine", until(limit, forced, [state]).results)
    assert_unchanged("while_strip_mine", fori(300, forced, [state]).results, native=True)
    feedback = until(limit, lambda i, x: ops.Cos(x), [state])
    assert_unchanged("while_strip_mine", feedback.results, native=True)


def hashed(first, last):
    def trip(i, state):
        return state * 3 + (1000 * jnp.cos(i.astype(np.float32) % 7)).astype(np.int32)

    return lax.fori_loop(first, last, trip, np.int32(1))


def batched_cosines(graph):
    main = optimize_graph(graph, Numerics.DEFAULT, native=True).main
    return sorted(x.size for x in main.all_nodes() if isinstance(x, ops.Cos))


def test_blocks_make_exactly_the_loop_s_trips():
    graph = graph_of(hashed, np.int32(0), np.int32(0))
    assert batched_cosines(graph) == [1, 256]
    ours, plain = load(graph, rewrites=True), load(graph)
    least, most = -(2**31), 2**31 - 1
    spans = (0, 0), (5, 260), (5, 261), (-900, 900), (9, -9), (most - 600, most), (most, least)
    for span in [*spans, (least, least + 513)]:
        bounds = [np.array(n, np.int32) for n in span]
        assert ours(*bounds) == plain(*bounds)


@pytest.mark.parametrize(("trips", "sizes"), [(5_000_000, [62_500]), (5_000_011, [19_275, 65_536])])
def test_a_very_long_loop_takes_little_memory(trips, sizes):
    graph = graph_of(lambda: hashed(0, trips))
    assert batched_cosines(graph) == sizes
    assert load(graph, rewrites=True)() == load(graph)()
