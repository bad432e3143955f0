"""Slots, the places that hold tensors, and the steps that move data between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.location import Location
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Step

SMALL = 1024
"""Up to this many bytes a slot is on the stack, where the compiler can turn it into registers."""


class Home(Enum):
    ARGUMENT = auto()
    """`position` counts the parameters and then the results."""
    CONSTANT = auto()
    ARENA = auto()
    """`position` is a byte offset."""
    STACK = auto()


@dataclass(eq=False)
class Slot:
    tensor: Tensor
    """The first tensor that it holds."""
    home: Home = Home.ARENA
    position: int = 0
    is_writable: bool = True
    is_written: bool = False
    is_carried: bool = False
    wants_registers: bool = False
    """A loop carries it, and it is small."""
    is_swapped: bool = False
    """Its memory changes as the program runs."""
    first: int = 0
    last: int = 0

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


@dataclass(frozen=True, eq=False)
class Copy(Step):
    source: Slot
    destination: Slot
    reason: str
    """A sentence for users."""
    location: Location


@dataclass(frozen=True, eq=False)
class Swap(Step):
    """Each of `destinations` takes the memory of its source, all at once."""

    sources: tuple[Slot, ...]
    destinations: tuple[Slot, ...]


def parallel_move(
    sources: Sequence[Slot],
    destinations: Sequence[Slot],
    expendable: Container[Slot],
    new_slot: Callable[[Tensor], Slot],
    reason: str,
) -> list[Copy | Swap]:
    """Steps after which each destination holds what its source held before any of them."""
    moves = {to: source for source, to in zip(sources, destinations) if to.nbytes}
    readers = Counter(moves.values())
    swaps = {
        to: source
        for to, source in moves.items()
        if source is not to and source in expendable and readers[source] == 1
        if to.nbytes > SMALL and source.home is to.home is Home.ARENA
        if allows(Way.SWAP, source.tensor)
    }
    # A destination that keeps its memory cannot give it away.
    while stuck := [to for to, source in swaps.items() if source in moves and source not in swaps]:
        for to in stuck:
            del swaps[to]
    early: list[Copy | Swap] = []
    late: list[Copy | Swap] = []
    for to, source in moves.items():
        if to not in swaps and source is not to:
            place = source.tensor.location
            if readers[to]:
                held = new_slot(to.tensor)
                late.append(Copy(held, to, "yielded values trade places, so one waits", place))
                to = held
            early.append(Copy(source, to, reason, place))
    for start in [to for to in swaps if to not in set(swaps.values())]:
        end = start
        while end in swaps:
            end = swaps[end]
        swaps[end] = start
    return [*early, *([Swap(tuple(swaps.values()), tuple(swaps))] if swaps else []), *late]
