"""Arguments that nobody gave."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir.types import TensorType, dtype_of

T = TypeVar("T")

_RANDOM_INTEGERS = 8
_ENTRIES_IN_A_ROW = 8
_PIECE = 1 << 20


def sample_argument(
    name: str, type_: TensorType, seed: int | None, position: int, is_sparse: bool = False
) -> Any:
    """Normal floats, and integers small enough to serve as indices and trip counts.

    Without a seed, a dense argument is zeros.
    """
    if is_sparse:
        return _sample_matrix(type_, (seed or 0, position))
    generator, dtype = np.random.default_rng((seed or 0, position)), type_.dtype
    try:
        if seed is None:
            return np.zeros(type_.shape, dtype.numpy)
        if dtype.is_float:
            array = np.empty(type_.size, dtype.numpy)
            for start in range(0, array.size, _PIECE):  # whole, the doubles would be the most of it
                array[start : start + _PIECE] = generator.standard_normal(
                    min(_PIECE, array.size - start)
                )
            return array.reshape(type_.shape)
        if dtype.is_complex:
            values = generator.standard_normal(type_.shape)
            values = values + 1j * generator.standard_normal(type_.shape)
            return np.asarray(values).astype(dtype.numpy)
        limit = min(_RANDOM_INTEGERS, dtype.limits[1] + 1)
        return np.asarray(generator.integers(0, limit, type_.shape)).astype(dtype.numpy)
    except (MemoryError, ValueError):
        raise LimitError(f"{name}, of type {type_}, needs more memory than there is") from None


def _sample_matrix(type_: TensorType, seed: Sequence[int]) -> Any:
    """Normal values, a few in each row, for a sparse argument that nobody gave."""
    import scipy.sparse  # It is slow to load, and seldom needed.

    generator = np.random.default_rng(seed)
    density = min(_ENTRIES_IN_A_ROW / max(type_.shape[1], 1), 0.5)
    count = math.ceil(density * type_.size)
    places = tuple(generator.integers(0, max(extent, 1), count) for extent in type_.shape)
    try:
        values = generator.standard_normal(count).astype(type_.dtype.numpy)
        return scipy.sparse.csr_array((values, places), type_.shape)
    except ValueError:
        raise ArgumentError(f"SciPy has no sparse matrix of the type {type_}") from None


def passing_checks(call: Callable[..., T], arguments: Sequence[Any], made_up: Iterable[int]) -> T:
    """The call's result. While it fails a run-time check, the arguments at the positions in
    `made_up` are made tamer: floats positive, and integers 0 or 1, then all 0, then all 1."""
    arguments = list(arguments)
    dense = {at: arguments[at] for at in made_up if isinstance(arguments[at], np.ndarray)}
    for low, high in ((0, 1), (0, 0), (1, 1)) if dense else ():
        with contextlib.suppress(ArgumentError):
            return call(*arguments)
        for at, x in dense.items():
            dtype = dtype_of(x.dtype)
            if dtype.is_integer or dtype.is_float:
                tame = np.abs(x) if dtype.is_float else np.clip(x.astype(int) % 2, low, high)
                arguments[at] = np.asarray(tame).astype(x.dtype)
    return call(*arguments)
