"""`torch.cond` and `torch.while_loop`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.op import Op
from tensorweld.frontends.torch.ops.random import draws
from tensorweld.frontends.torch.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Parameter, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import BOOL, I64
from tensorweld.ir.walk import substitute, topological


def _value(op: Op, x: Any) -> Value:
    return op.importer.value(x) if isinstance(x, torch.fx.Node) else ops.scalar(x, I64)


def _regions(
    op: Op, graphs: Sequence[Any], operands: Sequence[Value]
) -> tuple[tuple[Value, ...], list[Region]]:
    """The operands, with all else that the graphs read from outside, and a region for each."""
    importer, params, bodies = op.importer, parameters(x.type for x in operands), []
    outer, importer.checks = importer.checks, []
    with op.context.scope(params):
        for graph in graphs:
            first, *others = importer.call(importer.items[graph], params)
            bodies.append((importer.checked(first), *others))
    importer.checks = outer
    nodes = topological([x for body in bodies for x in body])
    free = [
        x for x in nodes if isinstance(x, Parameter | ops.Seed | ops.Weight) and x not in params
    ]
    own = parameters(x.type for x in (*params, *free))
    renamed = dict(zip((*params, *free), own))
    return (*operands, *free), [Region(own, substitute(body, renamed)) for body in bodies]


@imports("cond")
def cond(op: Op, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> list[Value]:
    captures, branches = _regions(op, [otherwise, then], [_value(op, x) for x in operands])
    if branches[0].result_types != branches[1].result_types:
        raise UnsupportedError("its branches give different shapes")
    flag = ops.convert(ops.reshape(_value(op, condition), ()), BOOL)
    return list(ops.Case(flag, captures, tuple(branches)).results)


@imports("while_loop")
def while_loop(
    op: Op, test: Any, body: Any, carries: Sequence[Any], others: Sequence[Any]
) -> list[Value]:
    if not all(isinstance(x, torch.Tensor) for x in op.examples):
        raise UnsupportedError("it may carry only tensors")
    if draws(op.importer.items[body]):
        raise UnsupportedError("its body draws random numbers")
    given, regions = _regions(op, [test, body], [_value(op, x) for x in (*carries, *others)])
    flag = Region(regions[0].params, (ops.reshape(regions[0].results[0], ()),))
    return list(ops.While(given[: len(carries)], given[len(carries) :], flag, regions[1]).results)
