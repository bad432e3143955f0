"""Computations on all pairs go by strips, with the same results in linear memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw
from support.rewriting import assert_same_array
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import rewrite_and_legalize
from tensorweld.fusion import strip_mining
from tensorweld.ir.numerics import Numerics


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def field(x, y):
    r = x[:, None] - y[None]
    return (jnp.cross(jnp.roll(y, 1, 0)[None], r) / (distances(x, y)[..., None] + 1)).sum(1)


def gradient(function):
    return jax.grad(lambda x, y: (function(x, y) ** 2).sum(), (0, 1))


PROGRAMS = {
    "field": gradient(field),
    "attention": gradient(lambda x, y: jax.nn.softmax(x @ y.T) @ y),
    "two normalizations": lambda x, y: jax.nn.softmax(jax.nn.softmax(x @ y.T, 0), 1) @ y,
    "nearest": gradient(lambda x, y: distances(x, y).min(0).sum() + distances(x, y).min(1).sum()),
    "triangle": lambda x, y: (jnp.tril(distances(x, y)).sum(0), (distances(x, y) < 1).sum()),
    "neighbours": lambda x, y: jax.lax.top_k(-distances(x, y), 3),
    "in a loop": lambda x, y: jax.lax.fori_loop(0, 20, lambda _, x: x + field(x, y) / 99, x),
    "half": lambda x, y: (x.astype("f2") @ y.astype("f2").T).sum(0, dtype="f2"),
}


def points(*counts):
    return [np.random.default_rng(n).standard_normal((n, 3), np.float32) for n in counts]


def largest(region):
    return max(type_.size for node in region.all_nodes() for type_ in node.types)


def legalized(function, inputs):
    graph = tw.parse(jax.jit(function).lower(*inputs).as_text()).graph()
    return rewrite_and_legalize(graph, Options())


@pytest.fixture
def small_strips(monkeypatch):
    for name, value in {"LARGE": 4000, "_STRIP": 1, "_FEWEST_ROWS": 8}.items():
        monkeypatch.setattr(strip_mining, name, value)


@pytest.mark.parametrize("counts", [(96, 80), (97, 83)], ids=["even", "overlapping"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_strips_give_the_same_results(small_strips, name, counts):
    main = legalized(PROGRAMS[name], inputs := points(*counts))
    mined = strip_mining.strip_mine(main, Numerics.DEFAULT)
    assert largest(mined) * 6 < largest(main)
    for got, wanted in zip(mined.evaluate(*inputs), main.evaluate(*inputs), strict=True):
        tolerance = 4e-3 if name == "half" else 1e-4
        np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max())


def test_strict_numerics_split_no_float_sum(small_strips):
    main = legalized(field, inputs := points(96, 80))
    mined = strip_mining.strip_mine(main, Numerics.STRICT)
    assert mined != main
    assert_same_array(mined.evaluate(*inputs)[0], main.evaluate(*inputs)[0])
    total = legalized(lambda x, y: jnp.sin(distances(x, y)).sum(), inputs)
    assert strip_mining.strip_mine(total, Numerics.STRICT) == total


def test_pairs_that_are_needed_whole_stay(small_strips):
    main = legalized(lambda x, y: (d := x @ y.T, jnp.sin(d).sum(0)), points(96, 80))
    assert strip_mining.strip_mine(main, Numerics.DEFAULT) == main


def test_native_code_stores_no_pairs():
    x, y = points(1501, 1409)
    run = tw.jit(field)
    np.testing.assert_allclose(run(x, y)[-40:], field(x[-40:], y), atol=1e-2, rtol=1e-4)
    assert run.stats.temp_bytes < 1501 * 1409
