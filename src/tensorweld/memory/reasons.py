"""Why a buffer could not be reused in place, in sentences for users."""

from __future__ import annotations

from typing import NamedTuple

from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Step
from tensorweld.memory.buffers import Buffer, MemorySpace

READS_ELSEWHERE = "the kernel reads elements of it other than the one that it is writing"
TURNED_OFF = "that was turned off"
READ_TOO = "the same loop or call also reads its old value"
SHARED_START = "another value starts from the same tensor"
FROM_OUTSIDE = "it is defined outside the loop or branch, and is read again afterwards"
CARRY_MOVES = "the loop replaces it whole on each trip, and an argument cannot be double-buffered"
MISPLACED_RESULT = "a result must end up in an argument, but could not be computed there"
MISPLACED_YIELD = "the value that is yielded could not be computed where it must end up"


class MissedInPlace(NamedTuple):
    """A remark on a value that could not be computed in its destination."""

    location: Location
    reason: str


def not_returned(param: int) -> MissedInPlace:
    return MissedInPlace(
        UNKNOWN, f"argument {param} is left as it was: no result could take its place"
    )


def named(buffer: Buffer, tensor: Tensor) -> str:
    if buffer.is_argument and buffer.tensor is tensor:
        return f"argument {buffer.position}"
    kind = "constant" if buffer.space is MemorySpace.CONSTANT else "tensor"
    origin = "" if tensor.location == UNKNOWN else f" from {tensor.location}"
    return f"the {tensor.type} {kind}{origin}"


def read_only(buffer: Buffer) -> str:
    if buffer.space is MemorySpace.CONSTANT:
        return "constants are read-only"
    return "it is read-only (neither donated nor marked writable), or no result can replace it"


def still_needed(reader: Step | None) -> str:
    """Without a reader, the value is a result of its block."""
    if reader is None:
        return "its old value is also returned or yielded"
    places = [tensor.location for tensor in reader.writes if tensor.location != UNKNOWN]
    return f"its old value is read later{f', at {places[0]}' if places else ''}"


def result_copied(number: int, buffer: Buffer, tensor: Tensor) -> str:
    if buffer.space is MemorySpace.ARENA:
        source = "is carried by a loop, in registers or double-buffered"
    elif buffer.space is MemorySpace.CONSTANT:
        source = "is a constant"
    elif buffer.is_written:
        source = "is also another result"
    else:
        source = f"is {named(buffer, tensor)}, unchanged"
    return f"result {number} needs memory of its own, but {source}"
