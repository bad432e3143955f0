"""Inlining: decides which values are materialized. All others are computed where they are read.

Nodes are visited users first, so each is judged knowing every place that would compute it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tensorweld.fusion import reductions, updates
from tensorweld.fusion.carry_layouts import Layouts
from tensorweld.fusion.costs import recomputation_costs, store_cost
from tensorweld.fusion.elements import Element, LoopLevel, Need, concat_spans, length_bound
from tensorweld.fusion.halos import HaloPad
from tensorweld.fusion.layout import channel_axes, choose_strides
from tensorweld.fusion.roots import ElementalEmitter, Storage
from tensorweld.fusion.splices import Splice
from tensorweld.fusion.winograd import TileProducts, Tiles
from tensorweld.fusion.words import OfWords, word_axes
from tensorweld.ir import costs, ops
from tensorweld.ir.index import (
    ZERO,
    Axis,
    Clip,
    Coordinates,
    FloorDiv,
    Index,
    IndexCast,
    Mod,
    is_static,
    volume,
)
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import MultiOp, Node, Parameter, Result, Value
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.region import Region
from tensorweld.ir.remarks import remark_not_inlined
from tensorweld.ir.scalars import Tensor, Variable
from tensorweld.ir.types import scalar_type
from tensorweld.ir.walk import topological, users_of

Demand = tuple[Coordinates, LoopLevel]

_MOST_PLACES = 64
_DEEPEST = 400
"""LLVM's time grows faster than a function does, so a longer chain of ops is split."""
_MOST_INDEX_STEPS = 24
_WORTH_A_LOOP, _LEAST_PAGE = 16, 64
_WORTH_A_TRANSPOSE = 1024
_WHOLE = "a result, loop, branch, call or update takes it whole"


def is_step(node: Node) -> bool:
    """Whether the op takes and gives whole tensors, so that nothing fuses with it."""
    return isinstance(node, MultiOp) and not isinstance(node, reductions.ReducingOp | ops.Scatter)


def _evaluations(at: Coordinates, level: LoopLevel) -> int:
    used = frozenset().union(*(i.symbols for i in at))
    depth = max((n + 1 for n, axis in enumerate(level.axes) if axis in used), default=0)
    is_hoisted = not depth or volume(level.axes[depth:]) >= _WORTH_A_LOOP
    return volume(level.axes[:depth] if is_hoisted else level.axes) * level.weight


def _is_regular(i: Index) -> bool:
    """Whether the index is affine, or will be once axes are split."""
    for term in i.parts[0]:
        extent = 1
        while isinstance(term, FloorDiv | Mod):
            extent *= term.divisor
            term = term.x
        if not isinstance(term, Axis) or term.extent % extent:
            return False
    return True


def _is_piecewise_in_rows(node: Node) -> bool:
    if isinstance(node, ops.Pad) or (
        isinstance(node, ops.Reshape) and isinstance(node.x, ops.View)
    ):
        return node.shape[-1:] != node.x.shape[-1:]
    return isinstance(node, ops.Concat | Splice) and node.axis == node.rank - 1


def _changes_row_length(node: Node) -> bool:
    is_cut = isinstance(node, ops.Pad | ops.Slice | ops.Concat) and node.rank > 1
    return is_cut and node.types[0].shape[-1] != node.inputs[0].shape[-1]


def _is_remainder(i: Index) -> bool:
    """Whether it wraps at places that no split of an axis will reveal."""
    return isinstance(i, Mod) and is_static(i) and not _is_regular(i)


def _is_unravelled(i: Index) -> bool:
    """Likewise, or beneath a pad or a concatenation."""
    is_indexed = any(isinstance(node, IndexCast) for node in topological([i]))
    return isinstance(i, Mod) and not is_indexed and not _is_regular(i)


def _slides(i: Index) -> bool:
    """Whether the index is an axis plus something computed at run time."""
    terms = i.parts[0]
    is_dynamic = any(isinstance(node, IndexCast) for node in topological([i]))
    return is_dynamic and any(isinstance(term, Axis) for term in terms)


def _is_tangled(at: Coordinates) -> bool:
    """Each inlined roll or pad adds index arithmetic, and points at which loops are peeled."""
    if all(isinstance(term, Axis) for i in at for term in i.parts[0]):
        return False
    return (
        sum(isinstance(node, Clip | FloorDiv | Mod) for node in topological(at)) > _MOST_INDEX_STEPS
    )


def _beneath_windows(x: Value) -> Value:
    """A halo's interior, or a hint, has the axes and the layout of what it is a part of."""
    while (isinstance(x, ops.Slice) and isinstance(x.x, HaloPad)) or ops.is_hint(x):
        x = x.x
    return x


