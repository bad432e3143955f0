"""Sizes at which tiles, panels, partial results and threads come into play."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from support.native import check, graph_of, normal


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("mk,kn->mn", (131, 259), (259, 197)),
        ("mk,nk->mn", (67, 300), (150, 300)),
        ("km,kn->nm", (2500, 70), (2500, 33)),
        ("km,kn->mn", (530, 528), (530, 256)),
        ("mk,kn->mn", (40, 5000), (5000, 70)),
        ("km,kn->mn", (12_288, 48), (12_288, 70)),
        ("mk,k->m", (1001, 517), (517,)),
        ("k,kn->n", (517,), (517, 1001)),
        ("km,kn->mn", (40_001, 3), (40_001, 5)),
        ("bmk,bkn->bmn", (37, 9, 21), (37, 21, 17)),
        ("bqhd,bkhd->bhqk", (2, 50, 3, 24), (2, 70, 3, 24)),
    ],
)
@pytest.mark.parametrize("missing", [(), ("avx512f",)])
def test_products(subscripts, left, right, missing):
    def product(a, b):
        return jnp.einsum(subscripts, a, b)

    check(product, normal(*left), normal(*right), machine=native.narrower_machine(*missing))


@pytest.mark.parametrize(
    ("layout", "image", "kernel", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), (3, 19, 17, 5), (3, 3, 5, 40), {}),
        (("NCHW", "OIHW", "NCHW"), (2, 12, 21, 35), (20, 12, 3, 2), {"rhs_dilation": (2, 1)}),
        (("NCHW", "OIHW", "NCHW"), (2, 12, 21, 35), (24, 1, 3, 3), {"feature_group_count": 12}),
        (("NHWC", "HWIO", "NHWC"), (2, 9, 8, 16), (3, 3, 16, 8), {"lhs_dilation": (2, 2)}),
    ],
)
def test_convolutions(layout, image, kernel, options):
    def convolve(x, w):
        padding = [(1, 2), (1, 0)]
        return lax.conv_general_dilated(x, w, (1, 2), padding, dimension_numbers=layout, **options)

    check(convolve, normal(*image), normal(*kernel))


@pytest.mark.parametrize("shape", [(100_003,), (17, 9001), (9001, 17), (30_011, 3), (53, 47, 43)])
def test_reductions_along_every_axis(shape):
    def reductions(x):
        return [f(axis) for f in (x.sum, x.max, x.argmin) for axis in (None, *range(x.ndim))]

    x = np.round(normal(*shape) * 8)  # whole numbers, so that sums are exact and minima tie
    for actual, expected in zip(native.run(graph_of(reductions, x), [x]), reductions(x)):
        np.testing.assert_array_equal(actual, expected)


def test_a_last_tile_may_hold_a_single_term():
    for rows in range(17, 34):
        check(lambda x: jnp.exp(x).sum(0), normal(rows, 3), machine=native.small_machine())


def test_a_long_cumulative_sum_does_not_drift():
    check(jnp.cumsum, np.full(3000, 0.1, np.float32), rtol=2e-7)


def test_strict_sums_keep_their_order():
    x = normal(5000) * np.float32(1e4)
    (total,) = native.run(graph_of(jnp.sum, x), [x], numerics="strict")
    assert total == np.cumsum(x, dtype=np.float32)[-1]


def test_results_do_not_depend_on_the_number_of_threads():
    def function(x, bins):
        sums = jnp.zeros((50, 300), x.dtype).at[bins].add(x)
        return x.sum(), x.sum(0), x.T @ x[:, :2], sums

    inputs = normal(4001, 300), np.arange(4001, dtype=np.int32) % 50
    graph = graph_of(function, *inputs)
    results = [native.run(graph, inputs, threads=threads) for threads in (1, 2, 7)]
    assert len({b"".join(x.tobytes() for x in result) for result in results}) == 1


@pytest.mark.parametrize("shape", [(67, 131), (300, 2), (300, 3), (77, 4), (41, 9), (5, 19, 35)])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_transposes_in_registers(shape, dtype):
    def both_ways(x, y):
        return x.T + y, y.T - x

    x = (normal(*shape) * 20).astype(dtype)
    check(both_ways, x, x.T[::-1], rtol=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extrema_keep_nan_and_order_the_zeros(dtype):
    values = np.array([np.nan, -np.inf, -1.5, -0.0, 0.0, 1.5, np.inf], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    graph = graph_of(lambda x, y: (lax.max(x, y), lax.min(x, y)), x, y)
    for actual, expected in zip(native.run(graph, [x, y]), graph.main.evaluate(x, y)):
        is_number = ~np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), ~is_number)
        assert actual[is_number].tobytes() == expected[is_number].tobytes()


def test_a_histogram_is_counted_in_private_groups():
    bins = np.random.default_rng(0).integers(-3, 40, 70_003, dtype=np.int32)
    graph = graph_of(lambda bins: jnp.ones(37, jnp.int32).at[bins].add(2, mode="drop"), bins)
    expected = 1 + 2 * np.bincount(bins % 37, bins < 37)
    np.testing.assert_array_equal(native.run(graph, [bins])[0], expected)
    assert native.load(graph).stats.temp_bytes >= 4 * 37 * 4


@pytest.mark.parametrize("padding", [(8, 0), (0, 8)])
def test_a_scan_keeps_the_order_of_a_combiner_that_does_not_commute(padding):
    def first_nonzero(x):
        def first(a, b):
            return lax.select(a != 0, a, b)

        return lax.reduce_window(x, np.int32(0), first, (9,), (1,), [padding])

    check(first_nonzero, np.array([0, 3, 0, 0, 5, 7, 0, 2, 0], np.int32))
