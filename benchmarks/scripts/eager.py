"""Eager calls of one function each, as in a notebook. None of them repays a compile."""

import jax
import jax.numpy as jnp

total = 0.0
for size in (10, 100, 300):
    x = jax.random.normal(jax.random.key(size), (size, size))
    for function in (jnp.sin, jnp.exp, jnp.abs, jnp.sort, jnp.cumsum, jnp.mean, jax.nn.softmax):
        for _ in range(20):
            total += function(x).sum()
    total += (x @ x.T + 2 * x[0] - x.max(0)).mean()
print(float(total))
