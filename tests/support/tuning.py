"""Runs the tuner on a clock that is made up, so that no test depends on how fast anything is."""

import random
from dataclasses import replace

import pytest

from tensorweld.compiler import tuning
from tensorweld.compiler.options import Options
from tensorweld.ir.numerics import Numerics
from tensorweld.tuning.database import TuningDatabase
from tensorweld.tuning.measure import Clock
from tensorweld.tuning.requests import Request


class MadeUpClock(Clock):
    """`cost` takes the knobs that a variant sets, and whether it is the whole program.

    It gives milliseconds. Only timing takes time, and each reading is off by up to `noise`.
    Any budget is over once this many `candidates` have been timed.
    """

    def __init__(self, cost=lambda knobs, is_whole: 1, noise=0.0, candidates=4):
        self._cost, self._noise, self._random = cost, noise, random.Random(0)
        self._candidates, self._seen = candidates, set()
        self._now, self.timed = 0.0, []

    def now(self):
        return self._now + 1e6 * (len(self._seen) >= self._candidates)

    def seconds(self, variant, mode, buffers, calls):
        knobs = {name: x for schedule in variant.schedules.values() for name, x in schedule.items()}
        seconds = self._cost(knobs, variant.workload.kind is None) / 1000
        seconds *= 1 + self._random.uniform(-self._noise, self._noise)
        self._now += seconds * calls
        self.timed.append(knobs)
        self._seen.update([str(knobs)] if knobs else [])
        return seconds


def tune(graph, clock, seconds=100, target="cpu", numerics="default", **request):
    options = replace(Options(Numerics(numerics)), tuning=Request(seconds, **request))
    backend = tuning.backend_named(target, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "CLOCK", clock)
        return tuning.tune_graph(graph, options, backend, TuningDatabase(backend.device))
