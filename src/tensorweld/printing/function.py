"""A region as one function.

The graph's regions are closed and StableHLO's are not, so a capture prints as the outer value's
name, and each constant is written once for all the loops and branches that use it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.location import Location
from tensorweld.ir.mlir_syntax import mlir_name, mlir_string, mlir_type
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import I64, ORDER, TensorType
from tensorweld.printing.conform import conform
from tensorweld.printing.operations import attributes_of, name_of

_SHARED_IOTA = 1024  # elements; XLA would keep a larger one in memory for the whole of a loop
_OPEN_REGIONS = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_RETURN = "stablehlo.return"


@dataclass(frozen=True)
class Signature:
    """What a function has besides its body. Attributes are MLIR text."""

    name: str = "main"
    visibility: str = "public"
    attributes: str = ""
    """The entries of a dictionary."""
    param_attributes: Sequence[str] = ()
    """A dictionary for each parameter, or none at all; likewise for the results."""
    result_attributes: Sequence[str] = ()
    param_names: Sequence[str] = ()


class Printed(NamedTuple):
    text: str
    op_count: int


def print_function(region: Region, signature: Signature) -> Printed:
    region, writer = conform(region), _Writer()
    params, results = _visible(region.params), _visible(region.results)
    names = writer.fresh_names(params)
    declared = _columns(
        [f"{names[param]}: {mlir_type(param.type)}" for param in params],
        signature.param_attributes,
        [name and f"loc({mlir_string(name)})" for name in signature.param_names],
    )
    returned = _columns([mlir_type(result.type) for result in results], signature.result_attributes)
    lines = [
        f"func.func {signature.visibility} @{mlir_name(signature.name)}({declared})",
        f"  -> ({returned}) attributes {{{signature.attributes}}} {{",
        *writer.closed_block(region, names, "func.return"),
        "}",
    ]
    return Printed("\n".join(lines), writer.op_count + 1)


def _columns(first: Sequence[str], *others: Sequence[str]) -> str:
    return ", ".join(map(" ".join, zip(first, *filter(None, others))))


def _visible(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.type != ORDER]


def _types(types: Iterable[TensorType]) -> str:
    return ", ".join(mlir_type(type_) for type_ in types if type_ != ORDER)


@dataclass
class _Constants:
    """Those at the top of a block, which the regions in it share."""

    names: dict[Node, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


class _Writer:
    def __init__(self) -> None:
        self.op_count = 0
        self._numbers = itertools.count()
        self._constants = _Constants()

    def fresh_names(self, nodes: Iterable[Node]) -> dict[Node, str]:
        return {node: f"%{next(self._numbers)}" for node in nodes}

    def closed_block(self, region: Region, names: dict[Node, str], terminator: str) -> list[str]:
        outer, self._constants = self._constants, _Constants()
        lines = self._block(region, names, terminator)
        own, self._constants = self._constants, outer
        return own.lines + lines

    def _block(self, region: Region, names: dict[Node, str], terminator: str) -> list[str]:
        lines: list[str] = []
        for node in _printed_nodes(region):
            if isinstance(node, Result):
                position = node.index - node.op.types[: node.index].count(ORDER)
                names[node] = f"{names[node.op]}#{position}"
            elif _is_shared(node):
                if node not in self._constants.names:
                    self._constants.lines += self._op(node, self._constants.names)
                names[node] = self._constants.names[node]
            elif not isinstance(node, Parameter) and not _joins_effects(node):
                lines += self._op(node, names)
        results = _visible(region.results)
        self.op_count += 1
        operands = ", ".join(names[result] for result in results)
        types = _types(result.type for result in results)
        return [*lines, f"{mlir_string(terminator)}({operands}) : ({types}) -> ()"]

    def _op(self, node: Node, names: dict[Node, str]) -> list[str]:
        self.op_count += 1
        names |= self.fresh_names([node])
        name, operands = name_of(node), _operands(node)
        count = len(node.types) - node.types.count(ORDER)
        head = f"{names[node]}:{count} = " if count else ""
        head += f"{mlir_string(name)}({', '.join(names[operand] for operand in operands)})"
        if isinstance(node, ops.Opaque) and node.properties:
            head += f" <{node.properties}>"
        tail = (
            f"{{{attributes_of(node)}}} : ({_types(operand.type for operand in operands)})"
            f" -> ({_types(node.types)}){_location(node.location)}"
        )
        if not node.regions:
            return [f"{head} {tail}"]
        lines = [f"{head} ({{"]
        write = self._block if name in _OPEN_REGIONS else self.closed_block
        for region, terminator in _regions(node):
            own = _visible(region.params[: len(region.params) - len(_captures(node))])
            inner = self.fresh_names(own)
            inner.update((p, names[x]) for p, x in _bindings(node, region) if x in names)
            declared = ", ".join(f"{inner[param]}: {mlir_type(param.type)}" for param in own)
            lines += [f"^bb0({declared}):", *write(region, inner, terminator), "}, {"]
        return [*lines[:-1], f"}}) {tail}"]


def _is_shared(node: Node) -> bool:
    if isinstance(node, ops.Iota):
        return node.size <= _SHARED_IOTA
    return isinstance(node, ops.Splat | ops.Constant | ops.Undefined)


def _joins_effects(node: Node) -> bool:
    return isinstance(node, ops.AfterAll) and node.type == ORDER


def _regions(node: Node) -> Iterable[tuple[Region, str]]:
    if isinstance(node, ops.Opaque):
        return zip(node.bodies, node.terminators)
    is_if = isinstance(node, ops.Case) and node.index.dtype.is_bool
    return ((region, _RETURN) for region in node.regions[:: -1 if is_if else 1])


def _captures(node: Node) -> Sequence[Value]:
    return node.captures if isinstance(node, ops.While | ops.Case | ops.Opaque) else ()


def _bindings(node: Node, region: Region) -> Iterator[tuple[Parameter, Value]]:
    return zip(reversed(region.params), reversed(_captures(node)))


def _operands(node: Node) -> list[Value]:
    match node:
        case ops.Select(condition, if_true, if_false):
            return [_scalar_if_broadcast(condition), if_true, if_false]
        case ops.Clamp(low, x, high):
            return [_scalar_if_broadcast(low), x, _scalar_if_broadcast(high)]
        case ops.Rng(_, a, b, shape):
            return [a, b, ops.constant(np.array(shape, I64.numpy))]
    inputs = node.inputs
    return _visible(inputs[: len(inputs) - len(_captures(node))])


def _scalar_if_broadcast(value: Value) -> Value:
    return value.x if isinstance(value, ops.Broadcast) and value.x.rank == 0 else value


def _needed(node: Node) -> Sequence[Node]:
    """What must be written before the node."""
    if isinstance(node, Result):
        return node.operands
    needed = [*(x for x in node.inputs if x.type == ORDER), *_operands(node)]
    for region in node.regions if _captures(node) else ():
        live = set(region.nodes)
        needed += [value for param, value in _bindings(node, region) if param in live]
    return needed


def _printed_nodes(region: Region) -> list[Node]:
    """Operands first. A broadcast scalar or an unused capture may turn out not to be needed."""
    needed: set[Node] = set(region.results)
    backward: list[Node] = []
    for node in reversed(region.nodes):
        if node in needed:
            needed.update(_needed(node))
            backward += [node, _operands(node)[-1]] if isinstance(node, ops.Rng) else [node]
    return backward[::-1]


def _location(place: Location) -> str:
    point = f"{mlir_string(place.file)}:{place.line}:{place.column}" if place.file else "unknown"
    return f" loc({mlir_string(place.name)}({point}))" if place.name else f" loc({point})"
