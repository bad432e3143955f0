"""What decides how a long reduction or scatter may accumulate: its length, its type and its body.

StableHLO lets any tree combine a reduction's terms, so its body ought to be associative. Programs
with other bodies exist all the same, such as `lambda total, x: total + x * x`, and mean a chain.
A body is therefore tried on samples first. Either outcome gives a result that StableHLO allows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Result, Value
from tensorweld.ir.ops.reductions import evaluate_each, is_elementwise
from tensorweld.ir.region import Region
from tensorweld.ir.types import C128, F64, Array, DType
from tensorweld.ir.walk import rebuild

Reducing = ops.Reduce | ops.ReduceWindow
_C = TypeVar("_C", bound=ops.Combining)

SHORT_CHAIN = 4
"""Up to this many terms are combined exactly as the program says."""
DRIFTING_CHAIN = 1 << 17
"""Past this many terms a chain needs f64: one in f32 may be off by a few parts in a thousand."""
_SAMPLES = 1024
_SAMPLES_ONE_BY_ONE = 16
_TOLERANCE = 1e-6

_NOT_TO_BE_TRIED = ops.While | ops.HostCall | ops.ForeignCall | ops.Routine | ops.CustomCall
"""On made-up values a loop may never end, and a call may do anything."""
_SELECTING = (
    Parameter, ops.Splat, ops.Select, ops.Max, ops.Min, ops.Clamp, ops.Abs, ops.Neg, ops.Bitcast,
    ops.Real, ops.Imag, ops.Complex, ops.View, ops.Concat, ops.Case, Result,
)  # fmt: skip
_FOR_ANY_TYPE = (
    ops.Elementwise, ops.View, ops.Concat, ops.Pad, ops.DynamicSlice, ops.DynamicUpdateSlice,
    ops.Gather, ops.Combining, ops.While, ops.Case, Result,
)  # fmt: skip


def rounds(body: Region) -> bool:
    """Whether each step may add a rounding error to the accumulator."""
    return any(result.dtype.is_inexact for result in body.results) and any(
        node.types[0].dtype.is_inexact and not isinstance(node, _SELECTING)
        for node in body.all_nodes()
    )


def chain_length(op: ops.Combining) -> int:
    """At most how many terms meet in one element of the result."""
    if isinstance(op, ops.Scatter):
        batch = math.prod(op.xs[0].shape[axis] for axis in op.dims.operand_batch)
        return 1 if op.unique else op.updates[0].size // max(batch * math.prod(op.sizes), 1)
    if isinstance(op, ops.Reduce):
        return math.prod(op.xs[0].shape[axis] for axis in op.axes)
    assert isinstance(op, ops.ReduceWindow)
    return math.prod(window.size for window in op.window)


def at_least(dtype: DType, least: DType) -> DType:
    if not dtype.is_inexact or dtype.real.bits >= least.bits:
        return dtype
    return C128 if dtype.is_complex else least


def widened(op: _C, least: DType) -> _C:
    """The op on operands and accumulators whose floats are at least this wide."""

    def wider(x: Value) -> Value:
        dtype = at_least(x.dtype, least)
        if isinstance(x, ops.Splat) and dtype is not x.dtype:  # an init must stay a known number
            return ops.splat(x.value, x.type.with_dtype(dtype))
        return ops.convert(x, dtype)

    operands = map(wider, op.inputs)
    xs, *rest = (tuple(next(operands) for _ in op.xs), *operands)
    body = widened_body(op.body, least)
    others = {"updates": tuple(rest[1:])} if isinstance(op, ops.Scatter) else {"inits": tuple(rest)}
    wide: _C = op.replace(body=body, xs=xs, **others)
    return wide


def widened_body(body: Region, least: DType) -> Region:
    return _widened_region(body, least, {result.dtype for result in body.results})


def _widened_region(region: Region, least: DType, accumulators: Container[DType]) -> Region:
    def wide(x: Value) -> DType:
        return at_least(x.dtype, least)

    params = tuple(p.replace(type=p.type.with_dtype(wide(p))) for p in region.params)
    new: dict[Node, Any] = dict(zip(region.params, params))
    for node in (node for node in region.nodes if node not in new):
        operands = [new[operand] for operand in node.operands]
        made: Node
        if isinstance(node, ops.Splat) and wide(node) is not node.dtype:
            made = ops.splat(node.value, node.type.with_dtype(wide(node)))
        elif isinstance(node, ops.Convert):
            # A conversion to any other type than an accumulator's is meant to round.
            widens = node.x.dtype.is_inexact and node.x.dtype.bits < node.dtype.bits
            skips = widens or node.dtype in accumulators
            made = ops.convert(operands[0], wide(node) if skips else node.dtype)
        elif isinstance(node, ops.Dot):
            made = node.replace(lhs=operands[0], rhs=operands[1], dtype=wide(node))
        elif isinstance(node, _FOR_ANY_TYPE) and not isinstance(node, ops.Bitcast):
            made = _with_all(node, operands, least, accumulators)
        else:
            made = rebuild(node, [ops.convert(x, y.dtype) for x, y in zip(operands, node.inputs)])
        new[node] = ops.convert(made, wide(made)) if isinstance(made, Value) else made
    return Region(params, tuple(new[result] for result in region.results))


def _with_all(
    node: Node, operands: Sequence[Node], least: DType, accumulators: Container[DType]
) -> Node:
    """Operands and regions change at once, since a node checks that they fit each other."""
    remaining = iter(operands)

    def changed(field: object) -> object:
        if isinstance(field, Region):
            return _widened_region(field, least, accumulators)
        if isinstance(field, Node):
            return next(remaining)
        return tuple(map(changed, field)) if type(field) is tuple else field

    return type(node)(*map(changed, node.fields))


class _Operand(NamedTuple):
    """What is known of an operand's elements. Bodies are often associative on those alone."""

    dtype: DType
    element: float | complex | None
    is_uniform: bool
    init: float | complex | None
    is_own_init: bool


