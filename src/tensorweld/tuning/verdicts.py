"""What the tuner found for each kernel, on disk. Looking one up loads no stage of the compiler.

Each verdict is a file of its own that is renamed into place, so writers need no lock, and one that
is killed leaves the others as they were.
"""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from tensorweld.ir.decisions import Way, allows
from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.cache_folder import Section
from tensorweld.runtime.provenance import cache_key, remember
from tensorweld.schedule.choices import Choice, Schedule, choosing, has_chooser

CPU = "cpu"
"""The device of native code. Which processor that is, every key of the cache says."""


class Verdict(NamedTuple):
    schedule: Schedule | None
    """None if nothing beat the default."""
    seconds: float
    """How long the search could take."""
    is_final: bool
    """Whether it ran out of candidates before it ran out of time."""


class Verdicts:
    """Those for one device, as one compile sees them: an answer, once given, stays the same."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._disk = ObjectCache.default(Section.TUNING)
        self.may_exist = self._disk.folder.exists()
        self._known: dict[str, Verdict | None] = {}
        self._asked: dict[str, None] = {}

    def get(self, key: str) -> Verdict | None:
        if key not in self._known:
            data = self._disk.get(self._entry(key)) if self.may_exist else None
            self._known[key] = Verdict(*json.loads(data)) if data else None
        return self._known[key]

    def put(self, key: str, verdict: Verdict) -> None:
        """It holds for this compile even if the disk does not take it."""
        self._known[key], self.may_exist = verdict, True
        self._disk.put(self._entry(key), json.dumps(verdict).encode())

    def key_of_code(self, program: str) -> str | None:
        """Where the cache has the program as it would be compiled now, if it can have it.

        Only the verdicts that its last compile asked for count, so tuning one program costs no
        other its code.
        """
        if not self.may_exist:
            return program
        asked = ObjectCache.default().get(cache_key(program, "choices"))
        return None if asked is None else self._code_key(program, json.loads(asked))

    def key_for_new_code(self, program: str) -> str:
        """Where to put what has just been compiled with these in force."""
        remember(cache_key(program, "choices"), json.dumps(list(self._asked)).encode())
        return self._code_key(program, list(self._asked))

    def _code_key(self, program: str, asked: list[str]) -> str:
        schedules = [verdict and verdict.schedule for verdict in map(self.get, asked)]
        if all(schedule is None for schedule in schedules):
            return program
        return cache_key(program, json.dumps([asked, schedules], sort_keys=True))

    def in_force(self) -> contextlib.AbstractContextManager[None]:
        """Have back ends follow them, unless something else is choosing."""
        return contextlib.nullcontext() if has_chooser() else choosing(self._choose)

    def _choose(self, choice: Choice) -> Schedule | None:
        self._asked[key := choice.key] = None
        verdict = self.get(key)
        schedule = verdict and verdict.schedule
        return schedule if schedule and allows(Way.FOLLOW_TUNING, choice.kernel) else None

    def _entry(self, key: str) -> str:
        return cache_key("verdict", self._device, key)
