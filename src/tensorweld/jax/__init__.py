"""`jit`: JAX functions compiled by tensorweld."""

from tensorweld.jax.api import jit

__all__ = ["jit"]
