"""Schedules as data, so that a back end can offer several and the tuner can pick one.

Where a back end has more than one way to run a kernel, it calls `choose` and builds what comes
back. That is its own default, unless a chooser has been set: one that looks up saved records, the
tuner while it tries a candidate, or a test that forces an algorithm.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from tensorweld.dataclass import dataclass

if TYPE_CHECKING:
    from tensorweld.ir.scalars import Tensor
    from tensorweld.ir.steps import Kernel

Schedule: TypeAlias = Mapping[str, int | str]
"""A value for each of some knobs. It outlives the process, so it names axes by their position."""


@dataclass(frozen=True)
class Choice:
    kind: str
    """Which choice this is, if the back end has several for one kernel."""
    kernel: Kernel
    default: Schedule
    candidates: Callable[[Schedule], Iterable[Schedule]]
    """What to try, most promising first, given the best so far. Only the tuner calls it.

    A short list may ignore its argument. Repeats are skipped. Every candidate must keep what the
    kernel promises (`Stage.reorders`, `Stage.ordered`), and one that cannot be built may raise.
    """
    invariant: tuple[Tensor, ...] = ()
    """Inputs that stay the same over many runs, if work on only those is done just once."""

    @property
    def key(self) -> str:
        from tensorweld.ir.fingerprints import fingerprint  # A cached program needs no kernels.

        key, tensors, _ = fingerprint(self.kernel)
        return "-".join([self.kind, key, *(str(tensors.index(t)) for t in self.invariant)])


Chooser: TypeAlias = Callable[[Choice], Schedule | None]
"""None leaves the default."""


class ByKey(partial[Schedule | None]):
    """A chooser whose answer depends on nothing but the choice's key."""


_chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


def choose(choice: Choice) -> Schedule:
    chooser = _chooser.get()
    chosen = chooser(choice) if chooser else None
    return choice.default if chosen is None else chosen


def has_chooser() -> bool:
    return _chooser.get() is not None


def must_see_every_choice() -> bool:
    """The tuner counts them. Saved records give one answer for all that have one key."""
    return not isinstance(_chooser.get(), ByKey | None)


@contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)
