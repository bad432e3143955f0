"""If."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.constant_folding import SpeculativeGuard
from tensorweld.frontends.onnx.items import Item, leaves, types_of, with_leaves
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.regions import close_regions
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value

_BRANCHES = "else_branch", "then_branch"


@imports("If")
def if_(op: Op) -> Sequence[Item]:
    """Only branches that fit the inputs and agree in shape can be chosen between at run time."""
    condition = op.input(0)
    op.require(condition.size == 1 and condition.dtype.is_bool, "the condition must be one boolean")
    if op.constant(condition) is None:
        with contextlib.suppress(ShapeError, SpeculativeGuard):
            return _either(op, ops.reshape(condition, ()))
    return op.scope.importer.run_graph(op, _BRANCHES[op.known(condition).item()], [])


def _either(op: Op, condition: Value) -> Sequence[Item]:
    importer = op.scope.importer
    with importer.folder.speculating(condition):
        otherwise, then = (
            op.unpadded(tuple(importer.run_graph(op, name, []))) for name in _BRANCHES
        )
    op.require(types_of(otherwise) == types_of(then), "the branches differ")
    captures, regions = close_regions(op, (), leaves(otherwise), leaves(then))
    outputs: Sequence[Item] = with_leaves(
        then, ops.Case(condition, captures, tuple(regions)).results
    )
    return outputs
