"""What an engine needs of a model, whatever its format."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tensorweld.ir.types import Array, TensorType


class Dimensions(NamedTuple):
    vocabulary: int
    positions: int | None
    """How many the model was made for, if it says."""
    caches: tuple[TensorType, ...]
    """Each is `[1, heads, positions, channels]`, given here for one position."""
    last_only: bool = False
    """Whether it gives the logits of the last token alone."""


class Decoder(Protocol):
    """It is pickled as the way to open it again."""

    source: str
    """A key for all that its graph depends on, so that compiled code is found without one."""
    dimensions: Dimensions

    def weight(self, name: str) -> Array:
        """The bytes of a weight in its graph."""
