"""What a user asks of the tuner, and what it reports."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from numbers import Real

from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array
from tensorweld.schedule.choices import Schedule

DEFAULT_SECONDS = 20.0


@dataclass(frozen=True, eq=False)
class Request:
    seconds: float = DEFAULT_SECONDS
    """The budget for each program that is compiled."""
    threads: int | None = None
    arguments: Sequence[Array | None] = ()
    """To time the whole program on. Those that are missing are generated."""
    starts_afresh: bool = False
    """Search again for kernels that have tuning records."""


def requested(tune: object, threads: int | None) -> Request | None:
    """From a `tune` argument, which is a flag or a number of seconds."""
    if tune is None or isinstance(tune, bool):
        return Request(threads=threads) if tune else None
    if not isinstance(tune, Real) or not 0 <= float(tune) < math.inf:
        raise ArgumentError(f"tune must be True, False or a number of seconds, not {tune!r}")
    return Request(float(tune), threads) if tune else None


@dataclass
class KernelReport:
    kernel: str
    """What it computes, in a few words."""
    kind: str
    """Which of the back end's choices about it was tuned."""
    location: str
    runs: int
    """In one call of the program, with a guess for each loop's trips."""
    default_seconds: float
    """The time of one run of its microbenchmark."""
    tuned_seconds: float
    outcome: str = "default"
    """Or "tuned", "saved" (by an earlier search), "unconfirmed", "revoked" or "skipped"."""
    schedule: Schedule | None = None
    tried: int = 0
    """Candidates with code of their own that agreed with the default and were timed."""
    wrong: int = 0
    failed: int = 0


@dataclass
class Report:
    device: str
    budget_seconds: float
    seconds: float = 0.0
    speedup: float = 1.0
    """The whole program's measured speedup over its untuned code."""
    kernels: list[KernelReport] = field(default_factory=list)
