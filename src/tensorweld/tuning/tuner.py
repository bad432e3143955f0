"""Shares the budget among a program's kernels, and keeps what makes the whole program faster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorweld.ir.steps import Program
from tensorweld.memory.offers import Offer
from tensorweld.schedule.choices import Choice, Schedule
from tensorweld.tuning.progress import Show
from tensorweld.tuning.races import Rules
from tensorweld.tuning.rehearsals import Rehearsal
from tensorweld.tuning.requests import KernelReport, Report, Request
from tensorweld.tuning.search import Search
from tensorweld.tuning.sites import Site, sites_of
from tensorweld.tuning.trials import Backend, Clock, Schedules, Trial, choices_in
from tensorweld.tuning.verdicts import Verdict, Verdicts

_FOR_CONFIRMING = 0.2
_FOR_WEIGHING = 0.25
_NEGLIGIBLE_WORK = 0.001
_NEGLIGIBLE_TIME = 0.02
_SHORTEST_SECONDS = 2e-6
"""The call takes longer than a kernel that is quicker than this."""
_READY_BYTES = 128 << 20
_WORTH_RESUMING = 2
"""An unfinished search goes on if it can now have this many times as long."""
_THE_PROGRAM = Rules(margin=0.005, most_rounds=41)


class _Finding(NamedTuple):
    verdict: Verdict
    report: KernelReport

    @property
    def gain(self) -> float:
        return self.report.runs * (self.report.default_seconds - self.report.tuned_seconds)


@dataclass(frozen=True)
class Setting:
    backend: Backend
    request: Request
    verdicts: Verdicts
    is_strict: bool
    show: Show = lambda passed, doing: None
    clock: Clock = Clock()  # noqa: RUF009


def tune(program: Program, offers: Mapping[int, Offer], setting: Setting) -> Report:
    """Save verdicts for a program whose kernels have one stage each."""
    return _Tuner(program, offers, setting).run()


class _Tuner:
    def __init__(self, program: Program, offers: Mapping[int, Offer], setting: Setting) -> None:
        self._setting, self._clock, self._backend = setting, setting.clock, setting.backend
        self._start = self._clock.now()
        self._rehearsal = Rehearsal(setting.backend, program, offers)
        self._report = Report(setting.backend.name, setting.request.seconds)
        self._findings: dict[str, _Finding] = {}
        self._saved: dict[str, Schedule] = {}
        """Earlier verdicts that the program was seen to take."""
        self._reports: dict[str, KernelReport] = {}
        self._ready: dict[str, Search] = {}

    def run(self) -> Report:
        self._show("finding the kernels")
        budget, kinds = self._setting.request.seconds, self._backend.kinds
        choices = self._choices()
        # Confirming compiles the program twice more, which takes a few times as long as this did.
        spare = max(budget * _FOR_CONFIRMING, min(4 * self._passed(), budget / 2))
        end = self._start + budget - spare
        for at in range(len(kinds)):
            sites, *later = (self._sites(choices, x) for x in kinds[at:])
            if sites:
                work = [sum(site.work for site in each) for each in (sites, *later)]
                found = self._proposal()
                self._tune_sites(sites, self._share_of(end, work[0] / sum(work)))
                choices = choices if self._proposal() == found else self._choices()
        self._confirm(self._start + budget)
        self._report.seconds, self._report.kernels = self._passed(), list(self._reports.values())
        return self._report

    def _passed(self) -> float:
        return self._clock.now() - self._start

    def _show(self, doing: str) -> None:
        self._setting.show(self._passed(), doing)

    def _share_of(self, deadline: float, share: float) -> float:
        now = self._clock.now()
        return now + (deadline - now) * share

    def _earlier(self, key: str) -> Verdict | None:
        return None if self._setting.request.starts_afresh else self._setting.verdicts.get(key)

    def _choices(self) -> list[Choice]:
        def answer(key: str) -> Schedule | None:
            if (earlier := self._earlier(key)) and earlier.schedule is not None:
                self._saved[key] = earlier.schedule
            return self._proposal().get(key)

        return choices_in(self._backend, self._rehearsal.subject.program, answer)

    def _sites(self, choices: Sequence[Choice], kind: str) -> list[Site]:
        sites = sites_of([x for x in choices if x.kind == kind], self._rehearsal.runs)
        total = sum(site.work for site in sites)
        return [site for site in sites if site.work > total * _NEGLIGIBLE_WORK]

    def _new(self) -> dict[str, Schedule]:
        found = ((key, x.verdict.schedule) for key, x in self._findings.items())
        return {key: x for key, x in found if x is not None and x != self._saved.get(key)}

    def _proposal(self) -> dict[str, Schedule]:
        return self._saved | self._new()

    def _search(self, site: Site) -> Search:
        """Those that were made to weigh their sites are used again, as far as memory allows."""
        if search := self._ready.pop(site.choice.key, None):
            return search
        weight_bytes, is_strict = self._rehearsal.weight_bytes, self._setting.is_strict
        search = Search(self._backend, site, weight_bytes, self._clock, is_strict)
        if search.nbytes + sum(x.nbytes for x in self._ready.values()) <= _READY_BYTES:
            self._ready[site.choice.key] = search
        return search

    def _tune_sites(self, sites: Sequence[Site], deadline: float) -> None:
        """Each gets a part of the time that is left, as large as its part of the program's."""
        weights = self._weigh(sites, self._share_of(deadline, _FOR_WEIGHING))
        total = sum(weight for weight, _ in weights)
        weights = [
            (weight, site)
            for weight, site in sorted(weights, key=lambda pair: -pair[0])
            if weight > max(total * _NEGLIGIBLE_TIME, site.runs * _SHORTEST_SECONDS)
        ]
        for at, (weight, site) in enumerate(weights):
            self._tune_site(
                site, self._share_of(deadline, weight / sum(w for w, _ in weights[at:]))
            )
        self._ready.clear()

    def _weigh(self, sites: Sequence[Site], deadline: float) -> list[tuple[float, Site]]:
        weights: list[tuple[float, Site]] = []
        for site in sites:
            if weights and self._clock.now() > deadline:
                break
            self._show(f"timing {site.title}")
            key, seconds = site.choice.key, self._search(site).default_seconds
            place, runs = str(site.main_stage.location), max(round(site.runs), 1)
            self._reports[key] = KernelReport(
                *(site.title, site.choice.kind, place, runs, seconds, seconds),
                *(("saved", self._saved[key]) if key in self._saved else ("skipped", None)),
            )
            weights.append((seconds * site.runs, site))
        return weights

    def _tune_site(self, site: Site, deadline: float) -> None:
        key, seconds = site.choice.key, deadline - self._clock.now()
        report, earlier = self._reports[key], self._earlier(key)
        if earlier and (earlier.is_final or seconds < _WORTH_RESUMING * earlier.seconds):
            report.outcome = "default" if earlier.schedule is None else "saved"
        elif seconds > 0:
            doing = f"{site.title}: {site.choice.kind}"
            self._show(doing)
            search = self._search(site)
            schedule = search.run(self._saved.get(key), deadline, report, lambda: self._show(doing))
            self._findings[key] = _Finding(Verdict(schedule, seconds, search.is_finished), report)
            if report.tried and key not in self._saved:
                report.outcome = "default"

    def _confirm(self, deadline: float) -> None:
        """Nothing is saved before this, so a tuner that is killed leaves nothing unconfirmed."""
        new, kept = self._new(), dict(self._saved)
        if new or kept:
            self._show("timing the whole program")
            kept = self._fastest(new, deadline)
        for key, (verdict, report) in self._findings.items():
            self._setting.verdicts.put(key, verdict._replace(schedule=kept.get(key)))
            if key in new:
                is_kept = kept.get(key) == new[key]
                report.outcome, report.schedule = "tuned" if is_kept else "unconfirmed", new[key]
        for key in self._saved.keys() - kept.keys():
            self._setting.verdicts.put(key, Verdict(None, self._setting.request.seconds, False))
            if key in self._reports:
                self._reports[key].outcome = "revoked"

    def _fastest(self, new: Schedules, deadline: float) -> dict[str, Schedule]:
        """All the new schedules if together they win, or else those that win one by one."""
        subject = self._rehearsal.subject

        def trial(schedules: Schedules) -> Trial:
            return Trial(subject, schedules, subject.generate(schedules))

        untuned = best = trial({})
        track, seconds = self._rehearsal.track(self._clock, best, self._setting.request.arguments)
        speedup = 1.0
        if self._saved:  # They won in other programs, which need not be so in this one.
            is_worse, speedup = track.race(
                untuned, best := trial(self._saved), seconds, _THE_PROGRAM, deadline
            )
            best, speedup = (untuned, 1.0) if is_worse else (best, speedup)
        ranked = sorted(new, key=lambda key: -self._findings[key].gain)
        for keys in [ranked, *([key] for key in ranked if len(ranked) > 1)] if new else ():
            challenger = trial({**best.schedules, **{key: new[key] for key in keys}})
            is_faster, ratio = track.race(challenger, best, seconds, _THE_PROGRAM, deadline)
            if is_faster:
                best, speedup = challenger, speedup / ratio
            if (is_faster and keys is ranked) or self._clock.now() > deadline:
                break
        self._report.speedup = speedup
        return dict(best.schedules)
