"""Results as files and reports hold them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld.ir.types import Array

if TYPE_CHECKING:
    from tensorweld.compiler.module import Module

CSR_PARTS = ("indptr", "indices", "data")


def named_results(
    module: Module, results: Sequence[Any], first: int = 0
) -> Iterator[tuple[str, Array]]:
    """A sequence gives each tensor, maps give each key's values, and an empty optional nothing."""
    names = module.program.result_names
    for at, result in enumerate(results):
        name = names[at] if names else f"result{first + at}"
        if isinstance(result, list) and result and isinstance(result[0], dict):
            for key in result[0]:
                yield f"{name}[{key}]", np.array([row[key] for row in result], np.float32)
        elif isinstance(result, list):
            yield from ((f"{name}[{index}]", part) for index, part in enumerate(result))
        elif result is not None:
            yield name, result.astype(str) if result.dtype == object else result


def as_saved(array: Array) -> Array:
    """NumPy cannot name ml_dtypes' types in a file, nor always read back what it writes for one."""
    is_named = array.dtype.isbuiltin == 1 or array.dtype.kind == "U"
    return array if is_named else array.view(f"V{array.itemsize}")


def jsonable(value: Any) -> Any:
    """JSON has no complex numbers, infinities or NaN."""
    if isinstance(value, complex):
        value = [value.real, value.imag]
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, dict):
        return {key: jsonable(part) for key, part in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
