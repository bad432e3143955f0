"""If."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.carries import with_room
from tensorweld.frontends.onnx.items import (
    Item,
    kinds_of,
    leaves,
    stacked_like,
    types_of,
    with_leaves,
)
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import close_regions
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import Undecidable, maximum
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64

_BRANCHES = "else_branch", "then_branch"


@imports("If")
def if_(op: Op) -> Sequence[Item]:
    """Only branches that fit the inputs and agree in shape are chosen between at run time.

    Within a loop, where no guard could tell which is taken, their extents may differ.
    """
    condition = op.input(0)
    op.require(condition.size == 1 and condition.dtype.is_bool, "the condition must be one boolean")
    if not op.context.is_of_sizes(condition) and (outputs := _either(op, condition)) is not None:
        return outputs
    return op.scope.importer.run_graph(op, _BRANCHES[op.known(condition).item()], [])


def _either(op: Op, condition: Value) -> Sequence[Item] | None:
    with op.context.scope(condition=condition) as scope:
        try:
            otherwise, then = (tuple(op.scope.importer.run_graph(op, x, [])) for x in _BRANCHES)
        except ShapeError:
            return None
        except Undecidable as error:
            if scope.caused(error):
                return None
            raise
    if scope.bindings:
        return None
    sides, shapes = (otherwise, then), [x.shape for x in leaves(then)]
    is_ragged = types_of(otherwise) != types_of(then)
    if is_ragged:
        sides = tuple(map(stacked_like, otherwise, then)), tuple(map(stacked_like, then, otherwise))
        if not op.context.varying(condition) or kinds_of(sides[0]) != kinds_of(sides[1]):
            return None
        pairs = list(zip(*map(leaves, sides)))
        shapes = [tuple(map(maximum, x.shape, y.shape)) for x, y in pairs]
    bodies = ([*map(with_room, leaves(x), shapes)] if is_ragged else leaves(x) for x in sides)
    captures, regions = close_regions(op, (), *bodies)
    flag = ops.reshape(condition, ())
    results: Sequence[Value] = ops.Case(flag, captures, tuple(regions)).results
    if is_ragged:
        taken = op.context.size_from(ops.convert(flag, I64), 1)
        limits = ([m + taken * (n - m) for m, n in zip(x.shape, y.shape)] for x, y in pairs)
        results = [ops.slice_box(x, [0] * x.rank, n) for x, n in zip(results, limits)]
    outputs: Sequence[Item] = with_leaves(sides[1], results)
    return outputs
