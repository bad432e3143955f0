"""Winograd's minimal filtering: a 3x3 convolution as a batch of matmuls on transformed tiles.

A tile of 4 x 4 results takes 36 products for each pair of channels in place of 144. Floats round
differently, so they need fast numerics. Bytes stay exact: their transforms fit in 16 bits, and the
results come out times a whole number, which is divided out modulo 2 ** 32.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from tensorweld.fusion.halos import HaloPad, is_thin, padding_of
from tensorweld.ir import costs, ops
from tensorweld.ir.location import located
from tensorweld.ir.machine import ByteDots, Machine
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, F64, I8, I16, I32, U8, DType, Shape
from tensorweld.ir.walk import rebuild, topological

_CHANNELS_LAST = 0, 2, 3, 1
_Line = Sequence[Value]


class Tiles(ops.Concat):
    """The parts of a tile's transform, channels last. They share work, so one stage has all."""


class TileProducts(ops.Reshape):
    """They are stored, since the output transform reads a whole batch at once."""


def _plus(x: Value, factor: int, y: Value) -> Value:
    return ops.Fma(ops.splat(factor, y.type), y, x) if x.dtype.is_float else x + y * factor


def _input_2(d: _Line) -> _Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _output_2(m: _Line) -> _Line:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]


def _input_4(d: _Line) -> _Line:
    even, odd = _plus(d[4], -4, d[2]), _plus(d[3], -4, d[1])
    middle = even + odd, even - odd, *(_plus(d[4] - d[2], n, d[3] - d[1]) for n in (2, -2))
    first, last = (_plus(d[n + 4] - d[n + 2], 4, d[n] - d[n + 2]) for n in (0, 1))
    return first, *middle, last


def _output_4(m: _Line) -> _Line:
    (a, b), (c, d) = ((m[n] + m[n + 1], m[n] - m[n + 1]) for n in (1, 3))
    return m[0] + a + c, _plus(b, 2, d), _plus(a, 4, c), _plus(b, 8, d) + m[5]


def _filter_2(g: _Line) -> _Line:
    return g[0], g[0] + g[2] + g[1], g[0] + g[2] - g[1], g[2]


def _filter_4(g: _Line) -> _Line:
    return *_filter_2(g)[:3], *(_plus(_plus(g[0], 4, g[2]), n, g[1]) for n in (2, -2)), g[2]


class _Algorithm(NamedTuple):
    """F(size, 3) along one axis. Each point has a scale, which the three transforms leave out."""

    size: int
    input: Callable[[_Line], _Line]
    filter: Callable[[_Line], _Line]
    output: Callable[[_Line], _Line]
    numerators: tuple[int, ...]
    denominator: int

    def scaled_filter(self, g: _Line) -> _Line:
        """For floats, which take the scales once, with the weights."""
        return [x * (n / self.denominator) for x, n in zip(self.filter(g), self.numerators)]

    def scaled_output(self, m: _Line) -> _Line:
        """For integers, whose filter transform must stay whole and small."""
        return self.output([x if n == 1 else x * n for x, n in zip(m, self.numerators)])


_ALGORITHMS = (
    _Algorithm(2, _input_2, _filter_2, _output_2, (2, 1, 1, 2), 2),
    _Algorithm(4, _input_4, _filter_4, _output_4, (6, -4, -4, 1, 1, 24), 24),
)
Plan = tuple[_Algorithm, ...]
"""One for each spatial axis."""


def _is_exact(op: ops.Convolution, plan: Plan) -> bool:
    """Whether the largest result leaves room for the factors of 2 in the denominator."""
    largest = math.prod(max(map(abs, x.dtype.limits)) for x in op.inputs)
    denominator = math.prod(x.denominator for x in plan)
    return 9 * op.rhs.shape[op.dims.rhs[1]] * largest * (denominator & -denominator) < 2**31


