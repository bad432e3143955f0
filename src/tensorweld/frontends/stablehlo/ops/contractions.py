"""Products, convolutions, factorizations and transforms."""

from __future__ import annotations

from tensorweld.errors import ShapeError
from tensorweld.frontends.layers.einsum import einsum
from tensorweld.frontends.stablehlo.importer import Importer
from tensorweld.frontends.stablehlo.ops.table import handles
from tensorweld.frontends.stablehlo.syntax import Operation
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import Shape


def _precision(op: Operation) -> str:
    """The entries of an attribute dictionary that ask for more than the default."""
    names = ["algorithm"] if "algorithm" in op.attributes else []
    if set(op.get("precision_config", ())) - {"DEFAULT"}:
        names.append("precision_config")
    return ", ".join(f"{name} = {op.attributes[name].text}" for name in names)


@handles("dot_general", "dot")
def _dot(importer: Importer, op: Operation, lhs: Value, rhs: Value) -> Value:
    return ops.Dot(lhs, rhs, dot_dims(op, lhs), op.type.dtype, _precision(op))


def dot_dims(op: Operation, lhs: Value) -> ops.DotDims:
    dims: ops.DotDims = op.get("dot_dimension_numbers", ops.DotDims((lhs.rank - 1,), (0,)))
    return dims


def window_of(
    sizes: Shape,
    strides: Shape | None,
    padding: Shape | None,
    base_dilations: Shape | None = None,
    dilations: Shape | None = None,
) -> tuple[ops.WindowAxis, ...]:
    """`padding` holds the low and the high amount of each axis in turn."""
    ones, padding = (1,) * len(sizes), padding or (0,) * 2 * len(sizes)
    columns = strides or ones, padding[::2], padding[1::2], base_dilations or ones
    return tuple(map(ops.WindowAxis, sizes, *columns, dilations or ones))


def padding_of(op: Operation) -> Shape | None:
    return tuple(op["padding"].reshape(-1).tolist()) if "padding" in op.attributes else None


@handles("convolution", "dynamic_conv")
def _convolution(
    importer: Importer, op: Operation, lhs: Value, rhs: Value, padding: Value | None = None
) -> Value:
    dims: ops.ConvDims = op["dimension_numbers"]
    window = window_of(
        tuple(rhs.shape[axis] for axis in dims.rhs[2:]),
        op.get("window_strides"),
        padding_of(op) if padding is None else importer.integers(op, padding, "padding"),
        op.get("lhs_dilation"),
        op.get("rhs_dilation"),
    )
    flipped = sorted(a for a, flip in zip(dims.rhs[2:], op.get("window_reversal", ())) if flip)
    kernel = ops.Reverse(rhs, tuple(flipped)) if flipped else rhs
    groups = op["feature_group_count"], op["batch_group_count"]
    return ops.Convolution(lhs, kernel, dims, window, op.type.dtype, *groups, _precision(op))


@handles("einsum", "unary_einsum")
def _einsum(importer: Importer, op: Operation, *xs: Value) -> Value:
    try:
        return einsum(op["einsum_config"], xs, op.type.dtype)
    except ShapeError as error:
        raise ShapeError(f"{op.location}: {error}") from None


@handles("cholesky")
def _cholesky(importer: Importer, op: Operation, a: Value) -> Value:
    return ops.Cholesky(a, op.get("lower", False))


@handles("triangular_solve")
def _triangular_solve(importer: Importer, op: Operation, a: Value, b: Value) -> Value:
    flags = op["left_side"], op["lower"], op["unit_diagonal"]
    return ops.TriangularSolve(a, b, *flags, op["transpose_a"])


@handles("fft")
def _fft(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.Fft(x, op["fft_type"], op["fft_length"])
