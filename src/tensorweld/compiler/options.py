"""What a user can choose about a compilation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import field
from typing import TYPE_CHECKING

from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.ir.numerics import Numerics

if TYPE_CHECKING:
    from tensorweld.rewrites.rule import Rule
    from tensorweld.tuning.requests import Request


@dataclass(frozen=True)
class Options:
    numerics: Numerics = Numerics.DEFAULT
    donate: tuple[int, ...] = ()
    """Parameters whose buffers the program may overwrite."""
    patterns: str | tuple[str | Rule, ...] | None = None
    """The rewrite rules to run, as a list or a transform script; None means the default set."""
    exclude: tuple[str, ...] = ()
    keeps_subnormals: bool = False
    """In every mode. Only a JAX or StableHLO program may lose them, as it does under XLA."""
    checks_memory: bool = False
    """Checked mode: every load and store is tested before it is made."""
    tuning: Request | None = field(default=None, repr=False, compare=False)
    """Set to tune first. The code depends on the tuning records, and not on this."""

    @property
    def flushes_subnormals(self) -> bool:
        return not self.keeps_subnormals and self.numerics is not Numerics.STRICT

    @staticmethod
    def checked(
        numerics: str,
        patterns: str | Iterable[str | Rule] | None = None,
        exclude: str | Iterable[str] = (),
        donate: tuple[int, ...] = (),
    ) -> Options:
        """Options from a user's arguments, refused now if they are wrong and not on first use."""
        if not isinstance(patterns, Iterable | None) or not isinstance(exclude, Iterable):
            raise ArgumentError("patterns and exclude each take a string or a list of rule names")
        patterns = patterns if isinstance(patterns, str | None) else tuple(patterns)
        exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        if patterns is not None or exclude:
            from tensorweld.rewrites.selection import select_rules  # the rules are slow to load

            select_rules(patterns, exclude)
        return Options(numerics_named(numerics), donate, patterns, exclude)


def numerics_named(name: object) -> Numerics:
    if not isinstance(name, str) or name not in list(Numerics):
        choices = ", ".join(repr(choice.value) for choice in Numerics)
        raise ArgumentError(f"numerics must be one of {choices}, not {name!r}")
    return Numerics(name)
