"""What the rules did."""

from __future__ import annotations

from collections import Counter
from dataclasses import field
from typing import NamedTuple

from tensorweld.dataclass import dataclass
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.node import Forward, Node, Result


class RewriteWarning(UserWarning):
    """A rule failed or would not stop. The program is still right, but may be less optimized."""


class Firing(NamedTuple):
    rule: str
    before: str
    after: str
    location: Location

    def __str__(self) -> str:
        place = "" if self.location == UNKNOWN else f"  at {self.location}"
        return f"{self.rule}: {self.before} => {self.after}{place}"


@dataclass
class Report:
    """Pass one to `optimize` to have it filled in."""

    trace: bool = False
    """Whether to keep `firings`."""
    counts: Counter[str] = field(default_factory=Counter)
    """How often each rule fired."""
    firings: list[Firing] = field(default_factory=list)
    over_budget: Counter[str] = field(default_factory=Counter)
    """How often each rule's replacement was refused for its size."""
    unfinished: tuple[str, ...] = ()
    """The rules that were still firing when the driver stopped them."""

    def record(self, rule: str, before: Node, after: Node) -> None:
        self.counts[rule] += 1
        if self.trace:
            self.firings.append(Firing(rule, sketch(before), sketch(after), before.location))

    def add(self, other: Report) -> None:
        self.counts += other.counts
        self.firings += other.firings
        self.over_budget += other.over_budget
        self.unfinished = tuple(sorted({*self.unfinished, *other.unfinished}))


def sketch(node: Node) -> str:
    """An op, the ops that feed it, and its type."""
    if isinstance(node, Forward):
        return ", ".join(map(sketch, node.values))
    operands = f"({', '.join(map(_kind, node.operands))})" if node.operands else ""
    kind = _kind(node) + ("" if isinstance(node, Result) else operands)
    return f"{kind}: {' '.join(map(str, node.types))}"


def _kind(node: Node) -> str:
    return f"{_kind(node.op)}#{node.index}" if isinstance(node, Result) else type(node).__name__
