"""If."""

from __future__ import annotations

from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.items import Item, leaves, types_of, with_leaves
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import close_regions
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import Undecidable
from tensorweld.ir.node import Value

_BRANCHES = "else_branch", "then_branch"


@imports("If")
def if_(op: Op) -> Sequence[Item]:
    """Only branches that fit the inputs and agree in shape can be chosen between at run time."""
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
    if scope.bindings or types_of(otherwise) != types_of(then):
        return None
    captures, regions = close_regions(op, (), leaves(otherwise), leaves(then))
    case = ops.Case(ops.reshape(condition, ()), captures, tuple(regions))
    outputs: Sequence[Item] = with_leaves(then, case.results)
    return outputs
