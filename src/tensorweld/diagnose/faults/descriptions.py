"""Decisions in words."""

from __future__ import annotations

from tensorweld.ir.kernel import Stage
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.node import Node
from tensorweld.ir.opt_bisect import Decision, OptKind
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.rewrites.report import sketch

_WORDS = {
    OptKind.REWRITE: ("rewrite", "the rule {0} turned {1} into {2}"),
    OptKind.OUTLINE: ("fusion", "the repeated ops that end in {0} became a function"),
    OptKind.SPECULATE: ("fusion", "{0} was run in speculative chunks"),
    OptKind.CANONICALIZE: ("fusion", "{0} was canonicalized to {1}"),
    OptKind.WINOGRAD: ("fusion", "{0} was computed by Winograd's algorithm"),
    OptKind.INLINE: ("fusion", "{0} was inlined into its consumers"),
    OptKind.LAYOUT: ("fusion", "{0} was stored in another layout"),
    OptKind.PACK: ("schedule", "the operands of {0} were packed"),
    OptKind.DYNAMIC_BOUND: ("fusion", "{0} was given a dynamic loop bound"),
    OptKind.PREPACK: ("fusion", "{0} was run once, when the program was loaded"),
    OptKind.TILE: ("schedule", "{0} was tiled"),
    OptKind.TILE_AND_FUSE: ("fusion", "{0} was fused, tile by tile, with {1}"),
    OptKind.FUSE_LOOPS: ("fusion", "{0} was fused into one loop with {1}"),
    OptKind.COMPUTE_AT: ("schedule", "{0} was moved into the tasks of {1}"),
    OptKind.PASS_DESTINATION: ("memory", "{0} was computed directly in its destination"),
    OptKind.IN_PLACE: ("memory", "{0} was written in place over {1}"),
    OptKind.SWAP: ("memory", "the buffer of {0} was swapped in place of a copy"),
    OptKind.REUSE_BUFFER: ("memory", "the buffer of {0} was reused after its last use"),
    OptKind.VECTORIZE: ("schedule", "{0} was vectorized and unrolled"),
    OptKind.APPLY_TUNING: ("schedule", "{0} was given the schedule that the tuner saved"),
}
STAGES = {kind: stage for kind, (stage, _) in _WORDS.items()}


def describe(decision: Decision) -> str:
    return _WORDS[decision.kind][1].format(*map(_words_for, decision.subjects))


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
        return f"the {subject.type}{origin}"
    if isinstance(subject, Kernel | Stage):
        last = subject.stages[-1] if isinstance(subject, Kernel) else subject
        return f"the loop for the {last.writes[0].tensor.type}{origin}"
    return str(subject)
