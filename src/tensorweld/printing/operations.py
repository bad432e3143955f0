"""Each node's StableHLO op: its name and its attributes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.mlir_syntax import mlir_name, mlir_string, mlir_type
from tensorweld.ir.node import Node, Value
from tensorweld.ir.types import Array

_NAMES: dict[type[Node], str] = {
    ops.AfterAll: "after_all",
    ops.Barrier: "optimization_barrier",
    ops.Bitcast: "bitcast_convert",
    ops.Broadcast: "broadcast_in_dim",
    ops.Concat: "concatenate",
    ops.Cos: "cosine",
    ops.CountLeadingZeros: "count_leading_zeros",
    ops.CustomCall: "custom_call",
    ops.Digamma: "chlo.digamma",
    ops.Div: "divide",
    ops.Dot: "dot_general",
    ops.DynamicSlice: "dynamic_slice",
    ops.DynamicUpdateSlice: "dynamic_update_slice",
    ops.Erf: "chlo.erf",
    ops.Exp: "exponential",
    ops.Expm1: "exponential_minus_one",
    ops.IsFinite: "is_finite",
    ops.Lgamma: "chlo.lgamma",
    ops.Log1p: "log_plus_one",
    ops.Max: "maximum",
    ops.Min: "minimum",
    ops.Mul: "multiply",
    ops.Neg: "negate",
    ops.Popcount: "popcnt",
    ops.Pow: "power",
    ops.ReducePrecision: "reduce_precision",
    ops.ReduceWindow: "reduce_window",
    ops.Rem: "remainder",
    ops.Repack: "bitcast_convert",
    ops.RngBitGenerator: "rng_bit_generator",
    ops.RoundAway: "round_nearest_afz",
    ops.RoundEven: "round_nearest_even",
    ops.SelectAndScatter: "select_and_scatter",
    ops.SetDimensionSize: "set_dimension_size",
    ops.ShiftLeft: "shift_left",
    ops.ShiftRightArithmetic: "shift_right_arithmetic",
    ops.ShiftRightLogical: "shift_right_logical",
    ops.Sin: "sine",
    ops.Splat: "constant",
    ops.Sub: "subtract",
    ops.TopK: "chlo.top_k",
    ops.TriangularSolve: "triangular_solve",
    ops.Undefined: "constant",
}
_SAME_NAME = (
    ops.Abs, ops.Add, ops.And, ops.Atan2, ops.Case, ops.Cbrt, ops.Ceil, ops.Cholesky, ops.Clamp,
    ops.Compare, ops.Complex, ops.Constant, ops.Convert, ops.Convolution, ops.Exp2, ops.Fft,
    ops.Floor, ops.Fma, ops.Gather, ops.Imag, ops.Iota, ops.Log, ops.Log2, ops.Logistic, ops.Not,
    ops.Or, ops.Pad, ops.Real, ops.Reduce, ops.Reshape, ops.Reverse, ops.Rng, ops.Rsqrt,
    ops.Scatter, ops.Select, ops.Sign, ops.Slice, ops.Sort, ops.Sqrt, ops.Tan, ops.Tanh,
    ops.Transpose, ops.While, ops.Xor,
)  # fmt: skip
_NAMES.update({op: op.__name__.lower() for op in _SAME_NAME})

_GATHER_DIMS = (
    "offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim",
    "operand_batching_dims", "start_indices_batching_dims",
)  # fmt: skip
_SCATTER_DIMS = (
    "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims",
    "index_vector_dim", "input_batching_dims", "scatter_indices_batching_dims",
)  # fmt: skip
_DOT_DIMS = (
    "lhs_contracting_dimensions", "rhs_contracting_dimensions",
    "lhs_batching_dimensions", "rhs_batching_dimensions",
)  # fmt: skip


def name_of(node: Node) -> str:
    if isinstance(node, ops.Opaque | ops.Composite):
        return node.name
    if isinstance(node, ops.Case) and node.index.dtype.is_bool:
        return "stablehlo.if"
    if (name := _NAMES.get(type(node))) is None:
        raise UnsupportedError(f"{node.location}: StableHLO has no op for {type(node).__name__}")
    return name if "." in name else f"stablehlo.{name}"


def attributes_of(node: Node) -> str:
    """The entries of its attribute dictionary."""
    if isinstance(node, ops.Opaque):
        return node.attributes
    entries = [
        f"{mlir_name(name)} = {_serialize(value)}" for name, value in _attributes(node).items()
    ]
    if isinstance(node, ops.Dot | ops.Convolution) and node.precision:
        entries.append(node.precision)
    return ", ".join(entries)


def _serialize(value: str | bool | int | Sequence[int]) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return json.dumps(bool(value))
    if isinstance(value, int | np.integer):
        return f"{value} : i64"
    return f"array<i64: {_listed(value)}>" if len(value) else "array<i64>"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _attributes(node: Node) -> dict[str, Any]:
    match node:
        case ops.Splat():
            return {"value": _dense(node.element, node)}
        case ops.Constant():
            return {"value": _dense(node.literal.array, node)}
        case ops.Undefined():
            return {"value": _dense(np.zeros((), node.dtype.numpy), node)}
        case ops.Iota():
            return {"iota_dimension": node.axis}
        case ops.Compare():
            direction = {"comparison_direction": _enum("comparison_direction", node.direction)}
            total = {"compare_type": _enum("comparison_type", "TOTALORDER")}
            return direction | total if node.total_order else direction
        case ops.ReducePrecision(_, exponent, mantissa):
            return {"exponent_bits": f"{exponent} : i32", "mantissa_bits": f"{mantissa} : i32"}
        case ops.Broadcast():
            return {"broadcast_dimensions": node.dims}
        case ops.Transpose():
            return {"permutation": node.perm}
        case ops.Reverse() | ops.Reduce():
            return {"dimensions": node.axes}
        case ops.Slice(_, starts, limits, strides):
            return {"start_indices": starts, "limit_indices": limits, "strides": strides}
        case ops.Concat() | ops.SetDimensionSize():
            return {"dimension": node.axis}
        case ops.Pad(_, _, low, high, gaps):
            return {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": gaps}
        case ops.DynamicSlice():
            return {"slice_sizes": node.shape}
        case ops.Gather():
            dims = _record("gather", _GATHER_DIMS, node.dims)
            return {"dimension_numbers": dims, "slice_sizes": node.sizes}
        case ops.Scatter():
            dims = _record("scatter", _SCATTER_DIMS, node.dims)
            return {"scatter_dimension_numbers": dims, "unique_indices": node.unique}
        case ops.ReduceWindow():
            sizes = {"window_dimensions": [axis.size for axis in node.window]}
            return sizes | _window(node.window, "base_dilations", "window_dilations")
        case ops.SelectAndScatter():
            return {"window_dimensions": [axis.size for axis in node.window]} | _window(node.window)
        case ops.Sort():
            return {"dimension": node.axis, "is_stable": True}
        case ops.TopK():
            return {"k": node.k}
        case ops.Dot():
            return {"dot_dimension_numbers": _record("dot", _DOT_DIMS, node.dims)}
        case ops.Convolution():
            return _window(node.window, "lhs_dilation", "rhs_dilation") | {
                "dimension_numbers": _convolution_dims(node.dims),
                "feature_group_count": node.feature_groups,
                "batch_group_count": node.batch_groups,
            }
        case ops.Cholesky():
            return {"lower": node.lower}
        case ops.TriangularSolve():
            flags = {name: getattr(node, name) for name in ("left_side", "lower", "unit_diagonal")}
            return flags | {"transpose_a": _enum("transpose", node.transpose)}
        case ops.Fft():
            return {"fft_type": _enum("fft_type", node.kind), "fft_length": node.lengths}
        case ops.Rng():
            return {"rng_distribution": _enum("rng_distribution", node.distribution)}
        case ops.RngBitGenerator():
            return {"rng_algorithm": _enum("rng_algorithm", node.algorithm)}
        case ops.CustomCall():
            return {"call_target_name": mlir_string(node.target), **dict(node.attributes)}
    return {}


def _dense(array: Array, node: Value) -> str:
    """Raw bytes keep every bit, but MLIR's versions disagree on how they hold booleans."""
    if node.size == 0:
        elements = ""
    elif node.dtype.is_bool:
        elements = json.dumps(array.tolist())
    else:
        elements = f'"0x{array.tobytes().hex()}"'
    return f"dense<{elements}> : {mlir_type(node.type)}"


