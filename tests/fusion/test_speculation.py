"""Recurrences that forget their start run in lanes, and give the plain loop's bits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support.accuracy import assert_identical
from support.native import graph_of, load, normal
from tensorweld.compiler import pipeline
from tensorweld.compiler.options import Options
from tensorweld.ir import ops
from tensorweld.ir.node import Result
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.runtime.host import host_machine

TRIPS = 40_013
IN_CHUNKS = TRIPS // 16 * 16
NOISE = normal(TRIPS)
TABLE = np.random.default_rng(0).integers(0, 9, (9, 2), np.int32)
MIXING = normal(3, 3) / 4


def scanned(step, init=0.0, **options):
    start = np.float32(init) if isinstance(init, float) else init
    return lambda xs: lax.scan(step, start, xs, **options)


def squashed(state, x):
    return (jnp.tanh(0.9 * state + x),) * 2


def with_totals(carry, x):
    state, total, highest = carry
    new = jnp.sqrt(0.5 * state + x * x)
    return (new, total + state * x, jnp.maximum(highest, new)), None


def automaton(state, x):
    return (jnp.asarray(TABLE)[state, (x > 0).astype(np.int32)],) * 2


def with_a_flag(carry, x):
    is_on, level = carry
    level = jnp.tanh(level / 2 + jnp.where(is_on, x, -x / 2))
    return (jnp.abs(x) > 1 - level, level), (is_on, level)


FORGETFUL = {
    "a scalar": scanned(squashed),
    "backwards": scanned(squashed, reverse=True),
    "sums of its values": scanned(with_totals, (np.float32(1),) * 3),
    "an automaton": scanned(automaton, np.int32(0)),
    "a flag": scanned(with_a_flag, (False, np.float32(0))),
    "a vector": scanned(lambda h, x: (jnp.tanh(MIXING @ h + x),) * 2, np.zeros(3, np.float32)),
    "halves": lambda xs: scanned(squashed, jnp.bfloat16(0))(xs.astype(jnp.bfloat16)),
}


def speculated_trips(function, xs):
    """Where the loop proper takes over, or None if there is no speculation."""
    graph = graph_of(function, xs)
    main = pipeline.rewrite_and_legalize(graph, Options(Numerics.STRICT), host_machine())
    counters = (x.inits[0] for x in main.nodes if isinstance(x, ops.While))
    if not (resumed := tuple(x for x in counters if isinstance(x, Result))):
        return None
    return load(replace(graph, main=Region(main.params, resumed)), numerics="strict")(xs)[0]


def assert_as_the_plain_loop(function, xs, monkeypatch):
    graph = graph_of(function, xs)
    actual = load(graph, rewrites=True, numerics="strict", checked=True)(xs)
    monkeypatch.setattr(pipeline, "SPECULATED_TRIPS", 1 << 40)
    expected = load(graph, rewrites=True, numerics="strict")(xs)
    for pair in zip(actual, expected, strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize("name", FORGETFUL)
def test_lanes_make_all_but_the_last_few_trips(name, monkeypatch):
    assert speculated_trips(FORGETFUL[name], NOISE) == IN_CHUNKS
    assert_as_the_plain_loop(FORGETFUL[name], NOISE, monkeypatch)


def held(state, x):
    """It forgets only where x is not zero."""
    return (jnp.where(x == 0, state, jnp.tanh(state / 2 + x)),) * 2


def with_zeros(start, stop):
    return np.where((np.arange(TRIPS) >= start) & (np.arange(TRIPS) < stop), 0, NOISE)


@pytest.mark.parametrize(
    ("xs", "trips"),
    [
        (with_zeros(9000, 16_000), IN_CHUNKS),
        (with_zeros(300, TRIPS), 0),
        (with_zeros(0, 5000), 0),
        (np.where(np.arange(TRIPS) == 35_000, np.nan, NOISE), IN_CHUNKS),
        (np.where(np.arange(TRIPS) == 3000, np.nan, NOISE), 0),
    ],
    ids=["more passes", "too many passes", "the probe fails", "a late NaN", "an early NaN"],
)
def test_wrong_guesses_are_never_kept(xs, trips, monkeypatch):
    assert speculated_trips(scanned(held), xs) == trips
    assert_as_the_plain_loop(scanned(held), xs, monkeypatch)


def timed(carry, x):
    return (carry[0] + 0.125, jnp.tanh(carry[1] * carry[0] + x)), carry[1]


def forced(xs):
    def step(ys, t):
        for _ in range(4):
            ys = [y + 0.01 * (jnp.cos(t) * z - y * y) for y, z in zip(ys, [*ys[1:], ys[0]])]
        return ys, None

    return lax.scan(step, list(xs[:6]), lax.iota(np.float32, 20_000))[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda xs: scanned(squashed)(xs[:5000]),
        lambda xs: lax.scan(lambda x, _: (jnp.cos(x),) * 2, xs[0], length=TRIPS),
        scanned(lambda total, x: (total + x, total)),
        scanned(timed, (np.float32(0),) * 2),
        forced,
        lambda xs: scanned(lambda h, x: (0.9 * h + x,) * 2, np.zeros(8, np.float32))(
            jnp.tile(xs[:, None], 8) * np.arange(8, dtype=np.float32) + xs[::-1, None]
        ),
    ],
    ids=[
        "short",
        "no inputs",
        "a running sum",
        "it reads a sum",
        "forced",
        "more to move than to wait for",
    ],
)
def test_a_loop_that_cannot_gain_gets_no_more_code(function):
    assert speculated_trips(function, NOISE) is None


def test_a_gradient_in_an_outer_loop_agrees_with_xla():
    def loss(rate, xs):
        return (lax.scan(lambda h, x: (jnp.tanh(rate * h + x),) * 2, 0.0, xs)[1] ** 2).mean()

    def descend(xs):
        return lax.fori_loop(0, 20, lambda _, rate: rate - jax.grad(loss)(rate, xs), 0.5)

    xs = NOISE.astype(np.float64)
    with jax.enable_x64():
        expected = jax.jit(descend)(xs)
    np.testing.assert_allclose(load(graph_of(descend, xs), rewrites=True)(xs)[0], expected, 1e-9)
