"""Adaptive solves of differential equations. Those that use diffrax are missing without it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint

from workloads._common import Workload

__all__ = [
    "diffrax_ensemble",
    "diffrax_neural_gradient",
    "diffrax_orbit",
    "diffrax_stiff",
    "odeint_adjoint",
    "odeint_ensemble",
    "odeint_pendulum",
    "odeint_reaction_diffusion",
]


def _pendulum(y, t, damping):
    return jnp.array([y[1], jnp.cos(t) - damping * y[1] - jnp.sin(y[0])])


def _epidemic(y, t, rates):
    infections, onsets, recoveries = rates * jnp.array([y[0] * y[2], y[1], y[2]])
    return jnp.array([-infections, infections - onsets, onsets - recoveries, recoveries])


def odeint_pendulum() -> Workload:
    """One forced pendulum, over a long time."""

    def solve(start, damping):
        return odeint(_pendulum, start, jnp.linspace(0, 300, 500), damping)

    return solve, (np.array([1.0, 0.0]), np.array(1.5))


def odeint_adjoint() -> Workload:
    """The gradient of an epidemic's misfit, by the adjoint equations."""

    def misfit(rates, start):
        return (odeint(_epidemic, start, jnp.linspace(0, 160, 80), rates)[:, 2] ** 2).sum()

    return jax.grad(misfit), (np.array([0.5, 0.2, 0.1]), np.array([0.99, 0.005, 0.005, 0]))


def odeint_ensemble() -> Workload:
    """200 epidemics, each with its own steps."""

    def solve(rates):
        return odeint(_epidemic, jnp.array([0.99, 0.005, 0.005, 0]), jnp.arange(0.0, 160, 4), rates)

    return jax.vmap(solve), (np.random.default_rng(0).uniform(0.1, 0.6, (200, 3)),)


def odeint_reaction_diffusion() -> Workload:
    """Fisher's equation on 500 points, by the method of lines."""

    def field(u, t):
        return 5 * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)) + u * (1 - u)

    start = np.exp(-(np.linspace(-8, 8, 500) ** 2))
    return lambda u: odeint(field, u, jnp.linspace(0, 20, 10), rtol=1e-11, atol=1e-11), (start,)


def _solve(field, start, args, times, solver="Tsit5", rtol=1e-9):
    import diffrax

    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        getattr(diffrax, solver)(),
        0.0,
        times[-1],
        None,
        start,
        args,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol, rtol / 100),
    ).ys


def diffrax_orbit() -> Workload:
    """An eccentric orbit, by an eighth-order method."""

    def field(t, state, mass):
        position, velocity = state
        return velocity, -mass * position / jnp.linalg.norm(position) ** 3

    def solve(position, velocity, mass):
        return _solve(field, (position, velocity), mass, jnp.linspace(0, 60, 200), "Dopri8", 1e-11)

    return solve, (np.array([1.0, 0.0, 0.1]), np.array([0.0, 0.8, 0.1]), np.array(1.0))


def diffrax_stiff() -> Workload:
    """Robertson's reactions, by an implicit method."""

    def field(t, y, rates):
        slow, fast, back = rates * jnp.array([y[0], y[1] ** 2, y[1] * y[2]])
        return jnp.stack([back - slow, slow - fast - back, fast])

    def solve(start, rates):
        return _solve(field, start, rates, jnp.logspace(-4, 3, 30), "Kvaerno5", 1e-10)

    return solve, (np.array([1.0, 0.0, 0.0]), np.array([0.04, 3e7, 1e4]))


def diffrax_ensemble() -> Workload:
    """100 pendulums, each with its own steps."""

    def solve(start, damping):
        times = jnp.linspace(0, 20, 50)
        return _solve(lambda t, y, damping: _pendulum(y, t, damping), start, damping, times)

    rng = np.random.default_rng(1)
    return jax.vmap(solve), (rng.normal(size=(100, 2)), rng.uniform(1, 2, 100))


def diffrax_neural_gradient() -> Workload:
    """The gradient of a neural ODE's loss on a batch of 16, through the solver's checkpoints."""

    def loss(weights, starts):
        def field(t, y, weights):
            return jnp.tanh(y @ weights[0]) @ weights[1]

        def solve(start):
            return _solve(field, start, weights, jnp.linspace(0, 4, 20))

        return (jax.vmap(solve)(starts) ** 2).mean()

    rng = np.random.default_rng(2)
    arguments = rng.normal(size=(4, 32)) / 2, rng.normal(size=(32, 4)) / 8, rng.normal(size=(16, 4))
    return lambda first, second, starts: jax.grad(loss)((first, second), starts), arguments