def _operands(op: Reducing) -> tuple[_Operand, ...]:
    def described(x: Value, init: Value) -> _Operand:
        while isinstance(x, ops.View):
            x = x.x
        known = (y.value if isinstance(y, ops.Splat) else None for y in (x, init))
        dtype = at_least(x.dtype, F64)
        return _Operand(dtype, next(known), x.size == 1, next(known), x is init)

    return tuple(map(described, op.xs, op.inits))


def is_associative(op: Reducing) -> bool:
    """Whether trees over sample terms give what a chain from the initial values does."""
    return _probe(op.body, _operands(op))[0]


def cumulative_axis(op: Node) -> tuple[int, bool] | None:
    """If each window runs from one end of an axis to its own place: the axis, and if backwards."""
    if not isinstance(op, ops.ReduceWindow) or chain_length(op) <= SHORT_CHAIN:
        return None
    moving = [axis for axis, window in enumerate(op.window) if window != ops.WindowAxis(1)]
    inits = [init.element for init in op.inits if isinstance(init, ops.Splat)]
    if len(moving) != 1 or len(inits) < len(op.inits):
        return None
    axis, extent = moving[0], op.xs[0].shape[moving[0]]
    backwards = op.window[axis] == ops.WindowAxis(extent, high=extent - 1)
    if not backwards and op.window[axis] != ops.WindowAxis(extent, low=extent - 1):
        return None
    # Padding holds the init value, so it must be one that can be combined in any number of times.
    if op.body.evaluate(*inits, *inits) != inits:
        return None
    # From the far end, terms are grouped the other way round, and the init comes last.
    if backwards and not ops.monoids_of(op.body) and not all(_probe(op.body, _operands(op))):
        return None
    return axis, backwards


def swapped(body: Region) -> Region:
    """The body with each term to the left of the accumulator."""
    count = len(body.results)
    return Region(body.params, body.inline(*body.params[count:], *body.params[:count]))


@functools.lru_cache(maxsize=256)
def _probe(body: Region, operands: tuple[_Operand, ...]) -> tuple[bool, bool]:
    """Whether the body seems associative, and whether the init may stand on either side."""
    if any(isinstance(node, _NOT_TO_BE_TRIED) for node in body.all_nodes()):
        return True, False
    wide, rng = widened_body(body, F64), np.random.default_rng(0)
    count = _SAMPLES if is_elementwise(body) else _SAMPLES_ONE_BY_ONE
    # A body changes its ways near the constants that it holds, so samples have their sizes too.
    constants = [abs(node.value) for node in body.all_nodes() if isinstance(node, ops.Splat)]
    scales = rng.choice([1, 1, 0.01, 100, *(x for x in constants if 0 < x < 1e12)], count)

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return evaluate_each(wide, *left, *right)

    def close(x: Array, y: Array) -> Any:
        return abs(x - y) <= _TOLERANCE * (abs(x) + scales) if x.dtype.kind in "fc" else x == y

    def agree(expected: Sequence[Array], *others: Sequence[Array]) -> bool:
        pairs = (pair for other in others for pair in zip(expected, other))
        if not rounds(body):
            return all(((x == y) | (x != x) & (y != y)).all() for x, y in pairs)
        # Where a chain overflows or meets a NaN, no other grouping need do so in the same way.
        finite = np.all([np.isfinite(x) for x in expected if x.dtype.kind in "fc"], axis=0)
        return all(close(x, y)[finite].all() for x, y in pairs)

    with np.errstate(all="ignore"):
        init, a, b, c, d = zip(*(_samples(operand, scales, rng) for operand in operands))
        chain = functools.reduce(combine, (a, b, c, d), list(init))
        balanced = combine(combine(a, b), combine(c, d))
        uneven = combine(combine(init, a), combine(combine(b, c), d))
        ends = combine(balanced, init), combine(chain, init)
        return agree(chain, combine(init, balanced), uneven), agree(chain, *ends)


def _samples(operand: _Operand, scales: Array, rng: np.random.Generator) -> Array:
    """An initial value and four terms for each scale."""
    dtype, shape = operand.dtype, (5, len(scales))
    real, imaginary = rng.uniform(-2, 2, (2, *shape))
    values: Array = real + 1j * imaginary if dtype.is_complex else real
    has_ties, has_specials = rng.random((2, len(scales))) < 0.25
    values = np.where(has_ties, values.round(), values) * scales
    if dtype.is_inexact:
        specials = rng.choice([0, math.inf, -math.inf, math.nan], shape)
        values = np.where(has_specials & (rng.random(shape) < 0.4), specials, values)
    elif dtype.is_bool:
        values = values > 0
    else:
        values = np.where(has_specials, rng.integers(-(2**63), 2**63, shape), values.astype("i8"))
    values = values.astype(dtype.numpy)
    if operand.is_uniform or operand.element is not None:
        values[1:] = values[1] if operand.element is None else operand.element
    if operand.is_own_init or operand.init is not None:
        values[0] = values[1] if operand.init is None else operand.init
    return values
