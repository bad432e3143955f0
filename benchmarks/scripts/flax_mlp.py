"""A classifier of spirals, trained with flax on batches from NumPy."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

rng = np.random.default_rng(0)
radius, labels = rng.uniform(size=8192), rng.integers(0, 4, 8192)
angle = 6 * radius + labels * np.pi / 2 + 0.2 * rng.normal(size=8192)
points = (radius * np.stack([np.cos(angle), np.sin(angle)])).T.astype("f")


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.gelu(nn.LayerNorm()(nn.Dense(64)(x)))
        return nn.Dense(4)(x)


model = Classifier()
params = model.init(jax.random.key(0), points[:1])
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3))


@jax.jit
def train_step(state, x, y):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


for _ in range(2000):
    batch = rng.integers(0, len(points), 1024)
    state = train_step(state, points[batch], labels[batch])
print(float((model.apply(state.params, points).argmax(-1) == labels).mean()))
