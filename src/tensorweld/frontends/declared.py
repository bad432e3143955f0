"""Types as programs declare them, whose dimensions may be dynamic."""

from __future__ import annotations

import functools

from tensorweld.ir.types import Shape, TensorType

DYNAMIC = -1
"""The extent of a dimension written `?` that has no bound."""


def is_static(declared: TensorType) -> bool:
    return not declared.bounded and DYNAMIC not in declared.shape


def admits(declared: TensorType, actual: TensorType) -> bool:
    """Whether a tensor of the actual type is one of the declared type."""
    return (declared.dtype, declared.rank) == (actual.dtype, actual.rank) and all(
        extent <= wanted if axis in declared.bounded else wanted in (DYNAMIC, extent)
        for axis, (wanted, extent) in enumerate(zip(declared.shape, actual.shape))
    )


@functools.lru_cache(256)
def masked(declared: TensorType, shape: Shape) -> Shape:
    """With `DYNAMIC` where that is declared. One that does not fit is left for import to name."""
    if not admits(declared, TensorType(shape, declared.dtype)):
        return shape
    return tuple(DYNAMIC if a in declared.bounded else n for a, n in enumerate(declared.shape))


def describe(declared: TensorType) -> str:
    return str(declared).replace(str(DYNAMIC), "?")
