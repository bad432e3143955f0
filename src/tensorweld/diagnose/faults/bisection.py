"""Traces a fault to a stage, and to one of the decisions in `ir.decisions`."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorweld.diagnose.faults.cases import Case, Depth
from tensorweld.diagnose.faults.descriptions import STAGES, describe, place_of_decision
from tensorweld.ir.decisions import Decision, Steering, Way
from tensorweld.rewrites.rule import USERS_RULES, registered_rules

_WAYS = list(Way)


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
    """The interpreter runs graphs, so it can clear the stages that make them."""
    return next((d for d in (Case.rewritten, Case.legalized) if case.fault(d)), Case.compiled)


def find_culprit(case: Case, depth: Depth, progress: Callable[[str], None]) -> Culprit:
    """Kinds of decision are turned on one after another, and then those of the failing kind."""

    def fails(way: Way, count: float) -> bool:
        return case.fault(depth, _up_to(way, count)) is not None

    ways, least = [Way.REWRITE], 0
    if depth is Case.legalized:
        case.fault(Case.rewritten, cleared := Steering())
        least = len(cleared.answers)
    elif depth is Case.compiled:
        case.fault(depth, everything := Steering())
        ways = sorted({Way.REWRITE, *(d.way for d in everything.answers)}, key=_WAYS.index)
    if fails(Way.REWRITE, least):
        return _mandatory(depth)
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
    notes = tuple(_notes_on(rule, case, depth)) if rule else ()
    stage = "code generation" if rule and depth is Case.compiled else STAGES[way]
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


def _mandatory(depth: Depth) -> Culprit:
    if depth is Case.rewritten:
        return Culprit("rewrite", "it goes wrong even though no rule fires")
    if depth is Case.legalized:
        return Culprit("legalize", "the graph is right until its ops are lowered to simpler ones")
    return Culprit(
        "code generation",
        "it goes wrong with every rewrite, fusion, tile, vector and in-place update turned off",
    )


def _notes_on(rule: str, case: Case, depth: Depth) -> Iterable[str]:
    if depth is Case.compiled:
        yield "The rewrite is right on the interpreter: the fault is in how its result is compiled."
    if rule in USERS_RULES and (code := getattr(registered_rules()[rule].apply, "__code__", None)):
        yield f"The rule is your own, from {code.co_filename}:{code.co_firstlineno}."
    without = Steering(lambda d: d.way is not Way.REWRITE or d.subjects[0] != rule)
    if case.fault(Case.compiled, without):
        yield "Something else is wrong too: excluding the rule does not make the results right."
    else:
        yield f"With --exclude {rule} the results are right."
