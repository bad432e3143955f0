"""JAX programs compiled by tensorweld: one function with `jit`, or all of them with `enable`."""
