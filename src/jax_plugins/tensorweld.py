"""JAX calls `initialize` as it starts its back ends. Unless asked to, this loads nothing more."""

import os


def initialize() -> None:
    if os.environ.get("TENSORWELD_ENABLE", "0") not in ("", "0"):
        from tensorweld.jax.enabling import enable_from_environment

        enable_from_environment()
