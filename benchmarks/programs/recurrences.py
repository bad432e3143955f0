"""Scalar loops in which each trip waits for the one before."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workloads._common import Workload

__all__ = [
    "biquad_filter",
    "collatz_lengths",
    "garch_gradient",
    "holt_winters",
    "kepler_tracking",
    "queue_waits",
    "scalar_metropolis",
    "scalar_sde",
    "spiking_neuron",
    "thomas_solve",
]

LENGTH = 100_000


def _noise(seed, length=LENGTH):
    return np.random.default_rng(seed).normal(size=length)


def garch_gradient() -> Workload:
    """The likelihood of a GARCH(1, 1) model, and its gradient."""

    def loss(p, returns):
        def step(variance, r):
            return p[0] + p[1] * r**2 + p[2] * variance, jnp.log(variance) + r**2 / variance

        return lax.scan(step, returns.var(), returns)[1].sum()

    return jax.value_and_grad(loss), (np.array([0.1, 0.1, 0.8]), _noise(0))


def biquad_filter() -> Workload:
    """A second-order recursive filter, with its state in an array."""

    def apply(b, a, signal):
        def step(state, x):
            y = b[0] * x + state[0]
            return jnp.array([b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y]), y

        return lax.scan(step, jnp.zeros(2), signal)[1]

    return apply, (np.array([0.2, 0.4, 0.2]), np.array([-0.4, 0.2]), _noise(1))


def holt_winters() -> Workload:
    """Exponential smoothing with a trend and a season of 12."""

    def smooth(rates, series):
        def step(state, y):
            level, trend, season = state
            new = rates[0] * (y - season[0]) + (1 - rates[0]) * (level + trend)
            trend = rates[1] * (new - level) + (1 - rates[1]) * trend
            last = rates[2] * (y - new) + (1 - rates[2]) * season[0]
            return (new, trend, jnp.roll(season, -1).at[-1].set(last)), new + trend + season[1]

        return lax.scan(step, (series[0], 0.0, jnp.zeros(12)), series)[1]

    return smooth, (np.array([0.3, 0.05, 0.1]), _noise(2))


def thomas_solve() -> Workload:
    """A tridiagonal system, by elimination and back-substitution."""

    def solve(off, diagonal, right):
        def eliminate(carry, row):
            (c, d), (a, b, r) = carry, row
            pivot = b - a * c
            return (new := (a / pivot, (r - a * d) / pivot)), new

        rows = lax.scan(eliminate, (0.0, 0.0), (off, diagonal, right))[1]
        return lax.scan(lambda x, row: (row[1] - row[0] * x,) * 2, 0.0, rows, reverse=True)[1]

    return solve, (_noise(3) / 4, 4 + _noise(4) / 4, _noise(5))


def queue_waits() -> Workload:
    """Lindley's recursion for the waits in a queue, and the longest of them."""

    def waits(service, gaps):
        all_ = lax.scan(lambda w, x: (jnp.maximum(w + x[0] - x[1], 0), w), 0.0, (service, gaps))[1]
        return all_.mean(), all_.max()

    return waits, (0.9 * _noise(6) ** 2, _noise(7) ** 2)


def spiking_neuron() -> Workload:
    """An exponential integrate-and-fire neuron, with a branch for its reset."""

    def simulate(currents):
        def step(state, current):
            v, w = state
            v, w = v + 0.05 * (jnp.exp(v - 1) - v - w + current), w + 0.005 * (0.2 * v - w)
            return lax.cond(v > 3, lambda: (0.0, w + 0.1), lambda: (v, w)), v > 3

        return lax.scan(step, (0.0, 0.0), currents)[1].sum()

    return simulate, (0.5 + _noise(8),)


def kepler_tracking() -> Workload:
    """Kepler's equation along an orbit, by Newton's method from the last solution."""

    def track(eccentricity, means):
        def solve(anomaly, mean):
            def residual(x):
                return x - eccentricity * jnp.sin(x) - mean

            def improve(x):
                return x - residual(x) / (1 - eccentricity * jnp.cos(x))

            return (lax.while_loop(lambda x: abs(residual(x)) > 1e-11, improve, anomaly),) * 2

        return lax.scan(solve, 0.0, means)[1]

    return track, (np.array(0.6), np.linspace(0, 200, 10_000))


def scalar_sde() -> Workload:
    """One path of a square-root diffusion, with a key that is split in every step."""

    def path(seed, rate):
        def step(carry, _):
            key, own = jax.random.split(carry[0])
            x = carry[1]
            x += 0.01 * rate * (1 - x) + 0.03 * jnp.sqrt(abs(x)) * jax.random.normal(own)
            return (key, x), x

        return lax.scan(step, (jax.random.key(seed), 1.0), length=20_000)[1]

    return path, (np.array(3, np.int32), np.array(2.0))


def scalar_metropolis() -> Workload:
    """One random-walk chain on a double well, with its noise drawn beforehand."""

    def chain(moves, tosses):
        def step(x, noise):
            y = x + noise[0]
            x = jnp.where(noise[1] < jnp.exp((x**2 - 1) ** 2 - (y**2 - 1) ** 2), y, x)
            return x, x

        return lax.scan(step, 0.0, (moves, tosses))[1]

    return chain, (_noise(9), np.random.default_rng(10).uniform(size=LENGTH))


def collatz_lengths() -> Workload:
    """Integer loops of unknown length, one after another."""

    def length(n):
        def step(state):
            return jnp.where(state[0] % 2 == 0, state[0] // 2, 3 * state[0] + 1), state[1] + 1

        return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    return lambda starts: lax.map(length, starts), (np.arange(1, 3000),)
