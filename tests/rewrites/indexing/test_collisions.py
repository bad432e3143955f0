"""Scatters whose lanes meet in a known pattern, as the gradients of ordinary indexing are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.native import check, graph_of, load, normal
from support.rewriting import arg, assert_rewrites, assert_same_array, assert_unchanged
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import simplify
from tensorweld.ir import ops
from tensorweld.ir.ops.reductions import overwriting
from tensorweld.ir.types import F32, F64, I32
from tensorweld.runtime.host import host_machine

N = 320
X, Y, FEW, AT = arg(f"f32[{N}]"), arg(f"f32[{N}]"), arg("f32[5]"), arg("i32[5]")
EACH = ops.iota((N,), 0)


def scatter(x, indices, updates, monoid=None):
    body = ops.combiner(monoid, x.dtype) if monoid else overwriting(x.dtype)
    dims = ops.IndexingDims((), (0,), (0,), indices.rank)
    return ops.Scatter(body, (x,), indices, (updates,), dims).results[0]


def test_indices_that_wrap_or_stop_are_scattered_in_pieces():
    wrapped, stopped = ops.Rem(EACH + 7, ops.splat(N, EACH.type)), ops.Min(EACH * 2, EACH * 0 + 99)
    assert_rewrites("scatter_affine_pieces", scatter(X, wrapped, Y, ops.Add), native=True)
    assert_rewrites("scatter_affine_pieces", scatter(X, stopped, Y), native=True)
    assert_unchanged("scatter_affine_pieces", scatter(X, EACH ^ 5, Y), native=True)


def test_pieces_of_an_inner_axis_need_a_combiner_that_commutes():
    places = ops.Min(ops.iota((4, 80), 1), ops.full((4, 80), 60, I32)) + ops.iota((4, 80), 0)
    updates = ops.reshape(Y, (4, 80))
    assert_rewrites("scatter_affine_pieces", scatter(X, places, updates, ops.Max), native=True)
    assert_unchanged("scatter_affine_pieces", scatter(X, places, updates), native=True)


def test_updates_with_one_index_are_reduced_first():
    name, updates = "scatter_repeated_indices", ops.reshape(Y, (5, 64))
    for places in ops.broadcast(AT, (5, 64), (0,)), ops.iota((5, 64), 1):
        summed = scatter(X, places, updates, ops.Add)
        (new,) = assert_rewrites(name, summed, native=True, numerics="default")
        assert new.op.updates[0].size in (5, 64)
        assert_unchanged(name, summed, native=True, numerics="strict")
        assert_unchanged(name, scatter(X, places, updates), native=True)


def test_a_select_by_a_few_marks_overwrites_them():
    blank, numbers = ops.full((N,), 0, I32), ops.iota((5,), 0)
    spaced = ops.Pad(numbers + 1, ops.scalar(0, I32), (3,), (N - 88,), (20,))
    for marked in scatter(blank, AT, numbers + 1), spaced:
        for mask in marked.eq(0), marked > 0:
            assert_rewrites("select_of_marks", ops.Select(mask, X, Y), native=True)
    assert_unchanged(
        "select_of_marks", ops.Select(scatter(blank, AT, numbers).eq(0), X, Y), native=True
    )


def test_adding_the_last_update_of_each_place_overwrites():
    def summed(numbers, base):
        marked = scatter(ops.full((N,), 0, I32), AT, numbers)
        updates = ops.where(ops.take(marked, AT).eq(numbers), FEW, 0)
        return scatter(base(marked), AT, updates, ops.Add)

    name, numbers, zeros = "scatter_add_of_winners", ops.iota((5,), 0) + 1, ops.full((5,), 0, F32)
    assert_rewrites(name, summed(numbers, lambda y: ops.where(y.eq(0), X, 0)), native=True)
    assert_rewrites(name, summed(numbers, lambda _: scatter(X, AT, zeros)), native=True)
    assert_unchanged(name, summed(numbers, lambda _: X), native=True)
    assert_unchanged(name, summed(numbers * 0 + 1, lambda _: scatter(X, AT, zeros)), native=True)


def pulled_back(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def nodes_of(function, *arrays):
    return [*simplify(graph_of(function, *arrays), Options(), cpu=host_machine()).all_nodes()]


def frames(x):
    return x[jnp.arange(0, x.size - 8, 3)[:, None] + jnp.arange(8)]


def periodic(x):
    return x[(jnp.arange(x.size) + 1) % x.size] - x[jnp.clip(jnp.arange(x.size) - 9, 0)]


def filled(x):
    return jnp.fill_diagonal(x[:900].reshape(20, 45), 2, inplace=False)


def strided(x):
    return x[:1000].reshape(8, 125)[1::3, 2::7]


def test_gradients_of_static_indexing_have_the_right_values():
    def gradients(x):
        return [pulled_back(f)(x) for f in (frames, periodic, filled, strided, lambda x: x[3::5])]

    check(gradients, normal(1003), checked=True)


@pytest.mark.parametrize(("function", "scatters"), [(frames, 1), (periodic, 0)])
def test_static_indices_are_neither_sorted_nor_summed_in_f64(function, scatters):
    nodes = nodes_of(pulled_back(function), np.zeros(600_000, np.float32))
    assert not any(isinstance(x, ops.SegmentPlan) for x in nodes)
    assert sum(isinstance(x, ops.Scatter) and x.indices.size > 10 for x in nodes) == scatters
    assert not any(type_.dtype is F64 for x in nodes for type_ in x.types)


@pytest.mark.parametrize(
    ("updates", "is_wide"), [(lambda at: 1.0, False), (lambda at: at > 3, False), (jnp.sin, True)]
)
def test_counts_need_no_wider_accumulator(updates, is_wide):
    def summed(at):
        return jnp.zeros(9, np.float32).at[at].add(jnp.float32(updates(at)))

    nodes = nodes_of(summed, np.zeros(20_000, np.int32))
    assert {x.xs[0].dtype for x in nodes if isinstance(x, ops.Scatter)} == {F64 if is_wide else F32}


def test_the_gradients_of_many_diagonals_share_one_tensor():
    def gradient(x, cotangent):
        def diagonals(x):
            return [x.ravel()[k : k + 41 * 33 : 41] for k in (0, 0, 1, 2, 43)], x

        return jax.vjp(diagonals, x)[1](([*cotangent], x))[0]

    x, cotangent = normal(40, 40), normal(5, 33)
    x[:2], cotangent[:, :2] = -0.0, -0.0
    graph = graph_of(gradient, x, cotangent)
    program = load(graph, rewrites=True, numerics="strict")
    assert_same_array(program(x, cotangent)[0], graph.main.evaluate(x, cotangent)[0])
    assert program.stats.temp_bytes <= x.nbytes
