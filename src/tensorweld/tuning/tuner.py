"""Shares the budget among a program's kernels, and keeps what makes the whole program faster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.ir.steps import Program
from tensorweld.memory.donation import Donations
from tensorweld.schedule.choices import Choice, Schedule
from tensorweld.tuning.ab_timing import SignTest
from tensorweld.tuning.database import TuningDatabase, TuningRecord
from tensorweld.tuning.measure import Backend, Clock, Schedules, Variant, choices_in
from tensorweld.tuning.program_benchmark import ProgramBenchmark
from tensorweld.tuning.progress import Show
from tensorweld.tuning.requests import KernelReport, Report, Request
from tensorweld.tuning.search import Search
from tensorweld.tuning.tasks import TuningTask, tasks_of

_FOR_CONFIRMING = 0.2
_FOR_PROFILING = 0.25
_NEGLIGIBLE_WORK = 0.001
_NEGLIGIBLE_TIME = 0.02
_SHORTEST_SECONDS = 2e-6
"""Below this, the overhead of a call hides the kernel's time."""
_READY_BYTES = 128 << 20
_WORTH_RESUMING = 2
"""An unfinished search resumes if its budget has grown by this factor."""
_PROGRAM_TEST = SignTest(margin=0.005, most_rounds=41)


class _SearchResult(NamedTuple):
    record: TuningRecord
    report: KernelReport

    @property
    def gain(self) -> float:
        return self.report.runs * (self.report.default_seconds - self.report.tuned_seconds)


@dataclass(frozen=True)
class TuningContext:
    backend: Backend
    request: Request
    database: TuningDatabase
    is_strict: bool
    show: Show = lambda passed, doing: None
    clock: Clock = Clock()


def tune(program: Program, donations: Donations, context: TuningContext) -> Report:
    """Save tuning records for a program whose kernels have one stage each."""
    return _Tuner(program, donations, context).run()


