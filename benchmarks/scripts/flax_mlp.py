"""A classifier of spirals, trained with flax's `nnx.jit` on batches from NumPy."""

import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)
radius, labels = rng.uniform(size=8192), rng.integers(0, 4, 8192)
angle = 6 * radius + labels * np.pi / 2 + 0.2 * rng.normal(size=8192)
points = (radius * np.stack([np.cos(angle), np.sin(angle)])).T.astype("f")

rngs = nnx.Rngs(0)
layers = []
for inputs in (2, 64, 64):
    layers += nnx.Linear(inputs, 64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs), nnx.gelu
model = nnx.Sequential(*layers, nnx.Linear(64, 4, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


for _ in range(2000):
    batch = rng.integers(0, len(points), 1024)
    train_step(model, optimizer, points[batch], labels[batch])
print(float((model(points).argmax(-1) == labels).mean()))
