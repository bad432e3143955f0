"""Automatic specialization: which scalars to guard on, and the graph for one outcome of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.ir.walk import topological, transform, users_of
from tensorweld.rewrites.costs import work

_REAL_WORK = 1 << 15
"""Less takes no longer than the call itself."""
_LEAST_SHARE = 8
"""A variant must be able to save one part in so many of the program's work."""


class Guards(NamedTuple):
    """What a program is specialized on."""

    params: tuple[int, ...]
    outcomes: Region
    """Scalars that follow from the graph's parameters, such as `step % 4 == 0`."""

    @staticmethod
    def on(graph: Graph, params: Iterable[int]) -> Guards:
        return Guards(tuple(params), Region(graph.main.params, ()))

    def evaluate(self, argument: Callable[[int], Array]) -> list[Array]:
        """The outcomes. Only the arguments that they depend on are asked for."""
        live = set(self.outcomes.nodes)
        arguments = (
            argument(at) if x in live else None for at, x in enumerate(self.outcomes.params)
        )
        return self.outcomes.evaluate(*cast(Iterable[Array], arguments))

    def with_outcomes(self, graph: Graph, outcomes: Sequence[Array]) -> Graph:
        """The graph with each outcome as a constant. Other uses of its parameters remain."""
        values = dict(zip(self.outcomes.results, outcomes, strict=True))

        def rewrite(region: Region, known: Sequence[_Const | None]) -> Region:
            constants = _constants(region, known)
            decided = {
                node: ops.Splat(values[const.scalar].tobytes(), node.type)
                for node, const in constants.items()
                if const and const.scalar and const.scalar in values and isinstance(node, Value)
            }
            inner = {x: rewrite(x, its) for n in region.nodes for x, its in _nested(n, constants)}

            def visit(node: Node) -> Node | None:
                regions = [inner.get(x, x) for x in node.regions]
                return node.with_regions(regions) if regions else None

            return Region(region.params, transform(region.results, visit, decided))

        return replace(graph, main=rewrite(graph.main, _scalars(graph.main))) if values else graph


class _Const(NamedTuple):
    """A value that is a constant once some scalar parameters are."""

    varies: bool
    """Whether it depends on any."""
    scalar: Value | None
    """If its elements are all equal, one of them, in terms of the graph's own parameters."""
    extents: frozenset[int] = frozenset()
    """Those of the axes along which they differ."""


_Constants = Mapping[Node, _Const | None]


