"""Many independent loops, by `vmap` or `lax.map`, and loops that update a few rows of a table."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.experimental.ode import odeint

from workloads._common import Workload, normal

__all__ = ["epidemics", "matrix_factorization", "oscillator_ensemble", "policy_rollouts"]


def epidemics() -> Workload:
    """256 runs of Gillespie's algorithm, each with its own number of events."""
    changes = np.array([[-1.0, 1], [0, -1], [1, 0]])

    def run(key):
        def event(state):
            time, people, key = state
            key, wait, which = random.split(key, 3)
            rates = jnp.array([0.002 * people[0] * people[1], 0.5 * people[1], 1])
            change = jnp.asarray(changes)[random.choice(which, 3, p=rates / rates.sum())]
            return time + random.exponential(wait) / rates.sum(), people + change, key

        return lax.while_loop(
            lambda state: state[0] < 5, event, (0.0, jnp.array([500.0, 20]), key)
        )[1]

    return lambda seed: jax.vmap(run)(random.split(random.key(seed), 256)), (np.int32(1),)


def oscillator_ensemble() -> Workload:
    """256 van der Pol oscillators, each with its own stiffness and adaptive steps."""

    def solve(start, damping):
        def slope(y, _):
            return jnp.array([y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]])

        return odeint(slope, start, jnp.linspace(0, 10, 20), rtol=1e-6, atol=1e-6)

    rng = np.random.default_rng(0)
    return jax.vmap(solve), (rng.normal(size=(256, 2)), rng.uniform(0.1, 8, 256))


def policy_rollouts() -> Workload:
    """The returns of 512 episodes of 200 steps under a small network."""

    def episode(hidden, head, start):
        def step(s, _):
            push, twist = jnp.tanh(s @ hidden) @ head
            slope = jnp.array([s[1], push - s[0], s[3], jnp.sin(s[2]) - twist - s[3]])
            return s + 0.02 * slope, (s**2).sum()

        return lax.scan(step, start, length=200)[1].sum()

    rng = np.random.default_rng(1)
    arguments = 0.3 * normal(rng, 4, 32), 0.1 * normal(rng, 32, 2), normal(rng, 512, 4)
    return jax.vmap(episode, (None, None, 0)), arguments


def matrix_factorization() -> Workload:
    """100 steps of gradient descent, each on 64 of 20,000 embeddings."""

    def train(table, users, items, ratings, rate):
        def loss(table, users, items, ratings):
            return (((table[users] * table[items]).sum(-1) - ratings) ** 2).mean()

        def step(table, batch):
            return table - rate * jax.grad(loss)(table, *batch), None

        return lax.scan(step, table, (users, items, ratings))[0]

    rng = np.random.default_rng(2)
    users, items = rng.integers(0, 20_000, (2, 100, 32), np.int32)
    return train, (normal(rng, 20_000, 16), users, items, normal(rng, 100, 32), np.float32(0.01))