def _plan(op: ops.Convolution, numerics: Numerics, machine: Machine) -> Plan | None:
    """The tile that costs least, if any beats the direct convolution."""
    is_plain = all(
        (w.size, w.stride, w.base_dilation, w.dilation) == (3, 1, 1, 1) for w in op.window
    )
    if len(op.window) != 2 or not is_plain or op.groups > 1 or not op.size:
        return None
    plans: list[Plan] = list(itertools.product(_ALGORITHMS, repeat=2))
    moves = costs.WINOGRAD_TRANSFORM
    if {op.lhs.dtype, op.rhs.dtype} <= {I8, U8} and op.dtype is I32:
        # An instruction that takes four bytes does twice the products of one for 16 bits.
        plans = [x for x in plans if machine.byte_dots is ByteDots.PAIRS and _is_exact(op, x)]
        moves *= 2
    elif numerics is not Numerics.FAST or not all(x.dtype.is_float for x in (op, *op.inputs)):
        return None
    (batch, outputs, *space), inputs = (
        (op.shape[a] for a in op.dims.out),
        op.rhs.shape[op.dims.rhs[1]],
    )
    is_prepacked = not any(isinstance(x, Parameter) for x in topological([op.rhs]))
    weights = costs.WINOGRAD_WEIGHT * (1 if is_prepacked else 4)

    def cost(plan: Plan) -> int:
        tiles = batch * math.prod(-(-n // x.size) for n, x in zip(space, plan))
        each = inputs * outputs * (tiles + weights) + (inputs + outputs) * tiles * moves
        return each * math.prod(x.size + 2 for x in plan)

    direct = 9 * inputs * outputs * (batch * math.prod(space) + costs.WINOGRAD_WEIGHT)
    best = min(plans, key=cost, default=None)
    return best if best and cost(best) < costs.WINOGRAD_GAIN * direct else None


def by_winograd(region: Region, numerics: Numerics, machine: Machine) -> Region:
    """In this region alone. An image is computed straight into the padding of its first use."""
    convolutions = (node for node in region.nodes if isinstance(node, ops.Convolution))
    plans = {op: plan for op in convolutions if (plan := _plan(op, numerics, machine))}
    plans = {op: x for op, x in plans.items() if should_run(OptKind.WINOGRAD, op)}
    if not plans:
        return region
    pads = {op: _padding(op, plan) for op, plan in plans.items()}
    first_uses: dict[Node, ops.Convolution] = {
        pads[op].x: op for op in reversed(plans) if not isinstance(pads[op].x, Parameter)
    }
    new: dict[Node, Any] = {}
    images: dict[tuple[ops.Pad, Shape], Value] = {}

    def image(op: ops.Convolution) -> Value:
        if (key := (pads[op], op.dims.lhs)) not in images:
            images[key] = _channels_last(pads[op], new[pads[op].x], op.dims.lhs)
        return images[key]

    for old in region.nodes:
        with located(old.location):
            if isinstance(old, ops.Convolution) and old in plans:
                new[old] = _as_batched_dot(old, image(old), new[old.rhs], plans[old])
            else:
                new[old] = rebuild(old, [new[operand] for operand in old.operands])
            if (op := first_uses.get(old)) and isinstance(halo := image(op), HaloPad):
                new[old] = _with_roles(halo.interior_slice, op.dims.lhs)
    return Region(region.params, tuple(new[result] for result in region.results))


def _padding(op: ops.Convolution, plan: Plan) -> ops.Pad:
    """The op's own, and enough for its result to be whole tiles."""
    pad = padding_of(op) or cast(ops.Pad, ops.pad(op.lhs, (0,) * op.rank, (0,) * op.rank))
    high = list(pad.high)
    for axis, along, x in zip(op.dims.lhs[2:], op.dims.out[2:], plan):
        high[axis] += -op.shape[along] % x.size
    return ops.Pad(pad.x, pad.fill, pad.low, tuple(high), pad.interior)


def _channels_last(pad: ops.Pad, x: Value, roles: Shape) -> Value:
    order = [roles[axis] for axis in _CHANNELS_LAST]
    low, high, interior = (tuple(widths[axis] for axis in order) for widths in pad.fields[2:])
    kind = HaloPad if is_thin(pad) else ops.Pad
    return kind(ops.transpose(x, order), pad.fill, low, high, interior)


def _with_roles(x: Value, roles: Shape) -> Value:
    """An image with its channels last, in another order of axes."""
    order = [roles[axis] for axis in _CHANNELS_LAST]
    return ops.transpose(x, map(order.index, range(x.rank)))


def _on_both_axes(
    grid: Sequence[_Line], down: Callable[[_Line], _Line], across: Callable[[_Line], _Line]
) -> list[_Line]:
    columns = [down(column) for column in zip(*grid)]
    return [across(row) for row in zip(*columns)]


def _divided(x: Value, denominator: int) -> Value:
    """Exact division, by the inverse of the odd factor and a shift."""
    power = denominator & -denominator
    x = x * pow(denominator // power, -1, 2**32) if denominator > power else x
    return ops.ShiftRightArithmetic(x, ops.splat(power.bit_length() - 1, x.type))


def _input_transform(x: Value, plan: Plan, dtype: DType) -> Value:
    """[points, tiles, channels], of an image that is padded to whole tiles."""
    (batch, height, width, channels), (down, across) = x.shape, plan

    def pixel(i: int, j: int) -> Value:
        limits = batch, i + height - down.size - 1, j + width - across.size - 1, channels
        part = ops.Slice(x, (0, i, j, 0), limits, (1, down.size, across.size, 1))
        return ops.convert(ops.reshape(part, (1, part.size // channels, channels)), dtype)

    patch = [[pixel(i, j) for j in range(across.size + 2)] for i in range(down.size + 2)]
    return Tiles(tuple(itertools.chain(*_on_both_axes(patch, down.input, across.input))), 0)


def _filter_transform(kernel: Value, plan: Plan, dtype: DType) -> Value:
    """[points, inputs, outputs], of a kernel that is [3, 3, inputs, outputs]."""
    taps = ops.reshape(ops.convert(kernel, dtype), (9, *kernel.shape[2:]))
    grid = [[ops.slice_axis(taps, 0, n, n + 1) for n in range(row, row + 3)] for row in (0, 3, 6)]
    down, across = (x.scaled_filter if dtype.is_float else x.filter for x in plan)
    return Tiles(tuple(itertools.chain(*_on_both_axes(grid, down, across))), 0)


def _output_transform(products: Value, plan: Plan, shape: Shape) -> Value:
    (batch, height, width, channels), (down, across) = shape, plan
    tiles = batch, height // down.size, 1, width // across.size, 1, channels
    stored = TileProducts(products, products.shape)
    parts = (ops.reshape(ops.slice_axis(stored, 0, n, n + 1), tiles) for n in itertools.count())
    grid = [[next(parts) for _ in across.numerators] for _ in down.numerators]
    if products.dtype.is_float:
        tile = _on_both_axes(grid, down.output, across.output)
    else:
        scaled = _on_both_axes(grid, down.scaled_output, across.scaled_output)
        tile = [[_divided(y, down.denominator * across.denominator) for y in row] for row in scaled]
    return ops.reshape(Tiles(tuple(ops.Concat(tuple(row), 4) for row in tile), 2), shape)


def _as_batched_dot(op: ops.Convolution, image: Value, kernel: Value, plan: Plan) -> Value:
    real = F64 if any(x.dtype is F64 for x in (op, *op.inputs)) else F32
    narrow, wide = (real, real) if op.dtype.is_float else (I16, I32)
    kernel = ops.transpose(kernel, (op.dims.rhs[axis] for axis in (2, 3, 1, 0)))
    filters = _filter_transform(kernel, plan, narrow)
    dims = ops.DotDims((2,), (1,), (0,), (0,))
    products = ops.Dot(_input_transform(image, plan, narrow), filters, dims, wide)
    batch, height, width, _ = image.shape
    y = _output_transform(products, plan, (batch, height - 2, width - 2, kernel.shape[3]))
    y = ops.slice_box(_with_roles(y, op.dims.out), (0,) * op.rank, op.shape)
    return ops.convert(y, op.dtype)
