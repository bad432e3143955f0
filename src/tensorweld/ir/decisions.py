"""The choices that a compilation could do without, as one numbered stream.

A pass asks `allows` before each step that only makes a program faster or smaller. The answer is
yes unless a `Steering` is set, which numbers the questions and declines some. That is how a wrong
result is traced to one of them, so every pass must give a right program on any answers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Way(StrEnum):
    """What a decision does, and in the comment its subjects.

    Bisection turns them on in this order, and blames the first that shows a fault. So tiles come
    before sharing, whose claim is that any tiles will do.
    """

    REWRITE = "rewrite"  # the rule's name, the node, and what it becomes
    RESPELL = "respell"  # the node, and what it becomes
    INLINE = "inline"  # the node
    LAY_OUT = "lay out"  # the node, or the tensor whose rows get gaps
    STOP_EARLY = "stop early"  # the stage
    PACK = "pack"  # the stage
    PREPARE = "prepare"  # the kernel that runs when the program is loaded
    TILE = "tile"  # the kernel
    SHARE = "share"  # the producer, and its reader
    JAM = "jam"  # both stages
    HOST = "host"  # the guest, and its host
    DELIVER = "deliver"  # the tensor that is computed where it must end up
    OVERWRITE = "overwrite"  # the new tensor, and the one whose memory it takes
    SWAP = "swap"  # the tensor whose memory is handed on
    RELEASE = "release"  # the tensor whose memory later ones may have, and in which branch
    VECTORIZE = "vectorize"  # the stage
    FOLLOW_TUNING = "follow tuning"  # the kernel


class Decision(NamedTuple):
    way: Way
    subjects: tuple[Hashable, ...]


@dataclass
class Steering:
    accepts: Callable[[Decision], bool] = lambda decision: True
    answers: dict[Decision, bool] = field(default_factory=dict)
    """In order. A question that is asked again keeps its number and its answer."""
    stages: list[tuple[str, object]] = field(default_factory=list)
    """The program after each stage of the pipeline."""
    stop_after: str | None = None


_steering: ContextVar[Steering | None] = ContextVar("steering", default=None)


@contextmanager
def steered(steering: Steering) -> Iterator[Steering]:
    token = _steering.set(steering)
    try:
        yield steering
    finally:
        _steering.reset(token)


def is_steered() -> bool:
    """If so, the code is not what the program and options alone would give: no cache holds it."""
    return _steering.get() is not None


def allows(way: Way, *subjects: Hashable) -> bool:
    if (steering := _steering.get()) is None:
        return True
    decision, answers = Decision(way, subjects), steering.answers
    if decision not in answers:
        answers[decision] = steering.accepts(decision)
    return answers[decision]


def note_stage(name: str, program: object) -> None:
    if steering := _steering.get():
        steering.stages.append((name, program))
        if name == steering.stop_after:
            raise _StopAfter


class _StopAfter(Exception):
    pass


def program_after(name: str, compile_: Callable[[], object]) -> object:
    """Like LLVM's `-stop-after`. It is None if the pipeline has no such stage."""
    with steered(_steering.get() or Steering()) as steering:
        steering.stop_after = name
        try:
            compile_()
        except _StopAfter:
            return steering.stages[-1][1]
        finally:
            steering.stop_after = None
    return None
