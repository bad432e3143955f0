"""Hill climbing over one kernel's schedules: it tries the neighbours of the best so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorweld.schedule.choices import Schedule
from tensorweld.tuning.ab_timing import AbTimer, SignTest
from tensorweld.tuning.measure import Backend, Clock, Variant
from tensorweld.tuning.microbenchmark import Microbenchmark
from tensorweld.tuning.requests import KernelReport
from tensorweld.tuning.tasks import TuningTask
from tensorweld.tuning.validation import Validator

_STEP_TEST = SignTest(margin=0.02, most_rounds=21, alpha=0.02)
_COSTLY_STEP_TEST = SignTest(margin=0.02, most_rounds=7, alpha=0.07)
_COSTLY_SECONDS = 0.004
"""Beyond this, timing a candidate would take longer than compiling it."""
_CALLS_IN_A_COMPARISON = 10
_FINAL_TEST = SignTest(margin=0.02, most_rounds=25)

_Settings = frozenset[tuple[str, int | str]]


class Search:
    def __init__(
        self, backend: Backend, task: TuningTask, weight_bytes: int, clock: Clock, is_strict: bool
    ) -> None:
        self._choice, self._clock = task.choice, clock
        bench = Microbenchmark(backend, task.choice, task.producers, weight_bytes)
        self._workload, self._copies = bench.workload, bench.copies
        code = self._workload.generate({})
        self._default, self._built = Variant(self._workload, {}, code), {code.identity}
        self._validator = Validator(bench, task.choice.kernel, self._default, is_strict)
        self._timer = AbTimer(clock, self._validator.buffers())
        self._seconds = self._timer.seconds(self._default)
        self.default_seconds = self._seconds / self._copies
        self.nbytes = bench.nbytes
        self.is_finished = not self._validator.is_conclusive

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
            if self._clock.now() + _CALLS_IN_A_COMPARISON * seconds >= deadline:
                break
            if variant := self._checked(candidate, report):
                report.tried += 1
                test = _COSTLY_STEP_TEST if seconds > _COSTLY_SECONDS else _STEP_TEST
                is_faster, ratio = self._timer.compare(variant, best, seconds, test, deadline)
                if is_faster:
                    best, self._schedule, seconds = variant, candidate, seconds * ratio
            tick()
        if best is self._default:
            return None
        # The best of many may only have been lucky, so it is compared with the default again.
        is_faster, ratio = self._timer.compare(best, self._default, seconds, _FINAL_TEST, deadline)
        report.tuned_seconds = report.default_seconds * (ratio if is_faster else 1)
        return self._schedule if is_faster else None

    def _candidates(self, start: Schedule | None) -> Iterator[Schedule]:
        """After each gain, untried knob changes come before those that lost at an earlier point."""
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

    def _checked(self, schedule: Schedule, report: KernelReport) -> Variant | None:
        schedules = {self._choice.key: schedule}
        try:
            code = self._workload.generate(schedules)
            if code.identity in self._built:
                return None
            self._built.add(code.identity)
            variant = Variant(self._workload, schedules, code)
            is_right = self._validator.passes(variant)
        except Exception:  # A candidate may be past any limit of a compiler or a device.
            report.failed += 1
            return None
        report.wrong += not is_right
        return variant if is_right else None


def _settings(schedule: Schedule) -> _Settings:
    return frozenset(schedule.items())
