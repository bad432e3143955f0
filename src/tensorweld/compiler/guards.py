"""The cache that picks the code for a call, by its signature and by guards on its values."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from tensorweld.dataclass import dataclass
from tensorweld.runtime.forks import no_fork

if TYPE_CHECKING:
    from tensorweld.compiler.targets import Runner
    from tensorweld.frontends.terms import Term

MAX_VARIANTS = 8
"""How many values of its specialized arguments a program is compiled for, before general code."""
_CAPACITY = 256

Code = TypeVar("Code")
_Key = tuple[Hashable, ...]


@dataclass(frozen=True, eq=False)
class Guard:
    """A test of a call. Calls with equal outcomes share the code that follows it."""

    test: Callable[[list[Any]], Hashable]
    """Takes the call's arrays. If it runs a subgraph, it appends the results to them."""
    limit: int | None = None
    """After this many distinct outcomes, any new one is reported as None."""
    term: Term | None = None
    """The test as data, if it has that form."""
    runner: Runner | None = None
    """The subgraph that it runs."""
    seen: set[Hashable] = field(default_factory=set)

    def outcome(self, arrays: list[Any]) -> Hashable:
        found = self.test(arrays)
        if self.limit is not None and found not in self.seen:
            if len(self.seen) >= self.limit:
                return None
            self.seen.add(found)
        return found


def value_guard(
    positions: Sequence[int],
    limit: int | None = MAX_VARIANTS,
    computed: Callable[[list[Any]], list[Any]] = lambda arrays: [],
) -> Guard:
    """Its outcome is the bytes of these arrays, and of those that are `computed` from the call."""

    def test(arrays: list[Any]) -> bytes:
        values = *(arrays[at] for at in positions), *computed(arrays)
        return b"".join([np.asarray(x).tobytes() for x in values])

    return Guard(test, limit)


def term_guard(test: Term) -> Guard:
    return Guard(test.__call__, term=test)


def subgraph_guard(call: Term, runner: Runner) -> Guard:
    """The term's first argument lists the operands. The outcome is where the results start."""

    def run(arrays: list[Any]) -> int:
        first = len(arrays)
        arrays += runner.run(*(np.asarray(arrays[at], order="C") for at in call.arguments[0]))
        return first

    return Guard(run, term=call, runner=runner)


class Trace:
    """The guards of one call that is being compiled for.

    The first few may have been passed already, on the way to the miss, and those are replayed.
    Guards that have no term must come in the same order after the same outcomes.
    """

    def __init__(self, key: _Key, guards: list[Guard], arrays: list[Any]) -> None:
        self.key, self.guards, self.arrays = key, guards, arrays
        self._replayed = 0

    @property
    def signature(self) -> Any:
        return self.key[0]

    def guard(self, make: Callable[[], Guard], term: Term | None = None) -> Hashable:
        """The outcome of the next guard, which has this term."""
        while self._replayed < len(self.guards) and self.guards[self._replayed].term != term:
            self._replayed += 1
        if self._replayed == len(self.guards):
            self.guards.append(make())
            self.key += (self.guards[-1].outcome(self.arrays),)
        self._replayed += 1
        return self.key[self._replayed]

    def rewind(self) -> None:
        self._replayed = 0


class GuardedCache(Generic[Code]):
    """Which guard comes next depends on the outcomes so far, so the entries form a tree."""

    def __init__(self, is_bounded: bool = True) -> None:
        self._entries: OrderedDict[_Key, Guard | Code] = OrderedDict()
        self._is_bounded, self._lock = is_bounded, threading.RLock()

    def lookup(
        self, signature: Hashable, arrays: list[Any], compile_: Callable[[Trace], Code]
    ) -> Code:
        key: _Key = (signature,)
        guards: list[Guard] = []
        while isinstance(entry := self._entries.get(key), Guard):
            guards.append(entry)
            key += (entry.outcome(arrays),)
        return self._miss(Trace(key, guards, arrays), compile_) if entry is None else entry

    def _miss(self, trace: Trace, compile_: Callable[[Trace], Code]) -> Code:
        with no_fork(), self._lock:
            while isinstance(entry := self._entries.get(trace.key), Guard):  # another thread's
                trace.guards.append(entry)
                trace.key += (entry.outcome(trace.arrays),)
            if entry is not None:
                return entry
            try:
                self._entries[trace.key] = code = compile_(trace)
            finally:  # A guard that was compiled serves other calls, even if this one fails.
                for length in range(len(trace.key) - 1, 0, -1):
                    self._entries[trace.key[:length]] = trace.guards[length - 1]
                    self._entries.move_to_end(trace.key[:length])
            while self._is_bounded and len(self._entries) > max(_CAPACITY, 2 * len(trace.key)):
                self._entries.popitem(last=False)
            return code
