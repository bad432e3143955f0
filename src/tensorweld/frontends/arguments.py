"""From what a user passes to the arrays that a program takes."""

from __future__ import annotations

import array as stdlib_array
import ctypes
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorweld.errors import ArgumentError
from tensorweld.frontends.declared import admits, describe
from tensorweld.ir.types import BY_NUMPY_NAME, Array, TensorType
from tensorweld.runtime.gpu.arrays import DeviceArray

_PYTHON_DATA = (bool, int, float, complex, list, tuple)


def as_array(value: Any, declared: TensorType, name: str) -> Array:
    """The value as an aligned, row-major array, copied only if it is not one already.

    An array is never converted to another element type. Python numbers, which have none, are.
    """
    if declared.is_token:
        return np.zeros(declared.shape, declared.dtype.numpy)
    try:
        array = _python_data(value, declared) if type(value) in _PYTHON_DATA else _array(value)
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise ArgumentError(f"{name} must be {describe(declared)}, but {error}") from None
    dtype = array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    if dtype != declared.dtype.numpy or not admits(declared, declared.with_shape(array.shape)):
        wanted, extents = f"{name} must be {describe(declared)}", ",".join(map(str, array.shape))
        raise ArgumentError(f"{wanted}, not {BY_NUMPY_NAME.get(dtype.name, dtype)}[{extents}]")
    return contiguous(np.asarray(array, dtype))


def contiguous(x: Array) -> Array:
    """Row-major and aligned."""
    return x if (flags := x.flags).c_contiguous and flags.aligned else x.copy()


def _array(value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("it is a masked array, whose mask would be lost")
    if isinstance(value, np.ndarray | np.generic | DeviceArray):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):
            import jax  # NumPy takes neither bf16 nor f8 through DLPack.

            return np.asarray(
                value if isinstance(value, jax.Array) else jax.dlpack.from_dlpack(value)
            )
    has_buffer = isinstance(value, memoryview | stdlib_array.array | ctypes.Array)
    if has_buffer or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    raise TypeError(f"it is {'None' if value is None else f'a {type(value).__name__}'}")


def _python_data(value: Any, declared: TensorType) -> Array:
    """Numbers may be rounded to a float type, but an integer type must hold them as they are."""
    dtype, given = declared.dtype, np.array(value, object)
    numbers = [item.item() if isinstance(item, np.generic) else item for item in given.flat]
    allowed = complex | float | int if dtype.is_complex else float | int if dtype.is_float else int
    low, high = dtype.limits
    for number in numbers:
        if not isinstance(number, allowed):
            raise TypeError(f"it holds the {type(number).__name__} {number!r:.40}")
        if allowed is int and not low <= number.real <= high:
            raise ValueError(f"{number} is out of that type's range")
    with np.errstate(over="ignore"):
        return np.array(numbers, dtype.numpy).reshape(given.shape)


def checked_position(position: int, count: int) -> int:
    if not isinstance(position, int | np.integer) or not 0 <= position < count:
        raise ArgumentError(f"cannot specialize argument {position!r}: there are {count}")
    return int(position)


def as_constant(value: ArrayLike, type_: TensorType, position: int) -> Array:
    """A copy of the value in this type. Only a float may be rounded on the way."""
    problem = f"cannot specialize argument {position}, of type {describe(type_)}"
    try:
        given, dtype = np.asarray(value), type_.dtype
    except ValueError:
        raise ArgumentError(f"{problem}, on a ragged list") from None
    if type_.is_token or not admits(type_, type_.with_shape(given.shape)):
        raise ArgumentError(f"{problem}, on a value of shape {given.shape}")
    if given.dtype.kind in "OSUmM" or (given.dtype.kind == "c" and not dtype.is_complex):
        raise ArgumentError(f"{problem}, on {value!r}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype.numpy)
    if not dtype.is_inexact and array.tolist() != given.tolist():
        raise ArgumentError(f"{problem}, on {value!r}: the type does not hold that value")
    return array
