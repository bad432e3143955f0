"""The greedy rewrite driver: applies rules to a region, and those nested in it, to a fixpoint.

Sweeps alternate in direction, and each also rewrites the replacements that it makes, so a chain of
any length takes one sweep. Going forward, operands are rewritten before their users, which carries
constants and views down. Going backward, users come first, which carries demands such as slices
up. Only then is a node's list of users exact, so a rule that asks for it waits for that sweep.
"""

from __future__ import annotations

import heapq
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tensorweld.ir.gc import gc_paused
from tensorweld.ir.location import UNKNOWN, current_location, located
from tensorweld.ir.node import Forward, Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.walk import rebuild, topological
from tensorweld.rewrites.context import Context, UseInfo, listed_in
from tensorweld.rewrites.matcher import Matcher
from tensorweld.rewrites.report import Report, RewriteWarning
from tensorweld.rewrites.rule import Rule
from tensorweld.rewrites.uses import Uses

_ROUNDS = 100


def rewrite(
    region: Region,
    rules: Sequence[Rule] | None,
    numerics: Numerics,
    native: bool = False,
    report: Report | None = None,
) -> Region:
    """Without `rules`, the default ones run."""
    report = report or Report()
    stopped_before = report.unfinished
    matcher = Matcher(region, rules, numerics, report)
    with located(UNKNOWN), gc_paused():
        region = _Driver(matcher, numerics, native).to_fixpoint(region)
    if report.unfinished != stopped_before:
        message = (
            f"rewriting was stopped while these rules kept firing: {', '.join(report.unfinished)}"
        )
        warnings.warn(message, RewriteWarning, stacklevel=2)
    return region


class _Driver:
    def __init__(self, matcher: Matcher, numerics: Numerics, native: bool) -> None:
        self._matcher = matcher
        self._options = numerics, native
        self._fixpoints: dict[Region, Region] = {}

    def to_fixpoint(self, given: Region) -> Region:
        if given in self._fixpoints:
            return self._fixpoints[given]
        self._matcher.inherit(region := given)
        seen: set[Region] = set()
        while True:
            region = self._forward(region)
            if region in seen or len(seen) == _ROUNDS:
                self._matcher.note_recent_divergence()
                break
            seen.add(Region(region.params, region.results))  # without its cached list of nodes
            if not (replaced := self._backward(region)):
                break
            region = Region(region.params, _substitute_repeatedly(region.results, replaced))
        self._fixpoints[given] = self._fixpoints[region] = region
        return region

    def _rebuilt(self, node: Node, operands: Sequence[Node]) -> Node:
        """The node on these operands, with its regions rewritten to a fixpoint."""
        current_location.set(node.location)
        rebuilt = rebuild(node, operands)
        if rebuilt.regions:
            regions = tuple(map(self.to_fixpoint, rebuilt.regions))
            if regions != rebuilt.regions:
                current_location.set(node.location)
                return rebuilt.with_regions(regions)
        return rebuilt

    def _forward(self, region: Region) -> Region:
        uses = Uses(region)
        context = Context(*self._options, UseInfo(uses, lists_users=False))
        final: dict[Node, Any] = {}
        becoming: dict[Node, tuple[Node, str | None]] = {}  # the successor, and the rule for it
        stack = region.nodes[::-1]
        while stack:
            node = stack[-1]
            if node in becoming:
                final[node] = final[becoming.pop(node)[0]]
            if node in final:
                stack.pop()
                continue
            match = None
            successor = self._rebuilt(node, [final[operand] for operand in node.operands])
            if successor is node:
                if not (match := self._matcher.match(node, context, uses.users)):
                    final[node] = node
                    continue
                successor = match.replacement
            fresh = topological([successor], final)
            becoming[node] = successor, match.rule.name if match else None
            if again := next((new for new in fresh if new in becoming), None):
                self._matcher.note_divergence(_rules_since(again, becoming))
                del becoming[node]
                final[node] = node
                continue
            if match:
                self._matcher.commit(node, match)
            uses.move(node, final.get(successor, successor))
            stack += reversed(fresh)
        results = tuple(final[result] for result in region.results)
        return region if results == region.results else Region(region.params, results)

    def _backward(self, region: Region) -> dict[Node, Node]:
        """What each replaced value becomes. A replacement's own nodes may be replaced in turn."""
        replaced: dict[Node, Node] = {}
        if not any(map(self._matcher.candidates, region.nodes)):
            return replaced
        uses = Uses(region)
        use_info = UseInfo(uses, lists_users=True)
        context = Context(*self._options, use_info)
        queue = _Worklist(region.nodes)
        closed: set[Node] = set()  # a replacement was made for just the users that these had
        while node := queue.pop():
            if node not in uses.users:
                continue
            if not (match := self._matcher.match(node, context, uses.users)):
                continue
            replacement = self._with_rewritten_regions(match.replacement, uses)
            moves = _moves(node, replacement, uses)
            fresh = topological(moves.values(), uses.users)
            mentioned = {*moves.values(), *fresh, *(x for new in fresh for x in new.operands)}
            if node in mentioned or not mentioned.isdisjoint(moves):
                self._matcher.note_divergence([match.rule.name])
                continue
            if not closed.isdisjoint(mentioned):
                continue  # it is tried again in the next round, on the rebuilt graph
            self._matcher.commit(node, match)
            listed = listed_in(match.queries)
            closed.update(moves, [node], listed if node in listed else ())
            for shared in listed.intersection(node.operands):
                if len(uses.users.get(shared, ())) > 1:
                    use_info.former_users.setdefault(shared, []).append(node)
            for old, new in moves.items():
                uses.move(old, new)
            replaced.update(moves)
            use_info.pending.update(moves.values())
            queue.add(fresh)
        return replaced

    def _with_rewritten_regions(self, root: Node, uses: Uses) -> Node:
        new: dict[Node, Node] = {}
        for node in topological([root], uses.users):
            new[node] = self._rebuilt(node, [new.get(x, x) for x in node.operands])
        return new.get(root, root)


