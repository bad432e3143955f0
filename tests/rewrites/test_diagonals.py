"""Diagonals of products, and products with diagonal and one-hot matrices, as JAX writes them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support.native import graph_of, load, normal
from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops
from tensorweld.ir.numerics import Numerics
from tensorweld.rewrites import optimize_graph
from tensorweld.rewrites.costs import work

N = 96
PICKS = np.random.default_rng(0).integers(-3, N + 3, 2 * N, np.int32)

QUADRATIC = {
    "a diagonal": lambda a, b, d, _: jnp.diag(a @ b),
    "a posterior variance": lambda a, b, d, _: jnp.diag(jnp.outer(d, d) - 2 * (a.T @ b).T),
    "a trace": lambda a, b, d, _: jnp.trace(a @ b.T + jnp.eye(N, dtype=a.dtype)),
    "scaled rows": lambda a, b, d, _: jnp.diag(d) @ a,
    "scaled columns": lambda a, b, d, _: a[:50] @ jnp.diag(d),
    "an identity": lambda a, b, d, _: jnp.eye(N, dtype=a.dtype) @ a,
    "a shifted diagonal": lambda a, b, d, _: jnp.eye(N, k=1, dtype=a.dtype) @ a,
    "a scaled identity": lambda a, b, d, _: a @ (d[3] * jnp.eye(N, dtype=a.dtype)),
    "an identity times a row": lambda a, b, d, _: (jnp.eye(N, dtype=a.dtype) * d) @ a,
    "and times a column": lambda a, b, d, _: (d[:, None] * jnp.eye(N, dtype=a.dtype)) @ a,
    "an embedding": lambda a, b, d, at: jax.nn.one_hot(at, N, dtype=a.dtype) @ a,
    "picked columns": lambda a, b, d, at: a @ jax.nn.one_hot(at, N, dtype=a.dtype, axis=0),
}
CUBIC = {
    "a triangle": lambda a, b, d, _: jnp.tril(b) @ a,
    "counts": lambda a, b, d, at: jax.nn.one_hot(at[:N], N, dtype=a.dtype).T @ a,
    "the product is needed too": lambda a, b, d, _: (jnp.diag(a @ b), a @ b),
}


def operands(dtype=np.float32):
    a, b, d = 9 * normal(N, N), 9 * normal(N, N)[::-1], 9 * normal(N)
    return *(x.astype(dtype) for x in (a, b, d)), PICKS


def work_of_products(function, numerics=Numerics.DEFAULT):
    main = optimize_graph(graph_of(function, *operands()), numerics, native=True).main
    return work(*(x for x in main.nodes if isinstance(x, ops.Dot)))


def assert_as_written(function, *xs):
    graph = graph_of(function, *xs)
    for actual, expected in zip(load(graph, rewrites=True)(*xs), graph.main.evaluate(*xs)):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=0.01)


@pytest.mark.parametrize("name", QUADRATIC)
def test_the_work_is_quadratic(name):
    assert work_of_products(QUADRATIC[name]) <= N * N
    assert_as_written(QUADRATIC[name], *operands())
    assert_as_written(QUADRATIC[name], *operands(np.int32))


@pytest.mark.parametrize("name", QUADRATIC)
def test_zeros_still_meet_what_is_not_finite(name):
    a, b, d, at = operands()
    a[5, 7], a[9, 9], a[20, 9], a[30, 31], d[40] = np.inf, -np.inf, np.inf, np.nan, 0
    assert_as_written(QUADRATIC[name], a, b, d, at)
    d[3] = np.inf
    assert_as_written(QUADRATIC[name], a, b, d, at)
    assert_as_written(QUADRATIC[name], b, b, d, at)


@pytest.mark.parametrize("name", CUBIC)
def test_other_products_stay(name):
    assert work_of_products(CUBIC[name]) >= N**3
    assert_as_written(CUBIC[name], *operands())


def test_strict_sums_keep_their_zeros():
    assert work_of_products(QUADRATIC["scaled rows"], Numerics.STRICT) == N**3


def test_a_trace_reads_only_the_diagonal():
    def masked_sum(offset):
        mask = (ops.iota((N, N), 0) + offset).eq(ops.iota((N, N), 1))
        return ops.reduce(ops.Add, ops.where(mask, arg(f"f32[{N},{N}]"), 0), (0, 1))

    assert_rewrites("trace_to_diagonal", masked_sum(0), numerics="default")
    assert_unchanged("trace_to_diagonal", masked_sum(1), numerics="default")
