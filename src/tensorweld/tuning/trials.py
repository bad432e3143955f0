"""What the tuner needs of a back end, and a program that is loaded to be measured."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorweld.ir.gc import gc_paused
from tensorweld.ir.machine import Machine
from tensorweld.ir.steps import Program
from tensorweld.ir.types import Array
from tensorweld.memory.offers import Offer
from tensorweld.schedule.choices import Choice, Schedule, choosing

Buffer: TypeAlias = Any
"""An array on the device, which `np.asarray` reads."""
Run: TypeAlias = Callable[[Sequence[Buffer]], None]
"""Takes a buffer for each parameter and for each result, and returns when they are filled."""
Schedules: TypeAlias = Mapping[str, Schedule]
"""By the keys of their choices. Other choices take their defaults."""


class Code(NamedTuple):
    identity: int
    """Equal for schedules that come to the same."""
    aliases: Sequence[tuple[int, int]]
    """Pairs of a result and the parameter whose buffer it must have."""
    load: Callable[[], Sequence[Run]]
    """The way to run it that was asked for, and then others that its verdicts will be used in."""


class Backend(Protocol):
    device: str
    """Tells its verdicts from those of other devices."""
    name: str
    machine: Machine
    kinds: Sequence[str]
    """Those of its choices, in the order in which it makes them."""

    def schedule(self, program: Program) -> object:
        """Make every choice about a program whose kernels have one stage each."""

    def generate(self, program: Program, offers: Mapping[int, Offer], kind: str | None) -> Code:
        """Given a kind, the kernels are as they were when choices of that kind were made."""

    def upload(self, array: Array) -> Buffer:
        """A copy."""


def choices_in(
    backend: Backend, program: Program, answer: Callable[[str], Schedule | None]
) -> list[Choice]:
    found: list[Choice] = []

    def chooser(choice: Choice) -> Schedule | None:
        found.append(choice)
        return answer(choice.key)

    with gc_paused(), choosing(chooser):
        backend.schedule(program)
    return found


@dataclass(frozen=True)
class Subject:
    """A program to try schedules on."""

    backend: Backend
    program: Program
    offers: Mapping[int, Offer]
    kind: str | None = None

    def generate(self, schedules: Schedules) -> Code:
        with gc_paused(), choosing(lambda choice: schedules.get(choice.key)):
            return self.backend.generate(self.program, self.offers, self.kind)


class Trial:
    def __init__(self, subject: Subject, schedules: Schedules, code: Code) -> None:
        self.subject, self.schedules = subject, schedules
        self.aliases, self.runs = code.aliases, code.load()

    def placed(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """The buffers, with each result that overwrites a parameter in that one's."""
        placed = list(buffers)
        for result, param in self.aliases:
            placed[len(self.subject.program.params) + result] = placed[param]
        return placed


class Clock:
    """All that the tuner knows of time."""

    def now(self) -> float:
        return time.perf_counter()

    def seconds(self, trial: Trial, way: int, buffers: Sequence[Buffer], calls: int) -> float:
        """Of one call, on average."""
        run, start = trial.runs[way], time.perf_counter()
        for _ in range(calls):
            run(buffers)
        return (time.perf_counter() - start) / calls