def choose_guards(graph: Graph, ignored: Container[int] = ()) -> Guards:
    """The scalars that choose a branch or bound a mask, where knowing them removes real work.

    They follow from integer and boolean scalar parameters, but for `ignored` ones.
    """
    main = graph.main
    known = [None if at in ignored else const for at, const in enumerate(_scalars(main))]
    savings: Counter[Value] = Counter()
    pending = [(main, known, 1)] if any(known) else []
    while pending:
        region, known, runs = pending.pop()
        constants = _constants(region, known)
        for scalar, saved in _savings(region, constants).items():
            savings[scalar] += runs * saved
        for node in region.nodes:
            for inner, its in _nested(node, constants):
                trips = work(node) // max(work(*inner.nodes), 1) if type(node) is ops.While else 1
                pending.append((inner, its, runs * trips))
    least = max(_REAL_WORK, work(*main.nodes) // _LEAST_SHARE) if savings else 0
    chosen = [x for x, saved in savings.items() if saved >= least and _fills_a_word_at_most(x)]
    params = {x for x in chosen if isinstance(x, Parameter)}
    outcomes = tuple(
        x for x in chosen if any(type(y) is Parameter for y in topological([x], params))
    )
    return Guards(
        tuple(at for at, x in enumerate(main.params) if x in params), Region(main.params, outcomes)
    )


def _fills_a_word_at_most(x: Value) -> bool:
    return x.dtype.is_bool or 8 <= x.dtype.bits <= 64


def _scalars(main: Region) -> list[_Const | None]:
    return [
        _Const(True, x) if x.rank == 0 and (x.dtype.is_integer or x.dtype.is_bool) else None
        for x in main.params
    ]


def _constants(region: Region, known: Sequence[_Const | None]) -> _Constants:
    constants: dict[Node, _Const | None] = dict(zip(region.params, known))
    for node in region.nodes:
        if not isinstance(node, Parameter):
            constants[node] = _propagate(node, [constants[x] for x in node.operands])
    return constants


def _propagate(node: Node, operands: Sequence[_Const | None]) -> _Const | None:
    if isinstance(node, ops.Splat):
        return _Const(False, ops.Splat(node.bits, node.type.with_shape(())))
    if isinstance(node, ops.Iota):
        return _Const(False, None, frozenset([node.shape[node.axis]]))
    if isinstance(node, ops.Constant | ops.Weight):
        return _Const(False, None, frozenset(node.shape))
    known = [operand for operand in operands if operand]
    if len(known) < len(operands) or not isinstance(node, ops.Elementwise | ops.View):
        return None
    varies, scalars = any(x.varies for x in known), [x.scalar for x in known if x.scalar]
    if len(scalars) < len(known):
        return _Const(varies, None, frozenset().union(*(x.extents for x in known)))
    if isinstance(node, ops.View):
        return known[0]
    is_lanewise = all(x.shape == node.shape for x in node.inputs)
    return _Const(varies, node.with_operands(scalars)) if is_lanewise else None


def _nested(node: Node, constants: _Constants) -> list[tuple[Region, list[_Const | None]]]:
    """The node's regions that see a scalar parameter, with what is known of their own."""
    if isinstance(node, ops.Case):
        regions, known = node.branches, [constants[x] for x in node.captures]
    elif isinstance(node, ops.While):
        regions, known = (node.body,), [constants[x] for x in node.operands]
        for at, result in enumerate(node.body.results):
            known[at] = known[at] if result is node.body.params[at] else None
    else:
        return []
    return [(x, known) for x in regions] if any(x and x.varies for x in known) else []


def _savings(region: Region, constants: _Constants) -> Counter[Value]:
    """For each scalar that decides something, the most work that knowing it could remove."""
    unread: dict[Value, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    masks: dict[Value, list[tuple[Node, frozenset[int]]]] = defaultdict(list)
    for node in region.nodes:
        operands = [constants[x] for x in node.operands]
        for at, const in enumerate(operands):
            if not (const and const.varies and const.scalar):
                continue
            if isinstance(node, ops.Case | ops.Select) and at == 0:
                for outcome, dropped in enumerate(_unread_operands(node)):
                    unread[_source(const.scalar)][outcome] += dropped
            elif isinstance(node, ops.Compare) and (mask := constants[node]) and not mask.scalar:
                masks[_source(const.scalar)].append((node, mask.extents))
            elif isinstance(node, ops.And | ops.Or) and node.dtype.is_bool and node.size > 1:
                masks[_source(const.scalar)].append((node, frozenset(node.shape)))
    savings: Counter[Value] = Counter()
    if unread:
        uses = Counter([*(x for node in region.nodes for x in node.operands), *region.results])
        for scalar, outcomes in unread.items():
            savings[scalar] += max(work(*_dead(dropped, uses)) for dropped in outcomes.values())
    users = users_of(region.nodes) if masks else {}
    for scalar, found in masks.items():
        savings[scalar] += work(*_along_masks(found, users))
    return savings


def _source(scalar: Value) -> Value:
    """Back through ops that keep distinct values apart, so that other uses become constant too."""
    while (
        isinstance(scalar, ops.Add | ops.Sub | ops.Mul | ops.Neg | ops.Not)
        or (isinstance(scalar, ops.Convert) and _is_widening(scalar))
    ) and len(varying := [x for x in scalar.inputs if _varies(x)]) == 1:
        (scalar,) = varying
    return scalar


def _is_widening(op: ops.Convert) -> bool:
    return op.dtype.bits >= op.x.dtype.bits and (op.dtype.is_float or not op.x.dtype.is_float)


def _varies(scalar: Value) -> bool:
    return any(isinstance(x, Parameter) for x in topological([scalar]))


def _unread_operands(node: ops.Case | ops.Select) -> list[list[Node]]:
    """For each outcome. A branch that is not taken costs nothing anyway, but its operands do."""
    if isinstance(node, ops.Select):
        return [[x] for x in node.inputs[1:]]
    live = (set(branch.nodes) for branch in node.branches)
    return [
        [x for x, param in zip(node.captures, branch.params) if param not in nodes]
        for branch, nodes in zip(node.branches, live)
    ]


def _dead(dropped: Sequence[Node], uses: Mapping[Node, int]) -> list[Node]:
    """The nodes that nothing needs once these uses are gone."""
    pending, dead = list(dropped), []
    lost: Counter[Node] = Counter()
    while pending:
        lost[node := pending.pop()] += 1
        if lost[node] == uses[node]:
            dead.append(node)
            pending += node.operands
    return dead


def _along_masks(
    masks: Sequence[tuple[Node, frozenset[int]]], users: Mapping[Node, list[Node]]
) -> set[Node]:
    """The nodes that a masked axis may run through, and those that reduce it."""
    extents = {extent for _, some in masks for extent in some if extent > 1}
    pending = [mask for mask, _ in masks]
    reached = set(pending)
    while pending:
        node = pending.pop()
        sizes = (size for type_ in node.types for size in type_.shape)
        if node.operands and any(size % extent == 0 for size in sizes for extent in extents):
            pending += (new := {*users[node], *(x for x in node.inputs if x.rank)} - reached)
            reached |= new
    return reached
