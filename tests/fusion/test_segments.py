"""Scatter-adds as segmented sums, whatever their indices turn out to be."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse

from support import legalizing, rewriting
from support.native import check, graph_of, load, normal, small_machine
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import simplify
from tensorweld.ir import ops
from tensorweld.runtime.host import host_machine

ROWS, ENTRIES = 1100, 2400


def index_patterns(rows=ROWS, entries=ENTRIES):
    rng = np.random.default_rng(0)
    inside, outside = rng.integers(0, rows, entries), rng.integers(-9, rows + 9, entries)
    almost = np.sort(inside)
    almost[-1] = 0
    gaps = np.sort(inside // 300 * 300 + 5)
    alike = [np.full(entries, n) for n in (0, rows - 1, rows, -(2**31))]
    patterns = inside, np.sort(inside), outside, np.sort(outside), almost, gaps, *alike
    return [x.astype(np.int32) for x in patterns]


def ops_of(graph, machine):
    """How many of each kind are outside every loop and branch, and how many in all."""
    main = simplify(graph, Options(), cpu=machine)
    return Counter(map(type, main.nodes)), Counter(map(type, main.all_nodes()))


def check_every_pattern(function, *arrays):
    """The indices are the first argument."""
    patterns, machine = index_patterns(), small_machine()
    graph = graph_of(function, patterns[0], *arrays)
    program = load(graph, rewrites=True, machine=machine, checked=True)
    on_xla = jax.jit(function)
    for ids in patterns:
        with jax.enable_x64():
            wanted = map(np.asarray, jax.tree.leaves(on_xla(ids, *arrays)))
        for found, expected in zip(program(ids, *arrays), wanted, strict=True):
            roundings = 400 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(found, expected, atol=roundings * abs(expected).max())
    return ops_of(graph, machine)


def test_indices_are_tested_for_order_in_each_call():
    def sums(ids, columns, weights, table):
        rows = weights[:, None] * table[columns]
        matrix = sparse.BCOO((weights, jnp.stack([ids, columns], 1)), shape=(ROWS, ROWS))
        return (
            jax.ops.segment_sum(table[columns], ids, ROWS, indices_are_sorted=True),
            jax.vmap(matrix.__matmul__)(table[:, :6].T),
            table.at[ids].add(rows),
            matrix @ table[:, 0],
        )

    table = normal(ROWS, 75, dtype=np.float64)
    weights = normal(ENTRIES, dtype=np.float64)
    _, counts = check_every_pattern(sums, index_patterns()[2][::-1].copy(), weights, table)
    # Short segments of scalars stay a scatter. The others find their starts by one, if in order.
    assert (counts[ops.SegmentSum], counts[ops.Scatter]) == (3, 7)


def test_updates_that_are_taken_in_turn_all_arrive():
    def combined(ids, x):
        rows = jax.vmap(lambda ids, x: jax.ops.segment_min(x, ids, 50))
        pairs = jnp.zeros((50, 3), int).at[ids[0], ids[1] % 3].add(ids[0])
        return jax.ops.segment_max(x[0], ids[0], 50), rows(ids, x), pairs

    ids, x = np.stack(index_patterns(50, 4099)[2:4]), normal(2, 4099)
    x[0, :40], x[1, 9] = -0.0, np.nan
    check(combined, ids, x, rtol=0, checked=True)


def test_indices_that_loops_never_change_are_sorted_once():
    def iterate(ids, columns, weights, x):
        matrix = sparse.BCOO((weights, jnp.stack([ids, columns], 1)), shape=(ROWS, ROWS))

        def step(_, x):
            return jnp.tanh(matrix @ x + jax.ops.segment_sum(jnp.sin(x[columns]), ids, ROWS)) / 9

        return lax.fori_loop(0, 3, lambda _, x: lax.fori_loop(0, 3, step, x[::-1]), x)

    arrays = normal(ENTRIES, dtype=np.float64) / 50, normal(ROWS, dtype=np.float64)
    outside, counts = check_every_pattern(iterate, index_patterns()[2][::-1].copy(), *arrays)
    assert outside[ops.SegmentPlan] == counts[ops.SegmentPlan] > 0
    assert (counts[ops.SegmentSum], counts[ops.Scatter]) == (2, 0)


def test_weights_that_several_entries_share():
    def assemble(ids, columns, weights, x):
        def step(_, x):
            terms = weights[:, None] * x[columns.reshape(-1, 4)]
            return jnp.tanh(x.at[ids].add(terms.ravel())) / 9

        return lax.fori_loop(0, 9, step, x)

    arrays = normal(ENTRIES // 4, dtype=np.float64) / 50, normal(ROWS, dtype=np.float64)
    assert check_every_pattern(assemble, index_patterns()[0], *arrays)[1][ops.SegmentSum] == 1


def test_the_inspector_is_a_stable_sort_in_slabs():
    graph = legalizing.graph_of(ops.SegmentPlan(rewriting.arg("i32[14001]"), ROWS).results[:3])
    program = load(graph, checked=True)
    for ids in index_patterns(entries=14001):
        for found, expected in zip(program(ids), graph.main.evaluate(ids), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_long_segment_does_not_stall():
    ids, terms = np.zeros(1 << 20, np.int32), np.full(1 << 20, 0.1, np.float32)
    graph = graph_of(lambda ids, terms: jax.ops.segment_sum(terms, ids, 2), ids, terms)
    assert ops_of(graph, host_machine())[1][ops.SegmentSum] == 1
    np.testing.assert_allclose(load(graph, rewrites=True)(ids, terms)[0], [0.1 * 2**20, 0], 1e-5)


@pytest.mark.parametrize("width", [(), (3,)])
def test_a_csr_matrix_needs_no_analysis(width):
    def product(values, columns, starts, x):
        return sparse.BCSR((values, columns, starts), shape=(5, 7)) @ x

    starts, columns = np.int32([0, 0, 4, 4, 5, 8]), np.int32([0, 2, 3, 6, 1, 0, 5, 6, 7, 7])
    arrays = normal(10), columns, starts, normal(7, *width)
    graph = graph_of(product, *arrays)
    dense = np.zeros((5, 7), np.float32)
    dense[np.repeat(range(5), np.diff(starts)), columns[:8]] = arrays[0][:8]
    np.testing.assert_allclose(load(graph, rewrites=True)(*arrays)[0], dense @ arrays[3], 1e-5)
    counts = ops_of(graph, host_machine())[1]
    assert (counts[ops.SegmentSum], counts[ops.Scatter], counts[ops.SegmentPlan]) == (1, 0, 0)


def test_few_updates_of_many_rows_stay_a_scatter():
    def update(ids, terms, x):
        return lax.fori_loop(0, 20, lambda k, x: x.at[ids].add(terms * x[k]), x)

    graph = graph_of(update, index_patterns()[0], normal(ENTRIES), normal(9 * ENTRIES))
    assert ops_of(graph, small_machine())[1][ops.SegmentSum] == 0


@pytest.mark.parametrize("starts_blank", [False, True])
def test_long_rows_of_16_bits_are_summed_in_one_row_of_f32(starts_blank):
    def summed(x, ids, rows):
        return (jnp.zeros_like(x) if starts_blank else x).at[ids].add(rows)

    x, rows = np.ones((500, 2, 150), np.float16), np.full((3000, 2, 150), 0.5, np.float16)
    ids = np.random.default_rng(0).integers(0, 510, 3000, np.int32)
    ids[::5], rows[0] = 7, 2048
    program = load(graph_of(summed, x, ids, rows), rewrites=True)
    expected = np.full((510, 2, 150), 1.0 - starts_blank)
    np.add.at(expected, ids, rows)
    np.testing.assert_array_equal(program(x, ids, rows)[0], expected[:500].astype(np.float16))
    assert program.stats.temp_bytes < x.nbytes