def _enum(kind: str, value: str) -> str:
    return f"#stablehlo<{kind} {value}>"


def _record(kind: str, names: Sequence[str], dims: Sequence[Any]) -> str:
    texts = (f"[{_listed(field)}]" if isinstance(field, tuple) else field for field in dims)
    return f"#stablehlo.{kind}<{_listed(f'{name} = {text}' for name, text in zip(names, texts))}>"


def _window(window: Sequence[ops.WindowAxis], base: str = "", own: str = "") -> dict[str, Any]:
    """The attributes that differ from their defaults. The two dilations go by these names."""
    columns = {
        "window_strides": [axis.stride for axis in window],
        base: [axis.base_dilation for axis in window],
        own: [axis.dilation for axis in window],
    }
    found: dict[str, Any] = {name: steps for name, steps in columns.items() if set(steps) - {1}}
    if any(axis.low or axis.high for axis in window):
        pairs = _listed(f"[{axis.low}, {axis.high}]" for axis in window)
        found["padding"] = f"dense<[{pairs}]> : tensor<{len(window)}x2xi64>"
    return found


def _convolution_dims(dims: ops.ConvDims) -> str:
    def layout(axes: Sequence[int], letters: str) -> str:
        roles = dict(zip(axes, [*letters, *range(len(axes) - 2)]))
        return f"[{_listed(roles[axis] for axis in sorted(roles))}]"

    lhs, rhs, out = layout(dims.lhs, "bf"), layout(dims.rhs, "oi"), layout(dims.out, "bf")
    return f"#stablehlo.conv<{lhs}x{rhs}->{out}>"
