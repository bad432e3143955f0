"""What the tuner needs of a back end, and the variants of a workload that it builds and times."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from tensorweld.dataclass import dataclass
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.machine import Machine
from tensorweld.ir.steps import Program
from tensorweld.ir.types import Array
from tensorweld.memory.donation import Donations
from tensorweld.schedule.choices import Choice, Schedule, choosing

Buffer: TypeAlias = Any
"""An array on the device, which `np.asarray` reads."""
Run: TypeAlias = Callable[[Sequence[Buffer]], None]
"""Takes a buffer for each parameter and for each result, and returns when they are filled."""
Schedules: TypeAlias = Mapping[str, Schedule]
"""By the keys of their choices. Other choices take their defaults."""


class BuildResult(NamedTuple):
    identity: int
    """A hash of the code, so equal for schedules that generate the same."""
    aliases: Sequence[tuple[int, int]]
    """Pairs of a result and the parameter whose buffer it must have."""
    load: Callable[[], Sequence[Run]]
    """One run for each mode: the requested thread count, then others that must not regress."""


class Backend(Protocol):
    device: str
    """The key of its tuning records."""
    name: str
    machine: Machine
    kinds: Sequence[str]
    """The kinds of its choices, in the order in which it makes them."""

    def schedule(self, program: Program) -> object:
        """Make every choice about a program whose kernels have one stage each."""

    def generate(self, program: Program, donations: Donations, kind: str | None) -> BuildResult:
        """With a kind, the pipeline resumes at the pass that makes choices of that kind."""

    def upload(self, array: Array) -> Buffer:
        """A copy."""


def choices_in(
    backend: Backend, program: Program, schedule_for: Callable[[str], Schedule | None]
) -> list[Choice]:
    found: list[Choice] = []

    def chooser(choice: Choice) -> Schedule | None:
        found.append(choice)
        return schedule_for(choice.key)

    with gc_paused(), choosing(chooser):
        backend.schedule(program)
    return found


@dataclass(frozen=True)
class Workload:
    """A program to try schedules on."""

    backend: Backend
    program: Program
    donations: Donations
    kind: str | None = None

    def generate(self, schedules: Schedules) -> BuildResult:
        with gc_paused(), choosing(lambda choice: schedules.get(choice.key)):
            return self.backend.generate(self.program, self.donations, self.kind)


class Variant:
    """A workload, compiled with some schedules and loaded."""

    def __init__(self, workload: Workload, schedules: Schedules, code: BuildResult) -> None:
        self.workload, self.schedules = workload, schedules
        self.aliases, self.runs = code.aliases, code.load()

    def placed(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """The buffers, with each aliased result given its parameter's buffer."""
        placed = list(buffers)
        for result, param in self.aliases:
            placed[len(self.workload.program.params) + result] = placed[param]
        return placed


class Clock:
    """The tuner's only source of time, which tests replace."""

    def now(self) -> float:
        return time.perf_counter()

    def seconds(self, variant: Variant, mode: int, buffers: Sequence[Buffer], calls: int) -> float:
        """The mean time of one call."""
        run, start = variant.runs[mode], time.perf_counter()
        for _ in range(calls):
            run(buffers)
        return (time.perf_counter() - start) / calls
