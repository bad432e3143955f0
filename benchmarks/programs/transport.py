"""Entropic optimal transport, by Sinkhorn's iterations in their usual forms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp

from workloads._common import Workload

__all__ = [
    "sinkhorn_assignments",
    "sinkhorn_barycentre",
    "sinkhorn_gradient",
    "sinkhorn_scalings",
    "sinkhorn_to_tolerance",
]


def _clouds(first, second, seed, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return tuple(rng.uniform(size=(n, 2)).astype(dtype) for n in (first, second))


def _cost(x, y):
    return jnp.sum((x[:, None] - y) ** 2, -1)


def sinkhorn_scalings() -> Workload:
    """100 steps on the Gibbs kernel of 600 x 500 points: a product with it and its transpose."""

    def distance(x, y):
        cost = _cost(x, y)
        kernel = jnp.exp(-cost / 0.05)

        def step(scalings, _):
            u = 1 / len(x) / (kernel @ scalings[1])
            return (u, 1 / len(y) / (kernel.T @ u)), None

        (u, v), _ = lax.scan(step, (jnp.ones(len(x)), jnp.ones(len(y))), length=100)
        return jnp.sum(u[:, None] * kernel * v * cost)

    return distance, _clouds(600, 500, 60)


def _potentials(cost, f, g, epsilon):
    f = -epsilon * (logsumexp((g - cost) / epsilon, 1) - jnp.log(len(g)))
    return f, -epsilon * (logsumexp((f[:, None] - cost) / epsilon, 0) - jnp.log(len(f)))


def sinkhorn_to_tolerance() -> Workload:
    """Log-domain steps on 300 x 350 points, until the potentials settle (float64)."""

    def solve(x, y):
        cost = _cost(x, y)

        def step(state):
            f, g = _potentials(cost, *state[:2], 0.03)
            return f, g, jnp.max(jnp.abs(g - state[1]))

        first = jnp.zeros(len(x)), jnp.zeros(len(y)), jnp.inf
        return lax.while_loop(lambda state: state[2] > 1e-4, step, first)[:2]

    return solve, _clouds(300, 350, 61)


def sinkhorn_gradient() -> Workload:
    """The gradient for 256 points through 20 unrolled log-domain steps (float32)."""

    def loss(x, y):
        cost = _cost(x, y)
        first = jnp.zeros_like(x[:, 0]), jnp.zeros_like(y[:, 0])
        (f, g), _ = lax.scan(lambda fg, _: (_potentials(cost, *fg, 0.1), None), first, length=20)
        return f.mean() + g.mean()

    return jax.value_and_grad(loss), _clouds(256, 256, 62, np.float32)


def sinkhorn_assignments() -> Workload:
    """Soft permutations of 128 score matrices of order 20, by 20 normalizations (float32)."""

    def normalize(scores):
        def step(_, x):
            x -= logsumexp(x, -1, keepdims=True)
            return x - logsumexp(x, -2, keepdims=True)

        return jnp.exp(lax.fori_loop(0, 20, step, scores))

    return normalize, (np.random.default_rng(63).normal(size=(128, 20, 20)).astype(np.float32),)


def sinkhorn_barycentre() -> Workload:
    """The barycentre of four histograms of 400 bins, by 50 Bregman projections."""

    def barycentre(histograms, grid):
        kernel = jnp.exp(-((grid[:, None] - grid) ** 2) / 0.01)

        def step(v, _):
            projected = kernel.T @ (histograms / (kernel @ v))
            mean = jnp.exp(jnp.mean(jnp.log(projected), 1))
            return mean[:, None] / projected, mean

        return lax.scan(step, jnp.ones_like(histograms), length=50)[1][-1]

    histograms = np.random.default_rng(64).dirichlet(np.ones(400), 4).T.copy()
    return barycentre, (histograms, np.linspace(0, 1, 400))
