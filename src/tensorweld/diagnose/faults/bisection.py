"""Traces a fault to a stage, and to one of the decisions in `ir.decisions`."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorweld.diagnose.faults.cases import GRAPH_DEPTHS, Case, Depth, Fault
from tensorweld.diagnose.faults.descriptions import STAGES, describe, place_of_decision
from tensorweld.ir.decisions import Decision, Steering, Way
from tensorweld.processes import TimedOut
from tensorweld.rewrites.rule import user_rules

_WAYS = list(Way)
_INTERPRETED: dict[Depth, tuple[str, str]] = {
    Case.rewritten: ("rewrite", "it goes wrong even though no rule fires"),
    Case.legalized: ("legalize", "the graph is right until its ops are lowered to simpler ones"),
    Case.inlined: ("fusion", "the graph is right, and the kernels that are made from it are not"),
    Case.fused: ("fusion", "the kernels are right until they are packed and fused"),
    Case.tiled: ("schedule", "the kernels are right until they are tiled"),
}
"""In pipeline order: the stage to blame if this is the first wrong program, and what is known."""
_PLAINEST = "the kernels are right on the interpreter, and the plainest code for them is not"


@dataclass(frozen=True)
class Culprit:
    stage: str
    description: str
    decision: str | None = None
    """Its kind, or None if no optional decision is at fault."""
    rule: str | None = None
    place: str = ""
    number: int = 0
    among: int = 0
    """It is that number among this many decisions of its kind."""
    notes: tuple[str, ...] = ()


def first_wrong_depth(case: Case) -> Depth:
    """The interpreters run graphs and kernels, so they can clear the stages that make those."""
    hangs = functools.cache(lambda: _is_hang(case.fault(Case.compiled)))
    for depth in _INTERPRETED:
        # An interpreter that runs out of time may only be slow.
        if (fault := case.fault(depth)) and (not _is_hang(fault) or hangs()):
            return depth
    return Case.compiled


def _is_hang(fault: Fault | None) -> bool:
    return fault is not None and fault.kind == TimedOut.__name__


def find_culprit(case: Case, depth: Depth, progress: Callable[[str], None]) -> Culprit:
    """Kinds of decision are turned on one after another, and then those of the failing kind."""

    def fails(way: Way, count: float) -> bool:
        return case.fault(depth, _up_to(way, count)) is not None

    ways, least = [Way.REWRITE], 0
    if depth is Case.legalized:
        case.fault(Case.rewritten, cleared := Steering())
        least = len(cleared.answers)
    elif depth is not Case.rewritten:
        case.fault(depth, everything := Steering())
        ways = sorted({Way.REWRITE, *(d.way for d in everything.answers)}, key=_WAYS.index)
    if fails(Way.REWRITE, least):
        return Culprit(*_INTERPRETED.get(depth, ("code generation", _PLAINEST)))
    way = ways[bisect.bisect_left(ways, True, hi=len(ways) - 1, key=lambda w: fails(w, _ALL))]
    case.fault(depth, steering := _up_to(way, _ALL))
    among = len(_of_kind(steering, way))
    progress(f"bisecting among the decisions to {way.value}: there are {among}")
    counts = range(among + 1)
    number = bisect.bisect_left(counts, True, least + 1, among, key=lambda n: fails(way, n))
    if not case.fault(depth, steering := _up_to(way, number)) or number > among:
        return Culprit("unknown", "the fault comes and goes, as a race or unset memory would")
    decision = _of_kind(steering, way)[:number][-1]
    rule = str(decision.subjects[0]) if way is Way.REWRITE else None
    notes = (*_evidence(case, depth, steering), *(_notes_on(rule, case) if rule else ()))
    stage = _stage_at_fault(way, depth)
    place = place_of_decision(decision)
    return Culprit(stage, describe(decision), way.value, rule, place, number, among, notes)


_ALL = float("inf")


def _up_to(way: Way, count: float) -> Steering:
    """All decisions of the kinds before this one, and its first few."""
    numbers, rank = itertools.count(1), _WAYS.index(way)

    def accepts(decision: Decision) -> bool:
        return next(numbers) <= count if decision.way is way else _WAYS.index(decision.way) < rank

    return Steering(accepts)


def _of_kind(steering: Steering, way: Way) -> list[Decision]:
    return [decision for decision in steering.answers if decision.way is way]


def _stage_at_fault(way: Way, depth: Depth) -> str:
    """A decision whose result is right on an interpreter only exposes a later stage's fault."""
    if depth is Case.compiled:
        return "memory" if STAGES[way] == "memory" else "code generation"
    is_cleared = way is Way.REWRITE and depth not in GRAPH_DEPTHS
    return _INTERPRETED[depth][0] if is_cleared else STAGES[way]


def _evidence(case: Case, depth: Depth, steering: Steering) -> Iterable[str]:
    if depth is Case.compiled:
        yield "The interpreter finds no fault in the kernels, so it is in how they are compiled."
    elif depth not in GRAPH_DEPTHS:
        yield f"The {depth.__name__} kernels are wrong on the interpreter, before any code is made."
        if (fault := case.fault(depth, steering)) and fault.message:
            yield f"There, {fault.message}."


def _notes_on(rule: str, case: Case) -> Iterable[str]:
    if (own := user_rules().get(rule)) and (code := getattr(own.apply, "__code__", None)):
        yield f"The rule is your own, from {code.co_filename}:{code.co_firstlineno}."
    without = Steering(lambda d: d.way is not Way.REWRITE or d.subjects[0] != rule)
    if case.fault(Case.compiled, without):
        yield "Something else is wrong too: excluding the rule does not make the results right."
    else:
        yield f"With --exclude {rule} the results are right."
