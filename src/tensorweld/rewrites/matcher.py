"""Finds the rule that fires on a node, and holds every rule to its budgets."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from tensorweld.ir.location import current_location
from tensorweld.ir.node import Forward, Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Broadcast, Compare, DynamicSlice, Iota
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.walk import topological
from tensorweld.rewrites.context import (
    RENAMED_FROM,
    Context,
    UseQueries,
    UsersPendingError,
    is_waiting,
)
from tensorweld.rewrites.costs import raises_order
from tensorweld.rewrites.report import Report, RewriteWarning, sketch
from tensorweld.rewrites.rule import DefaultRules, Rule

# A rewrite may make no tensor larger than both of these.
SMALL_BYTES = 128 << 20
GROWTH = 4  # times the largest tensor of the program as it was given

_FUEL = 20_000
_FUEL_PER_OP = 50
_RECENT = 32  # firings whose rules are named when the driver stops early


class Match(NamedTuple):
    rule: Rule
    replacement: Node
    """A `Forward`, for a `MultiOp`."""
    queries: UseQueries


_Attempt = tuple[Rule, UseQueries | None]
"""A rule, and the queries that it made when it last declined."""


class Matcher:
    def __init__(
        self, program: Region, rules: Sequence[Rule] | None, numerics: Numerics, report: Report
    ) -> None:
        self._rules, self._numerics, self._report = rules, numerics, report
        self._default_rules = DefaultRules()
        self._first_attempts: dict[object, Sequence[_Attempt]] = {}
        self._untried: dict[Node, Sequence[_Attempt]] = {}
        self._largest: dict[Region, int] = {}
        self._budget = max(SMALL_BYTES, GROWTH * self._largest_in(program, native=False))
        self._fuel = _FUEL + _FUEL_PER_OP * sum(len(region.nodes) for region in self._largest)
        self._recent: deque[str] = deque(maxlen=_RECENT)

    def candidates(self, node: Node) -> Sequence[_Attempt]:
        """The rules that may yet fire: one that declined without a look at uses always will."""
        if (attempts := self._untried.get(node)) is not None:
            return attempts
        # Rules reason on extents, and those of a bounded tensor are only capacities.
        for near in (node, *node.operands):
            if isinstance(near, Value) and near.type.bounded:
                return ()
        kinds = frozenset(map(type, node.operands))
        if Result in kinds:
            kinds = kinds.union(type(x.op) for x in node.operands if isinstance(x, Result))
        if (attempts := self._first_attempts.get(key := (type(node), kinds))) is None:
            attempts = self._first_attempts[key] = [(rule, None) for rule in self._rules_for(*key)]
        return attempts

    def inherit(self, region: Region) -> None:
        """A region with new parameters needs no rule that its original has ruled out.

        Each edit of a loop makes one, and would otherwise have all rules tried on its whole body.
        """
        originals = topological(RENAMED_FROM.pop(region, ()))
        if len(originals) == len(region.nodes):  # No parameters were merged.
            for node, original in zip(region.nodes, originals):
                if (attempts := self._untried.get(original)) is not None:
                    self._untried.setdefault(node, [(rule, None) for rule, _ in attempts])

    def _rules_for(self, op: type[Node], operands: frozenset[type[Node]]) -> list[Rule]:
        if op is Forward:
            return []
        if self._rules is None:
            rules = self._default_rules(op, operands)
        else:
            rules = [rule for rule in self._rules if rule.trigger.matches(op, operands)]
        permitted = (rule for rule in rules if self._numerics.permits(rule.needs))
        return sorted(permitted, key=lambda rule: -rule.benefit)

    def match(self, node: Node, context: Context, known: Container[Node]) -> Match | None:
        """The first replacement within budget. The `known` nodes have been checked before."""
        if self._fuel <= 0 or not (attempts := self.candidates(node)):
            return None
        current_location.set(node.location)
        again: list[_Attempt] = []
        waiting: Rule | None = None
        for rule, queries in attempts:
            if waiting and rule.benefit < waiting.benefit:
                again.append((rule, queries))
                continue
            if queries is None or not context.use_info.is_unchanged(queries):
                context.parameter = rule.parameter
                context.queries = queries = {}
                if (replacement := _apply(rule, node, context)) is not None:
                    fresh = topological([replacement], known)
                    is_large = self._largest_of(fresh, context.native) > self._budget
                    if is_large or raises_order(node, replacement, fresh, context):
                        self._report.over_budget[rule.name] += 1
                    elif should_run(OptKind.REWRITE, rule.name, node, replacement):
                        return Match(rule, replacement, queries)
            if queries:
                again.append((rule, queries))
                waiting = rule if is_waiting(queries) else waiting
        self._untried[node] = again
        return None

    def commit(self, node: Node, match: Match) -> None:
        self._report.record(match.rule.name, node, match.replacement)
        self._recent.append(match.rule.name)
        self._fuel -= 1
        if self._fuel == 0:
            self.note_divergence(self._recent)

    def note_divergence(self, rules: Iterable[str]) -> None:
        """Note that these rules reached no fixed point."""
        self._report.unfinished = tuple(sorted({*self._report.unfinished, *rules}))

    def note_recent_divergence(self) -> None:
        if not self._report.unfinished:
            self.note_divergence(self._recent)

    def _largest_of(self, nodes: Sequence[Node], native: bool) -> int:
        largest = 0
        for node in nodes:
            if isinstance(node, Value) and (size := node.type.nbytes) > largest:
                is_free = native and size > SMALL_BYTES and _is_never_stored(node, nodes)
                largest = largest if is_free else size
            for region in node.regions:
                largest = max(largest, self._largest_in(region, native))
        return largest

    def _largest_in(self, region: Region, native: bool) -> int:
        if region not in self._largest:
            self._largest[region] = self._largest_of(region.nodes, native)
        return self._largest[region]


def _is_never_stored(x: Value, nodes: Sequence[Node]) -> bool:
    """Native code fuses an iota or a broadcast into its comparisons and its slices."""
    readers = {isinstance(y, Compare | DynamicSlice) for y in nodes if x in y.operands}
    return isinstance(x, Iota | Broadcast) and readers == {True}


def _apply(rule: Rule, node: Node, context: Context) -> Node | None:
    """Rules have no side effects, so one that fails is reported and the program stays right."""
    try:
        found = rule.apply(node, context) if rule.takes_context else rule.apply(node)
        if found is None or found is node:
            return None
        values = (found,) if isinstance(found, Value) else tuple(found)
        if (types := tuple(value.type for value in values)) != node.types:
            raise TypeError(f"the replacement has the types {list(types)}")
        if isinstance(node, Value):
            return None if values[0] is node else values[0]
        unchanged = all(value.fields == (node, at) for at, value in enumerate(values))
        return None if unchanged else Forward(values)
    except UsersPendingError:
        return None
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        message = f"rule {rule.name} was skipped on {sketch(node)} at {node.location}: {problem}"
        warnings.warn(message, RewriteWarning, stacklevel=1)
        return None
