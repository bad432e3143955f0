"""Tuning records, one for each kernel, on disk. Looking one up loads no stage of the compiler.

Each record is a file of its own that is renamed into place, so writers need no lock, and one that
is killed leaves the others as they were.
"""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.cache_folder import Section
from tensorweld.runtime.cache_keys import cache_key, cache_put
from tensorweld.schedule.choices import ByKey, Choice, Schedule, choosing, has_chooser

CPU = "cpu"
"""The device name of native code. Every cache key already identifies the processor."""


class TuningRecord(NamedTuple):
    schedule: Schedule | None
    """None if nothing beat the default."""
    seconds: float
    """The search's budget."""
    is_final: bool
    """Whether it ran out of candidates before it ran out of time."""


class TuningDatabase:
    """The records of one device. A lookup is memoized, so one compile sees a consistent set."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._disk = ObjectCache.default(Section.TUNING)
        self.may_exist = self._disk.folder.exists()
        self._known: dict[str, TuningRecord | None] = {}
        self._looked_up: dict[str, None] = {}

    def get(self, key: str) -> TuningRecord | None:
        if key not in self._known:
            data = self._disk.get(self._entry(key)) if self.may_exist else None
            self._known[key] = TuningRecord(*json.loads(data)) if data else None
        return self._known[key]

    def put(self, key: str, record: TuningRecord) -> None:
        """It holds for this compile even if the disk does not take it."""
        self._known[key], self.may_exist = record, True
        self._disk.put(self._entry(key), json.dumps(record).encode())

    def key_of_code(self, program: str) -> str | None:
        """The cache key of the program's code under the current records, if it may be cached.

        Only the records that its last compile looked up count, so tuning one program does not
        invalidate another's code.
        """
        if not self.may_exist:
            return program
        looked_up = ObjectCache.default().get(cache_key(program, "choices"))
        return None if looked_up is None else self._code_key(program, json.loads(looked_up))

    def key_for_new_code(self, program: str) -> str:
        """The cache key for code that has just been compiled with these records applied."""
        cache_put(cache_key(program, "choices"), json.dumps(list(self._looked_up)).encode())
        return self._code_key(program, list(self._looked_up))

    def _code_key(self, program: str, looked_up: list[str]) -> str:
        schedules = [record and record.schedule for record in map(self.get, looked_up)]
        if all(schedule is None for schedule in schedules):
            return program
        return cache_key(program, json.dumps([looked_up, schedules], sort_keys=True))

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Have back ends use the recorded schedules, unless another chooser is active."""
        return contextlib.nullcontext() if has_chooser() else choosing(ByKey(self._choose))

    def _choose(self, choice: Choice) -> Schedule | None:
        self._looked_up[key := choice.key] = None
        record = self.get(key)
        schedule = record and record.schedule
        return schedule if schedule and should_run(OptKind.APPLY_TUNING, choice.kernel) else None

    def _entry(self, key: str) -> str:
        return cache_key("record", self._device, key)
