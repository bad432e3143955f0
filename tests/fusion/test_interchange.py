"""Ensembles of loops go by strips, on all threads, and give what the plain loop does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vmap

from support.native import graph_of, load
from tensorweld.backends.cpu.parallel_loops import as_parallel
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.fusion import interchange
from tensorweld.ir import ops
from tensorweld.ir.steps import Loop

TABLE = np.arange(35, dtype=np.int32).reshape(7, 5) ** 2 % 11


def collatz(x):
    def step(state):
        n, seen = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), seen.at[n % 3].add(1)

    return lax.while_loop(lambda state: state[0] > 1, step, (x[0] + 1, x))


def walk(x):
    def step(x, t):
        inner = lax.while_loop(lambda n: n % 4 > 0, lambda n: n + 1, x[1])
        shared = lax.cond(t % 3 > 0, lambda: jnp.sort(x), lambda: jnp.cumsum(x[::-1]))
        x = (shared + jnp.asarray(TABLE)[x[0] % 7, :3] + x[x[2] % 3] + inner) % 97
        return lax.optimization_barrier(x @ TABLE[:3, :3] % 89), (x[1:], t * t)

    return lax.scan(step, x, jnp.arange(20))


def numbered(x):
    """An iota along the lanes, and a carry that all of them share."""
    return lax.fori_loop(
        0,
        30,
        lambda i, s: (
            (s[0] * 3 + jnp.arange(len(x), dtype=x.dtype)[:, None] + s[1]) % 99,
            s[1] * 2 % 7,
        ),
        (x, 1),
    )


INDEPENDENT = {
    "a condition for each lane": vmap(collatz),
    "two batch axes": lambda x: vmap(vmap(collatz))(jnp.stack([x, x + 7], 1)),
    "nested control flow": vmap(walk),
    "no vmap": numbered,
}
COUPLED = {
    "neighbours": lambda x: lax.fori_loop(0, 30, lambda _, x: (x + jnp.roll(x, 1, 0)) % 99, x),
    "a total": lambda x: lax.fori_loop(0, 30, lambda _, x: (x * 3 + x.sum(0, x.dtype)) % 99, x),
    "a gather": lambda x: lax.fori_loop(0, 30, lambda _, x: (x + x[x[:, 0] % 32]) % 99, x),
    "no mask": lambda x: lax.while_loop(lambda x: (x < 9999).any(), lambda x: x * 2 + 1, x),
}


@pytest.fixture(autouse=True)
def any_work_pays(monkeypatch):
    for name, value in {"_LEAST_WORK": 0, "_WORK_TO_COPY": 0, "_MOST_REPEATED": 9}.items():
        monkeypatch.setattr(interchange, name, value)
    monkeypatch.setattr("tensorweld.backends.cpu.parallel_loops._LEAST_WORK", 0)


def lanes(count):
    return np.random.default_rng(count).integers(0, 99, (count, 3), np.int32)


def parallel_loops(graph):
    placed = place(graph, Options())
    return [x for x in placed.main.all_steps() if isinstance(x, Loop) and as_parallel(x, placed)]


def assert_as_xla(function, graph, x):
    wanted = jax.tree.leaves(jax.jit(function)(x))
    for got, expected in zip(load(graph, rewrites=True, threads=3)(x), wanted, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_lanes_run_as_tasks(name):
    x = lanes(64 if name == "two batch axes" else 101)
    graph = graph_of(INDEPENDENT[name], x)
    assert len(parallel_loops(graph)) == 1
    assert_as_xla(INDEPENDENT[name], graph, x)


@pytest.mark.parametrize("name", COUPLED)
def test_lanes_that_read_each_other_stay_together(name):
    graph = graph_of(COUPLED[name], x := lanes(64))
    assert interchange.interchange(graph.main) == graph.main
    assert_as_xla(COUPLED[name], graph, x)


def test_a_map_is_parallel_and_a_recurrence_is_not():
    def recurrence(x):
        return lax.fori_loop(1, 40, lambda i, x: x.at[i].set(collatz(x[i - 1] % 50)[1]), x)

    def mapped(x):
        return lax.map(collatz, x)

    for function, count in (mapped, 1), (recurrence, 0):
        graph = graph_of(function, x := lanes(400))
        assert len(parallel_loops(graph)) == count
        assert_as_xla(function, graph, x)


def test_records_change_layout_at_calls_reshapes_and_constants():
    def function(x):
        def step(i, state):
            x, y = state
            flat = lax.cond(i % 2 > 0, lambda z: z[::-1], lambda z: z + 1, x.reshape(-1))
            return (flat.reshape(x.shape) + y[:, 0]) % 99, y.at[:, i % 2].add(x)

        start = np.arange(x.size * 2, dtype=np.int32).reshape(-1, 2, 3) ** 2
        return lax.fori_loop(0, 19, step, (x, start))[1].reshape(-1)

    assert_as_xla(function, graph_of(function, x := lanes(20)), x)


def test_lanes_with_a_scalar_inner_loop_share_vectors():
    def sweeps(row):
        def sweep(_, row):
            return lax.scan(lambda c, x: ((c * 3 + x) % 99,) * 2, row[0], row)[1]

        return lax.fori_loop(0, 30, sweep, row)

    def strip_rows(function):
        main = interchange.interchange(graph_of(vmap(function), np.ones((32, 200), np.int32)).main)
        return {
            x.shape[0]
            for x in main.all_nodes()
            if isinstance(x, ops.DynamicSlice) and x.x.shape == (32, 200)
        }

    assert strip_rows(sweeps) == {16}
    assert strip_rows(lambda row: lax.fori_loop(0, 300, lambda _, x: x * 3 % 99, row)) == {1}
