"""Dense constants of the types that MLIR's bindings offer no buffer for.

MLIR prints one of over 100 elements as its raw bytes in hexadecimal, and a smaller one with digits
enough to name each element exactly.
"""

from __future__ import annotations

import re

import numpy as np

from tensorweld.ir.types import Array, DType, TensorType

_NUMBER = re.compile(r"[-+.\w]+")


def parse_dense(elements: str, type_: TensorType) -> Array:
    """The array for `dense<elements>`."""
    if elements.startswith('"'):
        return from_bytes(bytes.fromhex(elements[3:-1]), type_)
    words = _NUMBER.findall(elements)
    return from_bytes(b"".join(_element(word, type_.dtype.real) for word in words), type_)


def from_bytes(data: bytes, type_: TensorType) -> Array:
    """The data holds every element, or one that they all equal."""
    flat = np.frombuffer(data, type_.dtype.numpy)
    if type_.dtype.bits < 8:
        flat = (flat.view(np.uint8) & (1 << type_.dtype.bits) - 1).view(flat.dtype)
    if flat.size == type_.size:
        return flat.reshape(type_.shape)
    return np.broadcast_to(flat.reshape(()), type_.shape)


def _element(word: str, dtype: DType) -> bytes:
    if word.startswith("0x"):
        return int(word, 16).to_bytes(dtype.itemsize, "little")
    return np.array(float(word) if dtype.is_float else int(word), dtype.numpy).tobytes()
