"""A GRU that learns which of two random walks ends higher, trained with `eqx.filter_jit`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Classifier(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.Linear

    def __call__(self, sequence):
        start = jnp.zeros(self.cell.hidden_size)
        state, _ = jax.lax.scan(lambda h, x: (self.cell(x, h), None), start, sequence)
        return self.head(state)[0]


rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0))
model = Classifier(eqx.nn.GRUCell(2, 32, key=keys[0]), eqx.nn.Linear(32, 1, key=keys[1]))
optimizer = optax.adam(3e-3)
state = optimizer.init(eqx.filter(model, eqx.is_array))


def loss(model, x, y):
    return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(x), y).mean()


@eqx.filter_jit
def train_step(model, state, x, y):
    updates, state = optimizer.update(eqx.filter_grad(loss)(model, x, y), state)
    return eqx.apply_updates(model, updates), state


def batch(size):
    x = rng.normal(size=(size, 100, 2)).astype("f")
    return x, (x[..., 0].sum(1) > x[..., 1].sum(1)).astype("f")


for _ in range(1500):
    model, state = train_step(model, state, *batch(32))
x, y = batch(2000)
print(float(((jax.vmap(model)(x) > 0) == y).mean()))
