"""The last changes to a graph, made before fusion duplicates any of its arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cache

from tensorweld.analysis.literals import fit_affine
from tensorweld.analysis.value_ranges import range_of
from tensorweld.fusion.halos import HaloPad, pad_first, worth_a_halo
from tensorweld.fusion.histograms import reorder_updates
from tensorweld.fusion.layout import channel_axes
from tensorweld.fusion.linearize import linearized
from tensorweld.fusion.multiply_adds import Addend, by_pieces, contract, recurrence_delays
from tensorweld.fusion.short_axes import as_selects
from tensorweld.fusion.splices import as_splice, roll_by_blocks
from tensorweld.fusion.strided_pads import StridedPads
from tensorweld.fusion.updates import Users
from tensorweld.ir import ops
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.location import located
from tensorweld.ir.node import Forward, MultiOp, Node, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, I32, I64, Shape
from tensorweld.ir.walk import rebuild, users_of
from tensorweld.maths.logarithms import log1p_of_fraction
from tensorweld.rewrites.indexing.access import Indexing

_LARGEST_INSPECTED = 1 << 20
_SMALL_PART = 16


def use_counts(region: Region) -> Counter[Node]:
    uses: Counter[Node] = Counter(operand for node in region.nodes for operand in node.operands)
    uses.update(region.results)
    return uses


def prepare(region: Region, numerics: Numerics, thresholds: Thresholds, carries: int = 0) -> Region:
    """Place fused multiply-adds, and put ops in the forms that fuse best, in this region alone."""
    uses, delays = use_counts(region), recurrence_delays(region, carries)
    halos = worth_a_halo(region.nodes, channel_axes(region.nodes))
    new: dict[Node, Node] = {}
    strided, users = StridedPads(), cache(lambda: users_of(region.nodes))
    is_bounded = any(isinstance(node, ops.Prefix) for node in region.nodes)
    for old in region.nodes:
        with located(old.location):
            node = plain = rebuild(old, [new[operand] for operand in old.operands])
            if isinstance(node, ops.Add) and (summed := strided.sum(node)) is not node:
                node = summed
            elif isinstance(node, ops.Add | ops.Sub) and numerics.reorders:
                node = contract(node, [Addend(uses[x] == 1, delays.get(x)) for x in old.operands])
            elif (
                isinstance(node, ops.Log1p) and numerics.reorders and _is_fraction(old.operands[0])
            ):
                node = log1p_of_fraction(node.x)
            elif isinstance(node, ops.Compare) and node.x.dtype is I64 and node.size > 1:
                x, y = map(_in_32_bits, node.inputs)
                node = node.with_operands([x, y]) if x and y else node
            elif isinstance(node, ops.Fma):
                node = by_pieces(node)
            elif isinstance(node, ops.Convolution):
                node = plain = pad_first(node)  # not optional: stages take only plain windows
            elif isinstance(node, ops.DynamicSlice):
                node = _unless_read_in_part(old, node, roll_by_blocks(node), users)
            elif isinstance(node, ops.Concat):
                node = as_splice(node)
            elif isinstance(node, Indexing) and (dense := as_selects(node)) is not node:
                node = dense
            elif isinstance(node, ops.Scatter):
                flat = node if is_bounded else linearized(node)
                ordered = reorder_updates(flat, numerics, thresholds, is_bounded)
                node = ordered if flat is node else _with_shape(ordered, node.xs[0].shape)
            elif isinstance(node, ops.Pad) and old not in halos:
                node = _unless_read_in_part(old, node, strided.pad(node), users)
            elif isinstance(node, ops.Constant) and node.dtype in (I32, I64):
                node = _as_iotas(node)
            if (pad := halos.get(old)) and isinstance(node, Value):
                node = HaloPad(node, pad.fill, pad.low, pad.high, pad.interior).interior_slice
        new[old] = node if node is plain or should_run(OptKind.CANONICALIZE, plain, node) else plain
    results = (new[result] for result in region.results)
    return Region(region.params, tuple(value for value in results if isinstance(value, Value)))


def _unless_read_in_part(
    old: Node, inlined: Value, stored: Value, users: Callable[[], Users]
) -> Value:
    """What is stored costs its whole size, however little of it is read."""
    pending, seen = [old] if stored is not inlined else [], set[Node]()
    while pending:
        if not (readers := users()[node := pending.pop()]):
            return stored
        for x in (x for x in readers if x not in seen):
            seen.add(x)
            is_pick = isinstance(x, ops.Slice | ops.DynamicSlice | ops.Gather) and x.x is node
            if is_pick and _SMALL_PART * x.types[0].size < inlined.size:
                continue
            if not isinstance(x, ops.Elementwise | ops.View | ops.Pad | ops.Concat):
                return stored
            pending.append(x)
    return inlined


def _with_shape(op: MultiOp, shape: Shape) -> Node:
    return Forward(tuple(ops.reshape(x, shape) for x in op.results))


def _in_32_bits(x: Value) -> Value | None:
    """Under x64, a mask compares an iota of i64, which takes twice the registers and a packing."""
    if isinstance(x, ops.Broadcast) and (inner := _in_32_bits(x.x)):
        return ops.broadcast(inner, x.shape, x.dims)
    if isinstance(x, ops.Convert) and x.x.dtype is I32:
        return x.x
    if not isinstance(x, ops.Iota | ops.Splat) or not range_of(x).within(*I32.limits):
        return None
    narrow = x.type.with_dtype(I32)
    return ops.Iota(narrow, x.axis) if isinstance(x, ops.Iota) else ops.splat(x.value, narrow)


def _is_fraction(x: Node) -> bool:
    """Intervals allow for rounding, so one may end a little past 1."""
    found = range_of(x) if isinstance(x, Value) and x.dtype is F32 else None
    return bool(found and found.low >= 0 and found.high <= 1.00001)


def _as_iotas(constant: ops.Constant) -> Value:
    """Evenly spaced integers become iota arithmetic again, which addresses can absorb."""
    affine = fit_affine(constant.literal.array) if constant.size <= _LARGEST_INSPECTED else None
    if affine is None:
        return constant
    result: Value = ops.splat(affine.offset, constant.type)
    for axis, step in enumerate(affine.steps):
        result = result + ops.Iota(constant.type, axis) * step if step else result
    return result
