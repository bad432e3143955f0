"""A call of a function as a program of its own, for tools that look at it without running it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.ir.types import Array
from tensorweld.jax.arguments import ArgumentSelection, Call
from tensorweld.jax.settings import Settings
from tensorweld.jax.staging import Stager
from tensorweld.jax_compat import host_callbacks, source_info_util

# An op's source location is the innermost frame that is not excluded, which must be the user's.
source_info_util.register_exclusion(str(Path(__file__).parents[1]) + os.sep)


@dataclass(frozen=True)
class TracedCall:
    """Positions count the leaves of the arguments, from the end: tokens come before them."""

    module: Any
    callbacks: tuple[Callable[..., Any], ...]
    settings: Settings
    leaves: list[Any]
    donated: list[int]
    specialized: list[int]

    def value(self, position: int) -> Array | None:
        """None for an argument of which only the type was given."""
        leaf = self.leaves[position] if -position <= len(self.leaves) else None
        is_abstract = leaf is None or isinstance(leaf, jax.ShapeDtypeStruct)
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        return None if is_abstract else np.asarray(leaf)


def traced_call(stager: Stager, call: Call) -> TracedCall:
    lowered = stager.plain_jit().lower(*call[0], **call[1])
    leaves = jax.tree.leaves(stager.dynamic(call))

    def positions(selection: ArgumentSelection) -> list[int]:
        return [at - len(leaves) for at in stager.leaves_in(selection, call)]

    return TracedCall(
        lowered.compiler_ir(),
        host_callbacks(lowered),
        stager.settings,
        leaves,
        positions(stager.donated),
        positions(stager.specialized),
    )
