"""What a call passes for a graph's hidden seed, and makes of its hidden status."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir.types import DTYPES, Array


class Seeds:
    """Gives `Seed` its value in each call of one executable. Pinned entropy makes runs repeat."""

    def __init__(self, entropy: int | None = None) -> None:
        self._entropy, self._calls = entropy, itertools.count()

    def __call__(self) -> Array:
        # The system's generator has no state in this process for a forked child to repeat.
        entropy = int.from_bytes(os.urandom(8)) if self._entropy is None else self._entropy
        return np.array([entropy, next(self._calls)], np.uint64)


class Failure(NamedTuple):
    """What a status's number stands for. JSON can hold it."""

    message: str
    dtype: str


def raise_failure(status: Array, failures: Sequence[Failure]) -> None:
    """`status` is a packed one."""
    if number := int(status[0]):
        message, name = failures[number - 1]
        dtype = DTYPES[name]
        value = np.asarray(status[1]).astype(dtype.unsigned.numpy).view(dtype.numpy)[()]
        raise ArgumentError(f"{message} {value!s}")
