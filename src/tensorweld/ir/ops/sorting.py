"""The one sort that back ends implement. Legalization writes `Sort` and `TopK` with it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.ir.node import MultiOp, Value
from tensorweld.ir.types import U32, U64, Array, TensorType


class SortKeys(MultiOp):
    """Puts the `keep` least entries of each row first, in order. The rest is unspecified.

    A row runs along the last axis. An entry is one element of each key, the first key leading.
    """

    keys: tuple[Value, ...]
    keep: int
    spans: tuple[tuple[int, int], ...] = ()
    """If known, each key's range of bits by which a stable sort would put the entries in order."""

    def infer(self) -> Iterable[TensorType]:
        self.require(len(self.keys) in (1, 2), "it takes one or two keys")
        shape = self.keys[0].shape
        self.require(all(key.shape == shape for key in self.keys), "the shapes differ")
        self.require(all(key.dtype in (U32, U64) for key in self.keys), "keys are ui32 or ui64")
        self.require(shape and 0 <= self.keep <= shape[-1], f"a row has no {self.keep} entries")
        return (key.type for key in self.keys)

    def evaluate(self, *keys: Array) -> Sequence[Array]:
        order = np.lexsort(keys[::-1], axis=-1)
        return [np.take_along_axis(key, order, -1) for key in keys]
