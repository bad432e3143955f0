"""Decisions in words."""

from __future__ import annotations

from tensorweld.diagnose.sources import type_of
from tensorweld.ir.decisions import Decision, Way
from tensorweld.ir.kernel import Stage
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.node import Node
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.rewrites.report import sketch

_WORDS = {
    Way.REWRITE: ("rewrite", "the rule {0} turned {1} into {2}"),
    Way.RESPELL: ("fusion", "{0} was respelled as {1}"),
    Way.INLINE: ("fusion", "{0} was inlined into its readers"),
    Way.LAY_OUT: ("fusion", "{0} was stored in another layout"),
    Way.PACK: ("schedule", "the operands of {0} were packed"),
    Way.STOP_EARLY: ("fusion", "{0} was made to stop at a count known when it runs"),
    Way.PREPARE: ("fusion", "{0} was run once, when the program was loaded"),
    Way.TILE: ("schedule", "{0} was cut into tiles"),
    Way.SHARE: ("fusion", "{0} was fused, tile by tile, with {1}"),
    Way.JAM: ("fusion", "{0} was fused into one loop with {1}"),
    Way.HOST: ("schedule", "{0} was moved into the tasks of {1}"),
    Way.DELIVER: ("memory", "{0} was computed in place, where it must end up"),
    Way.OVERWRITE: ("memory", "{0} was written in place over {1}"),
    Way.SWAP: ("memory", "the memory of {0} was handed on in place of a copy"),
    Way.RELEASE: ("memory", "the memory of {0} was reused after its last reader"),
    Way.VECTORIZE: ("schedule", "{0} was vectorized and unrolled"),
    Way.FOLLOW_TUNING: ("schedule", "{0} was given the schedule that the tuner saved"),
}
STAGES = {way: stage for way, (stage, _) in _WORDS.items()}


def describe(decision: Decision) -> str:
    return _WORDS[decision.way][1].format(*map(_words_for, decision.subjects))


def place_of_decision(decision: Decision) -> str:
    places = map(_location, decision.subjects)
    return next((str(place) for place in places if place != UNKNOWN), "")


def _location(subject: object) -> Location:
    located = subject.stages[-1] if isinstance(subject, Kernel) else subject
    return getattr(located, "location", UNKNOWN)


def _words_for(subject: object) -> str:
    if isinstance(subject, Node):
        return sketch(subject)
    origin = "" if _location(subject) == UNKNOWN else f" from {_location(subject)}"
    if isinstance(subject, Tensor):
        return f"the {type_of(subject)}{origin}"
    if isinstance(subject, Kernel | Stage):
        last = subject.stages[-1] if isinstance(subject, Kernel) else subject
        return f"the loop for the {type_of(last.writes[0].tensor)}{origin}"
    return str(subject)
