"""Programs that are long, to time their compiles: `compile_time.py --suite benchmarks/deep`."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, HEADS = 64, 4


def _norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def _loss(layers, x):
    mask = jnp.triu(jnp.full((x.shape[1],) * 2, -1e9), 1)
    for *projections, out, up, down, gain, bias, next_gain, next_bias in layers:
        h = _norm(x, gain, bias)
        q, k, v = ((h @ w).reshape(*x.shape[:2], HEADS, -1) for w in projections)
        scores = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / 4 + mask)
        x = x + jnp.einsum("bhts,bshd->bthd", scores, v).reshape(x.shape) @ out
        x = x + jax.nn.gelu(_norm(x, next_gain, next_bias) @ up) @ down
    return (x**2).mean()


def equal_layers(count=32):
    """A step of Adam on a transformer."""
    rng = np.random.default_rng(0)
    shapes = [(WIDTH, WIDTH)] * 4 + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)] + [(WIDTH,)] * 4
    weights = [rng.normal(0, 0.1, shape).astype("f") for shape in shapes * count]

    def step(x, *state):
        ws, means, squares = (state[n::3] for n in range(3))
        layers = [ws[at : at + len(shapes)] for at in range(0, len(ws), len(shapes))]
        loss, gradients = jax.value_and_grad(_loss)(layers, x)
        means = [0.9 * m + 0.1 * g for m, g in zip(means, jax.tree.leaves(gradients))]
        squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, jax.tree.leaves(gradients))]
        ws = [w - 1e-3 * m / (jnp.sqrt(v) + 1e-8) for w, m, v in zip(ws, means, squares)]
        return loss, *ws, *means, *squares

    state = (x for w in weights for x in (w, w / 8, abs(w)))
    return step, (rng.normal(0, 0.1, (4, 32, WIDTH)).astype("f"), *state)


WORKLOADS = {"equal_layers": equal_layers}
