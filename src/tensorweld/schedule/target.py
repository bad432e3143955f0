"""What a schedule needs to know about a processor."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from tensorweld.ir.index import Index
from tensorweld.ir.kernel import Stage
from tensorweld.ir.node import Value


class ByteDots(Enum):
    """Instructions that multiply bytes and add the products."""

    VNNI = auto()
    PAIRS = auto()
    """x86 without VNNI adds two products at a time, in 16 bits."""
    ARM = auto()


class Target(NamedTuple):
    vector_bytes: int
    registers: int
    converts_halves: bool = False
    """Whether it has instructions between f16 and f32."""
    has_exact_extrema: bool = False
    """Whether one instruction gives a maximum that keeps NaN and orders the zeros."""
    byte_dots: ByteDots | None = None

    @property
    def has_masks(self) -> bool:
        """Whether loads and stores of part of a register are fast."""
        return self.vector_bytes >= 64

    def lanes(self, stage: Stage) -> int:
        """How many of the stage's elements fill a register."""
        dtypes = {n.dtype for n in stage.nodes if isinstance(n, Value) and not isinstance(n, Index)}
        floats = [max(dtype.itemsize, 4) for dtype in dtypes if dtype.is_float]
        return self.vector_bytes // max(floats or [dtype.itemsize for dtype in dtypes])
