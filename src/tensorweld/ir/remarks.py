"""Missed-optimization remarks from fusion, which are recorded only inside `collecting_remarks`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field

from tensorweld.dataclass import dataclass
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Step


@dataclass
class Remarks:
    not_inlined: dict[Tensor, str] = field(default_factory=dict)
    """Why a tensor is materialized, and not inlined into its consumers."""
    not_fused: dict[Tensor, list[tuple[Step, str]]] = field(default_factory=dict)
    """For a tensor, each consumer that was not fused with its producer and why, in order."""


active_remarks: ContextVar[Remarks | None] = ContextVar("remarks", default=None)


@contextmanager
def collecting_remarks() -> Iterator[Remarks]:
    token = active_remarks.set(remarks := Remarks())
    try:
        yield remarks
    finally:
        active_remarks.reset(token)


def remark_not_inlined(tensors: Iterable[Tensor], reason: str) -> None:
    if remarks := active_remarks.get():
        remarks.not_inlined.update(dict.fromkeys(tensors, reason))


def remark_not_fused(producer: Step, consumer: Step, reason: str) -> None:
    if remarks := active_remarks.get():
        for tensor in set(producer.writes).intersection(consumer.uses):
            remarks.not_fused.setdefault(tensor, []).append((consumer, reason))
