"""What must hold of a whole graph. Each node checks its own types when it is made."""

from __future__ import annotations

from collections import Counter

from tensorweld.ir.module import Graph
from tensorweld.ir.node import Forward, Node, Parameter
from tensorweld.ir.region import Region
from tensorweld.ir.types import ORDER


class InvalidGraphError(AssertionError):
    """A stage of the compiler made a malformed graph. No program can cause this by itself."""


def verify(graph: Graph) -> None:
    main = graph.main
    for what, types in ("parameter", main.param_types), ("result", main.result_types):
        if ORDER in types[:-1]:
            raise InvalidGraphError(f"only the last {what} of a program may be an order token")
    if (ORDER in main.param_types) != (ORDER in main.result_types):
        raise InvalidGraphError("a program must return an order token just when it takes one")
    verify_region(main)


def verify_region(region: Region) -> None:
    """Check this region and those nested in it."""
    seen, pending = {region}, [region]
    while pending:
        region = pending.pop()
        _check_closed(region)
        _check_order(region)
        for node in region.nodes:
            if isinstance(node, Forward):
                raise _fault(node, "is a stand-in that was never dissolved")
            pending += [nested for nested in node.regions if nested not in seen]
            seen.update(node.regions)


def _fault(node: Node, problem: str) -> InvalidGraphError:
    return InvalidGraphError(f"{node.location}: {node!r} {problem}")


def _check_closed(region: Region) -> None:
    for position, param in enumerate(region.params):
        if param.index != position:
            raise _fault(param, f"has index {param.index} but is parameter {position}")
    params = set(region.params)
    for node in region.nodes:
        if isinstance(node, Parameter) and node not in params:
            raise _fault(node, "is not a parameter of the region that reads it")


def _check_order(region: Region) -> None:
    """Effects form one chain: an order token is used once at most, and comes from another."""
    uses = Counter(x for node in region.nodes for x in node.inputs if x.type == ORDER)
    uses.update(result for result in region.results if result.type == ORDER)
    for token, count in uses.items():
        if count > 1:
            raise _fault(token, "orders two effects that have no order between them")
    for node in region.nodes:
        takes_one = any(ORDER in operand.types for operand in node.operands)
        if ORDER in node.types and not (takes_one or isinstance(node, Parameter)):
            raise _fault(node, "makes an order token without taking one")
