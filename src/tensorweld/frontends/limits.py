"""The limits on programs. Each is checked before the work that it would make unbounded."""

from __future__ import annotations

import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from tensorweld.errors import LimitError

Name = TypeVar("Name")

TEXT_BYTES = 1 << 30
OPS = 1_000_000
NESTING = 200
RANK = 32

_BRACKETS_PER_REGION = 5
_FRAMES_PER_REGION = 40
_STRING_COMMENT_OR_ARROW = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*|->')
_DEFINITION = re.compile(rb"%[\w.$:-]++\s*+=\s*+[^%\s]")
_STEPS = bytes(1 if c in b"([{<" else 255 if c in b")]}>" else 0 for c in range(256))
_NOT_BRACKETS = bytes(c for c in range(256) if not _STEPS[c])


def check_text_size(size: int, place: object) -> None:
    if size > TEXT_BYTES:
        raise LimitError(f"{place}: the program is larger than the limit of 1 GiB")


def check_op_count(count: int, place: object) -> None:
    if count > OPS:
        raise LimitError(f"{place}: it is past the limit of {OPS:,} ops, counting calls inlined")


def check_inlined(
    entry: Name, callees: Callable[[Name], Iterable[Name | None]], place: object
) -> None:
    """Counts without inlining. `callees` has an item for each op of a function: None if no call."""
    sizes: dict[Name | None, int] = {None: 1}
    calls: dict[Name, Counter[Name | None]] = {}
    pending = [entry]
    while pending:
        if (name := pending[-1]) not in calls:
            calls[name] = Counter(callees(name))
            pending += [
                callee for callee in calls[name] if callee is not None and callee not in calls
            ]
        elif pending.pop() not in sizes:  # a recursive call counts once, and is refused elsewhere
            sizes[name] = sum(n * (sizes.get(callee) or 1) for callee, n in calls[name].items())
            check_op_count(sizes[name], place)


def check_rank(rank: int, place: object) -> None:
    if rank > RANK:
        raise LimitError(f"{place}: a tensor of rank {rank} is past the limit of rank {RANK}")


def allow_nesting(depth: int, place: object) -> None:
    """Refuse regions nested too deep, or else raise Python's recursion limit for the passes."""
    if depth > NESTING:
        raise LimitError(f"{place}: regions are nested past the limit of {NESTING} deep")
    if depth * _FRAMES_PER_REGION > sys.getrecursionlimit() // 2:
        sys.setrecursionlimit(2 * NESTING * _FRAMES_PER_REGION)


def check_text(text: bytes, place: object) -> None:
    """Before a parser takes minutes over too many ops, or overflows its stack on brackets."""
    code = _STRING_COMMENT_OR_ARROW.sub(b"", text)
    if code.count(b"=") > OPS and next(itertools.islice(_DEFINITION.finditer(code), OPS, None), 0):
        check_op_count(OPS + 1, place)
    steps = code.translate(_STEPS, _NOT_BRACKETS)
    depth = np.frombuffer(steps, np.int8).cumsum(dtype=np.int32).max(initial=0)
    if depth > NESTING * _BRACKETS_PER_REGION:
        raise LimitError(f"{place}: the text is nested past the limit of {NESTING} regions deep")