def _declined(node: Node, demands: Collection[Demand]) -> str | None:
    is_optional = demands and node.operands and not isinstance(node, Result)
    is_skipped = is_optional and not should_run(OptKind.INLINE, node)
    return "inlining was turned off" if is_skipped else None


def _epilogues(nodes: Sequence[Node], users: updates.Users) -> set[Node]:
    """The elementwise ops that are the only consumers of a contraction."""
    found: set[Node] = set()
    for node in nodes:
        is_contraction = isinstance(node, reductions.Contraction) and reductions.needs_a_loop(node)
        follows = any(x in found and len(users[x]) == 1 for x in node.operands)
        if is_contraction or (
            follows and isinstance(node, ops.Elementwise | ops.Reshape | ops.Prefix)
        ):
            found.add(node)
    return found


def _of_weights(nodes: Iterable[Node]) -> set[Node]:
    """What is computed from weights, and is the same in every call."""
    fixed: set[Node] = set()
    found: set[Node] = set()
    for node in nodes:
        if not isinstance(node, Parameter) and fixed.issuperset(node.operands):
            fixed.add(node)
            if isinstance(node, ops.Weight) or not found.isdisjoint(node.operands):
                found.add(node)
    return found


class Inliner:
    def __init__(
        self,
        region: Region,
        emitter: ElementalEmitter,
        writable: Collection[Node],
        machine: Machine,
        layouts: Layouts,
    ) -> None:
        self.storage: dict[Node, Storage] = {}
        """For each stored node that stages compute."""
        self.bases: dict[Node, tuple[Value, ...]] = {}
        self._emitter, self._machine, self._layouts = emitter, machine, layouts
        self._users = users_of(region.nodes)
        self._whole: set[Node] = set(region.results)
        self._wanted: set[Node] = set()
        self._in_blocks: set[Node] = set()
        self._in_words: dict[Node, int] = {}
        """The operands that must be stored, each with the axis that must be contiguous."""
        self._depths: dict[Node, int] = {}
        """For each inlined node, the most ops between it and a store."""
        self._demands: dict[Node, dict[Demand, None]] = defaultdict(dict)
        for node in region.nodes:
            if bases := updates.bases_of(node, self._users, writable):
                self.bases[node] = bases
                self._wanted.update(updates.stored_before_update(node, bases, self._users))
            if isinstance(node, ops.BlockProduct):
                self._in_blocks.update(map(updates.beneath_views, node.inputs))
            if isinstance(node, OfWords):
                self._in_words[_beneath_windows(node.lhs)] = word_axes(node)[0]
        self._of_weights = _of_weights(region.nodes)
        self._channels = channel_axes(region.nodes)
        self._epilogues = _epilogues(region.nodes, self._users)
        self._costs = recomputation_costs(region.nodes, self._users, {*self.bases, *self._whole})
        for node in reversed(region.nodes):
            self._visit(node, self._demands.pop(node, {}))

    def _visit(self, node: Node, demands: Collection[Demand]) -> None:
        is_whole = node in self._whole
        if is_step(node):
            self._whole.update(node.operands)
        elif isinstance(node, Parameter | ops.Constant | ops.Weight) or not node.types[0].size:
            return
        elif is_whole and (isinstance(node, Result) or updates.is_alias(node)):
            self._whole.add(node.operands[0])
            if isinstance(node, ops.Prefix):
                self._propagate(length_bound(node, (ZERO,) * node.rank, LoopLevel(node, ())))
            self._inline(node, demands)
        elif (
            reason := _WHOLE
            if is_whole
            else self._reason_to_store(node, demands) or _declined(node, demands)
        ):
            self._store(node, () if is_whole or node in self.bases else demands)
            remark_not_inlined(self.storage[node].tensors, reason)
        else:
            if node in self._wanted and isinstance(node, Result):
                self._wanted.add(node.op)
            self._inline(node, demands)

    def _reason_to_store(self, node: Node, demands: Collection[Demand]) -> str | None:
        if not demands or isinstance(node, Result) or not node.operands:
            return None
        if node in self.bases:
            return "it is updated in place"
        if node in self._wanted:
            return "it is read from a buffer that is then updated in place"
        if node in self._in_blocks:
            return "a quantized matmul reads it a block at a time"
        if node in self._in_words:
            return "a dot-product instruction reads it a word at a time"
        if isinstance(node, HaloPad):
            return "a convolution reads it with a halo"
        if isinstance(node, Tiles | TileProducts):
            return "it is a step of a Winograd convolution"
        if reductions.cumulative_axis(node):
            return "it is a scan"
        size, cost = node.types[0].size, self._costs[node]
        tiny = self._machine.thresholds.tiny_points
        reads = sum(volume(level.axes) for _, level in demands)
        is_far = self._depth(node) > _DEEPEST or (
            not isinstance(node, ops.Elementwise) and any(_is_tangled(at) for at, _ in demands)
        )
        if is_far and size <= max(reads, tiny):
            return "the chain of ops that read it is too long for one stage"
        if _is_piecewise_in_rows(node) and size > tiny:
            sliding = (level for at, level in demands if _slides(at[-1]))
            if 4 * sum(volume(level.axes) for level in sliding) > size:
                return "the boundaries of its pieces are known only at run time"
        if _changes_row_length(node) and size > tiny:
            recut = (level for at, level in demands if _is_remainder(at[-1]))
            if 4 * sum(volume(level.axes) for level in recut) > size:
                return "it is read in rows of another length, at a division for each element"
        if isinstance(node, ops.Transpose) and node.perm[-1] != node.rank - 1 and size > tiny:
            flat = (level for at, level in demands if _is_unravelled(at[-1]))
            if 4 * sum(volume(level.axes) for level in flat) > size >= _WORTH_A_TRANSPOSE:
                return "it is read flattened, at a division and a gather for each element"
        if isinstance(node, ops.View | ops.DynamicSlice | ops.Prefix) or self._reads_pages(node):
            return None
        if reductions.needs_a_loop(node):
            if node in self._of_weights:
                return "it reduces weights alone, which is done once"
            if reads > size:
                return "it is a reduction, and each element is read more than once"
            fits = all(s.takes_reductions and all(map(_is_regular, at)) for at, s in demands)
            return (
                None
                if fits
                else "it is a reduction, read inside another or at indices that are not affine"
            )
        evaluations = sum(_evaluations(*demand) for demand in demands)
        if node in self._epilogues and reads > size > tiny:
            return "it is the epilogue of a contraction, whose own result would otherwise be stored"
        if isinstance(node, ops.Concat) and evaluations * 4 > size:
            mixed = max(self._parts_reached(node, at) for at, _ in demands)
            if mixed == 1 and node.dtype.is_integer:
                return None  # the components of an index, each of which is judged by itself
            if mixed > 1 and (cost > costs.CHEAP or size <= tiny):
                return "a consumer would compute every part of the concatenation for each element"
        if len(demands) > _MOST_PLACES and evaluations * _MOST_PLACES > size:
            return "its code would be repeated in too many places" if cost > 1 else None
        if node.types[0].dtype.is_bool and cost <= costs.MASK_LOAD:
            return None
        storing = size * store_cost(node.types[0].nbytes, self._machine) + evaluations
        repeated = evaluations - size
        pays = cost > 1 and repeated > 0 if size <= tiny else cost * repeated > storing
        return "computing it for each read would cost more than storing it" if pays else None

    def _reads_pages(self, node: Node) -> bool:
        """Whether it gathers whole blocks of a buffer that is updated in place, such as a cache."""
        if not isinstance(node, ops.Gather) or updates.beneath_views(node.x) not in self.bases:
            return False
        return math.prod(node.sizes[max(node.dims.indexed, default=0) + 1 :]) >= _LEAST_PAGE

    def _depth(self, node: Node) -> int:
        return 1 + max((self._depths.get(user, 0) for user in self._users[node]), default=0)

    @staticmethod
    def _parts_reached(op: ops.Concat, at: Coordinates) -> int:
        place = at[op.axis]
        return sum(first <= place.hi and place.lo <= last for _, first, last in concat_spans(op))

    def _store(self, node: Node, demands: Collection[Demand]) -> None:
        tensors = tuple(Tensor(type_.shape, type_.dtype, node.location) for type_ in node.types)
        strides = choose_strides(node, demands, self._channels.get(node), self._in_words.get(node))
        if self._layouts.transposes(shape := node.types[0].shape) and node not in self._in_words:
            strides = self._layouts.strides(shape)
        self.storage[node] = Storage(tensors, strides)
        bases = self.bases.get(node, ())
        self._whole.update(bases)
        if not bases or not updates.changes_nothing(node):
            self._propagate(self._emitter.stages(node, self.storage[node], bool(bases)))

    def _inline(self, node: Node, demands: Iterable[Demand]) -> None:
        self._depths[node] = self._depth(node)
        for at, level in demands:
            if isinstance(node, ops.Elementwise | Result):
                for operand in node.operands:
                    self._demands[operand][at, level] = None
            else:
                self._propagate(self._emitter.element(node, at, level))

    def _propagate(self, generator: Element) -> None:
        """Record what a generator needs, and send it placeholders."""
        sent: Value | None = None
        try:
            while True:
                need: Need = generator.send(sent)
                self._demands[need.node][need.at, need.level] = None
                assert isinstance(need.node, Value)
                if isinstance(need.node, ops.Splat):
                    sent = ops.Splat(need.node.bits, scalar_type(need.node.dtype))
                else:
                    sent = Variable(need.node.serial, need.node.dtype, need.at)
        except StopIteration:
            return
