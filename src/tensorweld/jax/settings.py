"""What a `jit` was asked for. It travels with the primitive through every transformation."""

from __future__ import annotations

import ctypes
import threading
from dataclasses import field

from tensorweld.compiler.options import Options
from tensorweld.dataclass import dataclass
from tensorweld.runtime.abi import Stats


class StatsLog:
    """The stats of each program that one `jit` has compiled, and which of them ran last."""

    def __init__(self) -> None:
        self._entries: list[Stats | None] = [None]
        self._lock = threading.Lock()
        self.latest_number = ctypes.c_int64()
        """Written by the native handler."""

    def add(self, stats: Stats) -> int:
        with self._lock:
            self._entries.append(stats)
            self.latest_number.value = number = len(self._entries) - 1
        return number

    @property
    def latest(self) -> Stats | None:
        return self._entries[self.latest_number.value]


@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    name: str
    options: Options
    native: bool
    """Whether our back end runs the program, and not XLA."""
    threads: int | None
    chooses_guards: bool
    target: str = "cpu"
    log: StatsLog = field(default_factory=StatsLog)

    def __repr__(self) -> str:
        return f"{self.name}({'native' if self.native else 'xla'}, {self.options.numerics})"
