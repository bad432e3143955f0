"""ONNX's graphs read any name around them, while a region reads only its parameters."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.frontends.onnx.items import Item, leaves
from tensorweld.frontends.onnx.op import Op
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.walk import substitute, topological


def close_regions(
    op: Op, params: Sequence[Parameter], *bodies: Sequence[Value]
) -> tuple[tuple[Value, ...], list[Region]]:
    """What the bodies capture, and a region for each, which takes `params` and then the captures.

    A body is its results, imported over these parameters and the values around the op.
    """
    named: list[Item] = [op.scope.lookup(name) for name in op.node.reads]
    tensors = leaves([*op.items, *named])
    outside: set[Node] = {x for x in tensors if not isinstance(x, ops.Splat | ops.Constant)}
    results = [result for body in bodies for result in body]
    inside = topological(results, outside)
    # An importer that looks through its input's producer reaches values that have no name here.
    inputs = Parameter | ops.Weight | ops.Seed
    outside.update(x for x in inside if isinstance(x, inputs) and x not in params)
    read = (*(operand for node in inside for operand in node.inputs), *results)
    captures = tuple(dict.fromkeys(x for x in read if x in outside))
    own = parameters(x.type for x in (*params, *captures))
    renamed = dict(zip((*params, *captures), own))
    return captures, [Region(own, substitute(body, renamed)) for body in bodies]
