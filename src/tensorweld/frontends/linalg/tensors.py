"""The `tensor` and `bufferization` ops, and linalg's two that only change a layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence

from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.linalg.importer import Importer, Item, handles, mixed_values
from tensorweld.frontends.linalg.sparse import Sparse
from tensorweld.frontends.linalg.structured import generate
from tensorweld.frontends.linalg.syntax import NEXT_OPERAND, Operation, shape_error
from tensorweld.frontends.linalg.vectorization import (
    IterationSpace,
    Vectorized,
    element,
    new_loops,
    strided_block,
    update_block,
)
from tensorweld.ir import ops
from tensorweld.ir.dims import is_dynamic, same
from tensorweld.ir.node import Value
from tensorweld.ir.types import I64, Shape, TensorType


def _extents(importer: Importer, sizes: Sequence[Value]) -> Shape:
    shape = tuple(map(importer.sizes.of, sizes))
    if any(size < 0 for size in shape):
        raise shape_error(f"a size cannot be negative, as one of {list(shape)} is")
    return shape


def _sized(importer: Importer, op: Operation, sizes: Sequence[Value]) -> TensorType:
    """The op's type, with these sizes for its dynamic dimensions."""
    if len(sizes) != op.type.shape.count(DYNAMIC):
        raise ValueError("it needs one size for each dynamic dimension")
    written = [NEXT_OPERAND if extent == DYNAMIC else extent for extent in op.type.shape]
    return op.type.with_shape(_extents(importer, mixed_values(written, iter(sizes))))


@handles("tensor.empty", "bufferization.alloc_tensor", sparse=True)
def _empty(importer: Importer, op: Operation, *operands: Value) -> Item:
    if operands and not op.operands[-1].type.is_scalar:
        return operands[-1]
    type_ = _sized(importer, op, operands)
    storage = op.results[0].type.format
    return Sparse.empty(type_, storage == "csc") if storage else ops.Undefined(type_)


@handles("tensor.splat")
def _splat(importer: Importer, op: Operation, x: Value, *sizes: Value) -> Value:
    return ops.broadcast(x, _sized(importer, op, sizes).shape)


@handles("tensor.generate")
def _generate(importer: Importer, op: Operation, *sizes: Value) -> Value:
    return generate(importer, _sized(importer, op, sizes), op.regions[0])


@handles("tensor.from_elements")
def _from_elements(importer: Importer, op: Operation, *xs: Value) -> Value:
    if not xs:
        return ops.splat(0, op.type)
    return ops.reshape(ops.concat([ops.reshape(x, (1,)) for x in xs], 0), op.type.shape)


@handles("tensor.dim", "tensor.rank", sparse=True)
def _dim(importer: Importer, op: Operation, x: Item, axis: Value | None = None) -> Value:
    if axis is None:
        return ops.scalar(len(x.shape), I64)
    if not 0 <= (known := int(importer.sizes.of(axis))) < len(x.shape):
        raise shape_error(f"{x.type} has no dimension {known}")
    return ops.scalar(x.shape[known], I64)


@handles("tensor.cast", "sparse_tensor.load", sparse=True)
def _same(importer: Importer, op: Operation, x: Item) -> Item:
    return x


@handles("util.optimization_barrier", "util.assume.int", "hal.tensor.barrier")
def _all_the_same(importer: Importer, op: Operation, *xs: Value) -> Sequence[Value]:
    return xs


@handles("bufferization.dealloc_tensor", sparse=True)
def _dealloc(importer: Importer, op: Operation, x: Item) -> tuple[()]:
    return ()


