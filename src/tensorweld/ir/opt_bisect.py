"""Numbers every optional optimization, so that any can be skipped, like LLVM's -opt-bisect-limit.

A pass calls `should_run` before each step that only makes a program faster or smaller. That returns
true unless an `OptBisect` is active, which records each decision and skips some. A miscompile is
thus traced to one decision, so every pass must stay correct whichever are skipped.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field
from enum import StrEnum
from typing import NamedTuple

from tensorweld.dataclass import dataclass


class OptKind(StrEnum):
    """A kind of optimization. Each comment lists a decision's subjects. Reports show the values.

    Bisection enables the kinds in this order, and blames the first that shows a fault. So tiling
    comes before tile-and-fuse, which must be legal for any tile sizes.
    """

    REWRITE = "rewrite"  # the rule's name, the node, and what it becomes
    OUTLINE = "outline"  # the last result of the function's first call
    SPECULATE = "speculate"  # the loop
    CANONICALIZE = "respell"  # the node, and what it becomes
    WINOGRAD = "winograd"  # the convolution
    INLINE = "inline"  # the node
    LAYOUT = "lay out"  # the node, or the tensor whose leading dimension is padded
    DYNAMIC_BOUND = "stop early"  # the stage
    PACK = "pack"  # the stage
    PREPACK = "prepare"  # the kernel that runs when the program is loaded
    TILE = "tile"  # the kernel
    TILE_AND_FUSE = "share"  # the producer, and its consumer
    FUSE_LOOPS = "jam"  # both stages
    COMPUTE_AT = "host"  # the kernel that is moved, and the one whose tasks it joins
    PASS_DESTINATION = "deliver"  # the tensor that is computed in its destination
    IN_PLACE = "overwrite"  # the new tensor, and the one whose buffer it takes
    SWAP = "swap"  # the tensor whose buffer is swapped in place of a copy
    REUSE_BUFFER = "release"  # the tensor whose buffer is freed, and in which branch
    VECTORIZE = "vectorize"  # the stage
    APPLY_TUNING = "follow tuning"  # the kernel


class Decision(NamedTuple):
    kind: OptKind
    subjects: tuple[Hashable, ...]


@dataclass
class OptBisect:
    accepts: Callable[[Decision], bool] = lambda decision: True
    decisions: dict[Decision, bool] = field(default_factory=dict)
    """In order, with whether each ran. A repeated one keeps its number and its outcome."""
    snapshots: list[tuple[str, object]] = field(default_factory=list)
    """The IR after each stage of the pipeline."""
    stop_after: str | None = None


_opt_bisect: ContextVar[OptBisect | None] = ContextVar("opt_bisect", default=None)


@contextmanager
def bisecting(opt_bisect: OptBisect) -> Iterator[OptBisect]:
    token = _opt_bisect.set(opt_bisect)
    try:
        yield opt_bisect
    finally:
        _opt_bisect.reset(token)


def is_bisecting() -> bool:
    """If so, the code depends on more than the program and options, and must not be cached."""
    return _opt_bisect.get() is not None


def should_run(kind: OptKind, *subjects: Hashable) -> bool:
    if (opt_bisect := _opt_bisect.get()) is None:
        return True
    decision, decisions = Decision(kind, subjects), opt_bisect.decisions
    if decision not in decisions:
        decisions[decision] = opt_bisect.accepts(decision)
    return decisions[decision]


def snapshot_ir(name: str, program: object) -> None:
    if opt_bisect := _opt_bisect.get():
        opt_bisect.snapshots.append((name, program))
        if name == opt_bisect.stop_after:
            raise _StopAfter


class _StopAfter(Exception):
    pass


def program_after(name: str, compile_: Callable[[], object]) -> object:
    """Like LLVM's `-stop-after`. It is None if the pipeline has no such stage."""
    with bisecting(_opt_bisect.get() or OptBisect()) as opt_bisect:
        opt_bisect.stop_after = name
        try:
            compile_()
        except _StopAfter:
            return opt_bisect.snapshots[-1][1]
        finally:
            opt_bisect.stop_after = None
    return None
