"""In-place legality: whether a kernel may write one tensor over another that it reads."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from tensorweld.fusion.delinearize import is_component
from tensorweld.ir import ops
from tensorweld.ir.costs import LONG_ROW
from tensorweld.ir.index import Index, unflatten, volume
from tensorweld.ir.kernel import ALWAYS, Stage, Write
from tensorweld.ir.node import Value
from tensorweld.ir.records import replace
from tensorweld.ir.scalars import Load, Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import Shape
from tensorweld.memory.buffers import Buffer


def may_overwrite(kernel: Kernel, new: Tensor, old: Tensor) -> bool:
    """Each element must be read only by the point that writes it, or earlier in the same tile."""
    if new.size != old.size or new.nbytes != old.nbytes:
        return False
    stages = kernel.stages
    writer = next(n for n, stage in enumerate(stages) if any(w.tensor is new for w in stage.writes))
    stage = stages[writer]
    if volume(stage.axes) != new.size:
        return False
    offset = next(write.offset for write in stage.writes if write.tensor is new)
    cut = [axes for axes, n in zip(kernel.fused_axes, kernel.tile) if n < axes[0].extent]
    strides = [offset.stride(axes[writer]) or 0 for axes in cut]
    if not all(s > 0 and is_component(offset, axes[writer], s) for axes, s in zip(cut, strides)):
        return False
    for n, reader in enumerate(stages):
        for load in (load for load in reader.loads if load.tensor is old):
            if n < writer:
                is_safe = all(is_component(load.offset, x[n], s) for x, s in zip(cut, strides))
            else:
                is_safe = n == writer and load.offset is offset and load not in stage.summand_nodes
            if not is_safe:
                return False
    return True


def may_update(kernel: Kernel, new: Tensor, base: Tensor) -> bool:
    """Each read of the base must be of the element being written, or of one that never is."""
    writes = [(s, write) for s in kernel.stages for write in s.writes if write.tensor is new]
    for reader in kernel.stages:
        for load in (load for load in reader.loads if load.tensor is base):
            for stage, write in writes:
                is_own = stage is reader and load.offset is write.offset and write.old is None
                if is_own and load not in stage.summand_nodes and not stage.is_scan:
                    continue
                if not _are_disjoint(load.offset, write.offset, new.shape):
                    return False
    return True


def skipping_unchanged(kernel: Kernel, buffer_of: Mapping[Tensor, Buffer]) -> Kernel:
    """A mask that keeps whole rows of a tensor which is overwritten in place becomes a guard."""

    def is_unchanged(write: Write, x: Value) -> bool:
        is_same_place = isinstance(x, Load) and x.offset is write.offset
        tensors = (x.tensor, write.tensor) if isinstance(x, Load) and is_same_place else ()
        buffers = {None if t in kernel.scratch else buffer_of.get(t) for t in tensors}
        return len(buffers) == 1 and None not in buffers

    def guarded(write: Write) -> Write:
        if isinstance(x := write.value, ops.Select) and write.guard is ALWAYS:
            if is_unchanged(write, x.if_false):
                return replace(write, value=x.if_true, guard=x.condition)
            if is_unchanged(write, x.if_true):
                return replace(write, value=x.if_false, guard=~x.condition)
        return write

    def skipping(stage: Stage) -> Stage:
        if stage.reductions or stage.points < LONG_ROW:
            return stage
        guard, *others = (write.guard for write in map(guarded, stage.writes))
        row = itertools.takewhile(lambda axis: axis not in guard.symbols, stage.axes[::-1])
        if guard is stage.writes[0].guard or {*others} - {guard} or volume(row) < LONG_ROW:
            return stage
        return replace(stage, writes=tuple(map(guarded, stage.writes)))

    stages = tuple(map(skipping, kernel.stages))
    return kernel if stages == kernel.stages else replace(kernel, stages=stages)


def _are_disjoint(x: Index, y: Index, shape: Shape) -> bool:
    pairs = zip(unflatten(x, shape), unflatten(y, shape))
    return any(i.hi < j.lo or j.hi < i.lo for i, j in pairs)