@handles("hal.buffer_view.dim")
def _view_dim(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.scalar(x.shape[op["index"]], I64)


@handles("hal.tensor.import", "hal.tensor.export")
def _at_the_boundary(importer: Importer, op: Operation, x: Value) -> Value:
    """A buffer may give its integers a sign, and hold its booleans as bytes."""
    if x.dtype is not op.type.dtype and (x.dtype.is_inexact or op.type.dtype.is_inexact):
        return ops.bitcast(x, op.type.dtype)
    return ops.convert(x, op.type.dtype)


@handles("flow.tensor.clone", "flow.tensor.tie_shape")
def _with_own_sizes(importer: Importer, op: Operation, x: Value, *sizes: Value) -> Value:
    return x


@handles("flow.tensor.reshape", "flow.tensor.bitcast", "iree_tensor_ext.bitcast")
def _reinterpret(importer: Importer, op: Operation, x: Value, *sizes: Value) -> Value:
    """The same bytes in another shape or type."""
    type_ = _sized(importer, op, sizes)
    if x.dtype is type_.dtype:
        return ops.reshape(x, type_.shape)
    if x.dtype.is_complex:
        x = ops.concat([ops.reshape(part, (*x.shape, 1)) for part in ops.complex_parts(x)], x.rank)
    dtype = type_.dtype.real if type_.dtype.is_complex else type_.dtype
    shape = (*type_.shape, 2) if type_.dtype.is_complex else type_.shape
    if x.dtype.bits < dtype.bits:
        x = ops.reshape(x, (*shape, dtype.bits // x.dtype.bits))
    x = ops.bitcast(x, dtype) if x.dtype.bits == dtype.bits else ops.Repack(x, dtype)
    x = ops.reshape(x, shape)
    if not type_.dtype.is_complex:
        return x
    return ops.Complex(*(ops.index_axis(x, type_.rank, at) for at in (0, 1)))


@handles("bufferization.materialize_in_destination")
def _materialize(importer: Importer, op: Operation, x: Value, destination: Value) -> Value:
    if x.type != destination.type:
        raise shape_error(f"a {x.type} cannot be materialized in a {destination.type}")
    return x


def _check_inside(x: Value, axis: int, start: int | None, size: int, step: int) -> None:
    """Only starts that follow from constants and shapes can be checked. All others are clamped."""
    reach = (size - 1) * step
    first = (-reach if step < 0 else 0) if start is None else start
    low, high = (first + reach, first) if step < 0 else (first, first + reach)
    if low < 0 or high >= x.shape[axis]:
        raise shape_error(
            f"positions {first} to {first + reach} are outside axis {axis} of {x.type}"
        )


@handles("tensor.extract")
def _extract(importer: Importer, op: Operation, x: Value, *positions: Value) -> Value:
    return element(x, positions)


@handles("tensor.insert")
def _insert(importer: Importer, op: Operation, x: Value, into: Value, *positions: Value) -> Value:
    return update_block(into, ops.reshape(x, (1,) * into.rank), positions)


class _Slice:
    def __init__(self, importer: Importer, op: Operation, x: Value, operands: Sequence[Value]):
        rest, names = iter(operands), ("static_offsets", "static_sizes", "static_strides")
        self.offsets, sizes, self.strides = (mixed_values(op[name], rest) for name in names)
        if not len(self.offsets) == len(sizes) == len(self.strides) == x.rank:
            raise ValueError(f"it needs {x.rank} offsets, sizes and strides")
        self.shape = _extents(importer, sizes)
        known = importer.sizes
        steps = [
            known.invariant(step) if is_dynamic(n) or n > 1 else 1
            for step, n in zip(self.strides, self.shape)
        ]
        self.steps = [step for step in steps if step and step > 0]
        """As many as there are axes, only if all are known and positive."""
        for axis, offset in enumerate(self.offsets if all(self.shape) else ()):
            start = known.decided(offset) if known.context.is_of_sizes(offset) else None
            _check_inside(x, axis, start, self.shape[axis], steps[axis] or 0)

    def points(self) -> tuple[IterationSpace, list[Value]]:
        loops = new_loops(self.shape)
        return IterationSpace(loops), [
            x + i * s for x, i, s in zip(self.offsets, loops, self.strides)
        ]


def _reduced(op: Operation, shape: Shape, declared: Shape) -> Shape:
    """A slice may leave out dimensions of size 1."""
    kept: list[int] = []
    for written, extent in zip(op["static_sizes"], shape):
        wanted = declared[len(kept)] if len(kept) < len(declared) else None
        if written != 1 or wanted == 1:
            kept.append(extent)
    return tuple(kept)


@handles("tensor.extract_slice")
def _extract_slice(importer: Importer, op: Operation, x: Value, *operands: Value) -> Value:
    part = _Slice(importer, op, x, operands)
    if not all(part.shape):
        block: Value = ops.full(part.shape, 0, x.dtype)
    elif len(part.steps) == x.rank:
        spans = [(size - 1) * step + 1 for size, step in zip(part.shape, part.steps)]
        block = strided_block(x, part.offsets, spans, part.steps)
    else:
        space, positions = part.points()
        block = space.broadcast(space.read(x, positions), space.axes)
    return (
        block
        if block.rank == op.type.rank
        else ops.reshape(block, _reduced(op, part.shape, op.type.shape))
    )


@handles("tensor.insert_slice")
def _insert_slice(importer: Importer, op: Operation, x: Value, into: Value, *rest: Value) -> Value:
    part = _Slice(importer, op, into, rest)
    if [n for n in x.shape if n != 1] != [n for n in part.shape if n != 1]:
        raise shape_error(f"a {x.type} does not fill a slice of sizes {list(part.shape)}")
    block = ops.reshape(x, part.shape)
    if not block.size:
        return into
    if part.steps == [1] * into.rank:
        return update_block(into, block, part.offsets)
    space, positions = part.points()
    return space.write(into, positions, Vectorized(block, space.axes))


def _merged(op: Operation, shape: Shape) -> Shape:
    groups = op["reassociation"]
    if groups and [axis for group in groups for axis in group] != list(range(len(shape))):
        raise ValueError(f"its groups must list the {len(shape)} dimensions in order")
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


@handles("tensor.collapse_shape")
def _collapse(importer: Importer, op: Operation, x: Value) -> Value:
    return ops.reshape(x, _merged(op, x.shape))


@handles("tensor.expand_shape")
def _expand(importer: Importer, op: Operation, x: Value, *sizes: Value) -> Value:
    if "static_output_shape" in op.attributes:
        shape = list(_extents(importer, mixed_values(op["static_output_shape"], iter(sizes))))
    else:
        shape = list(op.type.shape)
        for extent, group in zip(x.shape, op["reassociation"]):
            known = math.prod(shape[axis] for axis in group if shape[axis] != DYNAMIC)
            for axis in group:
                shape[axis] = extent // max(known, 1) if shape[axis] == DYNAMIC else shape[axis]
    if _merged(op, tuple(shape)) != x.shape:
        raise shape_error(f"{x.type} does not expand to {shape}")
    return ops.reshape(x, shape)


@handles("tensor.reshape")
def _reshape(importer: Importer, op: Operation, x: Value, shape: Value) -> Value:
    sizes = [element(shape, [ops.scalar(at, I64)]) for at in range(shape.size)]
    return ops.reshape(x, _extents(importer, sizes))


@handles("tensor.concat")
def _concat(importer: Importer, op: Operation, *parts: Value) -> Value:
    return ops.concat(parts, op["dim"])


@handles("tensor.pad")
def _pad(importer: Importer, op: Operation, x: Value, *operands: Value) -> Value:
    rest = iter(operands)
    low, high = (
        _extents(importer, mixed_values(op[f"static_{side}"], rest)) for side in ("low", "high")
    )
    shape = tuple(map(sum, zip(low, x.shape, high, strict=True)))
    (block,), loops = op.regions, new_loops(shape)
    (fill,), checks = importer.in_region(importer.run, block, list(loops))
    if not checks and not set(block.params).intersection(
        block.results + [name for inner in block.walk() for name in inner.operands]
    ):
        return ops.pad(x, low, high, fill)
    border = generate(importer, x.type.with_shape(shape), block)
    return update_block(border, x, [ops.scalar(start, I64) for start in low])


def _tiling(
    importer: Importer, op: Operation, plain: Shape, sizes: Iterator[Value]
) -> tuple[Shape, Shape, Shape]:
    """The shape padded to whole tiles, that with each tiled axis split, and the packed order."""
    inner = _extents(importer, mixed_values(op["static_inner_tiles"], sizes))
    if not all(inner):
        raise shape_error("a tile cannot be empty")
    tiles = dict(zip(op["inner_dims_pos"], inner, strict=True))
    padded, split, firsts = [], list[int](), []
    for axis, extent in enumerate(plain):
        count = -(-extent // tiles.get(axis, 1))
        padded.append(count * tiles.get(axis, 1))
        firsts.append(len(split))
        split += [count, tiles[axis]] if axis in tiles else [count]
    outer = op.get("outer_dims_perm") or range(len(plain))
    order = (*(firsts[axis] for axis in outer), *(firsts[axis] + 1 for axis in tiles))
    return tuple(padded), tuple(split), order


@handles("linalg.pack")
def _pack(importer: Importer, op: Operation, x: Value, out: Value, *rest: Value) -> Value:
    has_fill = len(rest) > op["static_inner_tiles"].count(NEXT_OPERAND)
    padded, split, order = _tiling(importer, op, x.shape, iter(rest[has_fill:]))
    if not same(padded, x.shape):
        fill, none = rest[0] if has_fill else ops.scalar(0, x.dtype), (0,) * x.rank
        x = ops.pad(x, none, map(operator.sub, padded, x.shape), fill)
    packed = ops.transpose(ops.reshape(x, split), order)
    if packed.type != out.type:
        raise shape_error(f"packing gives a {packed.type}, not a {out.type}")
    return packed


@handles("linalg.unpack")
def _unpack(importer: Importer, op: Operation, x: Value, out: Value, *sizes: Value) -> Value:
    padded, split, order = _tiling(importer, op, out.shape, iter(sizes))
    if x.shape != tuple(split[axis] for axis in order):
        raise shape_error(f"{x.type} is not a packed {out.type}")
    whole = ops.reshape(ops.transpose(x, map(order.index, range(x.rank))), padded)
    return ops.slice_box(whole, (0,) * out.rank, out.shape)