def _rules_since(start: Node, becoming: dict[Node, tuple[Node, str | None]]) -> list[str]:
    cycle = itertools.takewhile(lambda node: node is not start, reversed(becoming))
    return [rule for node in (start, *cycle) if (rule := becoming[node][1])]


def _moves(node: Node, replacement: Node, uses: Uses) -> dict[Node, Node]:
    """The new value for each result of the node that is in use."""
    if not isinstance(replacement, Forward):
        return {node: replacement}
    results = (user for user in uses.users[node] if isinstance(user, Result))
    return {result: replacement.values[result.index] for result in results}


class _Worklist:
    """Yields users before their operands. New nodes wait for those of the present depth."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._depths: dict[Node, int] = {}
        self._heap: list[tuple[int, int, Node]] = []
        self._sequence = itertools.count()
        self._present = len(nodes)
        self.add(nodes)

    def add(self, nodes: Sequence[Node]) -> None:
        """`nodes` is in topological order."""
        depths = self._depths
        for node in nodes:
            depths[node] = 1 + max(map(depths.__getitem__, node.operands), default=0)
        for node in reversed(nodes):
            entry = -min(depths[node], self._present), next(self._sequence), node
            heapq.heappush(self._heap, entry)

    def pop(self) -> Node | None:
        if not self._heap:
            return None
        depth, _, node = heapq.heappop(self._heap)
        self._present = -depth
        return node


def _substitute_repeatedly(
    roots: Sequence[Value], replaced: Mapping[Node, Node]
) -> tuple[Value, ...]:
    """Substitute inside the replacements too. A node that is met inside its own stays as it is."""
    new: dict[Node, Any] = {}
    stack: list[tuple[Node, bool]] = [(root, False) for root in roots]
    while stack:
        node, ready = stack.pop()
        needed = (replaced[node],) if node in replaced else node.operands
        if ready:
            current_location.set(node.location)
            parts = [new[part] for part in needed]
            new[node] = parts[0] if node in replaced else rebuild(node, parts)
        elif node not in new:
            new[node] = node
            stack.append((node, True))
            stack += [(part, False) for part in needed]
    return tuple(new[root] for root in roots)
