"""`jit`: JAX functions compiled by tensorweld."""

import jax

from tensorweld.jax_compat import check_version

check_version("jax", jax.__version__)

from tensorweld.jax.api import jit  # noqa: E402

__all__ = ["jit"]