class _Tuner:
    def __init__(self, program: Program, donations: Donations, context: TuningContext) -> None:
        self._context, self._clock, self._backend = context, context.clock, context.backend
        self._start = self._clock.now()
        self._benchmark = ProgramBenchmark(context.backend, program, donations)
        self._report = Report(context.backend.name, context.request.seconds)
        self._results: dict[str, _SearchResult] = {}
        self._saved: dict[str, Schedule] = {}
        """The schedules of saved records that apply to this program."""
        self._reports: dict[str, KernelReport] = {}
        self._ready: dict[str, Search] = {}

    def run(self) -> Report:
        self._show("finding the kernels")
        budget, kinds = self._context.request.seconds, self._backend.kinds
        choices = self._choices()
        # Confirming compiles the program twice more, which takes a few times as long as this did.
        spare = max(budget * _FOR_CONFIRMING, min(4 * self._passed(), budget / 2))
        end = self._start + budget - spare
        for at in range(len(kinds)):
            tasks, *later = (self._tasks(choices, x) for x in kinds[at:])
            if tasks:
                work = [sum(task.work for task in each) for each in (tasks, *later)]
                found = self._proposal()
                self._tune_tasks(tasks, self._deadline_for_share(end, work[0] / sum(work)))
                choices = choices if self._proposal() == found else self._choices()
        self._confirm(self._start + budget)
        self._report.seconds, self._report.kernels = self._passed(), list(self._reports.values())
        return self._report

    def _passed(self) -> float:
        return self._clock.now() - self._start

    def _show(self, doing: str) -> None:
        self._context.show(self._passed(), doing)

    def _deadline_for_share(self, deadline: float, share: float) -> float:
        now = self._clock.now()
        return now + (deadline - now) * share

    def _earlier(self, key: str) -> TuningRecord | None:
        return None if self._context.request.starts_afresh else self._context.database.get(key)

    def _choices(self) -> list[Choice]:
        def schedule_for(key: str) -> Schedule | None:
            if (earlier := self._earlier(key)) and earlier.schedule is not None:
                self._saved[key] = earlier.schedule
            return self._proposal().get(key)

        return choices_in(self._backend, self._benchmark.workload.program, schedule_for)

    def _tasks(self, choices: Sequence[Choice], kind: str) -> list[TuningTask]:
        tasks = tasks_of([x for x in choices if x.kind == kind], self._benchmark.runs)
        total = sum(task.work for task in tasks)
        return [task for task in tasks if task.work > total * _NEGLIGIBLE_WORK]

    def _new(self) -> dict[str, Schedule]:
        found = ((key, x.record.schedule) for key, x in self._results.items())
        return {key: x for key, x in found if x is not None and x != self._saved.get(key)}

    def _proposal(self) -> dict[str, Schedule]:
        return self._saved | self._new()

    def _search(self, task: TuningTask) -> Search:
        """Searches that were built for profiling are reused, as far as memory allows."""
        if search := self._ready.pop(task.choice.key, None):
            return search
        weight_bytes, is_strict = self._benchmark.weight_bytes, self._context.is_strict
        search = Search(self._backend, task, weight_bytes, self._clock, is_strict)
        if search.nbytes + sum(x.nbytes for x in self._ready.values()) <= _READY_BYTES:
            self._ready[task.choice.key] = search
        return search

    def _tune_tasks(self, tasks: Sequence[TuningTask], deadline: float) -> None:
        """Each task's share of the remaining budget is its share of the program's run time."""
        weights = self._profile(tasks, self._deadline_for_share(deadline, _FOR_PROFILING))
        total = sum(weight for weight, _ in weights)
        weights = [
            (weight, task)
            for weight, task in sorted(weights, key=lambda pair: -pair[0])
            if weight > max(total * _NEGLIGIBLE_TIME, task.runs * _SHORTEST_SECONDS)
        ]
        for at, (weight, task) in enumerate(weights):
            self._tune_task(
                task, self._deadline_for_share(deadline, weight / sum(w for w, _ in weights[at:]))
            )
        self._ready.clear()

    def _profile(
        self, tasks: Sequence[TuningTask], deadline: float
    ) -> list[tuple[float, TuningTask]]:
        weights: list[tuple[float, TuningTask]] = []
        for task in tasks:
            if weights and self._clock.now() > deadline:
                break
            self._show(f"timing {task.title}")
            key, seconds = task.choice.key, self._search(task).default_seconds
            place, runs = str(task.main_stage.location), max(round(task.runs), 1)
            self._reports[key] = KernelReport(
                *(task.title, task.choice.kind, place, runs, seconds, seconds),
                *(("saved", self._saved[key]) if key in self._saved else ("skipped", None)),
            )
            weights.append((seconds * task.runs, task))
        return weights

    def _tune_task(self, task: TuningTask, deadline: float) -> None:
        key, seconds = task.choice.key, deadline - self._clock.now()
        report, earlier = self._reports[key], self._earlier(key)
        if earlier and (earlier.is_final or seconds < _WORTH_RESUMING * earlier.seconds):
            report.outcome = "default" if earlier.schedule is None else "saved"
        elif seconds > 0:
            doing = f"{task.title}: {task.choice.kind}"
            self._show(doing)
            search = self._search(task)
            schedule = search.run(self._saved.get(key), deadline, report, lambda: self._show(doing))
            record = TuningRecord(schedule, seconds, search.is_finished)
            self._results[key] = _SearchResult(record, report)
            if report.tried and key not in self._saved:
                report.outcome = "default"

    def _confirm(self, deadline: float) -> None:
        """Nothing is saved before this, so a tuner that is killed leaves nothing unconfirmed."""
        new, kept = self._new(), dict(self._saved)
        if new or kept:
            self._show("timing the whole program")
            kept = self._fastest(new, deadline)
        for key, (record, report) in self._results.items():
            self._context.database.put(key, record._replace(schedule=kept.get(key)))
            if key in new:
                is_kept = kept.get(key) == new[key]
                report.outcome, report.schedule = "tuned" if is_kept else "unconfirmed", new[key]
        for key in self._saved.keys() - kept.keys():
            self._context.database.put(key, TuningRecord(None, self._report.budget_seconds, False))
            if key in self._reports:
                self._reports[key].outcome = "revoked"

    def _fastest(self, new: Schedules, deadline: float) -> dict[str, Schedule]:
        """All the new schedules if together they win, or else those that win one by one."""
        workload = self._benchmark.workload

        def variant(schedules: Schedules) -> Variant:
            return Variant(workload, schedules, workload.generate(schedules))

        untuned = best = variant({})
        timer, seconds = self._benchmark.timer(self._clock, best, self._context.request.arguments)
        speedup = 1.0
        if self._saved:  # They won in other programs, which need not be so in this one.
            is_worse, speedup = timer.compare(
                untuned, best := variant(self._saved), seconds, _PROGRAM_TEST, deadline
            )
            best, speedup = (untuned, 1.0) if is_worse else (best, speedup)
        ranked = sorted(new, key=lambda key: -self._results[key].gain)
        for keys in [ranked, *([key] for key in ranked if len(ranked) > 1)] if new else ():
            challenger = variant({**best.schedules, **{key: new[key] for key in keys}})
            is_faster, ratio = timer.compare(challenger, best, seconds, _PROGRAM_TEST, deadline)
            if is_faster:
                best, speedup = challenger, speedup / ratio
            if (is_faster and keys is ranked) or self._clock.now() > deadline:
                break
        self._report.speedup = speedup
        return dict(best.schedules)
