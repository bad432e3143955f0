"""Ops that give a tensor another shape, or put its elements in another order."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorweld.frontends.layers.broadcasting import common_shape
from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.dims import are_equal, is_dynamic, same
from tensorweld.ir.node import Value


@imports("Identity")
def identity(op: Op) -> list[Item]:
    return [op.items[0]]


@imports("Reshape")
def reshape(op: Op) -> Value:
    x = op.input(0)
    written = (op.sizes(1) if is_dynamic(x.size) else op.ints(1)) or []
    size_mismatch = f"{x.type} cannot take the shape {written}"
    keeps_zero = op.get("allowzero")
    op.require(keeps_zero or 0 not in written[x.rank :], size_mismatch)
    shape = list(written)
    for axis, (n, old) in enumerate(zip(written, x.shape) if not keeps_zero else ()):
        shape[axis] = old if same([n], [old]) or are_equal(n, 0) else n
    if shape.count(-1) == 1 and (others := -math.prod(shape)):
        shape[shape.index(-1)] = x.size // others
    op.require(all(n >= 0 for n in shape) and math.prod(shape) == x.size, size_mismatch)
    return ops.reshape(x, shape)


@imports("Flatten")
def flatten(op: Op) -> Value:
    x, axis = op.input(0), op["axis"]
    op.require(-x.rank <= axis <= x.rank, f"{x.type} cannot be cut at axis {axis}")
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@imports("Squeeze")
def squeeze(op: Op) -> Value:
    x, given = op.input(0), op.ints(1, "axes")
    chosen = {op.axis(axis, x.rank) for axis in given or ()}
    units = {
        axis for axis, n in enumerate(x.shape) if (axis in chosen or not given) and are_equal(n, 1)
    }
    axes = chosen or units
    op.require(axes <= units, f"the axes {given} of {x.type} do not all have extent 1")
    return ops.reshape(x, (n for axis, n in enumerate(x.shape) if axis not in axes))


@imports("Unsqueeze")
def unsqueeze(op: Op) -> Value:
    x, given = op.input(0), op.ints(1, "axes") or []
    rank = x.rank + len(given)
    axes, extents = {op.axis(axis, rank) for axis in given}, iter(x.shape)
    op.require(len(axes) == len(given), f"{given} names an axis twice")
    return ops.reshape(x, [1 if axis in axes else next(extents) for axis in range(rank)])


@imports("Transpose")
def transpose(op: Op) -> Value:
    x = op.input(0)
    return ops.transpose(x, op.get("perm", reversed(range(x.rank))))


@imports("Expand")
def expand(op: Op) -> Value:
    x, shape = op.input(0), op.sizes(1) or []
    op.require(all(n >= 0 for n in shape), f"{shape} is no shape")
    return ops.broadcast(x, common_shape(x.shape, shape))


@imports("Tile")
def tile(op: Op) -> Value:
    x, repeats = op.input(0), op.sizes(1) or []
    fits = len(repeats) == x.rank and all(n >= 0 for n in repeats)
    op.require(fits, f"{x.type} cannot be repeated {repeats} times")
    paired = [n for pair in zip(repeats, x.shape) for n in pair]
    copies = ops.broadcast(x, paired, range(1, 2 * x.rank, 2))
    return ops.reshape(copies, (count * n for count, n in zip(repeats, x.shape)))


def _shuffled(x: Value, split: Sequence[int], perm: Sequence[int], shape: Sequence[int]) -> Value:
    return ops.reshape(ops.transpose(ops.reshape(x, split), perm), shape)


def _blocks_lead(op: Op) -> bool:
    """Whether a channel's number is its place in the block and then its depth."""
    mode = op.get("mode", "DCR")
    op.require(mode in ("DCR", "CRD"), f"there is no mode {mode!r}")
    return bool(mode == "DCR")


@imports("DepthToSpace")
def depth_to_space(op: Op) -> Value:
    x, block = op.input(0), op["blocksize"]
    batch, channels, height, width = x.shape
    depth = channels // block**2
    shape = batch, depth, height * block, width * block
    if _blocks_lead(op):
        return _shuffled(x, (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), shape)
    return _shuffled(x, (batch, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), shape)


@imports("SpaceToDepth")
def space_to_depth(op: Op) -> Value:
    x, block = op.input(0), op["blocksize"]
    batch, depth, height, width = x.shape
    rows, columns = height // block, width // block
    perm = (0, 3, 5, 1, 2, 4) if _blocks_lead(op) else (0, 1, 3, 5, 2, 4)
    split = batch, depth, rows, block, columns, block
    return _shuffled(x, split, perm, (batch, depth * block**2, rows, columns))
