"""Values as files hold them."""

from __future__ import annotations

import json
import math
from typing import Any

from tensorweld.ir.types import Array


def as_saved(array: Array) -> Array:
    """NumPy cannot name ml_dtypes' types in a file, nor always read back what it writes for one."""
    return array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}")


def jsonable(value: Any) -> Any:
    """JSON has no complex numbers, infinities or NaN."""
    if isinstance(value, complex):
        value = [value.real, value.imag]
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, dict):
        return {key: jsonable(part) for key, part in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
