"""What the engine needs of a model, whatever its format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tensorweld.ir.types import Array, TensorType

if TYPE_CHECKING:
    from tensorweld.ir.node import Value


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

    def weight(self, name: str, capacity: int) -> Array:
        """The bytes of a weight in its graph, for caches of this many positions."""

    def check_weights(self) -> None:
        """Raise if their memory no longer holds what was loaded."""

    def forward(self, ids: Value, start: Value, caches: Sequence[Value]) -> Sequence[Value]:
        """The logits `[tokens, vocabulary]` of `ids`, which follow `start` cached positions, and
        then the caches with those tokens added."""
