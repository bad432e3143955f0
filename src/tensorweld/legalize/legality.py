"""Which ops a back end compiles."""

from __future__ import annotations

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result
from tensorweld.ir.ops.reductions import is_elementwise
from tensorweld.ir.region import Region
from tensorweld.legalize.lowering import refusal

_LEGAL = (
    Parameter,
    Result,
    ops.Elementwise,
    ops.Splat,
    ops.Constant,
    ops.Weight,
    ops.Iota,
    ops.Undefined,
    ops.View,
    ops.Concat,
    ops.Pad,
    ops.Prefix,
    ops.DynamicSlice,
    ops.DynamicUpdateSlice,
    ops.Gather,
    ops.Scatter,
    ops.Reduce,
    ops.ReduceWindow,
    ops.Dot,
    ops.BlockProduct,
    ops.Convolution,
    ops.While,
    ops.Case,
    ops.Invoke,
    ops.Barrier,
    ops.AfterAll,
    ops.HostCall,
    ops.ForeignCall,
    ops.Routine,
    ops.SegmentIds,
    ops.SortKeys,
    ops.FftColumns,
)


def is_complex(node: Node) -> bool:
    return any(type_.dtype.is_complex for type_ in node.types)


def problem_with(node: Node) -> str | None:
    """Why no back end compiles this node, if none does."""
    if not isinstance(node, _LEGAL) or isinstance(node, ops.Real | ops.Imag):
        return "has no native implementation"
    if is_complex(node):
        return "has no native implementation on complex numbers"
    if isinstance(node, ops.WithBody) and not is_elementwise(node.body):
        return "has a body that is not elementwise"
    return None


def check_legal(main: Region) -> None:
    for node in main.all_nodes():
        if problem := problem_with(node):
            raise refusal(node, f"{type(node).__name__} {problem}")
