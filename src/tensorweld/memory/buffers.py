"""Buffers and their memory spaces, and the copies and pointer swaps between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from enum import Enum, auto

from tensorweld.dataclass import dataclass
from tensorweld.ir.location import Location
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Step

SMALL = 1024
"""Up to this many bytes a buffer is on the stack, where LLVM can promote it to registers."""


class MemorySpace(Enum):
    ARGUMENT = auto()
    """`position` counts the parameters and then the results."""
    CONSTANT = auto()
    ARENA = auto()
    """`position` is a byte offset."""
    STACK = auto()


@dataclass(eq=False)
class Buffer:
    tensor: Tensor
    """The first tensor that it holds."""
    space: MemorySpace = MemorySpace.ARENA
    position: int = 0
    is_writable: bool = True
    is_written: bool = False
    is_carried: bool = False
    wants_registers: bool = False
    """A loop carries it, and it is small."""
    is_swapped: bool = False
    """It is reached through a pointer that changes at run time, as in double buffering."""
    first: int = 0
    last: int = 0
    """Its live range, as positions in the order of the steps. Both ends are included."""

    @property
    def is_argument(self) -> bool:
        return self.space is MemorySpace.ARGUMENT

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes


@dataclass(frozen=True, eq=False)
class Copy(Step):
    source: Buffer
    destination: Buffer
    reason: str
    """A sentence for users."""
    location: Location


@dataclass(frozen=True, eq=False)
class Swap(Step):
    """A parallel move of pointers: each of `destinations` takes the memory of its source."""

    sources: tuple[Buffer, ...]
    destinations: tuple[Buffer, ...]


def parallel_move(
    sources: Sequence[Buffer],
    destinations: Sequence[Buffer],
    expendable: Container[Buffer],
    new_buffer: Callable[[Tensor], Buffer],
    reason: str,
) -> list[Copy | Swap]:
    """Steps after which each destination holds what its source held before any of them."""
    moves = {to: source for source, to in zip(sources, destinations) if to.nbytes}
    readers = Counter(moves.values())
    swaps = {
        to: source
        for to, source in moves.items()
        if source is not to and source in expendable and readers[source] == 1
        if to.nbytes > SMALL and source.space is to.space is MemorySpace.ARENA
        if should_run(OptKind.SWAP, source.tensor)
    }
    # A source that is also the destination of a copy cannot give its memory away.
    while stuck := [to for to, source in swaps.items() if source in moves and source not in swaps]:
        for to in stuck:
            del swaps[to]
    early: list[Copy | Swap] = []
    late: list[Copy | Swap] = []
    for to, source in moves.items():
        if to not in swaps and source is not to:
            place = source.tensor.location
            if readers[to]:
                held = new_buffer(to.tensor)
                late.append(
                    Copy(held, to, "yielded values are permuted, so one needs a temporary", place)
                )
                to = held
            early.append(Copy(source, to, reason, place))
    for start in [to for to in swaps if to not in set(swaps.values())]:
        end = start
        while end in swaps:
            end = swaps[end]
        swaps[end] = start
    return [*early, *([Swap(tuple(swaps.values()), tuple(swaps))] if swaps else []), *late]
