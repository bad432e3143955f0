"""Traces a fault to a stage, and to one of the decisions in `ir.opt_bisect`."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorweld.diagnose.faults.cases import GRAPH_LEVELS, Case, Fault, Level
from tensorweld.diagnose.faults.descriptions import STAGES, describe, place_of_decision
from tensorweld.ir.opt_bisect import Decision, OptBisect, OptKind
from tensorweld.processes import TimedOut
from tensorweld.rewrites.rule import user_rules

_KINDS = list(OptKind)
_INTERPRETED: dict[Level, tuple[str, str]] = {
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


def first_wrong_level(case: Case) -> Level:
    """The interpreters run graphs and kernels, so they can clear the stages that make those."""
    hangs = functools.cache(lambda: _is_hang(case.fault(Case.compiled)))
    for level in _INTERPRETED:
        # An interpreter that runs out of time may only be slow.
        if (fault := case.fault(level)) and (not _is_hang(fault) or hangs()):
            return level
    return Case.compiled


def _is_hang(fault: Fault | None) -> bool:
    return fault is not None and fault.kind == TimedOut.__name__


def find_culprit(case: Case, level: Level, progress: Callable[[str], None]) -> Culprit:
    """Kinds of decision are turned on one after another, and then those of the failing kind."""

    def fails(kind: OptKind, count: float) -> bool:
        return case.fault(level, _up_to(kind, count)) is not None

    kinds, least = [OptKind.REWRITE], 0
    if level is Case.legalized:
        case.fault(Case.rewritten, cleared := OptBisect())
        least = len(cleared.decisions)
    if level is not Case.rewritten:
        case.fault(level, everything := OptBisect())
        kinds = sorted({OptKind.REWRITE, *(d.kind for d in everything.decisions)}, key=_KINDS.index)
    if fails(OptKind.REWRITE, least):
        return Culprit(*_INTERPRETED.get(level, ("code generation", _PLAINEST)))
    kind = kinds[bisect.bisect_left(kinds, True, hi=len(kinds) - 1, key=lambda w: fails(w, _ALL))]
    case.fault(level, opt_bisect := _up_to(kind, _ALL))
    among = len(_of_kind(opt_bisect, kind))
    progress(f"bisecting among the decisions to {kind.value}: there are {among}")
    counts = range(among + 1)
    number = bisect.bisect_left(counts, True, least + 1, among, key=lambda n: fails(kind, n))
    if not case.fault(level, opt_bisect := _up_to(kind, number)) or number > among:
        return Culprit("unknown", "the fault comes and goes, as a race or unset memory would")
    decision = _of_kind(opt_bisect, kind)[:number][-1]
    rule = str(decision.subjects[0]) if kind is OptKind.REWRITE else None
    notes = (*_evidence(case, level, opt_bisect), *(_notes_on(rule, case) if rule else ()))
    stage = _stage_at_fault(kind, level)
    place = place_of_decision(decision)
    return Culprit(stage, describe(decision), kind.value, rule, place, number, among, notes)


_ALL = float("inf")


def _up_to(kind: OptKind, count: float) -> OptBisect:
    """All decisions of the kinds before this one, and its first few."""
    numbers, rank = itertools.count(1), _KINDS.index(kind)

    def accepts(decision: Decision) -> bool:
        if decision.kind is kind:
            return next(numbers) <= count
        return _KINDS.index(decision.kind) < rank

    return OptBisect(accepts)


def _of_kind(opt_bisect: OptBisect, kind: OptKind) -> list[Decision]:
    return [decision for decision in opt_bisect.decisions if decision.kind is kind]


def _stage_at_fault(kind: OptKind, level: Level) -> str:
    """A decision whose result is right on an interpreter only exposes a later stage's fault."""
    if level is Case.compiled:
        return "memory" if STAGES[kind] == "memory" else "code generation"
    is_cleared = kind is OptKind.REWRITE and level not in GRAPH_LEVELS
    return _INTERPRETED[level][0] if is_cleared else STAGES[kind]


def _evidence(case: Case, level: Level, opt_bisect: OptBisect) -> Iterable[str]:
    if level is Case.compiled:
        yield "The interpreter finds no fault in the kernels, so it is in how they are compiled."
    elif level not in GRAPH_LEVELS:
        yield f"The {level.__name__} kernels are wrong on the interpreter, before any code is made."
        if (fault := case.fault(level, opt_bisect)) and fault.message:
            yield f"There, {fault.message}."


def _notes_on(rule: str, case: Case) -> Iterable[str]:
    if (own := user_rules().get(rule)) and (code := getattr(own.apply, "__code__", None)):
        yield f"The rule is your own, from {code.co_filename}:{code.co_firstlineno}."
    without = OptBisect(lambda d: d.kind is not OptKind.REWRITE or d.subjects[0] != rule)
    if case.fault(Case.compiled, without):
        yield "Something else is wrong too: excluding the rule does not make the results right."
    else:
        yield f"With --exclude {rule} the results are right."
