"""A kernel with its schedule: all that one launch needs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from tensorweld.cached import cached_property
from tensorweld.ir.index import ZERO, Index
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel, Tensors


class Algorithm(StrEnum):
    MAP = auto()
    TRANSPOSE = auto()
    LANE = auto()
    WAVE = auto()
    BLOCK = auto()
    BLOCK_STRIDED = auto()
    BLOCK_TILE = auto()
    BLOCK_BATCH = auto()
    SPLIT = auto()
    SCAN = auto()
    TILED = auto()
    SERIAL = auto()
    ATOMIC = auto()
    MATCHED = auto()
    MASKED = auto()
    SORTED = auto()
    FUSED = auto()
    STAGES = auto()
    LOOP = auto()
    ATTENTION = auto()


class Plan(NamedTuple):
    """How one stage runs. Counts of threads are powers of two."""

    algorithm: str
    threads: int
    lanes: int = 1
    """The threads that share an output. In a tiled matmul, those along a row of the tile."""
    across: int = 0
    """1 if neighbouring threads take neighbouring outputs, and not neighbouring summands."""
    tile: int = 1
    """How many outputs along `axis` a thread computes at once."""
    axis: int = -1
    """A position among the stage's axes."""
    width: int = 1
    """How many consecutive summands a lane takes at once."""
    parts: int = 1
    """How many workgroups share an output."""
    rows: int = 1
    """The rows of a fused kernel that a workgroup takes, or of a matmul that a thread takes."""
    depth: int = 1
    """The K extent of a matmul's tile in local memory."""


@dataclass(frozen=True, eq=False)
class Grid(Kernel):
    """With several stages, a workgroup runs them all on some points of the fused axes."""

    plans: tuple[Plan, ...] = ()
    """One for each stage."""
    part: Index = ZERO
    """In a split reduction, the axis that numbers the parts, each with its share of summands."""
    keys: Tensor | None = None
    """For a sorted scatter, its keys."""
    loop_threads: int = 0
    """If its loop is meant to be one kernel, the threads of that kernel's only workgroup."""

    @cached_property
    def uses(self) -> Tensors:
        """A sorted scatter reads the keys to find its segments, even if no stage loads them."""
        loaded = super().uses
        return (*loaded, self.keys) if self.keys and self.keys not in loaded else loaded


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def power_above(x: float) -> int:
    """The least power of two that is at least x."""
    return 1 << max(-int(-x // 1) - 1, 0).bit_length()


def power_below(x: float) -> int:
    """The greatest power of two that is at most x, and at least 1."""
    return 1 << max(int(x), 1).bit_length() - 1
