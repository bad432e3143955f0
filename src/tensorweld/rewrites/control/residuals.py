"""Residuals: the gradient of a loop stacks, in each trip, what its backward loop will read.

A residual as large as the carry would make each trip cost the carry's size, whatever it updates.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorweld.analysis.dependence import accesses, covers
from tensorweld.analysis.loops import is_pure, loop_info
from tensorweld.analysis.scalar_evolution import AddRec
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.ops import While
from tensorweld.ir.types import Shape
from tensorweld.ir.walk import substitute, topological
from tensorweld.rewrites.context import Context
from tensorweld.rewrites.control.editors import LoopEditor
from tensorweld.rewrites.costs import HEAVY, is_speculable
from tensorweld.rewrites.indexing.updates import beneath_reshapes
from tensorweld.rewrites.rule import Replacement, rule

_MUCH_SMALLER = 64


class _Stack(NamedTuple):
    """A carry that is never read, and that has a row written in each trip."""

    write: ops.DynamicUpdateSlice
    order: AddRec | None

    def beside(self, editor: LoopEditor, row: Value) -> Value:
        """A new carry, which stacks this row in the same order."""
        type_ = row.type.with_shape((self.write.shape[0], *row.shape))
        carry = editor.capture(ops.Undefined(type_))
        editor.nexts[carry] = ops.dynamic_update_index(carry, self.write.starts[0], row)
        return carry


def _stacks(loop: While) -> dict[int, _Stack]:
    """All of them, if any has large rows."""
    trips, writes = loop_info(loop).trip_count or 0, loop.body.results
    if not any(isinstance(x, ops.DynamicUpdateSlice) and x.update.size >= HEAVY for x in writes):
        return {}
    stacks = {}
    for index, x in enumerate(writes):
        found = accesses(loop, index) if trips > 1 and x.shape[:1] == (trips,) else None
        if found and not found.reads and len(found.writes) == 1:
            (write,) = found.writes
            if write.sizes == (1, *x.shape[1:]) and covers(write, x.shape, trips):
                assert isinstance(x, ops.DynamicUpdateSlice)
                stacks[index] = _Stack(x, write.starts[0])
    return stacks


def _unconverted(x: Value) -> Value:
    return x.x if isinstance(x, ops.Convert) else x


def _is_generated(mask: Value) -> bool:
    """Whether it is large, and compares iotas and broadcasts of little, as a one-hot mask does."""
    return (
        isinstance(mask, ops.Compare)
        and mask.size >= HEAVY
        and all(isinstance(x, ops.Iota | ops.Broadcast) for x in mask.inputs)
        and all(_MUCH_SMALLER * y.size <= mask.size for x in mask.inputs for y in x.inputs)
    )


@rule(While, benefit=2)
def while_rematerialize_residual(loop: While, context: Context) -> Replacement:
    """A stacked mask is made after the loop, from stacks of the few values that it depends on."""
    for index, stack in _stacks(loop).items() if context.native else ():
        mask = _unconverted(beneath_reshapes(stack.write.update))
        if not _is_generated(mask):
            continue
        editor, shape = LoopEditor(loop), (stack.write.shape[0], *mask.shape)
        carries = {y: stack.beside(editor, y) for x in mask.inputs for y in x.inputs}
        del editor.nexts[editor.carries[index]]
        finals = editor.close()
        sides = (_batched(x, shape, [finals[carries[y]] for y in x.inputs]) for x in mask.inputs)
        whole = ops.reshape(
            ops.convert(mask.with_operands(sides), stack.write.dtype), stack.write.shape
        )
        return [whole if at == index else finals[x] for at, x in enumerate(editor.carries)]
    return None


def _batched(x: Value, shape: Shape, sources: Sequence[Value]) -> Value:
    if isinstance(x, ops.Iota):
        return ops.iota(shape, x.axis + 1, x.dtype)
    assert isinstance(x, ops.Broadcast)
    return ops.Broadcast(sources[0], shape, (0, *(axis + 1 for axis in x.dims)))


@rule(While, benefit=2)
def sink_sliced_masks(loop: While, context: Context) -> Replacement:
    """A captured mask of iotas and broadcasts, of which each trip reads a slice, is made there."""
    for param, mask in zip(loop.body.params[len(loop.inits) :], map(_unconverted, loop.captures)):
        if context.native and _is_generated(mask) and (read := _only_read(loop, param)):
            editor = LoopEditor(loop)
            sides = (x.with_operands(map(editor.capture, x.inputs)) for x in mask.inputs)
            slices = [read.replace(x=x) for x in sides]
            editor.replace({read: ops.convert(mask.with_operands(slices), read.dtype)})
            return editor.results()
    return None


def _only_read(loop: While, param: Parameter) -> ops.DynamicSlice | None:
    """The one use of a capture, if that is to read within a row."""
    info = loop_info(loop)
    match info.users.get(param):
        case [ops.DynamicSlice(shape=[1, *_]) as read]:
            escapes = info.returned[param] or param.index in info.read_by_cond
            return None if escapes else read
    return None


def _in_forward_trip(
    read: ops.DynamicSlice, backward: While, rows: Mapping[Value, Value]
) -> tuple[Value, ...] | None:
    """Where the read starts within its row, in terms of the trip that wrote that row."""
    captured = zip(backward.body.params[len(backward.inits) :], backward.captures)
    stacked: dict[Value, Value] = {param: rows[x] for param, x in captured if x in rows}
    known: dict[Node, Value] = {
        x: stacked[x.x]
        for x in backward.body.nodes
        if isinstance(x, ops.DynamicSlice) and x.x in stacked
        if x.starts[0] is read.starts[0] and x.shape == stacked[x.x].shape
    }
    between = (x for x in topological(read.starts[1:], known) if x not in known)
    if any(isinstance(x, Parameter) or not is_pure(x) or not is_speculable(x) for x in between):
        return None
    return substitute(read.starts[1:], known)


@rule(While, benefit=2)
def while_narrow_residual(loop: While, context: Context) -> Replacement:
    """Of a stacked tensor, only the element or the row that a later loop reads is stacked."""
    stacks = _stacks(loop) if context.native else {}
    for index, stack in stacks.items():
        whole, row = loop.results[index], stack.write.update
        users = context.users(whole) if row.size >= HEAVY and context.users(loop) else None
        if not users or len(users) > 1 or not isinstance(backward := users[0], While):
            continue
        if whole in backward.inits or backward.captures.count(whole) != 1:
            continue
        read = _only_read(backward, backward.body.params[backward.inputs.index(whole)])
        if not read or _MUCH_SMALLER * math.prod(read.shape) > row.size:
            continue
        if any(size not in (1, extent) for size, extent in zip(read.shape, row.shape)):
            continue
        alike = ((at, x) for at, x in stacks.items() if x.order == stack.order)
        rows: dict[Value, Value] = {loop.results[at]: x.write.update for at, x in alike}
        if (starts := _in_forward_trip(read, backward, rows)) is None:
            continue
        editor = LoopEditor(loop)
        block = ops.DynamicSlice(ops.reshape(row, row.shape[1:]), starts, read.shape[1:])
        carry = stack.beside(editor, block)
        del editor.nexts[editor.carries[index]]
        finals = editor.close()
        # Wherever its one reader looks in a row, it finds the block that it came for.
        spread = ops.Broadcast(finals[carry], whole.shape, tuple(range(whole.rank)))
        return [spread if at == index else finals[x] for at, x in enumerate(editor.carries)]
    return None
