"""The rates of a predator-prey model, fitted through an adaptive solve with diffrax and optax."""

import diffrax
import jax
import jax.numpy as jnp
import optax

times = jnp.linspace(0, 20, 50)


def field(t, y, rates):
    prey, predators = y
    meetings = prey * predators
    return jnp.stack([rates[0] * prey - meetings, rates[1] * meetings - rates[2] * predators])


def solve(rates, start):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        times[0],
        times[-1],
        0.1,
        start,
        rates,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    ).ys


start, optimizer = jnp.array([1.0, 0.5]), optax.adam(1e-3)
observed = solve(jnp.array([1.1, 0.8, 0.9]), start)


@jax.jit
def train_step(rates, state):
    gradient = jax.grad(lambda rates: ((solve(rates, start) - observed) ** 2).mean())(rates)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(rates, updates), state


rates = jnp.ones(3)
state = optimizer.init(rates)
for _ in range(3000):
    rates, state = train_step(rates, state)
print(rates.tolist())
