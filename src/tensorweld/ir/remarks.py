"""Why fusion decided as it did. Nothing is kept unless someone is listening."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Step


@dataclass
class Remarks:
    stored: dict[Tensor, str] = field(default_factory=dict)
    """Why the value in a tensor is not computed where it is read."""
    apart: dict[Tensor, list[tuple[Step, str]]] = field(default_factory=dict)
    """For a tensor, each consumer that was not fused with its producer, and why, in order."""


listener: ContextVar[Remarks | None] = ContextVar("remarks", default=None)


@contextmanager
def listening() -> Iterator[Remarks]:
    token = listener.set(remarks := Remarks())
    try:
        yield remarks
    finally:
        listener.reset(token)


def note_stored(tensors: Iterable[Tensor], reason: str) -> None:
    if remarks := listener.get():
        remarks.stored.update(dict.fromkeys(tensors, reason))


def note_apart(producer: Step, reader: Step, reason: str) -> None:
    if remarks := listener.get():
        for tensor in set(producer.writes).intersection(reader.uses):
            remarks.apart.setdefault(tensor, []).append((reader, reason))
