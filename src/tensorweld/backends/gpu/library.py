"""Gives large products to the vendor's library, which uses the matrix units."""

from __future__ import annotations

import math

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Value
from tensorweld.ir.ops.gpu import LibraryProduct
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.types import BF16, F16, F32, F64, Shape
from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect

_LEAST_SIDE = 64
_LEAST_MULTIPLIES = 1 << 24
"""Below these, a product gains more from fusion with what surrounds it."""
_LARGEST_SIDE = 2**31 - 1
_MOST_IN_A_BATCH = 65535


def with_library_products(main: Region, device: DeviceProperties) -> Region:
    dtypes = (F16, BF16, F32, F64) if device.dialect is Dialect.CUDA else (F16, BF16, F32)
    has_counts = any(isinstance(node, ops.Prefix) for node in main.all_nodes())

    def visit(node: Node) -> Node | None:
        # A batched product may be attention over a cache, of which ours reads only the filled part.
        if not isinstance(node, ops.Dot) or (has_counts and node.dims.lhs_batch):
            return None
        product = _product(node) if node.lhs.dtype in dtypes else None
        return product if product and should_run(OptKind.CANONICALIZE, node, product) else None

    return main.transform(visit)


def narrow_operands(dot: ops.Dot) -> tuple[Value, Value]:
    """Before they were widened from 16 bits, if both were."""
    lhs, rhs = (x.x if isinstance(x, ops.Convert) and x.dtype is F32 else x for x in dot.inputs)
    return (lhs, rhs) if lhs.dtype is rhs.dtype and lhs.dtype in (F16, BF16) else (dot.lhs, dot.rhs)


def is_large(dot: ops.Dot) -> bool:
    groups = dot.dims.lhs_batch, dot.lhs_free, dot.dims.lhs_contracting
    (batch, m, k), n = (_extent(dot.lhs, x) for x in groups), _extent(dot.rhs, dot.rhs_free)
    fits = max(m, n, k) <= _LARGEST_SIDE and batch <= _MOST_IN_A_BATCH
    return fits and min(m, n, k) >= _LEAST_SIDE and batch * m * n * k >= _LEAST_MULTIPLIES


def _product(dot: ops.Dot) -> Value | None:
    dims, (lhs, rhs) = dot.dims, narrow_operands(dot)
    sums = F64 if lhs.dtype is F64 else F32
    if lhs.dtype is not rhs.dtype or dot.dtype not in (lhs.dtype, sums) or not is_large(dot):
        return None
    left, turns_left = _matrices(lhs, dims.lhs_batch, dot.lhs_free, dims.lhs_contracting)
    right, turns_right = _matrices(rhs, dims.rhs_batch, dims.rhs_contracting, dot.rhs_free)
    allows_tf32 = lhs.dtype is F32 and _is_single_tf32(dot.precision)
    product = LibraryProduct(left, right, (turns_left, turns_right), dot.dtype, allows_tf32)
    return ops.reshape(product.results[0], dot.shape)


def _is_single_tf32(precision: str) -> bool:
    """Only an algorithm that names it allows TF32, and not one that adds several such products."""
    return "tf32" in precision and "num_primitive_operations = 1," in precision


def _extent(x: Value, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _matrices(x: Value, batch: Shape, rows: Shape, columns: Shape) -> tuple[Value, bool]:
    """As a batch of matrices, and whether they are transposed, which may save a copy."""
    order = x.perm if isinstance(x, ops.Transpose) else range(x.rank)
    is_turned = max(order[axis] for axis in rows) > max(order[axis] for axis in columns)
    groups = (batch, columns, rows) if is_turned else (batch, rows, columns)
    perm = sum(groups, ())
    stored = ops.transpose(x.x if isinstance(x, ops.Transpose) else x, [order[at] for at in perm])
    return ops.reshape(stored, [_extent(x, axes) for axes in groups]), is_turned
