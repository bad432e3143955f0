"""Looks for one kernel's best schedule, by trying the candidates around the best so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorweld.schedule.choices import Schedule
from tensorweld.tuning.checks import Check
from tensorweld.tuning.races import Rules, Track
from tensorweld.tuning.requests import KernelReport
from tensorweld.tuning.sites import Site
from tensorweld.tuning.specimens import Specimen
from tensorweld.tuning.trials import Backend, Clock, Trial

_A_STEP = Rules(margin=0.02, most_rounds=21, chance=0.02)
_A_COSTLY_STEP = Rules(margin=0.02, most_rounds=7, chance=0.07)
_COSTLY_SECONDS = 0.004
"""Beyond this, timing a candidate would take longer than compiling it."""
_CALLS_IN_A_RACE = 10
_THE_WINNER = Rules(margin=0.02, most_rounds=25)

_Settings = frozenset[tuple[str, int | str]]


class Search:
    def __init__(
        self, backend: Backend, site: Site, weight_bytes: int, clock: Clock, is_strict: bool
    ) -> None:
        self._choice, self._clock = site.choice, clock
        specimen = Specimen(backend, site.choice, site.feeders, weight_bytes)
        self._subject, self._copies = specimen.subject, specimen.copies
        code = self._subject.generate({})
        self._default, self._built = Trial(self._subject, {}, code), {code.identity}
        self._check = Check(specimen, site.choice.kernel, self._default, is_strict)
        self._track = Track(clock, self._check.buffers())
        self._seconds = self._track.seconds(self._default)
        self.default_seconds = self._seconds / self._copies
        self.nbytes = specimen.nbytes
        self.is_finished = not self._check.can_tell

    def run(
        self,
        start: Schedule | None,
        deadline: float,
        report: KernelReport,
        tick: Callable[[], None],
    ) -> Schedule | None:
        """A schedule that beats the default, if one is found in time. `start` is tried first."""
        best, self._schedule, seconds = self._default, self._choice.default, self._seconds
        for candidate in self._candidates(start):
            if self._clock.now() + _CALLS_IN_A_RACE * seconds >= deadline:
                break
            if trial := self._checked(candidate, report):
                report.tried += 1
                rules = _A_COSTLY_STEP if seconds > _COSTLY_SECONDS else _A_STEP
                is_faster, ratio = self._track.race(trial, best, seconds, rules, deadline)
                if is_faster:
                    best, self._schedule, seconds = trial, candidate, seconds * ratio
            tick()
        if best is self._default:
            return None
        # The best of many may only have been lucky, so it runs once more against the default.
        is_faster, ratio = self._track.race(best, self._default, seconds, _THE_WINNER, deadline)
        report.tuned_seconds = report.default_seconds * (ratio if is_faster else 1)
        return self._schedule if is_faster else None

    def _candidates(self, start: Schedule | None) -> Iterator[Schedule]:
        """After each gain, changes that are new come before those that lost from elsewhere."""
        seen, changes = {_settings(self._schedule)}, set[_Settings]()
        queue, around = [] if start is None else [start], None
        while not self.is_finished:
            if around is not self._schedule and not (queue and around is None):
                around, base = self._schedule, _settings(self._schedule)
                offered = self._choice.candidates(around)
                queue = sorted(offered, key=lambda x: _settings(x) - base in changes)[::-1]
            if not queue:
                self.is_finished = True
            elif (settings := _settings(candidate := queue.pop())) not in seen:
                seen.add(settings)
                changes.add(settings - _settings(self._schedule))
                yield candidate

    def _checked(self, schedule: Schedule, report: KernelReport) -> Trial | None:
        schedules = {self._choice.key: schedule}
        try:
            code = self._subject.generate(schedules)
            if code.identity in self._built:
                return None
            self._built.add(code.identity)
            trial = Trial(self._subject, schedules, code)
            is_right = self._check.passes(trial)
        except Exception:  # A candidate may be past any limit of a compiler or a device.
            report.failed += 1
            return None
        report.wrong += not is_right
        return trial if is_right else None


def _settings(schedule: Schedule) -> _Settings:
    return frozenset(schedule.items())
