"""Bit generators against XLA, and `rng` against its distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax import lax

import tensorweld as tw
from support.legalizing import RUNNERS, assert_close, graph_of, on_xla, trace
from support.rewriting import arg
from tensorweld.ir import ops
from tensorweld.ir.types import BF16, F32, I8

each_runner = pytest.mark.parametrize("run", RUNNERS)
NEAR_A_CARRY = np.array([0x0123456789ABCDEF, 2**64 - 2], np.uint64)


@pytest.mark.parametrize("algorithm", lax.RandomAlgorithm)
def test_streams_are_xlas(algorithm):
    requests = [
        ((), np.uint32),
        ((3, 7, 5), np.uint32),
        ((3, 4, 6), np.uint16),
        ((1, 1), np.uint8),
        ((3, 3), np.uint64),
        ((0, 2), np.uint32),
    ]

    def draw(key):
        return [lax.rng_bit_generator(key, *request, algorithm=algorithm) for request in requests]

    graph, expected = trace(draw, NEAR_A_CARRY), on_xla(draw, NEAR_A_CARRY)
    for run in RUNNERS:
        assert_close(run(graph, NEAR_A_CARRY), expected)


@each_runner
def test_philox_with_a_counter_of_two_words(run):
    """Known answers from Random123: key and counter all ones, then the carry out of the counter."""
    graph = graph_of(ops.RngBitGenerator("PHILOX", arg("ui64[3]"), arg("ui32[4]").type))
    state, bits = run(graph, np.full(3, 2**64 - 1, np.uint64))
    assert list(bits) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    assert list(state) == [2**64 - 1, 0, 0]


@each_runner
def test_draws_follow_their_distributions(run, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda count: 0)  # or one run in 500 would fail

    def draw(distribution, a, b, dtype):
        return ops.Rng(distribution, ops.scalar(a, dtype), ops.scalar(b, dtype), (4000,))

    draws = [("UNIFORM", -1, 3, F32), ("NORMAL", 5, 2, F32)]
    draws += [("UNIFORM", -100, 100, I8), ("UNIFORM", 1, 2, BF16)]
    uniform, normal, integers, coarse = run(graph_of([draw(*request) for request in draws]))
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert scipy.stats.kstest(normal, scipy.stats.norm(5, 2).cdf).pvalue > 0.001
    assert set(integers) == set(range(-100, 100))
    assert (coarse.min(), coarse.max()) == (1, 2 - 2**-7)


@each_runner
def test_every_draw_and_every_trip_gets_other_numbers(run):
    def draw():
        return lax.rng_uniform(0.0, 1.0, (2,))

    def inner(carry, _):
        return carry, lax.cond(carry > 0, draw, lambda: jnp.zeros(2))

    def outer(carry, _):
        return carry, (draw(), lax.scan(inner, carry, length=3)[1])

    graph = trace(lambda x: (draw(), draw(), lax.scan(outer, x, length=3)[1]), np.float32(1))
    numbers = np.concatenate([result.ravel() for result in run(graph, np.float32(1))])
    assert len(set(numbers)) == numbers.size == 28


def test_a_jitted_draw_differs_in_each_call_and_in_each_trip_of_a_loop_of_xlas():
    draw = tw.jit(lambda: lax.rng_uniform(0.0, 1.0, (2,)))
    trips = jax.jit(lambda: lax.scan(lambda c, _: (c, (draw(), draw())), 0, length=3)[1])
    assert len(set(np.concatenate([draw(), draw(), np.ravel(trips()), np.ravel(trips())]))) == 28
