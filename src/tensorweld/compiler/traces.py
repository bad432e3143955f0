"""The guards of earlier processes' calls, on disk, so that a warm start imports no graph.

A stored trace is a list of terms with their outcomes, and the code that follows them. A call that
has the same outcomes may run that code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from tensorweld.compiler.cache import NotCached, ProgramCache
from tensorweld.compiler.guards import Guard, Trace, subgraph_guard, term_guard
from tensorweld.compiler.targets import Runner
from tensorweld.frontends.protocol import Convention
from tensorweld.frontends.terms import Cut, from_json

_MOST_TRACES = 64
"""For one signature. The oldest go first."""


class StoredTraces:
    def __init__(self, cache: ProgramCache, load: Callable[[Any], Runner]) -> None:
        """`load` gives the runner that has a recipe, or raises `NotCached`."""
        self._cache, self._load = cache, load

    def replay(self, trace: Trace) -> tuple[Convention, Runner] | None:
        """On a miss, the guards that the call has passed stay in the trace, for its compile."""
        stored, depth = self._cache.get(repr(trace.signature)) or [], 0
        try:
            while stored:
                if depth == len(stored[-1]["guards"]):
                    operands, cuts, notes = stored[-1]["convention"]
                    cuts = [Cut(*from_json(cut)) for cut in cuts]
                    return Convention(operands, cuts, tuple(notes)), self._load(stored[-1]["code"])
                test, _, recipe = stored[-1]["guards"][depth]
                make = functools.partial(self._guard, test, recipe)
                passed = [test, _as_json(trace.guard(make, from_json(test)))]
                stored = [x for x in stored if [y[:2] for y in x["guards"][depth:][:1]] == [passed]]
                depth += 1
        except NotCached:
            pass
        finally:
            trace.rewind()
        return None

    def _guard(self, test: Any, recipe: Any) -> Guard:
        term = from_json(test)
        return term_guard(term) if recipe is None else subgraph_guard(term, self._load(recipe))

    def store(self, trace: Trace, convention: Convention, runner: Runner) -> None:
        runners = [runner, *(guard.runner for guard in trace.guards if guard.runner)]
        if type(convention) is not Convention or not all(x.recipe for x in runners):
            return
        guards = [
            [guard.term, _as_json(outcome), guard.runner and guard.runner.recipe]
            for guard, outcome in zip(trace.guards, trace.key[1:])
        ]
        fields = convention.operands and [*convention.operands], convention.cuts, convention.notes
        entry = {"guards": guards, "convention": fields, "code": runner.recipe}
        earlier = self._cache.get(name := repr(trace.signature)) or []
        self._cache.put(name, [*earlier, entry][-_MOST_TRACES:])


def _as_json(outcome: Hashable) -> object:
    if isinstance(outcome, bytes):
        return outcome.hex()
    return list(outcome) if isinstance(outcome, tuple) else outcome
